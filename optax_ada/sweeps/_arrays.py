"""Takes the arrays that users give, from memory or from disk, with no silent change of a value."""

import mmap
from collections.abc import Iterator
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

from optax_ada import _engine
from optax_ada._constants import frozen

Tree = TypeVar("Tree")

# The pages of a larger memmap are given back after each read, or the process would grow by them.
_MOST_MAPPED_BYTES = 2**27
_MAPPED_ROWS_AT_ONCE = 64


def snapshot(tree: Tree) -> Tree:
    """Copies the arrays in host memory, which the caller could later change, or in a mesh."""

    def own(leaf: object) -> object:
        is_in_memory = isinstance(leaf, np.ndarray) and not is_on_disk(leaf)
        return frozen(np.asarray(leaf)) if is_in_memory else _engine.off_mesh(leaf)

    return jax.tree.map(own, tree)


def as_jax(tree: Tree, name: str = "An array") -> Tree:
    """Arrays in the current precision, for use inside a trace."""

    def converted(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
        if isinstance(leaf, np.ndarray) or is_on_disk(leaf):
            # NumPy converts it, since JAX would reuse a 32-bit conversion in 64-bit mode.
            leaf = narrowed(
                np.asarray(leaf), spec_of(leaf).dtype, name + jax.tree_util.keystr(path)
            )
        return jnp.asarray(leaf)

    return jax.tree.map_with_path(converted, tree)


def narrowed(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """`array` in the type that JAX computes in. A value that does not fit is an error."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    if dtype.itemsize < array.itemsize:
        lost = np.isinf(result) & ~np.isinf(array) if dtype.kind in "fc" else result != array
        if lost.any():
            raise ValueError(
                f"{name} holds {array[lost][0]}, which {dtype} cannot. Shift or scale the values, "
                "or run the sweep inside `with jax.enable_x64():`."
            )
    return result


def as_arrays(data: object, name: str = "data") -> chex.ArrayTree:
    """Lists of numbers, tensors and data frames become arrays. Other containers stay."""

    def as_array(path: jax.tree_util.KeyPath, leaf: Any) -> chex.Array:
        where = name + jax.tree_util.keystr(path)
        if not (np.isscalar(leaf) or isinstance(leaf, list | range) or hasattr(leaf, "__array__")):
            raise TypeError(
                f"{where} is a {type(leaf).__name__}, and must be an array. Each run replays the "
                "batches, which an iterator cannot do. For a data set, pass a function of the "
                "step: data=lambda step: np.stack([dataset[i] for i in "
                "sweeps.batch_indices(len(dataset), 32, step).tolist()])."
            )
        if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
            raise ValueError(
                f"{where} has masked values. Fill them, and pass the mask as data too."
            )
        array = leaf if isinstance(leaf, jax.Array) or is_on_disk(leaf) else np.asarray(leaf)
        if not isinstance(array, jax.Array) and array.dtype.kind in "OSUMmT":
            raise TypeError(
                f"{where} has dtype {array.dtype}, but must hold numbers of one type. Convert it "
                "with astype(float), or pass a dict of columns."
            )
        return array

    return jax.tree.map_with_path(as_array, data, is_leaf=_is_leaf)


def _is_leaf(node: object) -> bool:
    """A list of numbers is one array. JAX would warn of an iterator that it took as a leaf."""
    if isinstance(node, list):
        return all(map(np.isscalar, jax.tree.leaves(node[:1])))
    return isinstance(node, Iterator)


def is_on_disk(array: object) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(array).__mro__}
    return isinstance(array, np.memmap) or bool(packages & {"h5py", "zarr"})


def any_on_disk(data: chex.ArrayTree) -> bool:
    return any(map(is_on_disk, jax.tree.leaves(data)))


def count_rows(data: chex.ArrayTree) -> int:
    shapes = [leaf.shape for leaf in jax.tree.leaves(data)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"The arrays of data must have equally many rows; got shapes {shapes}.")
    return shapes[0][0]


def read_rows(array: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """`out[...] = array[rows]` on the host, for any array that `as_arrays` gives."""
    if not rows.size:
        return
    if mapping := _large_mapping(array):
        rows, out = rows.ravel(), out.reshape(rows.size, *array.shape[1:], copy=False)
        for start in range(0, len(rows), _MAPPED_ROWS_AT_ONCE):
            some = slice(start, start + _MAPPED_ROWS_AT_ONCE)
            read_rows(np.asarray(array), rows[some], out[some])
            mapping.madvise(mmap.MADV_DONTNEED)
    elif is_on_disk(array) and not isinstance(array, np.memmap):
        # h5py reads each row only once, and in order.
        wanted, places = np.unique(rows, return_inverse=True)
        is_range = wanted[-1] - wanted[0] + 1 == len(wanted)
        found = array[slice(int(wanted[0]), int(wanted[-1]) + 1) if is_range else wanted]
        read_rows(found, places, out)
    elif isinstance(array, np.ndarray) and array.flags.c_contiguous and array.dtype == out.dtype:
        # Only in this mode does NumPy write straight into `out`.
        array.take(rows, 0, out, "clip")
    else:
        out[...] = narrowed(np.asarray(array)[rows], out.dtype, "data")


def _large_mapping(array: Any) -> mmap.mmap | None:
    # In mode "c" the pages hold the user's changes. Windows cannot be asked for them back.
    if not (isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED")):
        return None
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) and len(array) > _MOST_MAPPED_BYTES else None


def spec_of(array: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    return jax.ShapeDtypeStruct(array.shape, dtype)


def batch_spec(data: chex.ArrayTree, rows: int) -> chex.ArrayTree:
    return jax.tree.map(lambda array: spec_of(array).update(shape=(rows, *array.shape[1:])), data)
