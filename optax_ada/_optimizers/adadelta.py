"""AdaDelta."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import DTypeLike

from optax_ada._optimizers import hyperparameters, transformation
from optax_ada._optimizers.hyperparameters import Scalar, ScalarOrSchedule
from optax_ada._optimizers.precision import (
    Decay,
    clip_to_squarable,
    expose_infinite,
    moment_like,
    squared_modulus,
)
from optax_ada._optimizers.rounding import store

_LEAST_RHO = 1e-14
_EPS_RANGE = hyperparameters.Range(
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


def scale_by_adadelta(
    rho: ScalarOrSchedule = 0.95, eps: Scalar = 1e-6, *, state_dtype: DTypeLike | None = None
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
    weight_decay: Scalar = 0.0,
    decoupled_weight_decay: bool = False,
    weight_decay_mask: Any = None,
    state_dtype: DTypeLike | None = None,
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
        weight_decay: Adds `weight_decay * params` to the gradient.
        decoupled_weight_decay: Adds it to `u` instead, as AdamW does.
        weight_decay_mask: Which leaves decay: a tree of booleans (or a prefix of the tree), or a
            function of the parameters that returns one.
        state_dtype: `jnp.bfloat16` halves the moments. By default they have the parameter's type,
            and at least float32.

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
    )


def _rule_and_settings(
    rho: ScalarOrSchedule, eps: Scalar, state_dtype: DTypeLike | None
) -> tuple[transformation.Rule, transformation.Settings]:
    rho_at = hyperparameters.schedule("rho", rho, hyperparameters.DECAY)
    eps = hyperparameters.scalar("eps", eps, _EPS_RANGE)

    def settings(count: jax.Array) -> _Shared:
        rho = rho_at(count)
        # At rho = 0 the new e_x would forget the old one, from which the direction is recovered.
        floored = max(rho, _LEAST_RHO) if isinstance(rho, float) else jnp.maximum(rho, _LEAST_RHO)
        return _Shared(Decay.of(rho), Decay.of(floored), floored, eps)

    return _AdaDelta(hyperparameters.moment_dtype(state_dtype)), settings


class _Shared(NamedTuple):
    e_g_decay: Decay
    e_x_decay: Decay
    rho: Any
    eps: Any
    rho_eps: Any = None


@dataclasses.dataclass(frozen=True)
class _AdaDelta:
    state_dtype: np.dtype | None
    moments = ("e_g", "e_x")

    def init(self, params: optax.Params) -> ScaleByAdaDeltaState:
        e_g, e_x = (
            jax.tree.map(lambda p: moment_like(p, self.state_dtype, squared=True), params)
            for _ in self.moments
        )
        return ScaleByAdaDeltaState(e_g, e_x, jnp.zeros((), jnp.int32))

    def advance(self, state: ScaleByAdaDeltaState, settings: _Shared) -> tuple[Any, _Shared, float]:
        tiny = jnp.finfo(settings.eps).tiny
        eps = jnp.maximum(settings.eps, 2 * tiny / settings.rho)
        return state, settings._replace(eps=eps, rho_eps=settings.rho * eps), 1.0

    def step(
        self, grad: jax.Array, moments: tuple[jax.Array, ...], shared: _Shared, count: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        e_g, e_x = moments
        real = shared.eps.dtype
        clipped = clip_to_squarable(grad, e_g.dtype)
        squared = squared_modulus(clipped)
        e_g = store(shared.e_g_decay.average(e_g, squared), e_g.dtype, count, 0)
        gradient_scale = e_g.astype(real) + shared.eps
        squared_step = squared / gradient_scale * (e_x.astype(real) + shared.eps)
        e_x = store(shared.e_x_decay.average(e_x, squared_step), e_x.dtype, count, 1)
        # The published direction, solved for in terms of the new state. Reading the old e_x, or
        # sharing u with the lines above, makes XLA's CPU back end allocate full-size temporaries.
        above = e_x.astype(real) + shared.rho_eps
        below = shared.rho * gradient_scale + shared.e_x_decay.gain * squared
        ratio = jnp.sqrt(above) * lax.rsqrt(below)
        return expose_infinite(clipped, grad) * ratio.astype(grad.dtype), (e_g, e_x)
