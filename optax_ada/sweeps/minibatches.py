"""Shuffled epochs as a pure function of the step, so that a run has no data-loading state."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_ROUNDS = 3


def batch_indices(size: int, batch_size: int, step: ArrayLike, seed: ArrayLike = 0) -> jax.Array:
    """The rows that `training` uses at `step`, so that a run can be repeated by hand.

    Each epoch is a new shuffle of the `size` rows, less the last `size % batch_size`.

    Example:
        >>> from optax_ada import sweeps
        >>> epoch = [sweeps.batch_indices(6, 3, step).tolist() for step in range(2)]
        >>> sorted(epoch[0] + epoch[1])
        [0, 1, 2, 3, 4, 5]
    """
    if not 1 <= batch_size <= size:
        raise ValueError(f"batch_size must be from 1 to the {size} rows of data; got {batch_size}.")
    epoch, batch = jnp.divmod(jnp.asarray(step, jnp.uint32), size // batch_size)
    rows = batch * batch_size + jnp.arange(batch_size, dtype=jnp.uint32)
    # RandomState's stream is frozen across NumPy versions.
    shuffle = jnp.asarray(np.random.RandomState(0).permutation(size).astype(np.uint32))
    noise = _mix(_mix(jnp.asarray(seed).astype(jnp.uint32)) + epoch)
    # A rotation and a fixed shuffle are both permutations, and cost far less than a sort.
    for _ in range(_ROUNDS):
        noise = _mix(noise)
        rows = shuffle[(rows + noise % size) % size]
    return rows.astype(jnp.int32)


def _mix(x: jax.Array) -> jax.Array:
    """An integer hash, with the constants of MurmurHash3's finalizer."""
    x += np.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
