"""What is each run doing?"""

import zlib

import numpy as np
import xarray as xr

from optax_ada.dynamics import _series
from optax_ada.dynamics._exponents import largest
from optax_ada.dynamics._exponents.growth import Window
from optax_ada.dynamics._motion import regimes
from optax_ada.dynamics._motion.probe import (
    FIT_OBSERVABLES,
    MotionProbe,
    MotionRecord,
    MotionSettings,
)
from optax_ada.sweeps import Folder, GridLike, Measured, System, measure


def diagnose(
    system: System,
    grid: GridLike,
    *,
    steps: int,
    transient: int,
    warm_start: bool = False,
    resume_dir: Folder | None = None,
    trust_resume_dir: bool = False,
    progress: bool = True,
) -> xr.Dataset:
    """Names each run's regime from the motion of its state and its Lyapunov exponent.

    A run that is still closing in on a cycle, as near a bifurcation, is `oscillating`: a longer
    transient finds its period. Arguments are those of `sweeps.sweep`.

    Returns:
        For each run:

        - `regime`: "drifting", "settled", "periodic", "quasiperiodic", "oscillating", "noisy",
          "chaotic", "diverged" or "undetermined", and the `reason` for it.
        - `period`: 1 at a fixed point, 0 where there is none.
        - `lyapunov`, `lyapunov_error` and `diverged_at`, as from `lyapunov`.
        - Of the motion: its `amplitude`, its `straightness` (0 to 1) and how `broadband` it is.
        - Each scalar observable of the step, averaged over the last quarter of the window.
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
    # As objects, each run holds a reference and not a copy of the text.
    texts = np.array([(rule.regime, rule.reason) for rule in regimes.RULES], object)
    report = measure(
        system,
        grid,
        MotionProbe(),
        MotionSettings(*window.seeding, fit_from=last_quarter),
        _summarize,
        # A resume folder stores each verdict by its number, which other rules would misread.
        purpose=f"diagnose {zlib.crc32(str(texts.tolist()).encode()):08x}",
        steps=window.steps,
        transient=window.transient,
        lead_in=window.lead_in,
        warm_start=warm_start,
        added=("reason",),
        resume_dir=resume_dir,
        trust_resume_dir=trust_resume_dir,
        progress=progress,
    )
    rule = report["regime"]
    regime, reason = texts.T[:, rule.values]
    return report.assign(regime=(rule.dims, regime), reason=(rule.dims, reason))


def _summarize(runs: Measured[MotionRecord]) -> dict[str, np.ndarray]:
    """Each run's results, with its index into the rules as its `regime`."""
    growth, moves, norms, first_norms, first_fits, holds_key = map(np.asarray, runs.evidence)
    diverged, noisy = runs.diverged_at >= 0, runs.noisy or bool(holds_key.any())
    evidence = regimes.gather(
        regimes.Steps(
            moves, norms, first_norms[:, 0], diverged, runs.position_dtypes, growth, noisy
        )
    )
    verdicts = regimes.judge(evidence)
    exponent, error = largest.estimate(growth, runs.diverged_at)
    results = {
        "regime": verdicts.rule,
        "period": verdicts.period,
        "lyapunov": exponent,
        "lyapunov_error": error,
        "amplitude": evidence.path.amplitude,
        "straightness": evidence.path.straightness,
        "broadband": np.where(verdicts.period == 1, 0, evidence.path.broadband),
    }
    levels = {name: _last_quarter(values) for name, values in runs.observables.items()}
    if fit := next((name for name in FIT_OBSERVABLES if name in levels), None):
        first = _last_quarter(first_fits)
        results["fit"] = (first - levels[fit]) / abs(first)
    if taken := sorted(levels.keys() & {*results, "reason", "diverged_at"}):
        raise ValueError(
            f"diagnose reports {taken[0]!r} itself, so the step's observable needs another name."
        )
    return results | levels


def _last_quarter(values: np.ndarray) -> np.ndarray:
    return _series.block_means(values, 4)[:, -1]
