"""Lists of arrays as vectors, for pushing through derivatives."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ada.sweeps.layouts.interpreter import bind, interpret
from optax_ada.sweeps.tracing import is_inexact


def floats_of(tree: Any) -> tuple[list[jax.Array], Callable[[list[jax.Array]], Any]]:
    """The leaves that can take a tangent, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)

    def rebuild(floats: list[jax.Array]) -> Any:
        new = iter(floats)
        return jax.tree.unflatten(
            structure, [next(new) if is_inexact(leaf) else leaf for leaf in leaves]
        )

    return list(filter(is_inexact, leaves)), rebuild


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


def inner_product(left: list[jax.Array], right: list[jax.Array], dtype: Any) -> jax.Array:
    def term(a: jax.Array, b: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(a):
            return term(a.real, b.real) + term(a.imag, b.imag)
        return jnp.sum(a.astype(dtype) * b.astype(dtype))

    return sum(map(term, left, right), jnp.zeros((), dtype))


def finite_or_zero(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(array), array, 0)


def forward_differentiable(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Replaces the `custom_vjp` calls that are left in a gradient by their bodies."""
    calls = {"jit": "jaxpr", "custom_vjp_call": "call_jaxpr"}

    def inlined(argument: Any) -> Any:
        closed, result = jax.make_jaxpr(function, return_shape=True)(argument)
        leaves = jax.tree.leaves(argument)
        outputs = interpret(closed.jaxpr, closed.consts, leaves, lambda x: x, bind, calls)
        return jax.tree.unflatten(jax.tree.structure(result), outputs)

    return inlined
