"""Arithmetic that stays finite and accurate in any floating-point type."""

from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike


def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_narrow(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32


def wide(dtype: DTypeLike) -> np.dtype:
    """The type to compute in: at least float32."""
    return np.dtype(jnp.float32 if is_narrow(dtype) else dtype)


def widest_real(tree: chex.ArrayTree) -> np.dtype:
    """float64 if any leaf is in double precision, else float32."""
    double = any(leaf.dtype in (jnp.float64, jnp.complex128) for leaf in jax.tree.leaves(tree))
    return np.dtype(jnp.float64 if double else jnp.float32)


def with_precision(dtype: DTypeLike, real: DTypeLike) -> np.dtype:
    """The type `real`, or its complex counterpart if `dtype` is complex."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.promote_types(wide(real), np.complex64)
    return np.dtype(real)


def zeros_sharded_like(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    # Under jit, zeros_like does not depend on its argument, so it lands on one device.
    return jnp.where(False, array, jnp.zeros((), array.dtype)).astype(dtype)


def squared_modulus(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def larger(x: ArrayLike, other: jax.Array) -> jax.Array:
    """The maximum, or NaN if `other` is. Unlike `jnp.maximum`'s, its derivative has no division."""
    return jnp.where(x > other, x, other)


def clip_to_squarable(grad: jax.Array, stored: DTypeLike) -> jax.Array:
    """Clips `grad` where its square would overflow the moments: at 9.2e18 in float32."""
    if jnp.iscomplexobj(grad):
        return lax.complex(*(clip_to_squarable(part, stored) for part in (grad.real, grad.imag)))
    exponent = min(jnp.finfo(stored).maxexp, jnp.finfo(grad.dtype).maxexp)
    limit = np.asarray(2.0 ** (exponent // 2 - 1), grad.dtype)
    return lax.clamp(-limit, grad, limit)


def expose_infinite(clipped: jax.Array, grad: jax.Array) -> jax.Array:
    """NaN where `grad` is infinite, which clipping would hide.

    Use the result once: XLA's CPU back end stores a shared binary operation in a temporary.
    """
    return clipped + (grad - grad)


class Decay(NamedTuple):
    """The factors of a moving average with decay `b`.

    float32 holds `1 - b` far more exactly than a `b` such as 0.999999. So a slow average (b above
    0.5) is `old + gain * (new - old)`, with `gain = 1 - b`. A fast one would lose digits in that
    form, and is `keep * old + gain * new`. For a traced `b`, `slow` (1 or 0) picks the form.
    """

    gain: float | jax.Array
    keep: float | jax.Array | None = None
    slow: float | jax.Array | None = None

    @classmethod
    def of(cls, decay: float | jax.Array) -> Self:
        if isinstance(decay, float):
            return cls(1 - decay) if decay > 0.5 else cls(1 - decay, decay, 0.0)
        slow = decay > 0.5
        return cls(1 - decay, jnp.where(slow, 1, decay), slow.astype(decay.dtype))

    def average(self, old: jax.Array, new: jax.Array) -> jax.Array:
        """One step of the moving average, in the type of `new`."""
        gain, keep, slow, old = jax.tree.map(lambda x: x.astype(new.dtype), (*self, old))
        if keep is None:
            return old + gain * (new - old)
        return keep * old + gain * (new - slow * old)
