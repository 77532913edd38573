"""Rounding to fewer bits, in ways that the compiler cannot skip."""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Fractions of 2**32. Multiples of an irrational number fill [0, 1) more evenly than random draws.
_GOLDEN_RATIO = 0x9E3779B9
_PLASTIC_RATIO = 0xC13FA9A9
_ROOT_TWO = 0x6A09E667

EXPONENT_BITS = np.uint32(0x7F800000)

Noise: TypeAlias = Callable[[tuple[int, ...], jax.Array, int], jax.Array]


def bits_of(x: jax.Array) -> jax.Array:
    """The bit pattern of `x` as a float32."""
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)


def float_of(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def inverse_power(bits: jax.Array) -> jax.Array:
    """1 over the power of two that has these bits, with no division."""
    return float_of(np.uint32(254 << 23) - bits)


def round_to_nearest(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The nearest value of a 16-bit `dtype`, as float32. XLA may drop a cast down and up."""
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=info.nmant)
    if dtype == jnp.bfloat16:
        return rounded
    spacing = float(info.smallest_subnormal)
    return jnp.where(abs(x) < float(info.tiny), jnp.round(x / spacing) * spacing, rounded)


def even_noise(shape: tuple[int, ...], count: jax.Array, stream: int) -> jax.Array:
    """Uniform uint32 noise for stochastic rounding. Use its high bits.

    It follows from the step count, the element's index and `stream`, so there is no key and a
    resumed run repeats bitwise. Its values are spread evenly over the steps, so a slow average
    hardly drifts.
    """
    phase = count.astype(jnp.uint32) * np.uint32(_GOLDEN_RATIO)
    phase += np.uint32(stream * _ROOT_TWO % 2**32)
    for axis in range(len(shape)):
        size = math.prod(shape[axis + 1 :])
        stride: jax.Array | np.uint32
        if jax.export.is_symbolic_dim(size):
            stride = jnp.asarray(size, jnp.uint32) * np.uint32(_PLASTIC_RATIO)
        else:
            stride = np.uint32(size * _PLASTIC_RATIO % 2**32)
        phase += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return phase


def fresh_noise(shape: tuple[int, ...], count: jax.Array, stream: int) -> jax.Array:
    """Like `even_noise`, but independent from step to step.

    A fast average falls into step with even noise, which biases it by a tenth of its last bit.
    """
    mixed = even_noise((), count, stream)
    # Scramble the count as MurmurHash3's finalizer does.
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        mixed = (mixed ^ mixed >> shift) * np.uint32(factor)
    return even_noise(shape, count, 0) + mixed


def store(
    moment: jax.Array, dtype: np.dtype, noise: Noise, count: jax.Array, stream: int
) -> jax.Array:
    """Casts a moment to its stored type; to bfloat16, up or down so as to be right on average.

    Rounding to the nearest bfloat16 would undo each decay of under 0.2%.
    """
    if dtype != jnp.bfloat16:
        return moment.astype(dtype)
    return written_first(
        _round_with_noise(moment.astype(jnp.float32), noise(moment.shape, count, stream))
    )


def written_first(state: jax.Array) -> jax.Array:
    """Makes the readers of a new piece of state load it from memory.

    XLA's CPU back end would recompute it for each reader, from a full-size copy of the old state.
    On a GPU the barrier would only split one kernel into several.
    """
    return lax.platform_dependent(state, cpu=lax.optimization_barrier, default=lambda x: x)


def computed_once(x: jax.Array) -> jax.Array:
    """`written_first` for an array that is no part of the state, and so gets a temporary.

    JAX 0.10 ignores the barrier there, but never repeats a division: here by a 1 in disguise.
    """
    one = np.ones((), x.dtype)
    return lax.platform_dependent(x, cpu=lambda x: x / lax.clamp(one, x, one), default=lambda x: x)


@jax.custom_jvp
def _round_with_noise(x: jax.Array, noise: jax.Array) -> jax.Array:
    bits = (bits_of(x) + (noise >> 16)) >> 16
    rounded = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
    # Adding noise to a GPU's NaN would overflow into zero. Keep this select last: JAX 0.10
    # recomputes a bitcast in spite of `written_first`, but not a select.
    return jnp.where(jnp.isnan(x), jnp.nan, rounded)


_round_with_noise.defjvp(lambda x, dx: (_round_with_noise(*x), dx[0].astype(jnp.bfloat16)))
