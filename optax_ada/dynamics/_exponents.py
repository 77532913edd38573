"""How fast do nearby runs separate?"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from optax_ada.dynamics import _tangents
from optax_ada.sweeps.grid import Schedule
from optax_ada.sweeps.results import Arrays
from optax_ada.sweeps.system import System

LEAST_STEPS = 32
_BLOCKS = 16


def lyapunov(
    system: System,
    grid: Mapping[str, Any],
    *,
    steps: int,
    transient: int,
    warm_start: bool = False,
    progress: bool = True,
) -> xr.Dataset:
    """The largest Lyapunov exponent of each run, per step, from a propagated tangent.

    Its sign alone does not tell chaos: a run that leaves a saddle has a positive one, and a
    network's neutral directions hold a stable run's at 0. `diagnose` weighs it with the motion.
    The step must be differentiable in forward mode. Arguments are those of `sweeps.sweep`.

    Returns:
        `lyapunov`, over the steps after the transient; `lyapunov_error`, its standard error from
        16 stretches of them; and `diverged_at`. A run that diverged has NaN for both.

    Example:
        >>> from optax_ada import dynamics, sweeps
        >>> halving = sweeps.iterated_map(lambda x, k: k * x + 1, 0.0)
        >>> found = dynamics.lyapunov(halving, {"k": [0.5]}, steps=99, transient=0, progress=False)
        >>> print(f"{found['lyapunov'][0]:.4f}")
        -0.6931
    """
    schedule = window_schedule(steps, transient, warm_start)
    return _tangents.run(system, grid, schedule, estimate, progress, chain=False)


def window_schedule(steps: int, transient: int, warm_start: bool) -> Schedule:
    schedule = Schedule.checked(steps, transient, 1, warm_start)
    if len(schedule.recorded) < LEAST_STEPS:
        raise ValueError(
            f"steps must exceed transient by at least {LEAST_STEPS}; got {steps} and {transient}. "
            "For short runs along a warm start, use dynamics.diagnose_chain."
        )
    return schedule


def block_means(rows: np.ndarray, blocks: int) -> np.ndarray:
    """Means of equal stretches at the end of the last axis."""
    length = rows.shape[-1] // blocks
    kept = rows[..., rows.shape[-1] - blocks * length :]
    return kept.reshape(*rows.shape[:-1], blocks, length).mean(-1, dtype=float)


def estimate(records: Arrays) -> Arrays:
    growth, finite = records["_growth"], records["diverged_at"] < 0
    error = block_means(growth, _BLOCKS).std(1, ddof=1) / np.sqrt(_BLOCKS)
    return {
        "lyapunov": np.where(finite, growth.mean(1, dtype=float), np.nan),
        "lyapunov_error": np.where(finite, error, np.nan),
        "diverged_at": records["diverged_at"],
    }
