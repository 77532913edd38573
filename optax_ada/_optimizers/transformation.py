"""Turns an update rule for one array into Optax transformations for any tree."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ada._optimizers import arrival, carry, hyperparameters
from optax_ada._optimizers.compensation import (
    CompensatedState,
    compensated,
    is_carried,
    require_params,
)
from optax_ada._optimizers.hyperparameters import Checked, Mask, ScalarOrSchedule
from optax_ada._optimizers.precision import is_inexact, widest_real, with_precision
from optax_ada._optimizers.storage import Arrays, Storage
from optax_ada._optimizers.trees import (
    Leaf,
    check_both_real_or_complex,
    check_trainable,
    has_gradient,
    leaves_like,
)

Settings = TypeVar("Settings")
Tree = TypeVar("Tree")

# How far the count steps back at int32's limit. A multiple of the window keeps its phase.
_COUNT_CYCLE = arrival.WINDOW * 2**12


class RuleState(Protocol):
    """A named tuple with a count, the fields of its storage, and any scalars of the rule."""

    @property
    def count(self) -> jax.Array: ...

    @property
    def _replace(self) -> Callable[..., Self]: ...


class Rule(Protocol[Settings]):
    """An optimizer's arithmetic. Hashable: equal rules share their compiled code.

    `Settings` is a pytree of the scalars that all leaves share in one step.
    """

    def init(self, params: optax.Params) -> optax.OptState: ...

    def storage(self, state: object) -> Storage | None:
        """How this state keeps its moments, or None if it is not a state of this rule."""

    def advance(
        self, state: optax.OptState, settings: Settings
    ) -> tuple[optax.OptState, Settings, Checked]:
        """Returns the state with new scalars, the final settings, and a factor for the update."""

    def accumulate(
        self, grad: jax.Array, moments: Arrays, settings: Settings, count: jax.Array
    ) -> Arrays:
        """One leaf's new moments, in the types of the old. `grad` has the type to compute in."""

    def direction(self, grad: jax.Array, moments: Arrays, settings: Settings) -> jax.Array:
        """One leaf's direction, from its new moments."""


class _Descent(NamedTuple):
    """`update = scale * direction(grad + coupled_decay * param) + decoupled_decay * param`."""

    scale: Checked = 1.0
    coupled_decay: Checked | None = None
    decoupled_decay: Checked | None = None


class _Stepped(NamedTuple):
    """One leaf after a step."""

    update: jax.Array
    stored: Arrays
    carry: Leaf


def bare(
    rule: Rule[Settings], settings_at: Callable[[jax.Array], Settings]
) -> optax.GradientTransformationExtraArgs:
    """The rule alone. `settings_at` gives its hyper-parameters after a number of updates."""

    def init(params: optax.Params) -> optax.OptState:
        check_trainable(params)
        return rule.init(params)

    def update(
        grads: optax.Updates,
        state: RuleState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, RuleState]:
        plan = _Plan(rule, _storage(rule, state), decayed=None, compensates=False)
        wrapped = CompensatedState(state, None)
        updates, wrapped = _update(
            plan, settings_at(state.count), _Descent(), grads, wrapped, params
        )
        return updates, wrapped.inner_state

    return optax.GradientTransformationExtraArgs(init, update)


def optimizer(
    rule: Rule[Settings],
    settings_at: Callable[[jax.Array], Settings],
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule,
    decoupled_weight_decay: bool,
    weight_decay_mask: Mask,
) -> optax.GradientTransformationExtraArgs:
    """The rule with weight decay, a learning rate and compensation, compiled as one program."""
    non_negative = hyperparameters.NON_NEGATIVE
    rate_at = hyperparameters.schedule("learning_rate", learning_rate, non_negative)
    decay_at = hyperparameters.schedule("weight_decay", weight_decay, non_negative)
    hyperparameters.choice("decoupled_weight_decay", decoupled_weight_decay, (False, True))
    mask = hyperparameters.decay_mask(weight_decay_mask)

    def update(
        grads: optax.Updates,
        state: CompensatedState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, CompensatedState]:
        storage = _storage(rule, state.inner_state if isinstance(state, CompensatedState) else None)
        require_params(grads, state, params)
        count = state.inner_state.count
        scale, decay, decayed = -rate_at(count), decay_at(count), None
        if hyperparameters.is_zero(decay) or grads is None:
            descent = _Descent(scale)
        elif params is None and (isinstance(decay, float) or callable(weight_decay)):
            raise ValueError("weight_decay needs the weights: call update(grads, state, params).")
        elif params is None:
            # inject_hyperparams traces even the default of 0. Any other value must not go unseen.
            descent = _Descent(jnp.where(decay == 0, scale, jnp.nan))
        elif decoupled_weight_decay:
            descent, decayed = _Descent(scale, decoupled_decay=decay), mask(params)
        else:
            descent, decayed = _Descent(scale, coupled_decay=decay), mask(params)
        plan = _Plan(rule, storage, decayed, compensates=True)
        return _update(plan, settings_at(count), descent, grads, state, params)

    return optax.GradientTransformationExtraArgs(compensated(bare(rule, settings_at)).init, update)


class _Plan(NamedTuple):
    """What is static about a step."""

    rule: Rule
    storage: Storage
    decayed: tuple[bool, ...] | None
    compensates: bool


def _storage(rule: Rule[Settings], state: object) -> Storage:
    if (storage := rule.storage(state)) is None:
        raise TypeError(
            "The state is not this optimizer's: make it with the same optimizer's init, or convert "
            "one with optax_ada.from_optax or optax_ada.from_torch."
        )
    return storage


@functools.partial(jax.jit, static_argnums=0)
def _update(
    plan: _Plan,
    settings: chex.ArrayTree,
    descent: _Descent,
    grads: optax.Updates,
    whole_state: CompensatedState,
    params: optax.Params | None,
) -> tuple[optax.Updates, CompensatedState]:
    rule, storage, state = plan.rule, plan.storage, whole_state.inner_state
    trees = [getattr(state, name) for name in storage.fields]
    gradients = leaves_like(trees[0], grads, "gradients")
    weights = leaves_like(trees[0], params, "params")
    if not gradients:
        state = state._replace(count=optax.safe_increment(state.count))
        return trees[0], whole_state._replace(inner_state=state)
    stored = list(zip(*map(jax.tree.leaves, trees), strict=True))
    carries = leaves_like(trees[0], whole_state.carry, "carries")
    trained = {
        i for i, g in enumerate(gradients) if has_gradient(g) and not storage.is_frozen(stored[i])
    }
    carried = {i for i in trained if plan.compensates and is_carried(weights[i], carries[i])}

    # All scalar work is done here, once: compile time grows with each operation on a leaf.
    settings, descent = _cast((settings, descent), widest_real((trees, grads)))
    settings = jax.tree.map(storage.admit, settings)
    rounds = bool(carried) or any(leaf[-1].dtype in (jnp.bfloat16, jnp.uint32) for leaf in stored)
    state = state._replace(count=(_cycled if rounds else optax.safe_increment)(state.count))
    state, settings, gain = rule.advance(state, settings)
    if descent.decoupled_decay is not None:
        descent = descent._replace(decoupled_decay=descent.scale * descent.decoupled_decay)
    descent = descent._replace(scale=descent.scale * gain)

    updates, watched = [], []
    for i, (grad, weight) in enumerate(zip(gradients, weights, strict=True)):
        if grad is None or i not in trained:
            updates.append(_no_update(weight, stored[i], storage))
            continue
        check_both_real_or_complex(grad, weight)
        decays = plan.decayed is not None and plan.decayed[i]
        update, stored[i], new_carry = _update_leaf(
            rule,
            storage,
            settings,
            descent if decays else _Descent(descent.scale),
            state.count,
            grad,
            stored[i],
            weight if decays or i in carried else None,
            carries[i] if i in carried else None,
        )
        updates.append(update)
        if new_carry is not None and weight is not None:
            carries[i] = new_carry
            watched.append((new_carry, weight))

    tree_of = functools.partial(jax.tree.unflatten, jax.tree.structure(trees[0]))
    if carried:
        failed = arrival.failed(watched, state.count, alone=carried == trained)
        for i in carried:
            updates[i] = _nan_if(failed, updates[i])
        whole_state = whole_state._replace(carry=tree_of(carries))
    fields = {name: tree_of([leaf[n] for leaf in stored]) for n, name in enumerate(storage.fields)}
    return tree_of(updates), whole_state._replace(inner_state=state._replace(**fields))


def _cycled(count: jax.Array) -> jax.Array:
    """The next count. Rounding needs it to keep changing, so at int32's limit it steps back."""
    return count + jnp.where(count == np.iinfo(np.int32).max, 1 - _COUNT_CYCLE, 1)


@jax.jit
def _nan_if(failed: jax.Array, update: jax.Array) -> jax.Array:
    return jnp.where(failed, jnp.nan, update)


def _no_update(weight: Leaf, stored: Arrays, storage: Storage) -> jax.Array:
    if weight is not None:
        return jnp.zeros_like(weight)
    return jnp.zeros_like(stored[0] if storage.is_frozen(stored) else storage.load(stored)[0])


# Jitted so that leaves of one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _update_leaf(
    rule: Rule[Settings],
    storage: Storage,
    settings: Settings,
    descent: _Descent,
    count: jax.Array,
    grad: jax.Array,
    stored: Arrays,
    weight: Leaf,
    old_carry: Leaf,
) -> _Stepped:
    moments = storage.load(stored)
    real = widest_real((grad, moments))
    result = grad.dtype if is_inexact(grad.dtype) else with_precision(moments[0].dtype, real)
    settings = _cast(settings, real)
    grad, (scale, coupled, decoupled), wide_weight = _cast(
        (grad, descent, weight), with_precision(result, real)
    )

    def total_gradient(grad: jax.Array) -> jax.Array:
        return grad if coupled is None or wide_weight is None else grad + coupled * wide_weight

    def update_from(grad: jax.Array, stored: Arrays) -> jax.Array:
        update = scale * rule.direction(total_gradient(grad), storage.load(stored), settings)
        return (
            update if decoupled is None or wide_weight is None else update + decoupled * wide_weight
        )

    moments = rule.accumulate(storage.admit(total_gradient(grad)), moments, settings, count)
    stored = storage.save(moments, count)
    update = update_from(grad, stored)
    if weight is None or old_carry is None:
        return _Stepped(update.astype(result), stored, None)
    # XLA would keep an update that two loops share in a full-size temporary. So the second loop
    # gets its own, from inputs times a 1 that XLA cannot recognize.
    one = jnp.minimum(count, 1)
    again = update_from(*jax.tree.map(lambda x: x * one.astype(x.dtype), (grad, stored)))
    sent, new_carry = carry.settle(update, again, old_carry, weight, count, dtype=np.dtype(result))
    return _Stepped(sent, stored, new_carry)


def _cast(tree: Tree, dtype: np.dtype) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)
