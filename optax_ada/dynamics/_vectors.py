"""Lists of arrays as vectors, for pushing through derivatives."""

import itertools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Tree = TypeVar("Tree")


def floats_of(tree: Tree) -> tuple[list[jax.Array], Callable[[list[jax.Array]], Tree]]:
    """The leaves that can take a tangent, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)

    def rebuild(floats: list[jax.Array]) -> Tree:
        new = iter(floats)
        return jax.tree.unflatten(
            structure, [next(new) if _is_inexact(leaf) else leaf for leaf in leaves]
        )

    return list(filter(_is_inexact, leaves)), rebuild


def random_like(
    arrays: list[jax.Array], seed: int, unit_over: list[bool] | None = None
) -> list[jax.Array]:
    """Fixed normal draws, which all runs share. Those that `unit_over` marks have length 1."""
    generator = np.random.RandomState(seed)
    draws = [
        generator.standard_normal(array.shape)
        + (1j * generator.standard_normal(array.shape) if jnp.iscomplexobj(array) else 0)
        for array in arrays
    ]
    marked = itertools.compress(draws, unit_over or [])
    length = np.sqrt(sum(np.sum(abs(draw) ** 2) for draw in marked)) or 1
    return [
        jnp.asarray(np.asarray(draw / length, array.dtype))
        for draw, array in zip(draws, arrays, strict=True)
    ]


def inner_product(left: list[jax.Array], right: list[jax.Array], dtype: DTypeLike) -> jax.Array:
    def term(a: jax.Array, b: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(a):
            return term(a.real, b.real) + term(a.imag, b.imag)
        return jnp.sum(a.astype(dtype) * b.astype(dtype))

    return sum(map(term, left, right), jnp.zeros((), dtype))


def finite_or_zero(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(array), array, 0)


def real_parts(array: jax.Array) -> list[jax.Array]:
    return [array.real, array.imag] if jnp.iscomplexobj(array) else [array]


def flattened(arrays: list[jax.Array], dtype: DTypeLike) -> jax.Array:
    """One real vector, in which a complex number takes two places."""
    return jnp.concatenate([part.ravel().astype(dtype) for x in arrays for part in real_parts(x)])


def dimension(arrays: list[jax.Array]) -> int:
    """The length of the `flattened` arrays."""
    return sum(array.size * (1 + jnp.iscomplexobj(array)) for array in arrays)


def _is_inexact(leaf: object) -> bool:
    # An Equinox model has functions among its leaves.
    is_number = isinstance(leaf, float | complex) or hasattr(leaf, "dtype")
    return is_number and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)
