"""Continues a run that torch began."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import optax

from optax_ada._optimizers.adadelta import adadelta
from optax_ada._optimizers.amsgrad import amsgrad
from optax_ada._optimizers.hyperparameters import ScalarOrSchedule
from optax_ada._optimizers.porting import torch_state
from optax_ada._optimizers.porting.continuation import Ported, PortedRun, continuing
from optax_ada._optimizers.porting.torch_layout import ToTree, trained_leaves
from optax_ada._optimizers.porting.torch_rates import GroupSchedule, Rate, rates_of
from optax_ada._optimizers.porting.torch_state import Parameter, TorchDict, TorchRun
from optax_ada._optimizers.storage import StateDType
from optax_ada._optimizers.trees import Path, by_path, map_by_path

Value = TypeVar("Value")


def from_torch(
    state_dict: TorchDict,
    params: optax.Params,
    to_tree: ToTree,
    *,
    names: Sequence[str] | None = None,
    weights: Mapping[str, object] | None = None,
    learning_rate: ScalarOrSchedule | Sequence[ScalarOrSchedule] | None = None,
    decoupled_weight_decay: bool | None = None,
    state_dtype: StateDType = None,
    last: bool = False,
) -> Ported:
    """The optimizer and state that continue a torch Adadelta, or Adam or AdamW with amsgrad.

    The optimizer's `init` returns that state too, so `nnx.Optimizer` and `TrainState.create`
    continue the run. Weights for which torch has no state stay frozen. If there are any, or the
    groups differ, the optimizer is an `optax.partition`.

    Args:
        state_dict: The torch optimizer's `state_dict()`, keyed by position or by name, with
            tensors or NumPy arrays.
        params: The weights, already in JAX.
        to_tree: Makes a tree like `params` from `{name: NumPy array}` in torch's layout, by
            renaming, transposing, splitting or joining: the function that converted the weights.
        names: The names of the optimizer's parameters, in its order. By default those it stored
            (if it was given `named_parameters()`), or else their positions.
        weights: The model's `state_dict()`. Needed only if `to_tree` depends on the shape of a
            frozen weight, or a tie is ambiguous; an error says so.
        learning_rate: Replaces the stored rate: a number, a schedule, or a list with one for each
            group. A run with a scheduler needs it. A schedule is called with the number of steps
            since the torch run began, and must give the stored rate there. One schedule for several
            groups is scaled to each group's rate, unless they may share a floor such as `eta_min`.
        decoupled_weight_decay: True for AdamW and False for Adam, if the `state_dict` does not say.
        state_dtype: As in `amsgrad`.
        last: As in `amsgrad`. 16-bit weights need it. The result may still go in `compensated`.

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
    run = torch_state.read(state_dict, names, decoupled_weight_decay)
    rates = rates_of(run, learning_rate)
    trained = trained_leaves(run, params, to_tree, weights)
    parts: dict[Path, _Part] = {}
    decayed: dict[Path, bool] = {}
    for path, sources in trained.sources.items():
        treatments = {_treatment(run, rates, run.parameters[name]) for name in sources}
        if len(treatments) > 1:
            raise ValueError(
                f"to_tree joins {sorted(sources, key=str)} into one array, but torch treats them "
                "differently: in their rate, betas, eps, weight decay or number of steps."
            )
        parts[path], decayed[path] = treatments.pop()

    # Labels are numbered in the order of the paths, so that a checkpoint's keys are reproducible.
    distinct = dict.fromkeys(parts[path] for path in sorted(parts))
    labels = {part: f"part_{number}" for number, part in enumerate(distinct)}
    optimizers = {}
    for part, label in labels.items():
        moments = {
            field: {path: x for path, x in arrays.items() if parts[path] == part}
            for field, arrays in trained.moments.items()
        }
        progress = PortedRun(part.steps, moments, () if run.is_adadelta else part.decays)
        optimizer = _optimizer(run, part, decayed, state_dtype, last)
        optimizers[label] = continuing(optimizer, progress)
    if len(optimizers) == 1 and parts.keys() == by_path(params).keys():
        (tx,) = optimizers.values()
    else:
        label_of = dict.fromkeys(by_path(params), "frozen")
        label_of |= {path: labels[part] for path, part in parts.items()}
        tx = optax.partition({**optimizers, "frozen": optax.set_to_zero()}, _tree_of(label_of))
    return tx, tx.init(params)


class _Part(NamedTuple):
    """What the parameters of one optimizer in the partition share."""

    steps: int
    rate: Rate
    decays: tuple[float, ...]
    eps: float
    weight_decay: float
    decoupled: bool


def _treatment(run: TorchRun, rates: Sequence[Rate], parameter: Parameter) -> tuple[_Part, bool]:
    """A parameter's part, and whether the part's weight decay applies to it."""
    group, rate = run.groups[parameter.group], rates[parameter.group]
    # Only AMSGrad's bias correction depends on a parameter's own number of steps.
    steps = run.steps if run.is_adadelta else parameter.steps
    if isinstance(rate, GroupSchedule):
        rate = dataclasses.replace(rate, steps_missed=run.steps - steps)
    # A group with no decay can share an optimizer with one that has it, through the mask.
    decaying = next((each for each in (group, *run.groups) if each.weight_decay), run.groups[0])
    part = _Part(steps, rate, group.decays, group.eps, decaying.weight_decay, decaying.decoupled)
    return part, bool(group.weight_decay)


def _optimizer(
    run: TorchRun, part: _Part, decayed: Mapping[Path, bool], state_dtype: StateDType, last: bool
) -> optax.GradientTransformationExtraArgs:
    if run.is_adadelta:
        make = functools.partial(adadelta, part.rate, part.decays[0])
    else:
        b1, b2 = part.decays
        make = functools.partial(amsgrad, part.rate, b1, b2, convention="torch")
    return make(
        eps=part.eps,
        weight_decay=part.weight_decay,
        decoupled_weight_decay=part.decoupled,
        weight_decay_mask=_tree_of(decayed),
        state_dtype=state_dtype,
        last=last,
    )


def _tree_of(values: Mapping[Path, Value]) -> Callable[[optax.Params], optax.Params]:
    """Labels a tree by its paths, so the weights may come in other containers than `params`."""

    def value_at(path: Path, leaf: object) -> Value:
        if path not in values:
            raise ValueError(f"{'/'.join(path)} was not among the params given to from_torch.")
        return values[path]

    return functools.partial(map_by_path, value_at)
