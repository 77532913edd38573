"""One update by any Optax transformation, including those that need more than the usual call."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax


class WithSlowWeights(NamedTuple):
    """The state of `optax.lookahead` over plain weights, which are its fast ones."""

    slow: optax.Params
    inner: optax.OptState


def init(tx: optax.GradientTransformation, params: optax.Params) -> optax.OptState:
    state = tx.init(params)
    if _holds(state, _is_private):
        raise TypeError(
            "Differentially private aggregation needs a gradient for each example, and `training` "
            "computes their mean. Give your own training step to sweeps.from_step."
        )
    if isinstance(params, optax.LookaheadParams) or not _holds(state, _looks_ahead):
        return state
    return WithSlowWeights(params, tx.init(optax.LookaheadParams.init_synced(params)))


def update(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    loss: jax.Array,
    grads: optax.Updates,
    loss_at: Callable[[optax.Params], jax.Array],
) -> tuple[optax.Params, optax.OptState]:
    """The new weights and the new state."""
    if isinstance(params, optax.LookaheadParams) and _holds(state, _looks_ahead):
        # The loss may read either copy of the weights, but only the fast one takes a gradient.
        grads = optax.tree.add(*grads)
    # JAX's gradient of a complex weight is the conjugate of the direction of ascent.
    grads = jax.tree.map(jnp.conj, grads)

    # SAM and the line searches refuse an argument that they do not know.
    extra: dict[str, object] = {"value": loss, "grad": grads, "value_fn": loss_at}
    if _holds(state, lambda node: isinstance(node, optax.contrib.SAMState)):
        extra = {"grad_fn": lambda at, _: jax.tree.map(jnp.conj, jax.grad(loss_at)(at))}
    elif _holds(state, lambda node: isinstance(node, optax.contrib.HutchinsonState)):
        extra["obj_fn"] = loss_at

    def step(params: optax.Params, state: optax.OptState) -> tuple[optax.Params, optax.OptState]:
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    if not isinstance(state, WithSlowWeights):
        return step(params, state)
    (fast, slow), inner = step(optax.LookaheadParams(params, state.slow), state.inner)
    return fast, WithSlowWeights(slow, inner)


def with_own_hyperparameters(
    tx: optax.GradientTransformation, params: optax.Params, state: optax.OptState, t: jax.Array
) -> optax.OptState:
    """`inject_hyperparams` keeps its values in the state, so a warm start must renew them."""

    def renewed(old: optax.OptState, new: optax.OptState) -> optax.OptState:
        if not _injects(old):
            return old
        return old._replace(
            hyperparams=optax.tree.where(t == 0, new.hyperparams, old.hyperparams),
            inner_state=jax.tree.map(renewed, old.inner_state, new.inner_state, is_leaf=_injects),
        )

    if not _holds(state, _injects):
        return state
    return jax.tree.map(renewed, state, init(tx, params), is_leaf=_injects)


def _holds(state: optax.OptState, is_wanted: Callable[[object], bool]) -> bool:
    return any(map(is_wanted, jax.tree.leaves(state, is_leaf=is_wanted)))


def _is_private(node: object) -> bool:
    return isinstance(node, optax.contrib.DifferentiallyPrivateAggregateState)


def _looks_ahead(node: object) -> bool:
    return isinstance(node, optax.LookaheadState)


def _injects(node: object) -> bool:
    return hasattr(node, "hyperparams") and hasattr(node, "inner_state")
