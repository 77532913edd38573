"""Keeps updates that are too small for 16-bit weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ada._optimizers.precision import is_narrow, zeros_sharded_like
from optax_ada._optimizers.rounding import round_to_nearest
from optax_ada._optimizers.trees import check_trainable, leaves_like


class CompensatedState(NamedTuple):
    """State of `compensated`, and so of `adadelta` and `amsgrad`.

    Attributes:
        inner_state: The wrapped transformation's state.
        carry: What rounding has so far kept from each 16-bit weight, in float32. None for wider
            leaves, and None as a whole if all are wider.

    Example:
        >>> import jax.numpy as jnp, optax_ada
        >>> state = optax_ada.amsgrad(1e-3).init(jnp.ones(2, jnp.bfloat16))
        >>> state.carry
        Array([0., 0.], dtype=float32)
    """

    inner_state: optax.OptState
    carry: Any


def compensated(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Carries what `optax.apply_updates` rounds off a 16-bit weight into its next update.

    `tx` sees float32 weights and gradients in place of 16-bit ones. Wider leaves pass through
    and store nothing. The carry is right only for the update that is really applied, so wrap
    the whole chain. `adadelta` and `amsgrad` do this themselves: you need it only when another
    transformation follows them, or for another optimizer.

    Args:
        tx: Any Optax transformation. `update` needs `params` to keep the carry.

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
        return CompensatedState(inner.init(jax.tree.map(_widen, params)), _initial_carry(params))

    def update(
        grads: optax.Updates, state: CompensatedState, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, CompensatedState]:
        if state.carry is None or not jax.tree.leaves(grads):
            updates, inner_state = inner.update(grads, state.inner_state, params, **extra_args)
            return updates, CompensatedState(inner_state, state.carry)
        wide_grads, wide_params = jax.tree.map(_widen, (grads, params))
        updates, inner_state = inner.update(
            wide_grads, state.inner_state, wide_params, **extra_args
        )
        updates, carry = _settle(updates, state.carry, grads, params)
        return updates, CompensatedState(inner_state, carry)

    return optax.GradientTransformationExtraArgs(init, update)


def _has_narrow_type(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and is_narrow(leaf.dtype)


def _widen(leaf: Any) -> Any:
    return leaf.astype(jnp.float32) if _has_narrow_type(leaf) else leaf


def _initial_carry(params: optax.Params) -> Any:
    leaves = jax.tree.leaves(params)
    if not leaves:
        # optax.tree_map_params probes `init` with a leafless tree. Only a leaf here matches
        # every real carry, be it None, partial or whole.
        return jnp.zeros(())
    if not any(map(_has_narrow_type, leaves)):
        return None
    return jax.tree.map(
        lambda leaf: zeros_sharded_like(leaf, jnp.float32) if _has_narrow_type(leaf) else None,
        params,
    )


@jax.jit
def _settle(updates: Any, carries: Any, grads: Any, params: Any) -> tuple[Any, Any]:
    """Returns updates in the gradients' types, and the new carries."""
    structure = jax.tree.structure(updates)
    sent, carried = [], []
    for update, carry, grad, param in zip(
        *(leaves_like(updates, tree, "params") for tree in (updates, carries, grads, params)),
        strict=True,
    ):
        has_gradient = grad is not None and jnp.issubdtype(grad.dtype, jnp.floating)
        if carry is not None and param is not None and has_gradient:
            update, carry = _settle_leaf(update, carry, param, jnp.zeros((), grad.dtype))
        elif has_gradient or (carry is not None and param is not None):
            update = update.astype((grad if has_gradient else param).dtype)
        sent.append(update)
        carried.append(carry)
    return jax.tree.unflatten(structure, sent), jax.tree.unflatten(structure, carried)


@jax.jit
def _settle_leaf(
    update: jax.Array, carry: jax.Array, param: jax.Array, like: jax.Array
) -> tuple[jax.Array, jax.Array]:
    wanted = update.astype(carry.dtype) + carry
    start = jnp.where(jnp.isfinite(param), param, 0).astype(carry.dtype)

    def movement(step: jax.Array) -> jax.Array:
        return round_to_nearest(start + step, np.dtype(param.dtype)) - start

    # A whole number of the weight's steps lands on one value however the compiler fuses the sum.
    sent = round_to_nearest(movement(wanted), np.dtype(like.dtype))
    return sent.astype(like.dtype), wanted - movement(sent)
