"""Moves one 16-bit weight, and keeps the precision that the weight lacks: its carry.

A float32 carry is a copy of the weight, before rounding. An int16 carry, which goes with packed
moments, is only the part that rounding dropped, in 32,768ths of the distance between the weight's
values. Both are stored formats.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ada._optimizers.rounding import (
    EXPONENT_BITS,
    bits_of,
    computed_once,
    float_of,
    inverse_power,
    round_to_nearest,
    written_first,
)

_INT16_BITS = 15


@jax.custom_jvp
@jax.jit
def exact_weight(weight: jax.Array, carry: jax.Array) -> jax.Array:
    """The weight in float32, made exact by its carry. Derivatives ignore the carry."""
    rounded = weight.astype(jnp.float32)
    if carry.dtype == jnp.int16:
        return rounded + carry.astype(jnp.float32) * float_of(_unit_bits(rounded, weight.dtype))
    # Checkpoints from before 0.3.0 hold only the part that rounding dropped, which is far smaller.
    exact = jnp.where(abs(carry + carry) < abs(rounded), rounded + carry, carry)
    # If it does not round to the weight, the user has changed the weight, and that wins.
    return jnp.where(round_to_nearest(exact, weight.dtype) == rounded, exact, rounded)


exact_weight.defjvp(lambda x, dx: (exact_weight(*x), dx[0].astype(jnp.float32)))


@functools.partial(jax.jit, static_argnums=3)
def settle(
    update: jax.Array, weight: jax.Array, carry: jax.Array, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """Returns the update to send, of type `dtype`, and the new carry."""
    update = update.astype(jnp.float32)
    after = lax.stop_gradient(exact_weight(weight, carry) + update)
    # From here on only `after` and the weight are read, so XLA overwrites the state in place.
    after = computed_once(after) if carry.dtype == jnp.int16 else written_first(after)
    end = round_to_nearest(after, weight.dtype)
    move = _move(weight.astype(jnp.float32), end, update).astype(dtype)
    if carry.dtype != jnp.int16:
        return move, after
    units = (after - end) * inverse_power(_unit_bits(end, weight.dtype))
    # Keep the cast: NVIDIA's assembler miscompiles a store of a float's low 16 bits.
    return move, jnp.round(units).astype(jnp.int16)


@jax.custom_jvp
def _move(start: jax.Array, end: jax.Array, update: jax.Array) -> jax.Array:
    """`end - start`, with the derivative of the update that it stands for."""
    # An infinite weight must stay so, and inf - inf would make it NaN.
    return jnp.where(end == start, 0, end - start)


_move.defjvp(lambda x, dx: (_move(*x), dx[2]))


def _unit_bits(rounded: jax.Array, dtype: np.dtype) -> jax.Array:
    """The bits of the amount that 1 stands for in an int16 carry: a power of two."""
    info = jnp.finfo(dtype)
    # The floor keeps the amount, and its inverse, within float32's normal range.
    floor = np.float32(max(float(info.tiny), 2.0**-100)).view(np.uint32)
    power = jnp.maximum(bits_of(rounded) & EXPONENT_BITS, floor)
    return power - np.uint32((info.nmant + _INT16_BITS) << 23)
