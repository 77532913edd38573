"""Turns an update rule for one array into Optax transformations for any tree."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ada._optimizers import hyperparameters
from optax_ada._optimizers.compensation import CompensatedState, compensated, has_narrow_leaf
from optax_ada._optimizers.hyperparameters import Checked, Mask, ScalarOrSchedule
from optax_ada._optimizers.precision import is_inexact, widest_real, with_precision
from optax_ada._optimizers.storage import Arrays, Storage
from optax_ada._optimizers.trees import (
    Leaf,
    check_both_real_or_complex,
    check_float16_fits,
    check_trainable,
    leaves_like,
    restricted_to,
)

_UNDECLARED = (
    "With 16-bit weights, small updates are kept only if nothing changes the updates afterwards. "
    "Wrap the whole transformation, optax_ada.compensated(optax.chain(...)), or pass last=True if "
    "this optimizer's updates go straight to optax.apply_updates."
)
# How far the count steps back at int32's limit. Resume folders record this constant.
_COUNT_CYCLE = 196_608


class RuleState(Protocol):
    """A named tuple with a count, the fields of its storage, and any scalars of the rule."""

    @property
    def count(self) -> jax.Array: ...

    @property
    def _replace(self) -> Callable[..., Self]: ...


State = TypeVar("State", bound=RuleState)
Settings = TypeVar("Settings")
Tree = TypeVar("Tree")


class Rule(Protocol[State, Settings]):
    """An optimizer's arithmetic. Hashable: equal rules share their compiled code.

    `Settings` is a pytree of the scalars that all leaves share in one step.
    """

    def init(self, params: optax.Params) -> State: ...

    def storage(self, state: object) -> Storage | None:
        """How this state keeps its moments, or None if it is not a state of this rule."""

    def advance(self, state: State, settings: Settings) -> tuple[State, Settings, Checked]:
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


def bare(
    rule: Rule[State, Settings],
    settings_at: Callable[[jax.Array], Settings],
    descent_at: Callable[[jax.Array, optax.Params], _Descent] = lambda count, params: _Descent(),
    mask: Callable[[optax.Params], tuple[bool, ...]] = lambda params: (),
) -> optax.GradientTransformationExtraArgs:
    """The rule with no compensation. The functions of a count get the number of updates done."""

    def init(params: optax.Params) -> State:
        check_trainable(params)
        return rule.init(params)

    def update(
        grads: optax.Updates, state: State, params: optax.Params | None = None, **extra_args: object
    ) -> tuple[optax.Updates, State]:
        params = restricted_to(getattr(state, _storage(rule, state).fields[0]), params)
        descent = _Descent() if grads is None else descent_at(state.count, params)
        decays = descent.coupled_decay is not None or descent.decoupled_decay is not None
        decayed = mask(params) if decays else None
        return _update(rule, decayed, settings_at(state.count), descent, grads, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


def optimizer(
    rule: Rule[State, Settings],
    settings_at: Callable[[jax.Array], Settings],
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule,
    decoupled_weight_decay: bool,
    weight_decay_mask: Mask,
    last: bool,
) -> optax.GradientTransformationExtraArgs:
    """The rule with weight decay, a learning rate and compensation."""
    non_negative = hyperparameters.NON_NEGATIVE
    rate_at = hyperparameters.schedule("learning_rate", learning_rate, non_negative)
    decay_at = hyperparameters.schedule("weight_decay", weight_decay, non_negative)
    hyperparameters.choice("decoupled_weight_decay", decoupled_weight_decay, (False, True))
    hyperparameters.choice("last", last, (False, True))

    def descent_at(count: jax.Array, params: optax.Params | None) -> _Descent:
        scale, decay = -rate_at(count), decay_at(count)
        if hyperparameters.is_zero(decay):
            return _Descent(scale)
        if params is not None and decoupled_weight_decay:
            return _Descent(scale, decoupled_decay=decay)
        if params is not None:
            return _Descent(scale, coupled_decay=decay)
        if isinstance(decay, float) or callable(weight_decay):
            raise ValueError("weight_decay needs the weights: call update(grads, state, params).")
        # inject_hyperparams traces even the default of 0. Any other value must not go unseen.
        return _Descent(jnp.where(decay == 0, scale, jnp.nan))

    mask = hyperparameters.decay_mask(weight_decay_mask)
    whole = compensated(bare(rule, settings_at, descent_at, mask))

    def init(params: optax.Params) -> CompensatedState:
        if not last and has_narrow_leaf(params):
            raise ValueError(_UNDECLARED)
        return whole.init(params)

    def update(
        grads: optax.Updates,
        state: CompensatedState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, CompensatedState]:
        _storage(rule, state.inner_state if isinstance(state, CompensatedState) else None)
        # A state that was restored from a checkpoint has not been through this `init`.
        if not last and state.carry is not None and has_narrow_leaf(params):
            raise ValueError(_UNDECLARED)
        return whole.update(grads, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


def _storage(rule: Rule[State, Settings], state: object) -> Storage:
    if (storage := rule.storage(state)) is None:
        raise TypeError(
            "The state is not this optimizer's: make it with the same optimizer's init, or convert "
            "one with optax_ada.from_optax or optax_ada.from_torch."
        )
    return storage


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(
    rule: Rule[State, Settings],
    decayed: tuple[bool, ...] | None,
    settings: Settings,
    descent: _Descent,
    grads: optax.Updates,
    state: State,
    params: optax.Params | None,
) -> tuple[optax.Updates, State]:
    storage = _storage(rule, state)
    trees = [getattr(state, name) for name in storage.fields]
    gradients = leaves_like(trees[0], grads, "gradients")
    weights = leaves_like(trees[0], params, "params")
    if not gradients:
        return trees[0], state._replace(count=optax.safe_increment(state.count))
    stored = list(zip(*map(jax.tree.leaves, trees), strict=True))

    # All scalar work is done here, once: compile time grows with each operation on a leaf.
    settings, descent = _cast((settings, descent), widest_real((trees, grads)))
    settings = jax.tree.map(storage.admit, settings)
    rounds = any(leaf[-1].dtype in (jnp.bfloat16, jnp.uint32) for leaf in stored)
    state = state._replace(count=(_cycled if rounds else optax.safe_increment)(state.count))
    state, settings, gain = rule.advance(state, settings)
    if descent.decoupled_decay is not None:
        descent = descent._replace(decoupled_decay=descent.scale * descent.decoupled_decay)
    descent = descent._replace(scale=descent.scale * gain)

    updates = []
    for i, (grad, weight) in enumerate(zip(gradients, weights, strict=True)):
        if grad is None or grad.dtype == jax.dtypes.float0 or storage.is_frozen(stored[i]):
            updates.append(_no_update(weight, stored[i], storage))
            continue
        check_both_real_or_complex(grad, weight)
        check_float16_fits(grad, weight)
        own = descent if decayed and decayed[i] else _Descent(descent.scale)
        update, stored[i] = _update_leaf(
            rule, storage, settings, own, state.count, grad, stored[i], weight
        )
        updates.append(update)

    tree_of = functools.partial(jax.tree.unflatten, jax.tree.structure(trees[0]))
    fields = {name: tree_of([leaf[n] for leaf in stored]) for n, name in enumerate(storage.fields)}
    return tree_of(updates), state._replace(**fields)


def _cycled(count: jax.Array) -> jax.Array:
    """The next count. Rounding needs it to keep changing, so at int32's limit it steps back."""
    return count + jnp.where(count == np.iinfo(np.int32).max, 1 - _COUNT_CYCLE, 1)


def _no_update(weight: Leaf, stored: Arrays, storage: Storage) -> jax.Array:
    if weight is not None:
        return jnp.zeros_like(weight)
    return jnp.zeros_like(stored[0] if storage.is_frozen(stored) else storage.load(stored)[0])


# Jitted so that leaves of one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _update_leaf(
    rule: Rule[State, Settings],
    storage: Storage,
    settings: Settings,
    descent: _Descent,
    count: jax.Array,
    grad: jax.Array,
    stored: Arrays,
    weight: Leaf,
) -> tuple[jax.Array, Arrays]:
    """One leaf's update and new stored moments."""
    moments = storage.load(stored)
    real = widest_real((grad, moments))
    result = grad.dtype if is_inexact(grad.dtype) else with_precision(moments[0].dtype, real)
    settings = _cast(settings, real)
    grad, descent = _cast((grad, descent), with_precision(result, real))
    if descent.coupled_decay is not None and weight is not None:
        grad += descent.coupled_decay * weight.astype(grad.dtype)
    stored = storage.save(rule.accumulate(storage.admit(grad), moments, settings, count), count)
    update = descent.scale * rule.direction(grad, storage.load(stored), settings)
    if descent.decoupled_decay is not None and weight is not None:
        update += descent.decoupled_decay * weight.astype(grad.dtype)
    return update.astype(result), stored


def _cast(tree: Tree, dtype: np.dtype) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)
