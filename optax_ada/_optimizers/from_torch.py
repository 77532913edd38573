"""Continues a run that torch began."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from optax_ada._optimizers.adadelta import adadelta
from optax_ada._optimizers.amsgrad import amsgrad
from optax_ada._optimizers.hyperparameters import ScalarOrSchedule
from optax_ada._optimizers.porting import Ported, filled
from optax_ada._optimizers.trees import leaves_like

_ADADELTA_MOMENTS = {"e_g": "square_avg", "e_x": "acc_delta"}
_AMSGRAD_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq", "nu_max": "max_exp_avg_sq"}


def from_torch(
    state_dict: Mapping[str, Any],
    params: optax.Params,
    to_tree: Callable[[dict[Any, np.ndarray]], optax.Params],
    *,
    names: Sequence[str] | None = None,
    learning_rate: ScalarOrSchedule | None = None,
    decoupled_weight_decay: bool | None = None,
) -> Ported:
    """The optimizer and state that continue a torch Adadelta, or Adam or AdamW with amsgrad.

    Args:
        state_dict: The torch optimizer's `state_dict()`, with NumPy arrays or CPU tensors.
        params: The weights, already in JAX.
        to_tree: Makes a tree like `params` from `{name: array}` in torch's layout, by renaming,
            transposing, splitting or joining. Use the function that converted the weights.
        names: The parameters' names, in the optimizer's order. By default those it stored (if it
            was given `named_parameters()`), or else their positions.
        learning_rate: Replaces the stored rate. A run with a scheduler needs it: a schedule is
            called with the number of steps since the torch run began.
        decoupled_weight_decay: True for AdamW and False for Adam, if the `state_dict` does not say.

    Raises:
        ValueError: With the reason, if the run cannot be continued exactly.

    Example:
        >>> import numpy as np, optax_ada
        >>> moments = {"square_avg": np.ones((2, 3)), "acc_delta": np.ones((2, 3))}
        >>> group = {"params": [0], "lr": 1.0, "rho": 0.9, "eps": 1e-6, "weight_decay": 0}
        >>> saved = {"state": {0: {"step": 7, **moments}}, "param_groups": [group]}
        >>> tx, state = optax_ada.from_torch(
        ...     saved, {"kernel": np.zeros((3, 2))}, lambda w: {"kernel": w["weight"].T},
        ...     names=["weight"],
        ... )
        >>> int(state.inner_state.count)
        7
    """
    groups = state_dict["param_groups"]
    entries = _torch_entries(state_dict, names)
    first = next(iter(entries.values()))
    is_adadelta = "acc_delta" in first
    moments = _ADADELTA_MOMENTS if is_adadelta else _AMSGRAD_MOMENTS
    if not all(key in first for key in moments.values()):
        raise ValueError(
            f"The state holds {sorted(first)}: it is not from Adadelta, or from Adam or AdamW with "
            "amsgrad=True. The running maximum of a run without amsgrad is lost."
        )
    if any(group.get("maximize") for group in groups):
        raise ValueError("The run has maximize=True. Ours only descend: negate the loss in torch.")
    if any(np.iscomplexobj(leaf) for leaf in jax.tree.leaves(params)):
        raise ValueError("torch keeps separate moments for real and imaginary parts; we keep one.")
    steps = {int(entry["step"]) for entry in entries.values()}
    if len(steps) > 1 and not is_adadelta:
        raise ValueError(f"The parameters have done different numbers of steps: {sorted(steps)}.")
    stored_rate = _shared(groups, "lr")
    if learning_rate is None and any("initial_lr" in group for group in groups):
        raise ValueError("A scheduler set this run's rate: pass its schedule as learning_rate.")
    if any("max_momentum" in group for group in groups):
        raise ValueError("A scheduler cycles this run's b1, which torch corrects for differently.")
    learning_rate = stored_rate if learning_rate is None else learning_rate

    try:
        sources = _sources(entries, next(iter(moments.values())), params, to_tree)
    except (KeyError, ValueError) as error:
        error.add_note(f"to_tree was given the keys {list(entries)}; `names` sets them.")
        raise
    decay = _torch_decay(groups, sources, is_adadelta, decoupled_weight_decay)
    decays: Any = () if is_adadelta else _shared(groups, "betas")
    if is_adadelta:
        tx = adadelta(learning_rate, _shared(groups, "rho"), _shared(groups, "eps"), **decay)
    else:
        b1, b2 = decays
        tx = amsgrad(learning_rate, b1, b2, _shared(groups, "eps"), convention="torch", **decay)
    trees = {
        ours: to_tree({name: np.asarray(entry[theirs]) for name, entry in entries.items()})
        for ours, theirs in moments.items()
    }
    return tx, filled(tx.init(params), max(steps), trees, decays)


def _torch_entries(state_dict: Mapping[str, Any], names: Sequence[Any] | None) -> dict[Any, Any]:
    """Each parameter's state by name, in the optimizer's order."""
    groups = state_dict["param_groups"]
    positions = [position for group in groups for position in group["params"]]
    if names is None:
        names = [name for group in groups for name in group.get("param_names", group["params"])]
    names = list(names)
    if len(set(names)) != len(positions) or len(names) != len(positions):
        raise ValueError(f"Need {len(positions)} different names, one a parameter; got {names}.")
    # Formats such as JSON turn the positions into strings.
    stored = {int(position): entry for position, entry in state_dict["state"].items()}
    entries = {name: stored.get(int(at)) for name, at in zip(names, positions, strict=True)}
    if missing := [name for name, entry in entries.items() if not entry]:
        raise ValueError(f"These parameters have never been stepped, so have no state: {missing}.")
    return entries


def _shared(groups: Sequence[Mapping[str, Any]], key: str) -> Any:
    values = [np.asarray(group[key], float).tolist() for group in groups]
    if any(value != values[0] for value in values):
        raise ValueError(
            f"The parameter groups differ in {key}: {values}. Convert each group on its own, and "
            "join them with optax.partition."
        )
    return values[0]


def _sources(entries: dict[Any, Any], moment: str, params: Any, to_tree: Any) -> Any:
    """For each leaf, the positions of the torch parameters that `to_tree` makes it from."""
    # Each parameter goes in filled with a mark, which must come out as often and unchanged.
    marks = {
        name: np.full(np.shape(entry[moment]), position + 0.5, np.float32)
        for position, (name, entry) in enumerate(entries.items())
    }
    unused = {position + 0.5: mark.size for position, mark in enumerate(marks.values())}
    sources = []
    for leaf in leaves_like(jax.tree.map(np.asarray, params), to_tree(marks), "to_tree's result"):
        values, counts = np.unique(np.asarray(leaf, float), return_counts=True)
        for value, count in zip(values.tolist(), counts, strict=True):
            unused[value] = unused.get(value, 0) - count
        sources.append(values)
    if any(unused.values()):
        raise ValueError(
            "to_tree must only rearrange: it drops, repeats, scales or adds values, which would "
            "change the steps."
        )
    return jax.tree.unflatten(
        jax.tree.structure(params), [values.astype(int) for values in sources]
    )


def _torch_decay(
    groups: Sequence[Mapping[str, Any]], sources: Any, is_adadelta: bool, decoupled: bool | None
) -> dict[str, Any]:
    decaying = [group for group in groups if group["weight_decay"]]
    if not decaying:
        return {}
    if is_adadelta:
        decoupled = False
    elif "decoupled_weight_decay" in decaying[0]:
        decoupled = bool(_shared(decaying, "decoupled_weight_decay"))
    elif decoupled is None:
        raise ValueError("Pass decoupled_weight_decay: True if this was AdamW, False if Adam.")
    flags = np.array([bool(group["weight_decay"]) for group in groups for _ in group["params"]])
    if any(len(set(flags[positions])) > 1 for positions in jax.tree.leaves(sources)):
        raise ValueError("to_tree joins parameters with and without weight decay into one array.")
    mask = jax.tree.map(lambda positions: bool(flags[positions].all()), sources)
    return {
        "weight_decay": _shared(decaying, "weight_decay"),
        "decoupled_weight_decay": decoupled,
        "weight_decay_mask": None if flags.all() else mask,
    }
