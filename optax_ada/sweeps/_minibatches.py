"""A run's data. Its batch is a pure function of the step, so it has no data-loading state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_ada.sweeps._counts import whole_number
from optax_ada.sweeps._system import as_jax

_ROUNDS = 3
# A shorter list, such as [inputs, targets], is taken as separate arrays if it cannot fill a batch.
_FEWEST_EXAMPLES = 4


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


def _is_list_of_numbers(node: object) -> bool:
    return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node[:1])))


def as_arrays(data: object) -> chex.ArrayTree:
    """Lists of numbers, and data frames, become arrays. Other containers stay."""

    def as_array(path: jax.tree_util.KeyPath, leaf: ArrayLike) -> chex.Array:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSUM":
            raise TypeError(
                f"data{jax.tree_util.keystr(path)} has dtype {array.dtype}, but must hold numbers "
                "of one type. Convert it with astype(float), or pass a dict of columns."
            )
        return array

    return jax.tree.map_with_path(as_array, data, is_leaf=_is_list_of_numbers)


def count_rows(data: chex.ArrayTree) -> int:
    shapes = [leaf.shape for leaf in jax.tree.leaves(data)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"The arrays of data must have equally many rows; got shapes {shapes}.")
    return shapes[0][0]


def checked_batch_size(data: chex.ArrayTree | None, batch_size: object) -> int | None:
    if batch_size is None:
        return None
    if data is None:
        raise ValueError("batch_size needs data to draw batches from.")
    size = whole_number("batch_size", batch_size, 1)
    lists = jax.tree.leaves_with_path(data, is_leaf=lambda node: isinstance(node, list))
    for path, node in lists:
        if isinstance(node, list) and len(node) >= min(size, _FEWEST_EXAMPLES) and _are_alike(node):
            raise ValueError(
                f"data{jax.tree_util.keystr(path)} is a list of {len(node)} items of one shape, "
                "which could be examples or separate arrays. Stack examples into arrays with one "
                "in each row (np.stack), and put separate arrays in a tuple."
            )
    return whole_number("batch_size", size, 1, count_rows(data))


def _are_alike(items: list[chex.ArrayTree]) -> bool:
    return (
        len(items) > 1
        and len({tuple(leaf.shape for leaf in jax.tree.leaves(item)) for item in items}) == 1
    )


def batch_at(
    data: chex.ArrayTree | None, batch_size: int | None, t: ArrayLike, seed: ArrayLike
) -> tuple[chex.ArrayTree, ...]:
    """What follows `params` among the arguments of the loss."""
    if data is None:
        return ()
    if batch_size is None:
        return (as_jax(data),)
    rows = batch_indices(count_rows(data), batch_size, t, seed)
    return (jax.tree.map(lambda array: array[rows], as_jax(data)),)
