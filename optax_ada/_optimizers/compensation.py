"""Keeps updates that are too small for 16-bit weights."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from optax_ada._optimizers import carry
from optax_ada._optimizers.precision import is_narrow, zeros_sharded_like
from optax_ada._optimizers.storage import is_packed
from optax_ada._optimizers.trees import (
    check_float16_fits,
    check_trainable,
    is_placeholder,
    leaves_like,
    restricted_to,
)

_NO_CARRY = (
    "params has a 16-bit weight, but init saw a wider type and made no carry for it, so rounding "
    "would drop its small updates. Call init after casting the weights."
)


class CompensatedState(NamedTuple):
    """State of `compensated`, and so of `adadelta` and `amsgrad`.

    Attributes:
        inner_state: The wrapped transformation's state.
        carry: For each 16-bit weight, its exact value in float32. Beside packed moments, only the
            part that rounding dropped, as int16. None for wider leaves, and None as a whole if all
            are wider.

    Example:
        >>> import jax.numpy as jnp, optax_ada
        >>> state = optax_ada.amsgrad(1e-3, last=True).init(jnp.ones(2, jnp.bfloat16))
        >>> state.carry
        Array([1., 1.], dtype=float32)
    """

    inner_state: optax.OptState
    carry: chex.ArrayTree | None


def compensated(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Keeps the small updates that `optax.apply_updates` would round off a 16-bit weight.

    It keeps each such weight's exact value, and sends the update that takes the weight to that
    value, rounded. `tx` sees float32 weights and gradients in place of 16-bit ones. Wider leaves
    pass through and store nothing. Nothing may change the updates afterwards, so wrap the whole
    chain.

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
        return CompensatedState(inner_state, _initial_carry(params, is_packed(inner_state)))

    def update(
        grads: optax.Updates,
        state: CompensatedState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, CompensatedState]:
        has_gradients = bool(jax.tree.leaves(grads))
        if has_gradients and params is None and state.carry is not None:
            raise ValueError(
                "16-bit weights need params, or rounding would drop their small updates: call "
                "update(grads, state, params)."
            )
        if not (has_gradients and has_narrow_leaf(params)):
            updates, inner_state = inner.update(grads, state.inner_state, params, **extra_args)
            return updates, CompensatedState(inner_state, state.carry)
        updates, inner_state = inner.update(
            jax.tree.map(_widen, grads),
            state.inner_state,
            _exact_weights(params, state.carry),
            **extra_args,
        )
        # Under optax.lookahead the updates, like the weights, have a fast and a slow part.
        if isinstance(updates, optax.LookaheadParams):
            grads = optax.LookaheadParams(grads, grads)
        updates, carries = _settle(updates, state.carry, grads, restricted_to(updates, params))
        return updates, CompensatedState(inner_state, carries)

    return optax.GradientTransformationExtraArgs(init, update)


def has_narrow_leaf(tree: chex.ArrayTree) -> bool:
    return any(map(_has_narrow_type, jax.tree.leaves(tree)))


def _has_narrow_type(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and is_narrow(leaf.dtype)


def _widen(leaf: jax.Array) -> jax.Array:
    return leaf.astype(jnp.float32) if _has_narrow_type(leaf) else leaf


def _initial_carry(params: optax.Params, packed: bool) -> chex.ArrayTree | None:
    if is_placeholder(params):
        # Only a leaf here matches every real carry, be it None, partial or whole.
        return jnp.zeros(())
    int16_zeros = functools.partial(zeros_sharded_like, dtype=jnp.int16)
    start = int16_zeros if packed else functools.partial(jnp.asarray, dtype=jnp.float32)
    carries = jax.tree.map(lambda leaf: start(leaf) if _has_narrow_type(leaf) else None, params)
    return carries if has_narrow_leaf(params) else None


def _exact_weights(params: optax.Params, carries: chex.ArrayTree | None) -> optax.Params:
    weights, structure = jax.tree.flatten(params)
    stored = leaves_like(params, restricted_to(params, carries), "state.carry")
    exact = [
        carry.exact_weight(w, c) if c is not None and _has_narrow_type(w) else _widen(w)
        for w, c in zip(weights, stored, strict=True)
    ]
    return jax.tree.unflatten(structure, exact)


@jax.jit
def _settle(
    updates: optax.Updates,
    carries: chex.ArrayTree | None,
    grads: optax.Updates,
    params: optax.Params,
) -> tuple[optax.Updates, chex.ArrayTree | None]:
    """Returns updates in the gradients' types, and the new carries."""
    exact, structure = jax.tree.flatten(updates)
    others = (leaves_like(updates, tree, "params") for tree in (carries, grads, params))
    sent, carried = [], []
    for update, stored, grad, weight in zip(exact, *others, strict=True):
        like = weight if grad is None or not jnp.issubdtype(grad.dtype, jnp.floating) else grad
        check_float16_fits(grad, weight)
        if grad is not None and _has_narrow_type(weight):
            if stored is None:
                raise TypeError(_NO_CARRY)
            update, stored = carry.settle(update, weight, stored, like.dtype)
        elif _has_narrow_type(like):
            update = update.astype(like.dtype)
        sent.append(update)
        carried.append(stored)
    new_carries = None if carries is None else jax.tree.unflatten(structure, carried)
    return jax.tree.unflatten(structure, sent), new_carries
