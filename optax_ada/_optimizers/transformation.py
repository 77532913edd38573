"""Turns an update rule for one array into Optax transformations for any tree."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ada._optimizers import hyperparameters
from optax_ada._optimizers.compensation import CompensatedState, compensated
from optax_ada._optimizers.precision import is_inexact, wide, widest_real, with_precision
from optax_ada._optimizers.trees import (
    check_both_real_or_complex,
    check_trainable,
    is_trained,
    leaves_like,
)


class Rule(Protocol):
    """An optimizer's arithmetic. Hashable: equal rules share their compiled code."""

    @property
    def moments(self) -> tuple[str, ...]:
        """The state's fields that are trees like the parameters. The first has their shapes."""

    def init(self, params: optax.Params) -> Any: ...

    def advance(self, state: Any, settings: Any) -> tuple[Any, Any, Any]:
        """Returns the state with new scalars, what `step` needs, and a factor for its result."""

    def step(
        self, grad: jax.Array, moments: tuple[jax.Array, ...], shared: Any, count: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """The direction and new moments of one leaf. `grad` is in the type to compute in."""


class Descent(NamedTuple):
    """`update = scale * direction(grad + coupled_decay * param) + decoupled_decay * param`."""

    scale: Any = 1.0
    coupled_decay: Any = None
    decoupled_decay: Any = None


Settings = Callable[[jax.Array], Any]


def bare(rule: Rule, settings: Settings) -> optax.GradientTransformationExtraArgs:
    """The rule alone. `settings` gives its hyper-parameters after a number of updates."""

    def init(params: optax.Params) -> Any:
        check_trainable(params)
        return rule.init(params)

    def update(grads: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        _check_state(rule, state)
        return _update_tree(rule, None, settings(state.count), Descent(), grads, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


def optimizer(
    rule: Rule,
    settings: Settings,
    learning_rate: hyperparameters.ScalarOrSchedule,
    weight_decay: hyperparameters.Scalar,
    decoupled_weight_decay: bool,
    weight_decay_mask: Any,
) -> optax.GradientTransformationExtraArgs:
    """The rule with weight decay, a learning rate and compensation, compiled as one program."""
    rate = hyperparameters.schedule("learning_rate", learning_rate, hyperparameters.NON_NEGATIVE)
    decay = hyperparameters.scalar("weight_decay", weight_decay, hyperparameters.NON_NEGATIVE)
    hyperparameters.choice("decoupled_weight_decay", decoupled_weight_decay, (False, True))
    mask = hyperparameters.decay_mask(weight_decay_mask)

    def update(
        grads: Any, state: CompensatedState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, CompensatedState]:
        _check_state(rule, state.inner_state if isinstance(state, CompensatedState) else None)
        count = state.inner_state.count
        scale, decayed = -rate(count), None
        if hyperparameters.is_zero(decay) or grads is None:
            descent = Descent(scale)
        elif params is None and isinstance(decay, float):
            raise ValueError("weight_decay needs the weights: call update(grads, state, params).")
        elif params is None:
            # inject_hyperparams traces even the default of 0. Any other value must not go unseen.
            descent = Descent(jnp.where(decay == 0, scale, jnp.nan))
        elif decoupled_weight_decay:
            descent, decayed = Descent(scale, decoupled_decay=decay), mask(params)
        else:
            descent, decayed = Descent(scale, coupled_decay=decay), mask(params)
        return _descend(rule, decayed, settings(count), descent, grads, state, params)

    return optax.GradientTransformationExtraArgs(compensated(bare(rule, settings)).init, update)


def _check_state(rule: Rule, state: Any) -> None:
    if not all(hasattr(state, name) for name in (*rule.moments, "count")):
        raise TypeError(
            "The state is not this optimizer's: make it with the same optimizer's init, or convert "
            "one with optax_ada.from_optax or optax_ada.from_torch."
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _descend(
    rule: Rule, decayed: tuple[bool, ...] | None, settings: Any, descent: Descent, *args: Any
) -> tuple[Any, CompensatedState]:
    update = functools.partial(_update_tree, rule, decayed, settings, descent)
    return compensated(optax.GradientTransformation(rule.init, update)).update(*args)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _update_tree(
    rule: Rule,
    decayed: tuple[bool, ...] | None,
    settings: Any,
    descent: Descent,
    grads: Any,
    state: Any,
    params: Any,
) -> tuple[Any, Any]:
    trees = [getattr(state, name) for name in rule.moments]
    structure = jax.tree.structure(trees[0])
    leaves = zip(
        leaves_like(trees[0], grads, "gradients"),
        leaves_like(trees[0], params, "params"),
        zip(*map(jax.tree.leaves, trees), strict=True),
        strict=True,
    )
    # All scalar work is done here, once: compile time grows with each operation on a leaf.
    settings, descent = _cast((settings, descent), widest_real((trees, grads)))
    state = state._replace(count=optax.safe_increment(state.count))
    state, shared, gain = rule.advance(state, settings)
    if descent.decoupled_decay is not None:
        descent = descent._replace(decoupled_decay=descent.scale * descent.decoupled_decay)
    descent = descent._replace(scale=descent.scale * gain)
    without_decay = Descent(descent.scale)
    updates, new_moments = [], []
    for index, (grad, param, moments) in enumerate(leaves):
        if not is_trained(grad, moments[0]):
            update = jnp.zeros_like(moments[0] if param is None else param)
        else:
            check_both_real_or_complex(grad, param)
            own = (descent, param) if decayed and decayed[index] else (without_decay, None)
            update, moments = _update_leaf(rule, shared, state.count, grad, moments, *own)
        updates.append(update)
        new_moments.append(moments)
    new_trees = {
        name: jax.tree.unflatten(structure, [moments[position] for moments in new_moments])
        for position, name in enumerate(rule.moments)
    }
    return jax.tree.unflatten(structure, updates), state._replace(**new_trees)


# Jitted so that leaves of one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=0)
def _update_leaf(
    rule: Rule,
    shared: Any,
    count: jax.Array,
    grad: jax.Array,
    moments: tuple[jax.Array, ...],
    descent: Descent,
    param: Any,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    result = grad.dtype if is_inexact(grad.dtype) else wide(moments[0].dtype)
    real = widest_real((grad, moments))
    grad, (scale, coupled, decoupled), param = _cast(
        (grad, descent, param), with_precision(result, real)
    )
    if coupled is not None:
        grad += coupled * param
    direction, moments = rule.step(grad, moments, _cast(shared, real), count)
    update = scale * direction
    if decoupled is not None:
        update += decoupled * param
    return update.astype(result), moments


def _cast(tree: Any, dtype: np.dtype) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)
