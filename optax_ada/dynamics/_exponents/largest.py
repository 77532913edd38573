"""How fast do nearby runs separate?"""

import warnings

import numpy as np
import xarray as xr

from optax_ada.dynamics import _series
from optax_ada.dynamics._exponents.growth import GrowthProbe, Window
from optax_ada.sweeps import System
from optax_ada.sweeps._shared import Folder, Grid, GridLike, Measured, measure

_STRETCHES = 16


def lyapunov(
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
    """The largest Lyapunov exponent of each run, per step, from a propagated tangent.

    Its sign alone does not tell chaos: a run that leaves a saddle has a positive one, and a
    network's neutral directions hold a stable run's at 0. `diagnose` weighs it with the motion.
    The tangent follows the values that the step computes, whatever `stop_gradient` or a custom
    derivative declares. Arguments are those of `sweeps.sweep`.

    Returns:
        `lyapunov`, over the steps after the transient; `lyapunov_error`, its standard error from
        16 stretches of them; and `diverged_at`. A run that diverged has NaN for both. So has
        one whose step has no finite derivative, with a warning.

    Example:
        >>> from optax_ada import dynamics, sweeps
        >>> halving = sweeps.iterated_map(lambda x, k: k * x + 1, 0.0)
        >>> found = dynamics.lyapunov(halving, {"k": [0.5]}, steps=99, transient=0, progress=False)
        >>> print(f"{found['lyapunov'][0]:.4f}")
        -0.6931
    """
    window = Window.checked(steps, transient, warm_start)
    report = measure(
        system,
        Grid(grid),
        GrowthProbe(),
        window.seeding,
        summarize,
        purpose="lyapunov",
        steps=window.steps,
        transient=window.transient,
        lead_in=window.lead_in,
        warm_start=warm_start,
        resume_dir=resume_dir,
        trust_resume_dir=trust_resume_dir,
        progress=progress,
    )
    explain_missing(report["lyapunov"], report["diverged_at"])
    return report


def summarize(runs: Measured) -> dict[str, np.ndarray]:
    exponent, error = estimate(runs.evidence, runs.diverged_at >= 0)
    return {"lyapunov": exponent, "lyapunov_error": error}


def estimate(growth: np.ndarray, diverged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Exponents and their standard errors. `growth` has the runs first and the steps last."""
    exponent = growth.mean(-1, dtype=float)
    error = _series.block_means(growth, _STRETCHES).std(-1, ddof=1) / np.sqrt(_STRETCHES)
    exponent[diverged] = error[diverged] = np.nan
    return exponent, error


def explain_missing(exponent: xr.DataArray, diverged_at: xr.DataArray) -> None:
    if count := int((exponent.isnull() & (diverged_at < 0)).sum()):
        warnings.warn(
            f"The exponent is NaN for {count} of {diverged_at.size} runs, because the derivative "
            "of the step is not finite there. A `jnp.where` around a NaN or an infinity can do "
            "that: guard the argument too, and not only the result.",
            RuntimeWarning,
            stacklevel=3,
        )
