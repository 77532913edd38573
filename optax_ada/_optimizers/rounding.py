"""Rounding to 16-bit types in ways that the compiler cannot skip.

Rounding differentiates as the identity does.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ada._optimizers.precision import is_narrow

# Fractions of 2**32. Multiples of an irrational number fill [0, 1) more evenly than random draws.
_GOLDEN_RATIO = 0x9E3779B9
_PLASTIC_RATIO = 0xC13FA9A9
_ROOT_TWO = 0x6A09E667


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_to_nearest(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The nearest value of `dtype`, in the type of `x`. XLA may drop a cast down and up."""
    if not is_narrow(dtype):
        return x
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=info.nmant)
    if dtype == jnp.bfloat16:
        return rounded
    spacing = float(info.smallest_subnormal)
    return jnp.where(abs(x) < float(info.tiny), jnp.round(x / spacing) * spacing, rounded)


round_to_nearest.defjvp(lambda dtype, x, dx: (round_to_nearest(x[0], dtype), dx[0]))


def store(moment: jax.Array, dtype: np.dtype, count: jax.Array, stream: int) -> jax.Array:
    """Casts a moment to its stored type; to bfloat16, up or down so as to be right on average.

    Nearest rounding would undo each decay of under 0.2%. The noise follows from the step count,
    the element's index and `stream`, so there is no key and a resumed run repeats bitwise.
    """
    if dtype != jnp.bfloat16:
        return moment.astype(dtype)
    phase = count.astype(jnp.uint32) * np.uint32(_GOLDEN_RATIO)
    phase += np.uint32(stream * _ROOT_TWO % 2**32)
    return written_first(_round_with_noise(moment.astype(jnp.float32), phase))


def written_first(moment: jax.Array) -> jax.Array:
    """Makes readers of a new bfloat16 moment load it.

    XLA's CPU back end would recompute it for each, from a full-size copy of the old state.
    On a GPU the barrier would only split one kernel into several.
    """
    if moment.dtype != jnp.bfloat16:
        return moment
    return lax.platform_dependent(moment, cpu=lax.optimization_barrier, default=lambda x: x)


@jax.custom_jvp
def _round_with_noise(x: jax.Array, phase: jax.Array) -> jax.Array:
    for axis in range(x.ndim):
        stride = math.prod(x.shape[axis + 1 :]) * _PLASTIC_RATIO % 2**32
        phase += lax.broadcasted_iota(jnp.uint32, x.shape, axis) * np.uint32(stride)
    bits = (lax.bitcast_convert_type(x, jnp.uint32) + (phase >> 16)) >> 16
    rounded = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
    # A GPU's NaN would carry over into zero. Keep this last: JAX 0.10 sees through the barrier
    # of `written_first` to a bitcast, but not to a select.
    return jnp.where(jnp.isnan(x), jnp.nan, rounded)


_round_with_noise.defjvp(lambda x, dx: (_round_with_noise(*x), dx[0].astype(jnp.bfloat16)))
