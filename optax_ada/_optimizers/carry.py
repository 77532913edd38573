"""Moves one 16-bit weight, and keeps what rounding drops: its carry.

A stored carry has the amount in its high bits. Its low seven bits hold the history of
`arrival.py`, and whether the last update was rounded up. It is a float32, or beside packed moments
an int16, which counts 256ths of the weight's spacing (the distance to its next value).
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ada._optimizers import arrival
from optax_ada._optimizers.rounding import (
    EXPONENT_BITS,
    bits_of,
    even_noise,
    float_of,
    inverse_power,
    round_to_nearest,
    widened_exactly,
    written_first,
)

_ROUNDED_UP = np.uint32(1 << arrival.BITS)
_LOW_WIDTH = arrival.BITS + 1
_LOW_BITS = np.uint32(2**_LOW_WIDTH - 1)
_PARTS = 256
_NOISE_STREAM = 2


@functools.partial(jax.jit, static_argnames="dtype")
def settle(
    update: jax.Array,
    recomputed: jax.Array,
    stored: jax.Array,
    weight: jax.Array,
    count: jax.Array,
    *,
    dtype: np.dtype,
) -> tuple[jax.Array, jax.Array]:
    """Returns the update to send, and the new stored carry with the history for `arrival`.

    The weight goes to one of the two values around `weight + update`, and the carry picks which.
    What is sent reads that choice from the new carry, so that XLA's CPU back end can overwrite the
    carry and then the weight with no copy of either.

    Args:
        update: The exact update.
        recomputed: The same values. Computed apart, they save XLA a full-size temporary.
        stored: The old stored carry.
        weight: The weight before the update.
        count: The number of this update, from 1.
        dtype: The type of the update to send.
    """
    update, weight = lax.stop_gradient((update.astype(jnp.float32), weight))
    grid = np.dtype(weight.dtype)
    start = _finite(weight)

    amount, history = _load(lax.stop_gradient(stored), start, grid)
    below, spacing = _neighbours(start + update, grid)
    wanted = update + amount
    up = wanted - (below - start) > 0.5 * spacing
    move = round_to_nearest(jnp.where(up, below + spacing, below) - start, dtype)
    end = round_to_nearest(start + move, grid)
    low = jnp.where(up, _ROUNDED_UP, np.uint32(0))
    low |= arrival.recorded(history, start, end, grid, count)
    stored = written_first(_save(wanted - (end - start), low, end, grid, stored.dtype, count))

    probe = arrival.probe(count)
    up = _low_bits(stored) & _ROUNDED_UP != 0
    sent = _rounded_update(recomputed.astype(jnp.float32), start, up, probe, grid, dtype)
    return round_to_nearest(sent, dtype).astype(dtype), stored


@functools.partial(jax.jit, static_argnames="dtype")
def settle_unwatched(
    update: jax.Array, stored: jax.Array, weight: jax.Array, count: jax.Array, *, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """`settle` for an update that is sure to arrive, and that cannot be computed twice.

    XLA stores each sum that two loops share, so this has only one: the update plus the carry.
    """
    grid = np.dtype(weight.dtype)
    start = _finite(lax.stop_gradient(weight))
    wanted = update.astype(jnp.float32) + _load(lax.stop_gradient(stored), start, grid)[0]
    # A whole number of the weight's steps lands on one value, however the compiler fuses the sum.
    move = round_to_nearest(round_to_nearest(start + wanted, grid) - start, dtype)
    end = round_to_nearest(start + move, grid)
    left = lax.stop_gradient(wanted - (end - start))
    return move.astype(dtype), _save(
        left, np.uint32(0), lax.stop_gradient(end), grid, stored.dtype, count
    )


def _finite(weight: jax.Array) -> jax.Array:
    """The weight as float32. An infinite one must stay so, and inf - inf would make it NaN."""
    largest = np.float32(jnp.finfo(weight.dtype).max)
    return lax.clamp(-largest, widened_exactly(weight), largest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _rounded_update(
    update: jax.Array,
    start: jax.Array,
    up: jax.Array,
    probe: jax.Array,
    grid: np.dtype,
    dtype: np.dtype,
) -> jax.Array:
    below, spacing = _neighbours(start + update, grid)
    target = jnp.where(up, below + spacing, below)
    move = target - start
    # The most that can be added to the move, with either sign, so that it still rounds to target.
    # It leaves room for the sum's own rounding to `dtype`.
    slack = (0.5 - 2**-9) * _spacing(target * (1 - 2**-12), grid) - abs(move) * 2**-7
    if dtype == jnp.float16:
        slack -= float(jnp.finfo(dtype).smallest_subnormal)
    return move + jnp.where((slack > 0) & (update != 0), probe * slack, 0)


_rounded_update.defjvp(lambda grid, dtype, x, dx: (_rounded_update(*x, grid, dtype), dx[0]))


def _spacing(x: jax.Array, grid: np.dtype) -> jax.Array:
    """The distance between the values of type `grid` around `x`."""
    info = jnp.finfo(grid)
    # The floor keeps a part of the spacing, and its inverse, within float32's normal range.
    floor = np.float32(max(float(info.tiny), 2.0**-100)).view(np.uint32)
    return float_of(jnp.maximum(bits_of(x) & EXPONENT_BITS, floor) - np.uint32(info.nmant << 23))


def _neighbours(x: jax.Array, grid: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The last value of type `grid` that is not above `x`, and the distance to the next."""
    spacing = _spacing(x, grid)
    return jnp.floor(x * inverse_power(bits_of(spacing))) * spacing, spacing


def _low_bits(stored: jax.Array) -> jax.Array:
    bits = stored.astype(jnp.uint32) if stored.dtype == jnp.int16 else bits_of(stored)
    return bits & _LOW_BITS


def _load(stored: jax.Array, weight: jax.Array, grid: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The amount and the low bits."""
    if stored.dtype != jnp.int16:
        return float_of(bits_of(stored) & ~_LOW_BITS), _low_bits(stored)
    parts = (stored.astype(jnp.int32) >> _LOW_WIDTH).astype(jnp.float32)
    return parts * (_spacing(weight, grid) / _PARTS), _low_bits(stored)


def _save(
    amount: jax.Array,
    low: jax.Array | np.uint32,
    weight: jax.Array,
    grid: np.dtype,
    dtype: np.dtype,
    count: jax.Array,
) -> jax.Array:
    # Each form ends in an operation on two arrays, which JAX 0.10 does not recompute for readers.
    if dtype != jnp.int16:
        bits = (bits_of(amount) + np.uint32(2**_LOW_WIDTH // 2)) & ~_LOW_BITS | low
        return jnp.where(jnp.isfinite(amount), float_of(bits), 0)
    # In 65,536ths of a part, so that adding 16 bits of noise rounds stochastically.
    fine = amount * inverse_power(bits_of(_spacing(weight, grid))) * (_PARTS * 2**16)
    limit = np.float32((_PARTS - 1) * 2**16)
    dither = (even_noise(amount.shape, count, _NOISE_STREAM) >> 16).astype(jnp.int32)
    parts = (lax.clamp(-limit, fine, limit).astype(jnp.int32) + dither) >> 16
    return (parts << _LOW_WIDTH).astype(jnp.int16) | low.astype(jnp.int16)
