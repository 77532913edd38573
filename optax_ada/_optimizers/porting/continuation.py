"""Makes an optimizer start from another library's moments."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ada._optimizers.amsgrad import PackedAmsgradState, log_decay
from optax_ada._optimizers.compensation import CompensatedState
from optax_ada._optimizers.storage import is_packed, unpacked
from optax_ada._optimizers.trees import Path, is_placeholder, map_by_path

Ported: TypeAlias = tuple[optax.GradientTransformationExtraArgs, optax.OptState]


class PortedRun(NamedTuple):
    """Where a run stands. The arrays must be copies that nothing else changes or donates."""

    steps: int
    moments: Mapping[str, Mapping[Path, np.ndarray]]  # By our field's name, then by leaf.
    decays: tuple[float, ...] = ()  # AMSGrad's b1 and b2.
    corrects_maximum: bool = False  # True in the "optax" convention.


def continuing(
    tx: optax.GradientTransformationExtraArgs, progress: PortedRun
) -> optax.GradientTransformationExtraArgs:
    """`tx` with an `init` that returns the run's state, since Flax calls `init` itself."""
    for name, arrays in progress.moments.items():
        if bad := ["/".join(path) for path, x in arrays.items() if not np.isfinite(x).all()]:
            raise ValueError(f"The stored {name} is not finite for {bad}.")

    def init(params: optax.Params) -> CompensatedState:
        fresh = tx.init(params)
        if is_placeholder(params):
            return fresh
        return fresh._replace(inner_state=_filled(fresh.inner_state, progress))

    return optax.GradientTransformationExtraArgs(init, tx.update)


def _filled(fresh: optax.OptState, progress: PortedRun) -> optax.OptState:
    """Puts the run into a fresh state, keeping its containers, types and sharding."""
    state = unpacked(fresh)
    fields = {
        name: _filled_tree(getattr(state, name), arrays, name)
        for name, arrays in progress.moments.items()
    }
    for name, decay in zip(("mean_log_b1", "mean_log_b2"), progress.decays, strict=False):
        fields[name] = log_decay(jnp.asarray(1 - decay, getattr(state, name).dtype))
    state = state._replace(count=jnp.asarray(progress.steps, jnp.int32), **fields)
    if isinstance(fresh, PackedAmsgradState) and progress.corrects_maximum and progress.steps:
        return fresh.packed(state, nu_unit=1 - progress.decays[1] ** progress.steps)
    return fresh.packed(state) if is_packed(fresh) else state


def _filled_tree(
    zeros: optax.Updates, arrays: Mapping[Path, np.ndarray], name: str
) -> optax.Updates:
    def fill(path: Path, zero: jax.Array) -> jax.Array:
        if path not in arrays or arrays[path].shape != zero.shape:
            found = f"shape {arrays[path].shape}" if path in arrays else "none"
            raise ValueError(
                f"The weight {'/'.join(path)} has shape {zero.shape}, but the run's {name} has "
                f"{found} there. This optimizer continues one run: give it that run's params."
            )
        return zero + jnp.array(arrays[path], zero.dtype)

    return map_by_path(fill, zeros)
