"""What is each run doing?"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from optax_ada.dynamics import _exponents, _regimes, _series, _tangents
from optax_ada.sweeps import cache
from optax_ada.sweeps.grid import Grid
from optax_ada.sweeps.results import Arrays
from optax_ada.sweeps.system import System


def diagnose(
    system: System,
    grid: Mapping[str, Any],
    *,
    steps: int,
    transient: int,
    warm_start: bool = False,
    progress: bool = True,
) -> xr.Dataset:
    """Names each run's regime from the motion of its state and its Lyapunov exponent.

    It says `undetermined` near a bifurcation, in a transient, and where minibatches keep a run
    moving. Longer runs and float64 decide more. Arguments are those of `sweeps.sweep`.

    Returns:
        For each run:

        - `regime`: "drifting", "settled", "periodic", "quasiperiodic", "chaotic", "diverged" or
          "undetermined", and the `reason` for it.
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
    schedule = _exponents.window_schedule(steps, transient, warm_start)
    traced = cache.traced(system, Grid(grid))
    types = [spec.dtype for spec in traced.position.result] or [np.dtype(np.float32)]
    coarsest = max(types, key=_series.rounding_step)
    eps, tolerance = _series.rounding_step(coarsest), _series.relative_tolerance(coarsest)
    noisy = system.noisy or traced.has_key

    def summarize(records: Arrays) -> Arrays:
        return _levels(records) | _regimes.classify(records, eps, tolerance, noisy)

    report = _tangents.run(system, grid, schedule, summarize, progress, chain=False)
    verdict = report["verdict"]
    # As objects, each run holds a reference and not a copy of the text.
    regime, reason = np.array(_regimes.VERDICTS, object).T[:, verdict.values]
    report = report.assign(regime=(verdict.dims, regime), reason=(verdict.dims, reason))
    first = ["regime", "period", "lyapunov"]
    return report[first + [name for name in report if name not in (*first, "verdict")]]


def _levels(records: Arrays) -> Arrays:
    levels = {
        name: _exponents.block_means(values, 4)[:, -1]
        for name, values in records.items()
        if not name.startswith("_") and name != "diverged_at"
    }
    for name in _tangents.FIT_OBSERVABLES:
        if name in levels:
            return levels | {"fit": 1 - levels[name] / records["_scales"][:, 0, 2]}
    return levels
