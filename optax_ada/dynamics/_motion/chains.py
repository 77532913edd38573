"""What does a warm-started chain of short runs do, from one rate to the next?"""

import numpy as np
import xarray as xr
from scipy import ndimage

from optax_ada.dynamics._exponents.growth import CHAINED, Growth, GrowthProbe
from optax_ada.dynamics._motion import periods
from optax_ada.sweeps import (
    Grid,
    GridLike,
    Measured,
    System,
    checked_span,
    measure,
    whole_number,
)

# The least growth of a perturbation, in e-folds over a window, that counts as chaos.
_GROWTH = 2.0


def diagnose_chain(
    system: System,
    grid: GridLike,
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
    axis, window = asked.dims[-1], whole_number("window", window, 2, asked.shape[-1])
    steps, _ = checked_span(steps, 0)
    if observable in ("spread", "lyapunov", "regime", "period"):
        raise ValueError(f"diagnose_chain reports {observable!r} itself: rename the observable.")

    def summarize(runs: Measured[Growth]) -> dict[str, np.ndarray]:
        if observable not in runs.observables:
            names = list(runs.observables)
            raise ValueError(f"observable must be one of {names}; got {observable!r}.")
        values = runs.observables[observable]
        return {
            observable: values.min(1) / 2 + values.max(1) / 2,
            "spread": np.ptp(values, axis=1),
            "lyapunov": np.mean(runs.evidence.growth, 1, dtype=float),
        }

    report = measure(
        system,
        grid,
        GrowthProbe(),
        CHAINED,
        summarize,
        purpose="diagnose_chain",
        steps=steps,
        transient=0,
        warm_start=True,
        added=("regime", "period"),
        progress=progress,
    )
    period, loose_period = (
        periods.period(report[observable], axis, tolerance=allowed, window=window).values
        for allowed in (tolerance, 2 * tolerance)
    )
    # Unlike a running sum, this keeps one run's NaN out of the windows that do not hold it.
    exponent = ndimage.correlate1d(report["lyapunov"].values, np.full(window, 1 / window))
    grows = exponent * window * steps > _GROWTH
    # Just after a doubling the branches part quickly, so allow the samples to differ more.
    period = np.where((period == 0) & ~grows, loose_period, period)
    diverged = report["diverged_at"].values >= 0
    rises = np.diff(report[observable].values, append=np.nan)
    one_way = [~ndimage.maximum_filter1d(turned, window) for turned in (rises < 0, rises > 0)]
    # The passage from one cycle to another also has no period and a growing tangent. Only
    # a stretch longer than two windows counts as chaos.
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
