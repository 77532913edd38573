"""AMSGrad, in the four conventions that are in use."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, Self, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ada._optimizers import hyperparameters, transformation
from optax_ada._optimizers.hyperparameters import Checked, Mask, Scalar, ScalarOrSchedule
from optax_ada._optimizers.packing import AmsgradWords, zero_words
from optax_ada._optimizers.precision import (
    Decay,
    clip_to_squarable,
    expose_infinite,
    larger,
    squared_modulus,
    widest_real,
)
from optax_ada._optimizers.rounding import even_noise, store, written_first
from optax_ada._optimizers.storage import (
    Arrays,
    CheckedStateDType,
    OneArrayEach,
    StateDType,
    Storage,
    zero_moments,
)
from optax_ada._optimizers.trees import check_both_real_or_complex, is_placeholder

Convention = Literal["paper", "torch", "keras", "optax"]
MaxScope = Literal["element", "leaf"]

# The limit on mu / sqrt(nu_max). At the highest b2 that packed state allows, a run can reach 100.
_LARGEST_MU = 200


class ScaleByAmsgradState(NamedTuple):
    """State of `scale_by_amsgrad`.

    Attributes:
        count: The number of updates done.
        mu: Moving average of the gradients.
        nu: Moving average of the squared gradients.
        nu_max: Running maximum of `nu`; in the "optax" convention, of its corrected value.
        mean_log_b1: The mean of `log(b1)` over the updates done. Bias correction needs the
            product of the decays, which in float32 would drift by a rounding error a step.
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


class PackedAmsgradState(NamedTuple):
    """State with `state_dtype="packed"`: one uint32 a weight. `optax_ada.unpacked` reads it.

    The words hold `nu / nu_unit`. The unit is 1, or in the "optax" convention the bias correction:
    its maximum starts at 1,000 times `nu`, which the word's 10 bits could not resolve.
    """

    count: jax.Array  # type: ignore[assignment]
    words: optax.Updates
    nu_unit: jax.Array
    mean_log_b1: jax.Array
    mean_log_b2: jax.Array

    @classmethod
    def packed(cls, state: ScaleByAmsgradState, nu_unit: float = 1.0) -> Self:
        nu = jax.tree.map(lambda x: x if x.dtype == jnp.bool_ else x / nu_unit, state.nu)
        # A word has no room for a mu or a nu that is larger than any step could have made it.
        limits = jax.tree.map(lambda x: _LARGEST_MU * jnp.sqrt(x), state.nu_max)
        mu = jax.tree.map(lambda x, most: x.clip(-most, most).astype(x.dtype), state.mu, limits)
        moments = mu, jax.tree.map(jnp.minimum, nu, state.nu_max), state.nu_max
        words = AmsgradWords().words(moments, state.count)
        return cls(state.count, words, jnp.float32(nu_unit), state.mean_log_b1, state.mean_log_b2)

    def unpacked(self) -> ScaleByAmsgradState:
        mu, nu, nu_max = (AmsgradWords().moment(self.words, index) for index in range(3))
        nu = jax.tree.map(lambda x: x if x.dtype == jnp.bool_ else x * self.nu_unit, nu)
        return ScaleByAmsgradState(self.count, mu, nu, nu_max, self.mean_log_b1, self.mean_log_b2)


_State: TypeAlias = ScaleByAmsgradState | PackedAmsgradState


def scale_by_amsgrad(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = 0.0,
    convention: Convention = "paper",
    max_scope: MaxScope = "element",
    state_dtype: StateDType = None,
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
    weight_decay: ScalarOrSchedule = 0.0,
    decoupled_weight_decay: bool = False,
    weight_decay_mask: Mask = None,
    state_dtype: StateDType = None,
    last: bool = False,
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
        last,
    )


class _AmsgradSettings(NamedTuple):
    """Every convention is `u = gain * m / (sqrt(V + eps_root) + eps)`, with its own scalars."""

    b1: Decay
    b2: Decay
    eps: Checked
    eps_root: Checked | None
    nu_gain: jax.Array | None = None


def log_decay(gain: jax.Array) -> jax.Array:
    """`log(b)` from `1 - b`, finite at b = 0."""
    return jnp.log1p(-jnp.minimum(gain, 1 - jnp.finfo(gain).epsneg))


def _correction(mean_log: jax.Array, decay: Decay, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The new mean log decay, and 1 minus the product of the decays."""
    gain = jnp.asarray(decay.gain)
    steps, mean = count.astype(gain.dtype), mean_log.astype(gain.dtype)
    mean += (log_decay(gain) - mean) / steps
    return mean.astype(mean_log.dtype), -jnp.expm1(steps * mean)


@dataclasses.dataclass(frozen=True)
class _Amsgrad:
    convention: Convention
    max_scope: MaxScope
    state_dtype: CheckedStateDType

    def init(self, params: optax.Params) -> _State:
        count, dtype = jnp.zeros((), jnp.int32), self.state_dtype
        if isinstance(dtype, str):
            scalars = (jnp.full((), value, jnp.float32) for value in (1, 0, 0))
            return PackedAmsgradState(count, zero_words(params), *scalars)
        mu, nu = (zero_moments(params, dtype, squared=squared) for squared in (False, True))
        if self.max_scope == "element":
            nu_max = zero_moments(params, dtype, squared=True)
        elif is_placeholder(params):
            # A leaf tells optax.tree_map_params that these scalars are not shaped like weights.
            nu_max = jnp.zeros(())
        else:
            nu_max = jax.tree.map(lambda moment: jnp.max(moment, initial=0), nu)
        mean_logs = (jnp.zeros((), widest_real(nu)) for _ in range(2))
        return ScaleByAmsgradState(count, mu, nu, nu_max, *mean_logs)

    def storage(self, state: object) -> Storage | None:
        if isinstance(state, PackedAmsgradState) and isinstance(self.state_dtype, str):
            return AmsgradWords()
        plain = isinstance(state, ScaleByAmsgradState)
        return OneArrayEach(("mu", "nu", "nu_max")) if plain else None

    def advance(
        self, state: _State, settings: _AmsgradSettings
    ) -> tuple[_State, _AmsgradSettings, Checked]:
        mean_log_b1, c1 = _correction(state.mean_log_b1, settings.b1, state.count)
        mean_log_b2, c2 = _correction(state.mean_log_b2, settings.b2, state.count)
        state = state._replace(mean_log_b1=mean_log_b1, mean_log_b2=mean_log_b2)
        if self.state_dtype is None:
            # XLA's CPU loop for a bare maximum is slower than one with a product in it. So multiply
            # by 1, taken from the count so that XLA cannot remove it.
            settings = settings._replace(nu_gain=jnp.minimum(state.count, 1).astype(c2.dtype))
        if self.convention == "paper":
            return state, settings, 1.0
        if self.convention == "optax" and isinstance(state, PackedAmsgradState):
            # The corrected moment is itself a moving average, whose gain falls from 1 to 1 - b2.
            b2 = Decay(jnp.minimum(settings.b2.gain / c2, 1))
            state = state._replace(nu_unit=c2.astype(state.nu_unit.dtype))
            return state, settings._replace(b2=b2), 1 / c1
        if self.convention == "optax":
            return state, settings._replace(nu_gain=1 / c2), 1 / c1
        if self.convention == "torch":
            eps_root = None if settings.eps_root is None else settings.eps_root * c2
            settings = settings._replace(eps=settings.eps * jnp.sqrt(c2), eps_root=eps_root)
        return state, settings, jnp.sqrt(c2) / c1

    def accumulate(
        self, grad: jax.Array, moments: Arrays, settings: _AmsgradSettings, count: jax.Array
    ) -> Arrays:
        mu, nu, nu_max = moments
        check_both_real_or_complex(grad, mu)
        clipped = clip_to_squarable(grad, nu.dtype)
        squared = squared_modulus(clipped)
        new_mu = settings.b1.average(mu, expose_infinite(clipped, grad))
        mu = store(new_mu, mu.dtype, even_noise, count, 0)
        nu = store(settings.b2.average(nu, squared), nu.dtype, even_noise, count, 1)
        peak = jnp.max(nu, initial=0) if self.max_scope == "leaf" else nu
        if settings.nu_gain is not None:
            peak = (peak.astype(squared.dtype) * settings.nu_gain).astype(nu_max.dtype)
        nu_max = larger(nu_max, peak)
        return mu, nu, written_first(nu_max) if nu_max.dtype == jnp.bfloat16 else nu_max

    def direction(self, grad: jax.Array, moments: Arrays, settings: _AmsgradSettings) -> jax.Array:
        mu, _, nu_max = moments
        info = jnp.finfo(grad.dtype)
        radicand = nu_max.astype(info.dtype)
        if settings.eps_root is not None:
            radicand += settings.eps_root
        # The floor keeps 0/0, an underflowed square and the root's derivative at 0 finite.
        root = jnp.sqrt(larger(np.asarray(info.tiny), radicand))
        return mu.astype(grad.dtype) / (root + settings.eps).astype(grad.dtype)


def _rule_and_settings(
    b1: ScalarOrSchedule,
    b2: ScalarOrSchedule,
    eps: Scalar,
    eps_root: Scalar,
    convention: Convention,
    max_scope: MaxScope,
    state_dtype: StateDType,
) -> tuple[transformation.Rule[_State, _AmsgradSettings], Callable[[jax.Array], _AmsgradSettings]]:
    hyperparameters.choice("convention", convention, get_args(Convention))
    hyperparameters.choice("max_scope", max_scope, get_args(MaxScope))
    dtype = hyperparameters.state_dtype(state_dtype)
    rule = _Amsgrad(convention, max_scope, dtype)
    b1_at = hyperparameters.schedule("b1", b1, hyperparameters.decay_range(dtype, 0.98))
    b2_at = hyperparameters.schedule("b2", b2, hyperparameters.decay_range(dtype, 0.9999))
    added = hyperparameters.scalar("eps", eps, hyperparameters.NON_NEGATIVE)
    under_root = hyperparameters.scalar("eps_root", eps_root, hyperparameters.NON_NEGATIVE)
    epsilons = added, None if hyperparameters.is_zero(under_root) else under_root
    return rule, lambda count: _AmsgradSettings(
        Decay.of(b1_at(count)), Decay.of(b2_at(count)), *epsilons
    )
