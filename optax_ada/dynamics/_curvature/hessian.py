"""The Hessian of a loss, as a function that multiplies vectors by it."""

import sys
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ada import _jaxpr
from optax_ada.dynamics._vectors import inner_product

Vector: TypeAlias = list[jax.Array]
"""One array for each leaf of the weights."""
Operator: TypeAlias = Callable[[Vector], Vector]
Loss: TypeAlias = Callable[[optax.Params], jax.Array]


def as_weights(params: optax.Params) -> optax.Params:
    """`params` with every leaf a floating-point JAX array."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(params, nnx.Module):
        raise TypeError(
            "params is an NNX model, and must be its weights. Use `graph, params, rest = "
            "nnx.split(model, nnx.Param, ...)`, and `nnx.merge(graph, params, rest)` in loss_fn."
        )

    def as_float(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        dtype = getattr(leaf, "dtype", None)
        if not (
            isinstance(leaf, int | float | complex) or jnp.issubdtype(dtype or str, jnp.number)
        ):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is {dtype or type(leaf).__name__}, which has "
                "no gradient. Keep it out of params with nnx.split or equinox.partition."
            )
        return jnp.asarray(leaf, jnp.result_type(leaf, 1.0))

    weights = jax.tree.map_with_path(as_float, params)
    if not optax.tree.size(weights):
        raise ValueError("params holds no numbers.")
    return weights


def widened(array: jax.Array) -> jax.Array:
    """A floating-point array in at least 32 bits."""
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def real_type(vector: Vector) -> np.dtype:
    """The type of lengths and eigenvalues."""
    return jnp.finfo(jnp.result_type(jnp.float32, *vector)).dtype


def peak(vector: Vector) -> jax.Array:
    """The size of the largest entry, or 1 if all are 0."""
    largest = jnp.stack([jnp.max(abs(leaf), initial=0) for leaf in vector]).max()
    return jnp.where(largest > 0, largest, 1)


def normalized(vector: Vector) -> tuple[Vector, jax.Array]:
    """The direction, and the length. Scaling first keeps the squares from leaving the range."""
    scale = peak(vector)
    shrunk = [leaf / scale for leaf in vector]
    length = jnp.sqrt(inner_product(shrunk, shrunk, real_type(vector)))
    divisor = jnp.where(length > 0, length * scale, 1)
    return [(leaf / divisor).astype(leaf.dtype) for leaf in vector], length * scale


def preconditioner_roots(preconditioner: optax.Params | None, params: optax.Params) -> Vector:
    """The square root of the factor for each leaf of `params`."""
    try:
        factors = jax.tree.broadcast(1.0 if preconditioner is None else preconditioner, params)
        return [
            jnp.broadcast_to(jnp.sqrt(jnp.asarray(factor, real_type([leaf]))), leaf.shape)
            for factor, leaf in zip(*map(jax.tree.leaves, (factors, params)), strict=True)
        ]
    except ValueError as error:
        raise ValueError(f"preconditioner must be a tree like params: {error}") from error


def hessian(loss_fn: Loss, params: optax.Params) -> Operator:
    """Multiplies by the Hessian at `params`. Vectors have the `widened` types of the weights."""
    weights, structure = jax.tree.flatten(params)
    gradient = jax.grad(lambda leaves: loss_fn(jax.tree.unflatten(structure, leaves)))
    derivative = _derivative(gradient, weights)

    def product(vector: Vector) -> Vector:
        # With its largest entry at 1, the vector does not underflow in float16.
        scale = peak(vector) if any(leaf.dtype == jnp.float16 for leaf in weights) else 1
        image = derivative(
            [(v / scale).astype(w.dtype) for v, w in zip(vector, weights, strict=True)]
        )
        return [(scale * i.conj()).astype(v.dtype) for i, v in zip(image, vector, strict=True)]

    return product


def scaled(operator: Operator, roots: Vector) -> Operator:
    """`R A R` for the diagonal `R` of `roots`. It is symmetric, with the eigenvalues of `R R A`."""
    return lambda vector: jax.tree.map(
        jnp.multiply, roots, operator(jax.tree.map(jnp.multiply, roots, vector))
    )


def scattered_like(weights: Vector, seed: int | jax.Array = 0) -> Vector:
    """Fixed pseudo-random numbers in (-1, 1), sharded as the weights are.

    They are a hash of each index, which compiles much faster than one random draw for each leaf.
    """

    def draws(shape: tuple[int, ...], stream: int) -> jax.Array:
        bits = jnp.arange(np.prod(shape, dtype=int), dtype=jnp.uint32).reshape(shape)
        for salt in (jnp.asarray(seed, jnp.uint32), np.uint32(stream), np.uint32(0)):
            bits = (bits + salt + np.uint32(0x9E3779B9)) * np.uint32(0x85EBCA6B)
            bits ^= bits >> 15
        return ((bits >> 9).astype(jnp.float32) + 0.5) / 2**22 - 1

    return [
        jnp.zeros_like(widened(leaf))
        + draws(leaf.shape, 2 * index)
        + (1j * draws(leaf.shape, 2 * index + 1) if jnp.iscomplexobj(leaf) else 0)
        for index, leaf in enumerate(weights)
    ]


def _derivative(gradient: Operator, weights: Vector) -> Operator:
    """Differentiates in reverse, as `grad(grad)` does, since a `custom_vjp` allows no other way."""
    try:
        pull_back = jax.vjp(gradient, weights)[1]
        jax.eval_shape(pull_back, weights)
    except ValueError:
        # A while loop in a custom derivative can only be differentiated forwards.
        plain = _jaxpr.rewritten(gradient, lambda *_: None, _jaxpr.CALLS | {"custom_vjp_call"})
        return jax.linearize(plain, weights)[1]
    return lambda vector: pull_back(vector)[0]
