"""AdaDelta."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_ada._optimizers import hyperparameters, transformation
from optax_ada._optimizers.hyperparameters import Checked, Mask, Scalar, ScalarOrSchedule
from optax_ada._optimizers.packing import AdaDeltaWords, zero_words
from optax_ada._optimizers.precision import (
    Decay,
    clip_to_squarable,
    expose_infinite,
    squared_modulus,
)
from optax_ada._optimizers.rounding import fresh_noise, store
from optax_ada._optimizers.storage import (
    Arrays,
    CheckedStateDType,
    OneArrayEach,
    StateDType,
    Storage,
    zero_moments,
)

_LEAST_RHO = 1e-14
_EPS_RANGE = hyperparameters.AllowedValues(
    "finite and > 0 (it sets the first step's size: at 0 no weight ever moves)",
    lambda value: 0 < value < math.inf,
)


class ScaleByAdaDeltaState(NamedTuple):
    """State of `scale_by_adadelta`.

    Attributes:
        e_g: Moving average of the squared gradients.
        e_x: Moving average of the squared steps, before the learning rate.
        count: The number of updates done.

    Example:
        >>> import jax.numpy as jnp, optax_ada
        >>> optax_ada.scale_by_adadelta().init(jnp.ones(2, jnp.float16)).e_g
        Array([0., 0.], dtype=float32)
    """

    e_g: optax.Updates
    e_x: optax.Updates
    count: jax.Array  # type: ignore[assignment]


class PackedAdaDeltaState(NamedTuple):
    """State with `state_dtype="packed"`: one uint32 a weight. `optax_ada.unpacked` reads it."""

    words: optax.Updates
    count: jax.Array  # type: ignore[assignment]

    @classmethod
    def packed(cls, state: ScaleByAdaDeltaState) -> Self:
        return cls(AdaDeltaWords().words((state.e_g, state.e_x), state.count), state.count)

    def unpacked(self) -> ScaleByAdaDeltaState:
        e_g, e_x = (AdaDeltaWords().moment(self.words, index) for index in range(2))
        return ScaleByAdaDeltaState(e_g, e_x, self.count)


_State: TypeAlias = ScaleByAdaDeltaState | PackedAdaDeltaState


def scale_by_adadelta(
    rho: ScalarOrSchedule = 0.95, eps: Scalar = 1e-6, *, state_dtype: StateDType = None
) -> optax.GradientTransformationExtraArgs:
    """The AdaDelta direction `u`, for `optax.chain`. See `adadelta` for formula and arguments.

    Example:
        >>> import optax, optax_ada
        >>> tx = optax.chain(optax_ada.scale_by_adadelta(), optax.scale_by_learning_rate(0.5))
        >>> update, _ = tx.update(1.0, tx.init(0.0))
        >>> print(f"{update:.6f}")
        -0.002236
    """
    return transformation.bare(*_rule_and_settings(rho, eps, state_dtype))


def adadelta(
    learning_rate: ScalarOrSchedule = 1.0,
    rho: ScalarOrSchedule = 0.95,
    eps: Scalar = 1e-6,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    decoupled_weight_decay: bool = False,
    weight_decay_mask: Mask = None,
    state_dtype: StateDType = None,
    last: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """AdaDelta: scales each gradient by the ratio of recent step sizes to recent gradient sizes.

    ::

        e_g <- rho * e_g + (1 - rho) * |g|^2
        u    = g * sqrt(e_x + eps) / sqrt(e_g + eps)
        e_x <- rho * e_x + (1 - rho) * |u|^2
        update = -learning_rate * u

    Args:
        learning_rate: A number >= 0, or a schedule.
        rho: Decay of both averages, in [0, 1), or a schedule.
        eps: Added under both roots, > 0. It sets the size of the first steps.
        weight_decay: Adds `weight_decay * params` to the gradient. A number or a schedule.
        decoupled_weight_decay: Adds it to `u` instead, as AdamW does.
        weight_decay_mask: Which leaves decay: a tree of booleans (or a prefix of the tree), or a
            function of the parameters that returns one.
        state_dtype: `"packed"` keeps all moments in 4 bytes a weight, and `jnp.bfloat16` each in
            2. By default they have the weight's type, and at least float32.
        last: Declares that nothing changes this optimizer's updates, so that it can keep the small
            ones for 16-bit weights. Such weights need this, or `compensated` around the chain.

    Example:
        >>> import optax_ada
        >>> tx = optax_ada.adadelta()
        >>> update, _ = tx.update(1.0, tx.init(0.0))
        >>> print(f"{update:.6f}")
        -0.004472

    Reference:
        Zeiler, "ADADELTA: An Adaptive Learning Rate Method", 2012.
    """
    return transformation.optimizer(
        *_rule_and_settings(rho, eps, state_dtype),
        learning_rate,
        weight_decay,
        decoupled_weight_decay,
        weight_decay_mask,
        last,
    )


class _AdaDeltaSettings(NamedTuple):
    e_g_decay: Decay
    e_x_decay: Decay
    rho: Checked
    eps: Checked
    rho_eps: Checked = 0.0


@dataclasses.dataclass(frozen=True)
class _AdaDelta:
    state_dtype: CheckedStateDType

    def init(self, params: optax.Params) -> _State:
        count = jnp.zeros((), jnp.int32)
        if isinstance(self.state_dtype, str):
            return PackedAdaDeltaState(zero_words(params), count)
        e_g, e_x = (zero_moments(params, self.state_dtype, squared=True) for _ in range(2))
        return ScaleByAdaDeltaState(e_g, e_x, count)

    def storage(self, state: object) -> Storage | None:
        if isinstance(state, PackedAdaDeltaState) and isinstance(self.state_dtype, str):
            return AdaDeltaWords()
        return OneArrayEach(("e_g", "e_x")) if isinstance(state, ScaleByAdaDeltaState) else None

    def advance(
        self, state: _State, settings: _AdaDeltaSettings
    ) -> tuple[_State, _AdaDeltaSettings, Checked]:
        # The direction divides by rho * eps, which must not underflow.
        eps = jnp.maximum(settings.eps, 2 * jnp.finfo(settings.eps).tiny / settings.rho)
        return state, settings._replace(eps=eps, rho_eps=settings.rho * eps), 1.0

    def accumulate(
        self, grad: jax.Array, moments: Arrays, settings: _AdaDeltaSettings, count: jax.Array
    ) -> Arrays:
        e_g, e_x = moments
        squared = squared_modulus(clip_to_squarable(grad, e_g.dtype))
        real = squared.dtype
        # Under a steady gradient, any bias in e_g compounds in e_x, so the noise must be fresh.
        e_g = store(settings.e_g_decay.average(e_g, squared), e_g.dtype, fresh_noise, count, 0)
        squared_step = (
            squared / (e_g.astype(real) + settings.eps) * (e_x.astype(real) + settings.eps)
        )
        new_e_x = settings.e_x_decay.average(e_x, squared_step)
        return e_g, store(new_e_x, e_x.dtype, fresh_noise, count, 1)

    def direction(self, grad: jax.Array, moments: Arrays, settings: _AdaDeltaSettings) -> jax.Array:
        # The published direction, solved for in terms of the new moments. Reading the old e_x, or
        # sharing u with `accumulate`, makes XLA's CPU back end allocate full-size temporaries.
        e_g, e_x = moments
        clipped = clip_to_squarable(grad, e_g.dtype)
        squared = squared_modulus(clipped)
        real = squared.dtype
        above = e_x.astype(real) + settings.rho_eps
        below = settings.rho * (e_g.astype(real) + settings.eps) + settings.e_x_decay.gain * squared
        ratio = jnp.sqrt(above) * lax.rsqrt(below)
        return expose_infinite(clipped, grad) * ratio.astype(grad.dtype)


def _rule_and_settings(
    rho: ScalarOrSchedule, eps: Scalar, state_dtype: StateDType
) -> tuple[
    transformation.Rule[_State, _AdaDeltaSettings], Callable[[jax.Array], _AdaDeltaSettings]
]:
    dtype = hyperparameters.state_dtype(state_dtype)
    rho_at = hyperparameters.schedule("rho", rho, hyperparameters.decay_range(dtype, 0.9999))
    checked_eps = hyperparameters.scalar("eps", eps, _EPS_RANGE)

    def settings_at(count: jax.Array) -> _AdaDeltaSettings:
        rho = rho_at(count)
        # At rho = 0 the new e_x would forget the old one, from which the direction is recovered.
        floored = max(rho, _LEAST_RHO) if isinstance(rho, float) else jnp.maximum(rho, _LEAST_RHO)
        return _AdaDeltaSettings(Decay.of(rho), Decay.of(floored), floored, checked_eps)

    return _AdaDelta(dtype), settings_at
