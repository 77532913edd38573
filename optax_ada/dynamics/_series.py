"""Applies a method for rows of samples to a labelled array."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

_BLOCK_SAMPLES = 2**22


def checked(values: ArrayLike, dim: str) -> xr.DataArray:
    """A DataArray with `dim` last. The last axis of a plain array is taken to be `dim`."""
    if isinstance(values, xr.Dataset):
        raise TypeError(f"Pick one variable of the dataset: {', '.join(map(str, values))}.")
    if not isinstance(values, xr.DataArray):
        array = np.atleast_1d(np.asarray(values))
        values = xr.DataArray(array, dims=[*(f"dim_{i}" for i in range(array.ndim - 1)), dim])
    if dim not in values.dims:
        raise ValueError(f"There is no dimension {dim!r}, only {values.dims}.")
    if values.sizes[dim] < 4:
        raise ValueError(f"Need at least 4 samples along {dim!r}; got {values.sizes[dim]}.")
    return values.transpose(..., dim)


def stride(values: xr.DataArray, dim: str) -> int:
    """Steps from one sample to the next; 1 along any other dimension."""
    return int(values[dim][1] - values[dim][0]) if dim == "step" else 1


def by_rows(
    method: Callable[[np.ndarray], dict[str, np.ndarray]], values: xr.DataArray
) -> dict[str, np.ndarray]:
    """Calls `method` on blocks of rows, to bound its memory, and restores the leading axes."""
    rows = values.values.reshape(-1, values.shape[-1])
    height = max(1, _BLOCK_SAMPLES // rows.shape[1])
    with np.errstate(all="ignore"):
        blocks = [method(rows[top : top + height]) for top in range(0, len(rows), height)]
    return {
        name: np.concatenate([block[name] for block in blocks]).reshape(
            values.shape[:-1] + first.shape[1:]
        )
        for name, first in blocks[0].items()
    }


def block_means(rows: np.ndarray, blocks: int) -> np.ndarray:
    """Means, in double precision, of equal stretches at the end of the last axis."""
    length = rows.shape[-1] // blocks
    kept = rows[..., rows.shape[-1] - blocks * length :]
    # Over short stretches, `einsum` sums twice as fast as `mean`.
    return (
        np.einsum("...i->...", kept.reshape(*rows.shape[:-1], blocks, length), dtype=float) / length
    )


def rounding_step(dtype: np.dtype) -> float:
    """The type's relative precision, but at most float32's: a wider margin would hide motion."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    return min(float(jnp.finfo(dtype).eps), float(jnp.finfo(jnp.float32).eps))


def relative_tolerance(dtype: np.dtype) -> float:
    """How far apart two values of one cycle may be: 2e-12 in float64, and else 6e-6."""
    return rounding_step(dtype) ** 0.75
