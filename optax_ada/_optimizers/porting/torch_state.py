"""Reads a torch optimizer's `state_dict`, without importing torch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from optax_ada._optimizers.precision import wide

Name: TypeAlias = str | int
# torch's dictionaries mix numbers, flags, lists and tensors.
TorchDict: TypeAlias = Mapping[str, Any]

_ADADELTA_MOMENTS = {"e_g": "square_avg", "e_x": "acc_delta"}
_AMSGRAD_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq", "nu_max": "max_exp_avg_sq"}


class ParameterGroup(NamedTuple):
    """A parameter group's settings."""

    rate: float
    initial_rate: float | None  # Set by every scheduler that follows a formula.
    decays: tuple[float, ...]  # rho, or b1 and b2.
    eps: float
    weight_decay: float
    decoupled: bool


class Parameter(NamedTuple):
    """A parameter that has been stepped."""

    group: int
    steps: int
    moments: dict[str, np.ndarray]  # By our names.

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.moments.values())).shape


class TorchRun(NamedTuple):
    is_adadelta: bool
    groups: list[ParameterGroup]
    parameters: dict[Name, Parameter]

    @property
    def steps(self) -> int:
        return max(parameter.steps for parameter in self.parameters.values())


def read(state_dict: TorchDict, names: Sequence[str] | None, decoupled: bool | None) -> TorchRun:
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            "Need a torch optimizer's state_dict, with 'state' and 'param_groups'; got the keys "
            f"{list(state_dict)[:5]}."
        )
    groups = state_dict["param_groups"]
    # Formats such as JSON turn the positions into strings.
    entries = {str(key): entry for key, entry in state_dict["state"].items() if entry}
    if not entries:
        raise ValueError("The optimizer has never been stepped, so there is no run to continue.")
    first = next(iter(entries.values()))
    is_adadelta = "acc_delta" in first
    moments = _ADADELTA_MOMENTS if is_adadelta else _AMSGRAD_MOMENTS
    if lacking := [entry for entry in entries.values() if not entry.keys() >= {*moments.values()}]:
        raise ValueError(
            f"The state holds {sorted(lacking[0])}: it is not from Adadelta, or from Adam or AdamW "
            "with amsgrad=True. The running maximum of a run without amsgrad is lost."
        )
    members = [(n, str(key)) for n, group in enumerate(groups) for key in group["params"]]
    parameters = {
        name: Parameter(
            group,
            int(entries[key]["step"]),
            {ours: as_numpy(entries[key][theirs]) for ours, theirs in moments.items()},
        )
        for name, (group, key) in zip(_names(groups, names), members, strict=True)
        if key in entries
    }
    if any(np.iscomplexobj(x) for each in parameters.values() for x in each.moments.values()):
        raise ValueError("torch keeps separate moments for real and imaginary parts; we keep one.")
    return TorchRun(
        is_adadelta, [_group(group, is_adadelta, decoupled) for group in groups], parameters
    )


def as_numpy(value: Any) -> np.ndarray:
    """An array or any tensor, in at least float32. NumPy cannot read torch's bfloat16."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.element_size() < 4 else value
    array = np.asarray(value)
    return array.astype(wide(array.dtype), copy=False)


def _names(groups: Sequence[TorchDict], given: Sequence[str] | None) -> list[Name]:
    """The parameters' names, in the optimizer's order."""
    stored = [name for group in groups for name in group.get("param_names", group["params"])]
    if given is None:
        return stored
    names: list[Name] = list(given)
    # Stored names are in the right order for certain.
    if set(stored) <= set(names):
        return stored
    if len(set(names)) != len(stored) or len(names) != len(stored):
        raise ValueError(
            f"Need {len(stored)} different names, one for each parameter that the optimizer was "
            f"given, group by group; got {names}."
        )
    return names


def _group(group: TorchDict, is_adadelta: bool, decoupled: bool | None) -> ParameterGroup:
    if group.get("maximize"):
        raise ValueError("The run has maximize=True. Ours only descend: negate the loss in torch.")
    if "max_momentum" in group:
        raise ValueError("A scheduler cycles this run's b1, which torch corrects for differently.")
    weight_decay = float(group["weight_decay"])
    decoupled = False if is_adadelta else group.get("decoupled_weight_decay", decoupled)
    if decoupled is None and weight_decay:
        raise ValueError("Pass decoupled_weight_decay: True if this was AdamW, False if Adam.")
    return ParameterGroup(
        rate=float(group["lr"]),
        initial_rate=float(group["initial_lr"]) if "initial_lr" in group else None,
        decays=tuple(map(float, [group["rho"]] if is_adadelta else group["betas"])),
        eps=float(group["eps"]),
        weight_decay=weight_decay,
        decoupled=bool(decoupled),
    )
