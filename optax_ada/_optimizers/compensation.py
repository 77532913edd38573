"""Keeps updates that are too small for 16-bit weights."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from optax_ada._optimizers import carry
from optax_ada._optimizers.precision import is_narrow, zeros_sharded_like
from optax_ada._optimizers.storage import packed_parts
from optax_ada._optimizers.trees import Leaf, check_trainable, is_placeholder, leaves_like


class CompensatedState(NamedTuple):
    """State of `compensated`, and so of `adadelta` and `amsgrad`.

    Attributes:
        inner_state: The wrapped transformation's state.
        carry: What rounding has so far kept from each 16-bit weight: in float32, or beside packed
            moments encoded as int16. None for wider leaves, and None as a whole if all are wider.

    Example:
        >>> import jax.numpy as jnp, optax_ada
        >>> state = optax_ada.amsgrad(1e-3).init(jnp.ones(2, jnp.bfloat16))
        >>> state.carry
        Array([0., 0.], dtype=float32)
    """

    inner_state: optax.OptState
    carry: chex.ArrayTree | None


def compensated(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Carries what `optax.apply_updates` rounds off a 16-bit weight into its next update.

    `tx` sees float32 weights and gradients in place of 16-bit ones. Wider leaves pass through
    and store nothing. The carry is right only for the update that is really applied, so wrap
    the whole chain. `adadelta` and `amsgrad` do this themselves: you need it only when another
    transformation follows them, or for another optimizer.

    Args:
        tx: Any Optax transformation. With 16-bit weights, `update` needs `params`.

    Example:
        >>> import jax.numpy as jnp, optax, optax_ada
        >>> tx = optax_ada.compensated(optax.sgd(1e-3))
        >>> weight = jnp.ones((), jnp.bfloat16)
        >>> state = tx.init(weight)
        >>> for _ in range(500):
        ...     update, state = tx.update(jnp.ones_like(weight), state, weight)
        ...     weight = optax.apply_updates(weight, update)
        >>> float(weight)
        0.5
    """
    inner = optax.with_extra_args_support(tx)

    def init(params: optax.Params) -> CompensatedState:
        check_trainable(params)
        inner_state = inner.init(jax.tree.map(_widen, params))
        dtype = jnp.int16 if packed_parts(inner_state) else jnp.float32
        return CompensatedState(inner_state, _initial_carry(params, dtype))

    def update(
        grads: optax.Updates,
        state: CompensatedState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, CompensatedState]:
        require_params(grads, state, params)
        has_narrow_weights = any(map(_has_narrow_type, jax.tree.leaves(params)))
        if not (jax.tree.leaves(grads) and has_narrow_weights):
            updates, inner_state = inner.update(grads, state.inner_state, params, **extra_args)
            return updates, CompensatedState(inner_state, state.carry)
        wide_grads, wide_params = jax.tree.map(_widen, (grads, params))
        updates, inner_state = inner.update(
            wide_grads, state.inner_state, wide_params, **extra_args
        )
        # Under optax.lookahead the updates, like the weights, have a fast and a slow part.
        if isinstance(updates, optax.LookaheadParams):
            grads = optax.LookaheadParams(grads, grads)
        # An int16 carry takes its rounding noise from the count of the packed moments.
        count = next((part.count for part in packed_parts(inner_state)), 0)
        updates, carries = _settle(updates, state.carry, grads, params, count)
        return updates, CompensatedState(inner_state, carries)

    return optax.GradientTransformationExtraArgs(init, update)


def require_params(
    grads: optax.Updates, state: CompensatedState, params: optax.Params | None
) -> None:
    if params is None and state.carry is not None and jax.tree.leaves(grads):
        raise ValueError(
            "16-bit weights need params, or rounding would drop their small updates: call "
            "update(grads, state, params)."
        )


def is_carried(weight: Leaf, stored: Leaf) -> bool:
    """Whether this weight needs its carry. Raises if it does and has none."""
    if _has_narrow_type(weight) and stored is None:
        raise TypeError(
            "params has a 16-bit weight, but init saw a wider type and made no carry for it, so "
            "rounding would drop its small updates. Call init after casting the weights."
        )
    return _has_narrow_type(weight)


def _has_narrow_type(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and is_narrow(leaf.dtype)


def _widen(leaf: jax.Array) -> jax.Array:
    return leaf.astype(jnp.float32) if _has_narrow_type(leaf) else leaf


def _initial_carry(params: optax.Params, dtype: type) -> chex.ArrayTree | None:
    if is_placeholder(params):
        # Only a leaf here matches every real carry, be it None, partial or whole.
        return jnp.zeros(())
    if not any(map(_has_narrow_type, jax.tree.leaves(params))):
        return None
    return jax.tree.map(
        lambda leaf: zeros_sharded_like(leaf, dtype) if _has_narrow_type(leaf) else None, params
    )


@jax.jit
def _settle(
    updates: optax.Updates,
    carries: chex.ArrayTree,
    grads: optax.Updates,
    params: optax.Params,
    count: jax.Array,
) -> tuple[optax.Updates, chex.ArrayTree]:
    """Returns updates in the gradients' types, and the new carries."""
    exact, structure = jax.tree.flatten(updates)
    others = (leaves_like(updates, tree, "params") for tree in (carries, grads, params))
    sent, carried = [], []
    for update, stored, grad, weight in zip(exact, *others, strict=True):
        like = grad if grad is not None and jnp.issubdtype(grad.dtype, jnp.floating) else weight
        if is_carried(weight, stored):
            update, stored = carry.settle_unwatched(update, stored, weight, count, dtype=like.dtype)
        elif _has_narrow_type(like):
            update = update.astype(like.dtype)
        sent.append(update)
        carried.append(stored)
    return jax.tree.unflatten(structure, sent), jax.tree.unflatten(structure, carried)
