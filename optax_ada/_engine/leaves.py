"""The arrays of a state: their types, and their form as bytes."""

import functools
import math
from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.typing import ArrayLike

from optax_ada._engine.iteration import State

Leaves = list[jax.Array]

# A state may start as a Python int or a scalar, and take its type from the first steps.
_MOST_TYPE_CHANGES = 3


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def raw(leaf: ArrayLike) -> jax.Array:
    """A leaf as an array that NumPy can hold, which a PRNG key is not."""
    return jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf)


def inexact_leaves(tree: object) -> list[jax.Array]:
    leaves = map(raw, jax.tree.leaves(tree))
    return [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def all_finite(tree: object) -> jax.Array:
    flags = [jnp.isfinite(leaf).all() for leaf in inexact_leaves(tree)]
    return functools.reduce(jnp.logical_and, flags) if flags else jnp.asarray(True)


def nbytes(specs: chex.ArrayTree) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in jax.tree.leaves(specs))


def fitted(new: State, old: State) -> State:
    """A step's result, in types that can also hold the state that the step was given."""
    got, expected = jax.tree.structure(new), jax.tree.structure(old)
    if got != expected:  # type: ignore[operator]
        raise TypeError(f"step returned the state {got}; init gave {expected}.")

    def fit(new: jax.Array, old: jax.Array) -> jax.Array:
        if is_key(new):
            return new
        new, old = jnp.asarray(new), jnp.asarray(old)
        sizes = zip(old.shape[::-1], new.shape[::-1], strict=False)
        if old.ndim > new.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            raise TypeError(f"step turned an array of shape {old.shape} into one of {new.shape}.")
        return new.astype(old.dtype if _kind(new) < _kind(old) else new.dtype)

    return jax.tree.map(fit, new, old)


def cast(leaf: jax.Array, spec: ShapeDtypeStruct) -> jax.Array:
    return leaf if is_key(leaf) else jnp.broadcast_to(leaf, spec.shape).astype(spec.dtype)


def steady_types(
    specs: list[ShapeDtypeStruct], after: Callable[[list[ShapeDtypeStruct]], list[ShapeDtypeStruct]]
) -> list[ShapeDtypeStruct]:
    """Follows a state's types from step to step, until they stay as they are."""
    for _ in range(_MOST_TYPE_CHANGES):
        before, specs = specs, after(specs)
        if before == specs:
            return specs
    raise TypeError(f"step keeps changing the state's types: {before} to {specs}.")


def settled(state: State, advance: Callable[[State], State]) -> State:
    """An initial state in the shapes and types that `advance` gives it."""
    leaves, structure = jax.tree.flatten(state)

    def specs_of(tree: object) -> list[ShapeDtypeStruct]:
        return [ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]

    def after(specs: list[ShapeDtypeStruct]) -> list[ShapeDtypeStruct]:
        return specs_of(jax.eval_shape(advance, jax.tree.unflatten(structure, specs)))

    leaves = [leaf if is_key(leaf) else jnp.asarray(leaf) for leaf in leaves]
    return jax.tree.unflatten(structure, map(cast, leaves, steady_types(specs_of(leaves), after)))


def packed(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Joins arrays with a row for each lane into rows of bytes, which any file can hold."""
    rows = [np.ascontiguousarray(array).reshape(len(array), -1) for array in arrays]
    return np.concatenate([row.view(np.uint8) for row in rows], axis=1)


def unpacked(rows: np.ndarray, specs: Sequence[ShapeDtypeStruct]) -> list[np.ndarray]:
    """Undoes `packed`, into new arrays."""
    parts = np.split(rows, np.cumsum([nbytes(spec) for spec in specs[:-1]], dtype=int), axis=1)
    return [
        part.copy().view(spec.dtype).reshape(len(rows), *spec.shape)
        for part, spec in zip(parts, specs, strict=True)
    ]


def _kind(array: jax.Array) -> int:
    """0 for booleans, 1 for integers, 2 for real and 3 for complex numbers."""
    kinds = jnp.number, jnp.inexact, jnp.complexfloating
    return sum(bool(jnp.issubdtype(array.dtype, kind)) for kind in kinds)
