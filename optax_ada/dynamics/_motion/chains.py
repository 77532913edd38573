"""What does a warm-started chain of short runs do, from one rate to the next?"""

import jax.numpy as jnp
import numpy as np
import xarray as xr

from optax_ada.dynamics._exponents.growth import CHAINED, LEAST_STEPS, GrowthProbe
from optax_ada.dynamics._motion import rules
from optax_ada.dynamics._motion.evidence import Evidence
from optax_ada.sweeps import System
from optax_ada.sweeps._shared import Grid, GridLike, Measured, measure, whole_number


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

    Each run counts as one sample: the midrange of `observable` over its steps. The rules of
    `diagnose` judge the samples around a run as they would the steps of one long run. This fails
    where the grid is so coarse that the samples drift by `tolerance` from one run to the next. A
    cycle whose period divides `steps` looks settled from run to run: `spread` shows it.

    Args:
        system: As for `sweeps.sweep`, and so are `grid`, `steps` and `progress`.
        observable: A scalar observable of the step.
        tolerance: How close two samples must be to count as equal. Where that shows no period,
            twice as much is allowed.
        window: The neighbouring runs on which each is judged; at least 16 are used. Growth is
            measured over twice as many.

    Returns:
        For each run: the sample, under the observable's name; its `period`, in runs; the
        observable's `spread` within the run; `lyapunov`, per step, around the run;
        `diverged_at`; and `regime`, as from `diagnose`. The exponent can be high by 1e-4.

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
    steps, window = whole_number("steps", steps, 1), whole_number("window", window, 2)
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be >= 0; got {tolerance}.")
    if observable in ("spread", "lyapunov", "regime", "period"):
        raise ValueError(f"diagnose_chain reports {observable!r} itself: rename the observable.")

    def summarize(runs: Measured) -> dict[str, np.ndarray]:
        if observable not in runs.observables:
            names = list(runs.observables)
            raise ValueError(f"observable must be one of {names}; got {observable!r}.")
        values = runs.observables[observable]
        return {
            observable: values.min(1) / 2 + values.max(1) / 2,
            "spread": np.ptp(values, axis=1),
            "lyapunov": np.mean(runs.evidence, 1, dtype=float),
        }

    report = measure(
        system,
        Grid(grid),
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
    samples, dims = report[observable].values, report["lyapunov"].dims
    # Each run lies in the middle of the second half of its samples, where a period is sought.
    half, count = max(window, LEAST_STEPS // 2), samples.shape[-1]
    ends = np.minimum(np.maximum(np.arange(count) + half // 2, half), count - 1)
    around = np.maximum(ends[:, None] + np.arange(-2 * half, 1), 0)
    nearby = samples[..., around].reshape(-1, 2 * half + 1).astype(float)
    centred = np.clip(np.arange(count)[:, None] + np.arange(-half, half), 0, count - 1)
    growth = report["lyapunov"].values[..., centred].reshape(-1, 2 * half)
    # The tangent's renewal adds a little growth, by which a neutral point would seem to repel.
    least_growth = (growth - CHAINED.renewal) * steps
    with np.errstate(invalid="ignore"):
        moves, sizes = np.diff(nearby)[..., None], abs(nearby)
    diverged = report["diverged_at"].values.ravel() >= 0
    precision = float(jnp.finfo(jnp.result_type(samples.dtype, float)).eps)
    evidence = Evidence(
        moves,
        sizes[:, -1],
        sizes[:, :half].max(1),
        diverged,
        precision,
        least_growth,
        False,
        tolerance,
    )
    places, periods = rules.judge(evidence)
    found = {
        "regime": rules.REGIMES[places],
        "period": periods,
        "lyapunov": np.where(diverged, np.nan, growth.mean(1)),
    }
    return report.assign({name: (dims, got.reshape(samples.shape)) for name, got in found.items()})
