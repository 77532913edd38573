"""Continues a run that Optax began."""

from typing import Any

import jax
import numpy as np
import optax

from optax_ada._optimizers.adadelta import adadelta
from optax_ada._optimizers.amsgrad import amsgrad
from optax_ada._optimizers.hyperparameters import ScalarOrSchedule
from optax_ada._optimizers.porting.continuation import Ported, PortedRun, continuing
from optax_ada._optimizers.trees import Path, by_path


def from_optax(
    state: optax.OptState, params: optax.Params, learning_rate: ScalarOrSchedule, **arguments: Any
) -> Ported:
    """The optimizer and state that continue `optax.adadelta` or `optax.amsgrad`.

    The optimizer's `init` returns that state too, so `nnx.Optimizer` and `TrainState.create`
    continue the run.

    Args:
        state: The Optax optimizer's state, or that of a chain whose other links store nothing.
        params: The weights.
        learning_rate: As given to Optax.
        **arguments: The other arguments given to Optax, whose state does not record them. Those
            left out take Optax's defaults. Also `state_dtype` and `last`, as in `amsgrad`.

    Raises:
        ValueError: With the reason, if the run cannot be continued exactly.

    Example:
        >>> import optax, optax_ada
        >>> theirs = optax.amsgrad(0.1, b2=0.99)
        >>> _, state = theirs.update(1.0, theirs.init(0.0))
        >>> ours, ported = optax_ada.from_optax(state, 0.0, 0.1, b2=0.99)
        >>> print(f"{theirs.update(0.5, state)[0]:.5f} {ours.update(0.5, ported)[0]:.5f}")
        -0.07368 -0.07368
    """
    rules = (optax.ScaleByAmsgradState, optax.ScaleByAdaDeltaState)
    parts = jax.tree.leaves(
        state, is_leaf=lambda node: isinstance(node, rules) or _is_counter(node)
    )
    found = [part for part in parts if isinstance(part, rules)]
    counts = [_count(part) for part in parts if _is_counter(part)]
    if len(found) != 1 or len(parts) != len(found) + len(counts):
        raise ValueError(
            "Need the state of one optax.adadelta or optax.amsgrad and nothing else that stores "
            f"values; found {len(found)} among {len(parts)} parts. Pass only that part, such as "
            "state.inner_state, and rebuild any wrapper around the result."
        )
    if any(callable(arguments.get(name)) for name in ("b1", "b2")):
        raise ValueError("b1 and b2 cannot be schedules: Optax's state keeps no history of them.")
    (rule,) = found
    if isinstance(rule, optax.ScaleByAdaDeltaState):
        if (callable(learning_rate) or callable(arguments.get("weight_decay"))) and not counts:
            raise ValueError("The state has no step count, so a schedule would start again from 0.")
        tx = adadelta(learning_rate, **{"rho": 0.9, **arguments})
        progress = PortedRun(max(counts, default=0), _moments(rule, "e_g", "e_x"))
    else:
        arguments.pop("mu_dtype", None)
        corrected = {arguments.pop(f"bias_correction_{name}", True) for name in ("mu", "nu")}
        if len(corrected) > 1 or {"convention", "max_scope"} & arguments.keys():
            raise ValueError(
                "Optax's state continues only under Optax's own rule, with both bias corrections "
                "or neither: its running maximum is of another quantity than torch's or Keras's."
            )
        tx = amsgrad(learning_rate, convention="optax" if all(corrected) else "paper", **arguments)
        decays = float(arguments.get("b1", 0.9)), float(arguments.get("b2", 0.999))
        moments = _moments(rule, "mu", "nu", "nu_max")
        progress = PortedRun(_count(rule), moments, decays, corrects_maximum=all(corrected))
    tx = continuing(tx, progress)
    return tx, tx.init(params)


def _is_counter(node: object) -> bool:
    """True for the state of a scheduled rate or weight decay."""
    return getattr(node, "_fields", None) == ("count",)


def _count(state: optax.OptState) -> int:
    # NNX wraps the count in a variable.
    return int(*jax.tree.leaves(state.count))


def _moments(state: optax.OptState, *fields: str) -> dict[str, dict[Path, np.ndarray]]:
    return {name: jax.tree.map(np.array, by_path(getattr(state, name))) for name in fields}
