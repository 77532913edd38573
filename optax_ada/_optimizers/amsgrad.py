"""AMSGrad, in the four conventions that are in use."""

import dataclasses
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optax_ada._optimizers import hyperparameters, transformation
from optax_ada._optimizers.hyperparameters import Scalar, ScalarOrSchedule
from optax_ada._optimizers.precision import (
    Decay,
    clip_to_squarable,
    expose_infinite,
    larger,
    moment_like,
    squared_modulus,
    widest_real,
)
from optax_ada._optimizers.rounding import store, written_first
from optax_ada._optimizers.trees import check_both_real_or_complex

Convention = Literal["paper", "torch", "keras", "optax"]
MaxScope = Literal["element", "leaf"]


class ScaleByAmsgradState(NamedTuple):
    """State of `scale_by_amsgrad`.

    Attributes:
        count: The number of updates done.
        mu: Moving average of the gradients.
        nu: Moving average of the squared gradients.
        nu_max: Running maximum of `nu`; in the "optax" convention, of its corrected value.
        mean_log_b1: The mean of `log(b1)` over the updates done. It gives the product of a
            scheduled decay, and unlike the product gathers no rounding from a constant one.
        mean_log_b2: The same for `b2`.

    Example:
        >>> import jax.numpy as jnp, optax_ada
        >>> optax_ada.scale_by_amsgrad(max_scope="leaf").init(jnp.ones(5)).nu_max
        Array(0., dtype=float32)
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    nu_max: optax.Updates
    mean_log_b1: jax.Array
    mean_log_b2: jax.Array


def scale_by_amsgrad(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = 0.0,
    convention: Convention = "paper",
    max_scope: MaxScope = "element",
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The AMSGrad direction `u`, for `optax.chain`. See `amsgrad` for formulas and arguments.

    Example:
        >>> import optax, optax_ada
        >>> tx = optax.chain(optax_ada.scale_by_amsgrad(), optax.scale_by_learning_rate(0.1))
        >>> update, _ = tx.update(1.0, tx.init(0.0))
        >>> print(f"{update:.4f}")
        -0.3162
    """
    return transformation.bare(
        *_rule_and_settings(b1, b2, eps, eps_root, convention, max_scope, state_dtype)
    )


def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = 0.0,
    convention: Convention = "paper",
    max_scope: MaxScope = "element",
    weight_decay: Scalar = 0.0,
    decoupled_weight_decay: bool = False,
    weight_decay_mask: Any = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AMSGrad: Adam, dividing by the largest second moment so far.

    ::

        m <- b1 * m + (1 - b1) * g          c1 = 1 - (product of b1 so far)
        v <- b2 * v + (1 - b2) * |g|^2      c2 = 1 - (product of b2 so far)

        "paper"  V <- max(V, v)       u = m / (sqrt(V) + eps)
        "torch"  V <- max(V, v)       u = (m / c1) / (sqrt(V / c2) + eps)
        "keras"  V <- max(V, v)       u = (sqrt(c2) / c1) * m / (sqrt(V) + eps)
        "optax"  V <- max(V, v / c2)  u = (m / c1) / (sqrt(V) + eps)

        update = -learning_rate * u

    Args:
        learning_rate: A number >= 0, or a schedule.
        b1: Decay of the first moment, in [0, 1), or a schedule.
        b2: Decay of the second moment, in [0, 1), or a schedule.
        eps: Added to the root, >= 0.
        eps_root: Added under the root, >= 0.
        convention: Picks the formula, and changes no other default.
        max_scope: "leaf" keeps one running maximum for each array.
        weight_decay: Adds `weight_decay * params` to the gradient.
        decoupled_weight_decay: Adds it to `u` instead, as AdamW does.
        weight_decay_mask: Which leaves decay: a tree of booleans (or a prefix of the tree), or a
            function of the parameters that returns one.
        state_dtype: `jnp.bfloat16` halves the moments. By default they have the parameter's type,
            and at least float32.

    Example:
        >>> import optax_ada
        >>> tx = optax_ada.amsgrad(1.0, convention="torch")
        >>> state = tx.init(0.0)
        >>> for gradient in (1.0, 0.1, 0.0):
        ...     update, state = tx.update(gradient, state)
        ...     print(f"{update:.4f}")
        -1.0000
        -0.7408
        -0.5724

    Reference:
        Reddi, Kale and Kumar, "On the Convergence of Adam and Beyond", 2018.
    """
    return transformation.optimizer(
        *_rule_and_settings(b1, b2, eps, eps_root, convention, max_scope, state_dtype),
        learning_rate,
        weight_decay,
        decoupled_weight_decay,
        weight_decay_mask,
    )


def _rule_and_settings(
    b1: ScalarOrSchedule,
    b2: ScalarOrSchedule,
    eps: Scalar,
    eps_root: Scalar,
    convention: Convention,
    max_scope: MaxScope,
    state_dtype: DTypeLike | None,
) -> tuple[transformation.Rule, transformation.Settings]:
    b1_at = hyperparameters.schedule("b1", b1, hyperparameters.DECAY)
    b2_at = hyperparameters.schedule("b2", b2, hyperparameters.DECAY)
    eps = hyperparameters.scalar("eps", eps, hyperparameters.NON_NEGATIVE)
    eps_root = hyperparameters.scalar("eps_root", eps_root, hyperparameters.NON_NEGATIVE)
    hyperparameters.choice("convention", convention, get_args(Convention))
    hyperparameters.choice("max_scope", max_scope, get_args(MaxScope))
    rule = _Amsgrad(convention, max_scope, hyperparameters.moment_dtype(state_dtype))
    root = None if hyperparameters.is_zero(eps_root) else eps_root
    return rule, lambda count: _Shared(Decay.of(b1_at(count)), Decay.of(b2_at(count)), eps, root)


class _Shared(NamedTuple):
    """Every convention is `u = gain * m / (sqrt(V + eps_root) + eps)`, with its own scalars."""

    b1: Decay
    b2: Decay
    eps: Any
    eps_root: Any
    nu_gain: Any = None


def log_decay(gain: jax.Array) -> jax.Array:
    """`log(b)` from `1 - b`, finite at b = 0."""
    return jnp.log1p(-jnp.minimum(gain, 1 - jnp.finfo(gain).epsneg))


def _correction(mean_log: jax.Array, decay: Decay, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The new mean log decay, and 1 minus the product of the decays."""
    dtype = decay.gain.dtype
    steps, mean = count.astype(dtype), mean_log.astype(dtype)
    mean += (log_decay(decay.gain) - mean) / steps
    return mean.astype(mean_log.dtype), -jnp.expm1(steps * mean)


@dataclasses.dataclass(frozen=True)
class _Amsgrad:
    convention: Convention
    max_scope: MaxScope
    state_dtype: np.dtype | None
    moments = ("mu", "nu", "nu_max")

    def init(self, params: optax.Params) -> ScaleByAmsgradState:
        def zeros(squared: bool) -> Any:
            return jax.tree.map(lambda p: moment_like(p, self.state_dtype, squared=squared), params)

        nu = zeros(True)
        if self.max_scope == "leaf":
            nu_max = jax.tree.map(lambda moment: jnp.max(moment, initial=0), nu)
        else:
            nu_max = zeros(True)
        mean_logs = (jnp.zeros((), widest_real(nu)) for _ in range(2))
        return ScaleByAmsgradState(jnp.zeros((), jnp.int32), zeros(False), nu, nu_max, *mean_logs)

    def advance(self, state: ScaleByAmsgradState, settings: _Shared) -> tuple[Any, _Shared, Any]:
        mean_log_b1, c1 = _correction(state.mean_log_b1, settings.b1, state.count)
        mean_log_b2, c2 = _correction(state.mean_log_b2, settings.b2, state.count)
        state = state._replace(mean_log_b1=mean_log_b1, mean_log_b2=mean_log_b2)
        if self.state_dtype is None:
            # A 1 that XLA cannot fold: on a CPU, a loop that only takes a maximum is slower.
            settings = settings._replace(nu_gain=jnp.minimum(state.count, 1).astype(c2.dtype))
        if self.convention == "paper":
            return state, settings, 1.0
        if self.convention == "optax":
            return state, settings._replace(nu_gain=1 / c2), 1 / c1
        if self.convention == "torch":
            eps_root = None if settings.eps_root is None else settings.eps_root * c2
            settings = settings._replace(eps=settings.eps * jnp.sqrt(c2), eps_root=eps_root)
        return state, settings, jnp.sqrt(c2) / c1

    def step(
        self, grad: jax.Array, moments: tuple[jax.Array, ...], shared: _Shared, count: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        mu, nu, nu_max = moments
        check_both_real_or_complex(grad, mu)
        real = shared.eps.dtype
        clipped = clip_to_squarable(grad, nu.dtype)
        mu = store(shared.b1.average(mu, expose_infinite(clipped, grad)), mu.dtype, count, 0)
        nu = store(shared.b2.average(nu, squared_modulus(clipped)), nu.dtype, count, 1)
        peak = jnp.max(nu, initial=0) if self.max_scope == "leaf" else nu
        if shared.nu_gain is not None:
            peak = (peak.astype(real) * shared.nu_gain).astype(nu_max.dtype)
        nu_max = written_first(larger(nu_max, peak))
        radicand = nu_max.astype(real)
        if shared.eps_root is not None:
            radicand += shared.eps_root
        # The floor keeps 0/0, an underflowed square and the root's derivative at 0 finite.
        root = jnp.sqrt(larger(radicand, jnp.finfo(real).tiny))
        return mu.astype(grad.dtype) / (root + shared.eps).astype(grad.dtype), (mu, nu, nu_max)
