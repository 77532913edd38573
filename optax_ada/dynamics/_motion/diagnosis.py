"""What is each run doing?"""

import functools
import zlib
from collections.abc import Sequence

import numpy as np
import xarray as xr

from optax_ada.dynamics._exponents.growth import Window
from optax_ada.dynamics._motion import rules, spectra
from optax_ada.dynamics._motion.evidence import Evidence
from optax_ada.dynamics._motion.probe import (
    FIT_OBSERVABLES,
    MotionProbe,
    MotionRecord,
    MotionSettings,
)
from optax_ada.sweeps import System
from optax_ada.sweeps._shared import Folder, Grid, GridLike, Measured, measure


def diagnose(
    system: System,
    grid: GridLike,
    *,
    steps: int,
    transient: int,
    record: Sequence[str] = (),
    warm_start: bool = False,
    resume_dir: Folder | None = None,
    trust_resume_dir: bool = False,
    progress: bool = True,
) -> xr.Dataset:
    """Names each run's regime from the motion of its state and its Lyapunov exponent.

    A run that is still closing in on a cycle, as near a bifurcation, is `oscillating` or
    `undetermined`: a longer transient finds its period.

    Args:
        record: Scalar observables of the step to return at every step of the window, as a sweep
            would. The other arguments are those of `sweeps.sweep`.

    Returns:
        For each run:

        - `regime`: "drifting", "settled", "periodic", "quasiperiodic", "oscillating", "noisy",
          "chaotic", "diverging", "diverged" or "undetermined", and the `reason` for it.
        - `period`: 1 at a fixed point, 0 where there is none.
        - `lyapunov`, `lyapunov_error` and `diverged_at`, as from `lyapunov`.
        - Of the motion: its `amplitude`, its `straightness` (0 to 1) and how `broadband` it is.
        - Each other scalar observable of the step, averaged over the last quarter of the window.
        - `fit`, if there is an `error` or else a `loss`: the share of its first value that is gone.
          A dead network is settled too, and only this tells it from a trained one.

    Example:
        >>> from optax_ada import dynamics, sweeps
        >>> logistic = sweeps.iterated_map(lambda x, r: r * x * (1 - x), 0.3)
        >>> grid = {"r": [2.8, 3.5, 3.9, 4.5]}
        >>> report = dynamics.diagnose(logistic, grid, steps=2000, transient=1000, progress=False)
        >>> report["regime"].values.tolist(), report["period"].values.tolist()
        (['settled', 'periodic', 'chaotic', 'diverged'], [1, 4, 0, 0])
    """
    window = Window.checked(steps, transient, warm_start)
    last_quarter = window.steps - (window.steps - window.transient) // 4
    record = [record] if isinstance(record, str) else sorted(record)
    version = zlib.crc32(" ".join(rules.CRITERIA).encode())
    report = measure(
        system,
        Grid(grid),
        MotionProbe(),
        MotionSettings(window.seeding, last_quarter),
        functools.partial(_summarize, record),
        purpose=f"diagnose {version:08x}",
        steps=window.steps,
        transient=window.transient,
        lead_in=window.lead_in,
        warm_start=warm_start,
        dims=dict.fromkeys(record, ("step",)),
        added=("reason",),
        resume_dir=resume_dir,
        trust_resume_dir=trust_resume_dir,
        progress=progress,
    )
    if record:
        report = report.assign_coords(
            step=np.arange(window.transient, window.steps, dtype=np.int32)
        )
    dims, places = report["regime"].dims, report["regime"].values
    return report.assign(regime=(dims, rules.REGIMES[places]), reason=(dims, rules.REASONS[places]))


def _summarize(recorded: Sequence[str], runs: Measured[MotionRecord]) -> dict[str, np.ndarray]:
    """Each run's results, with its place among the criteria as its `regime`."""
    record = runs.evidence
    growth, moves, norms = map(np.asarray, (record.growth, record.move, record.norm))
    diverged, precision, noisy = runs.diverged_at >= 0, record.traits.precision, record.traits.noisy
    evidence = Evidence(moves, norms[:, -1], norms[:, 0], diverged, precision, growth, noisy)
    places, periods = rules.judge(evidence)
    # A cycle's spectrum is all lines.
    broadband = np.zeros(len(periods))
    broadband[periods == 0] = spectra.broadband(
        spectra.power(evidence.tail[:, periods == 0]).sum(0)
    )
    results = {
        "regime": places,
        "period": periods,
        "lyapunov": evidence.growth / evidence.window,
        "lyapunov_error": evidence.growth_error / evidence.window,
        "amplitude": evidence.amplitude.astype(float) * evidence.unit,
        "straightness": evidence.straightness.astype(float),
        "broadband": broadband,
    }
    levels = {name: _last_quarter(values) for name, values in runs.observables.items()}
    if fit := next((name for name in FIT_OBSERVABLES if name in levels), None):
        first = _last_quarter(np.asarray(record.first_fit))
        results["fit"] = (first - levels[fit]) / abs(first)
    if taken := sorted(levels.keys() & {*results, "reason", "diverged_at"}):
        raise ValueError(
            f"diagnose reports {taken[0]!r} itself, so the step's observable needs another name."
        )
    if unknown := sorted(set(recorded) - levels.keys()):
        raise ValueError(f"Cannot record {unknown[0]!r}: the step's scalars are {list(levels)}.")
    return results | levels | {name: runs.observables[name] for name in recorded}


def _last_quarter(values: np.ndarray) -> np.ndarray:
    return values[:, -(values.shape[1] // 4) :].mean(1, dtype=float)
