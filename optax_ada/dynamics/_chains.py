"""What does a warm-started chain of short runs do, from one rate to the next?"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from scipy import ndimage

from optax_ada.dynamics import _periods, _tangents
from optax_ada.sweeps.grid import Grid, Schedule, whole_number
from optax_ada.sweeps.results import Arrays
from optax_ada.sweeps.system import System

# The least growth of a perturbation, in e-folds over a window, that counts as chaos.
_GROWTH = 2.0


def diagnose_chain(
    system: System,
    grid: Mapping[str, Any],
    *,
    steps: int,
    observable: str,
    tolerance: float,
    window: int = 20,
    progress: bool = True,
) -> xr.Dataset:
    """Regimes along the last axis of a warm-started sweep whose runs are too short to judge alone.

    Each run counts as one sample: the midrange of `observable` over its steps. It fails where
    the grid is so coarse that this drifts by `tolerance` from one run to the next. A cycle
    whose period divides `steps` looks settled from run to run: `spread` shows it.

    Args:
        system: As for `sweeps.sweep`, and so are `grid`, `steps` and `progress`.
        observable: A scalar observable of the step.
        tolerance: How close two samples must be to count as equal. Where that shows no period
            and no perturbation grows, twice as much is allowed.
        window: The neighbouring runs on which each is judged.

    Returns:
        For each run: the sample, under the observable's name; its `period`, in runs; the
        observable's `spread` within the run; `lyapunov`, per step, over the window;
        `diverged_at`; and `regime`. That is "settled" or "periodic" by
        the period; without one, "drifting" if the samples only rise or fall, "chaotic" if a
        perturbation grows, and else "undetermined". The exponent can be high by 1e-4.

    Example:
        >>> import numpy as np
        >>> from optax_ada import dynamics, sweeps
        >>> logistic = sweeps.iterated_map(lambda x, r: r * x * (1 - x), 0.3)
        >>> report = dynamics.diagnose_chain(
        ...     logistic, {"r": np.linspace(2.5, 3.9, 5000)}, steps=1, observable="x",
        ...     tolerance=1e-3, progress=False,
        ... )
        >>> report["regime"].sel(r=[2.7, 3.3, 3.88], method="nearest").values.tolist()
        ['settled', 'periodic', 'chaotic']
    """
    asked = Grid(grid)
    axis, window = list(asked.coords)[-1], whole_number("window", window, 2, asked.shape[-1])

    def summarize(records: Arrays) -> Arrays:
        if observable not in records:
            names = [name for name in records if not name.startswith(("_", "diverged_at"))]
            raise ValueError(f"observable must be one of {names}; got {observable!r}.")
        values = records[observable]
        return {
            observable: values.min(1) / 2 + values.max(1) / 2,
            "spread": np.ptp(values, axis=1),
            "lyapunov": records["_growth"].mean(1, dtype=float),
            "diverged_at": records["diverged_at"],
        }

    schedule = Schedule.checked(steps, 0, 1, warm_start=True)
    report = _tangents.run(system, grid, schedule, summarize, progress, chain=True)
    period, loose_period = (
        _periods.period(report[observable], axis, tolerance=allowed, window=window).values
        for allowed in (tolerance, 2 * tolerance)
    )
    exponent = ndimage.uniform_filter1d(report["lyapunov"].values, window)
    grows = exponent * window * schedule.steps > _GROWTH
    # Just after a doubling the branches part quickly.
    period = np.where((period == 0) & ~grows, loose_period, period)
    diverged = report["diverged_at"].values >= 0
    rises = np.diff(report[observable].values, append=np.nan)
    one_way = [~ndimage.maximum_filter1d(turned, window) for turned in (rises < 0, rises > 0)]
    # The passage from one cycle to another has no period either, and grows, but is short.
    lasting = ndimage.minimum_filter1d(period == 0, 2 * window + 1)
    lasting = ndimage.maximum_filter1d(lasting, 2 * window + 1)
    conditions = {
        "diverged": diverged,
        "settled": period == 1,
        "periodic": period > 1,
        "drifting": one_way[0] | one_way[1],
        "chaotic": grows & lasting,
    }
    regime = np.select(list(conditions.values()), list(conditions), "undetermined")
    dims = report["lyapunov"].dims
    return report.assign(
        regime=(dims, regime.astype(object)),
        period=(dims, np.where(diverged, 0, period)),
        lyapunov=(dims, np.where(diverged, np.nan, exponent)),
    )
