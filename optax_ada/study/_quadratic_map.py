"""The paper's "error map", `x <- a - x - x^2`, where `a` is the learning rate."""

from typing import TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from optax_ada import sweeps

Array = TypeVar("Array", np.ndarray, jax.Array)


def error_map_step(x: Array, learning_rate: Array) -> Array:
    return learning_rate - x - x * x


def error_map(x0: float = 0.1) -> sweeps.System:
    """The map as a system over `learning_rate`. It doubles at 0 and 0.5, and escapes above 1.25.

    Example:
        >>> from optax_ada import study, sweeps
        >>> grid = {"learning_rate": [0.25]}
        >>> runs = sweeps.sweep(study.error_map(), grid, steps=102, transient=100, progress=False)
        >>> runs["x"].values.round(4)
        array([[-0.5,  0.5]], dtype=float32)
    """
    return sweeps.iterated_map(error_map_step, x0)


def fixed_points(learning_rate: ArrayLike) -> np.ndarray:
    """The map's lower and upper fixed points, `-1 -+ sqrt(1 + a)`, along a new first axis.

    Example:
        >>> from optax_ada import study
        >>> study.fixed_points(3)
        array([-3.,  1.])
    """
    rates = np.asarray(learning_rate, float)
    if not (rates >= -1).all():
        raise ValueError(f"The map has fixed points only for a >= -1; got {rates.min()}.")
    return -1 + np.multiply.outer([-1, 1], np.sqrt(1 + rates))


def multipliers(learning_rate: ArrayLike) -> np.ndarray:
    """The map's slope at each of `fixed_points`. A point attracts if this is between -1 and 1.

    Example:
        >>> from optax_ada import study
        >>> study.multipliers(0)
        array([ 3., -1.])
    """
    return -1 - 2 * fixed_points(learning_rate)
