"""Which rows a step uses. They follow from the seed and the step, so any step can be replayed."""

import functools
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Array = TypeVar("Array", jax.Array, np.ndarray)

_ROUNDS = 3


def batch_indices(size: int, batch_size: int, step: ArrayLike, seed: ArrayLike = 0) -> jax.Array:
    """The rows that a sweep uses at `step`, so that a run can be repeated by hand.

    Each epoch is a new shuffle of the `size` rows, less the last `size % batch_size`.

    Example:
        >>> from optax_ada import sweeps
        >>> epoch = [sweeps.batch_indices(6, 3, step).tolist() for step in range(2)]
        >>> sorted(epoch[0] + epoch[1])
        [0, 1, 2, 3, 4, 5]
    """
    if not 1 <= batch_size <= size:
        raise ValueError(f"batch_size must be from 1 to the {size} rows of data; got {batch_size}.")
    if isinstance(step, int) and isinstance(seed, int):
        # A loader calls this at each step, and JAX would dispatch dozens of tiny operations.
        (rows,) = host_indices(size, batch_size, range(step, step + 1), seed)
        return jax.device_put(rows.astype(np.int32))
    step, seed = jnp.asarray(step, jnp.uint32), jnp.asarray(seed).astype(jnp.uint32)
    return _rows(jnp, size, batch_size, step, seed).astype(jnp.int32)


def host_indices(size: int, batch_size: int, steps: range, seed: int) -> np.ndarray:
    """`batch_indices` in NumPy, with a row for each step."""
    step, seeds = np.array(steps, np.uint32)[:, None], np.array([seed]).astype(np.uint32)
    return _rows(np, size, batch_size, step, seeds)


def _rows(xp: ModuleType, size: int, batch_size: int, step: Array, seed: Array) -> Array:
    epoch, batch = xp.divmod(step, size // batch_size)
    rows = batch * batch_size + xp.arange(batch_size, dtype=xp.uint32)
    shuffle, noise = xp.asarray(_shuffle(size)), _mix(_mix(seed) + epoch)
    # A rotation and a fixed shuffle are both permutations, and cost far less than a sort.
    for _ in range(_ROUNDS):
        noise = _mix(noise)
        rows = shuffle[(rows + noise % size) % size]
    return rows


@functools.lru_cache(2)
def _shuffle(size: int) -> np.ndarray:
    rows = np.arange(size, dtype=np.uint32)
    # RandomState's stream is frozen across NumPy versions.
    np.random.RandomState(0).shuffle(rows)
    return rows


def _mix(x: Array) -> Array:
    """An integer hash, with the constants of MurmurHash3's finalizer."""
    x = x + np.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
