"""Puts the moments of another library into our state."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ada._optimizers.amsgrad import log_decay
from optax_ada._optimizers.compensation import CompensatedState
from optax_ada._optimizers.trees import leaves_like

Ported = tuple[optax.GradientTransformationExtraArgs, CompensatedState]


def filled(
    fresh: CompensatedState, count: int, trees: Mapping[str, Any], decays: Sequence[float]
) -> CompensatedState:
    """Puts moments into a fresh state, keeping its types and sharding."""
    state = fresh.inner_state
    fields = {"count": jnp.asarray(count, jnp.int32)}
    for name, tree in trees.items():
        zeros, structure = jax.tree.flatten(getattr(state, name))
        values = leaves_like(getattr(state, name), tree, f"the converted {name}")
        if any(value is None or not np.isfinite(value).all() for value in values):
            raise ValueError(f"The stored {name} is missing or not finite for some parameters.")
        fields[name] = jax.tree.unflatten(
            structure,
            [
                zero + jnp.asarray(value, zero.dtype)
                for zero, value in zip(zeros, values, strict=True)
            ],
        )
    for name, decay in zip(("mean_log_b1", "mean_log_b2"), decays, strict=False):
        fields[name] = log_decay(jnp.asarray(1 - decay, getattr(state, name).dtype))
    return fresh._replace(inner_state=state._replace(**fields))
