"""Storage that keeps all of a weight's moments in one 32-bit word.

Packing and unpacking use only shifts, sums and products with powers of two. The layouts are a
stored format: checkpoints hold them.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ada._optimizers.precision import is_inexact, zeros_sharded_like
from optax_ada._optimizers.rounding import (
    EXPONENT_BITS,
    bits_of,
    even_noise,
    float_of,
    fresh_noise,
    inverse_power,
    written_first,
)
from optax_ada._optimizers.storage import Arrays

_NO_DERIVATIVE = (
    'A step with state_dtype="packed" has no derivative, since its moments are integers. Use '
    "float32 or bfloat16 state, or pass optax_ada.unpacked(state)."
)
_NO_COMPLEX = 'state_dtype="packed" cannot hold the moments of complex weights. Use bfloat16.'


@jax.custom_jvp
def _without_derivative(x: jax.Array) -> jax.Array:
    return x


@_without_derivative.defjvp
def _refuse_derivative(primals: object, tangents: object) -> NoReturn:
    raise TypeError(_NO_DERIVATIVE)


def zero_words(params: optax.Params) -> optax.Updates:
    """Packed moments of 0. An integer weight gets booleans instead, which mark it as frozen."""

    def zeros(param: jax.Array) -> jax.Array:
        param = jnp.asarray(param)
        if jnp.iscomplexobj(param):
            raise TypeError(_NO_COMPLEX)
        return zeros_sharded_like(param, jnp.uint32 if is_inexact(param.dtype) else jnp.bool_)

    return jax.tree.map(zeros, params)


@dataclasses.dataclass(frozen=True)
class _Words(abc.ABC):
    """What the layouts share. A layout gives `load` and `_pack`."""

    fields = ("words",)

    @abc.abstractmethod
    def load(self, stored: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def _pack(self, moments: Arrays, count: jax.Array) -> jax.Array: ...

    def is_frozen(self, stored: Arrays) -> bool:
        if stored[0].dtype not in (jnp.uint32, jnp.bool_):
            raise TypeError(
                f"Packed moments must stay uint32; these were cast to {stored[0].dtype}."
            )
        return stored[0].dtype == jnp.bool_

    def admit(self, x: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(x):
            raise TypeError(_NO_COMPLEX)
        return _without_derivative(x)

    def save(self, moments: Arrays, count: jax.Array) -> Arrays:
        return (written_first(self._pack(moments, count)),)

    def words(self, moments: Sequence[optax.Updates], count: jax.Array) -> optax.Updates:
        """Packs whole trees of moments. A frozen leaf stays as it is."""
        return jax.tree.map(
            lambda *leaf: self._pack(leaf, count) if is_inexact(leaf[0].dtype) else leaf[0],
            *moments,
        )

    def moment(self, words: optax.Updates, index: int) -> optax.Updates:
        """One moment of a whole tree. A frozen leaf stays as it is."""
        return jax.tree.map(
            lambda word: word if self.is_frozen((word,)) else self.load((word,))[index], words
        )


@dataclasses.dataclass(frozen=True)
class AdaDeltaWords(_Words):
    """`e_g` in the high half and `e_x` in the low half.

    Each has float32's 8 exponent bits and 8 of its mantissa, rounded stochastically.
    """

    def load(self, stored: Arrays) -> Arrays:
        (word,) = stored
        return float_of((word >> 16) << 15), float_of((word & 0xFFFF) << 15)

    def _pack(self, moments: Arrays, count: jax.Array) -> jax.Array:
        e_g, e_x = moments
        # With the same noise for both, their errors partly cancel in the ratio that is the step.
        noise = fresh_noise(e_g.shape, count, 0) >> 17
        word = ((bits_of(e_g) + noise) >> 15) << 16 | (bits_of(e_x) + noise) >> 15
        return jnp.where(jnp.isnan(e_x), np.uint32(0xFF80FF80), word)


_SIGN, _PEAK, _MU, _NU = map(np.uint32, (0x80000000, 0x7FF80000, 0x7FC00, 0x3FF))
# The 5-bit exponent of mu is the low end of a float32's, so mu is stored 2**104 times smaller.
_MU_SCALE = 2.0**104


@dataclasses.dataclass(frozen=True)
class AmsgradWords(_Words):
    """From the top: the sign of `mu`, the maximum in 12 bits, `|mu|` in 9 and `nu` in 10.

    The maximum has float32's 8 exponent bits and 4 of its mantissa, rounded to nearest. `nu` is
    linear, from 0 to twice the maximum's power of two. `|mu|` is a float with 5 exponent bits and 4
    of mantissa, from 2**-22 to 2**9 times the root of that power. Those two are rounded
    stochastically.
    """

    def load(self, stored: Arrays) -> Arrays:
        (word,) = stored
        power = word & EXPONENT_BITS
        nu = (word & _NU).astype(jnp.int32).astype(jnp.float32) * 2**-9 * float_of(power)
        mu = float_of((word & _MU) << 9 | word & _SIGN) * _MU_SCALE * float_of(_root_of(power))
        return mu, nu, float_of(word & _PEAK)

    def _pack(self, moments: Arrays, count: jax.Array) -> jax.Array:
        mu, nu, nu_max = (moment.astype(jnp.float32) for moment in moments)
        peak = (bits_of(nu_max) + (1 << 18)) & _PEAK
        power = peak & EXPONENT_BITS
        # nu never exceeds the maximum, so this sum is from 2 to 4. Its mantissa is then nu's 10
        # bits and 13 more, for the noise. A cast to an integer would take five instructions.
        fine = bits_of(nu * inverse_power(power) + 2)
        # One noise serves all of a step's values of nu, whose last bit is only 0.2% of the maximum.
        nu_bits = (fine + (even_noise((), count, 0) >> 19)) >> 13 & _NU
        scaled = bits_of(mu * _inverse_root_of(power) * (1 / _MU_SCALE))
        # The noise cannot carry into the sign, since mu is far below the largest value that fits.
        rounded = scaled + (fresh_noise(mu.shape, count, 0) >> 13)
        word = rounded & _SIGN | peak | rounded >> 9 & _MU | nu_bits
        return jnp.where(jnp.isnan(mu) | jnp.isnan(nu_max), np.uint32(0x7FC00000), word)


def _root_of(power: jax.Array) -> jax.Array:
    """The bits of a power of two near the root of the one with these bits."""
    return ((power + np.uint32(127 << 23)) >> 1) & EXPONENT_BITS


def _inverse_root_of(power: jax.Array) -> jax.Array:
    """1 over `_root_of(power)`, as a float."""
    return float_of((np.uint32(382 << 22) - (power >> 1)) & EXPONENT_BITS)
