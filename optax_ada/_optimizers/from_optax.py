"""Continues a run that Optax began."""

from typing import Any

import jax
import optax

from optax_ada._optimizers.adadelta import adadelta
from optax_ada._optimizers.amsgrad import amsgrad
from optax_ada._optimizers.hyperparameters import ScalarOrSchedule
from optax_ada._optimizers.porting import Ported, filled


def from_optax(
    state: optax.OptState, params: optax.Params, learning_rate: ScalarOrSchedule, **arguments: Any
) -> Ported:
    """The optimizer and state that continue `optax.adadelta` or `optax.amsgrad`.

    Args:
        state: The Optax optimizer's state, or that of a chain whose other links store nothing.
        params: The weights.
        learning_rate: As given to Optax.
        **arguments: The other arguments given to Optax, whose state does not record them. Those
            left out take Optax's defaults.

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
    known = (optax.ScaleByAmsgradState, optax.ScaleByAdaDeltaState, optax.ScaleByScheduleState)
    parts = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, known))
    rules = [part for part in parts if isinstance(part, known[:2])]
    counts = [int(part.count) for part in parts if isinstance(part, known[2])]
    if len(rules) != 1 or len(parts) != len(rules) + len(counts):
        raise ValueError(
            "Need the state of one optax.adadelta or optax.amsgrad and nothing else that stores "
            f"values; found {len(rules)} among {len(parts)} parts. Pass only that part, such as "
            "state.inner_state, and rebuild any wrapper around the result."
        )
    if any(callable(arguments.get(name)) for name in ("b1", "b2", "weight_decay")):
        raise ValueError("Only learning_rate may be a schedule: Optax's state keeps no history.")
    (rule,) = rules
    if isinstance(rule, optax.ScaleByAdaDeltaState):
        if callable(learning_rate) and not counts:
            raise ValueError("The state has no step count, so a schedule would start again from 0.")
        tx = adadelta(learning_rate, **{"rho": 0.9, **arguments})
        return tx, filled(tx.init(params), max(counts, default=0), rule._asdict(), ())

    arguments.pop("mu_dtype", None)
    corrected = {arguments.pop(f"bias_correction_{name}", True) for name in ("mu", "nu")}
    if len(corrected) > 1 or {"convention", "max_scope"} & arguments.keys():
        raise ValueError(
            "Optax's state continues only under Optax's own rule, with both bias corrections or "
            "neither: its running maximum is of another quantity than torch's or Keras's."
        )
    tx = amsgrad(learning_rate, convention="optax" if all(corrected) else "paper", **arguments)
    decays = arguments.get("b1", 0.9), arguments.get("b2", 0.999)
    trees = {name: getattr(rule, name) for name in ("mu", "nu", "nu_max")}
    return tx, filled(tx.init(params), int(rule.count), trees, decays)
