"""The paper's procedure: one network carried through rising rates, and how it is drawn."""

import jax
import numpy as np
import xarray as xr

from optax_ada import sweeps
from optax_ada.study._quadratic_map import error_map_step
from optax_ada.study._systems import reconstructed
from optax_ada.sweeps._shared import whole_number

_RATE_SPACING = 1e-7


def paper_rates(count: int = 40_000) -> np.ndarray:
    """The paper's learning rates: the first `count` multiples of 1e-7.

    Example:
        >>> from optax_ada import study
        >>> study.paper_rates(2)
        array([1.e-07, 2.e-07])
    """
    return np.arange(1, whole_number("count", count, 1) + 1) * _RATE_SPACING


def paper_sweep(
    epochs: int = 10, count: int = 40_000, *, b2: float = 0.999, progress: bool = True
) -> xr.Dataset:
    """The paper's experiment in float64: `reconstructed`, warm-started along `paper_rates(count)`.

    Returns:
        The sweep, of `epochs - 1` steps for each rate, with the paper's display transform: `x0` is
        the midrange of `output_weight` in each run, and `orbit` holds the points that the paper
        draws, `3 * (epochs - 1)` iterates of the error map from `x0`.

    Example:
        >>> from optax_ada import study
        >>> print(f"{study.paper_sweep(10, 100, progress=False)['x0'][-1]:.9f}")
        0.097929690
    """
    steps = whole_number("epochs", epochs, 2) - 1
    rates = paper_rates(count)
    with jax.enable_x64():
        runs = sweeps.sweep(
            reconstructed(),
            {"b2": [b2], "learning_rate": rates},
            steps=steps,
            warm_start=True,
            progress=progress,
        ).squeeze("b2")
    x0 = (runs["output_weight"].min("step") + runs["output_weight"].max("step")) / 2
    orbit = [x0.values]
    for _ in range(3 * steps):
        orbit.append(error_map_step(orbit[-1], rates))
    return runs.assign(x0=x0, orbit=(("learning_rate", "iterate"), np.stack(orbit[1:], 1)))
