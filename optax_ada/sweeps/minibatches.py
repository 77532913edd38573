"""A run's data. Its batch is a pure function of the step, so it has no data-loading state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_ada.sweeps.grid import whole_number
from optax_ada.sweeps.system import as_jax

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


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node[:1])))


def as_arrays(data: Any) -> Any:
    """Lists of numbers, and data frames, become arrays. Other containers stay."""

    def as_array(path: Any, leaf: Any) -> Any:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSUM":
            raise TypeError(
                f"data{jax.tree_util.keystr(path)} has dtype {array.dtype}, but must hold numbers "
                "of one type. Convert it with astype(float), or pass a dict of columns."
            )
        return array

    return jax.tree.map_with_path(as_array, data, is_leaf=_is_list_of_numbers)


def count_rows(data: Any) -> int:
    shapes = [leaf.shape for leaf in jax.tree.leaves(data)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"The arrays of data must have equally many rows; got shapes {shapes}.")
    return shapes[0][0]


def batches(data: Any, batch_size: int | None) -> Callable[[Any, Any], tuple[Any, ...]]:
    """Returns what follows `params` among the arguments of the loss, by step and seed."""
    if data is None:
        if batch_size is not None:
            raise ValueError("batch_size needs data to draw batches from.")
        return lambda t, seed: ()
    if batch_size is None:
        return lambda t, seed: (as_jax(data),)
    size = count_rows(data)
    batch_size = whole_number("batch_size", batch_size, 1, size)

    def batch_at(t: Any, seed: Any) -> tuple[Any, ...]:
        rows = batch_indices(size, batch_size, t, seed)
        return (jax.tree.map(lambda array: array[rows], as_jax(data)),)

    return batch_at
