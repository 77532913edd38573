"""Each torch parameter group's learning rate, checked against the checkpoint."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optax_ada._optimizers import hyperparameters
from optax_ada._optimizers.hyperparameters import Scalar, ScalarOrSchedule
from optax_ada._optimizers.porting.torch_state import ParameterGroup, TorchRun


@dataclasses.dataclass(frozen=True)
class GroupSchedule:
    """The user's schedule for one group. Groups with equal ones can share an optimizer."""

    original: Callable[[jax.Array], Scalar]
    factor: float = 1.0
    steps_missed: int = 0  # By a layer that was thawed late.

    def __call__(self, count: jax.Array) -> Scalar:
        return self.factor * self.original(count + self.steps_missed)

    def __hash__(self) -> int:
        # The user's schedule may not be hashable.
        return hash((self.factor, self.steps_missed))


Rate: TypeAlias = float | GroupSchedule


def rates_of(
    run: TorchRun, given: ScalarOrSchedule | Sequence[ScalarOrSchedule] | None
) -> list[Rate]:
    """One rate for each group."""
    groups = run.groups
    if given is None:
        if any(group.initial_rate is not None for group in groups):
            raise ValueError("A scheduler set this run's rate: pass its schedule as learning_rate.")
        return [group.rate for group in groups]
    if isinstance(given, Sequence) and not isinstance(given, str):
        if len(given) != len(groups):
            raise ValueError(
                f"learning_rate has {len(given)} entries for {len(groups)} parameter groups."
            )
        rates = list(map(_rate, given))
    elif callable(given):
        _check_scalable(GroupSchedule(given), run)
        fitting = (group for group in groups if _fits(GroupSchedule(given), group, run.steps))
        base = _base_rate(next(fitting, groups[0]))
        rates = [
            GroupSchedule(given, _base_rate(group) / base if base else 1.0) for group in groups
        ]
    elif len(set(map(_base_rate, groups))) > 1:
        raise ValueError(
            f"The parameter groups have their own rates, {[group.rate for group in groups]}: "
            "pass learning_rate as a list, with one entry for each."
        )
    else:
        rates = [_rate(given)] * len(groups)

    for number, (rate, group) in enumerate(zip(rates, groups, strict=True)):
        if isinstance(rate, GroupSchedule) and not _fits(rate, group, run.steps):
            raise ValueError(
                f"learning_rate gives {_value(rate, run.steps):.6g} at step {run.steps}, but the "
                f"checkpoint's rate there is {group.rate:.6g} (parameter group {number}). The "
                "schedule is called with the optimizer steps since the torch run began, not with "
                "epochs. If the scheduler ran ahead while steps were skipped, as GradScaler skips "
                "them, pass lambda step: schedule(step + skipped), with skipped = "
                f"scheduler.last_epoch - {run.steps}."
            )
    return rates


def _check_scalable(schedule: GroupSchedule, run: TorchRun) -> None:
    """Refuses to scale one schedule to each group's rate, unless torch is seen to do the same.

    Most schedulers do, but some take all groups to one floor, such as `eta_min`. The stored rates
    tell the two kinds apart only once they have begun to fall.
    """
    if len(set(map(_base_rate, run.groups)) - {0}) < 2:
        return
    shares = [group.rate / _base_rate(group) for group in run.groups if _base_rate(group)]
    proportional = math.isclose(min(shares), max(shares), rel_tol=1e-9, abs_tol=1e-12)
    earlier = [_value(schedule, int(step)) for step in np.linspace(0, run.steps, 33)]
    later = [_value(schedule, run.steps + 2**n) for n in range(31)]
    has_fallen, falls_to_floor = earlier[-1] < max(earlier), 0 < later[-1] < max(later)
    if not proportional or (falls_to_floor and not has_fallen):
        raise ValueError(
            f"The parameter groups began at their own rates, {list(map(_base_rate, run.groups))}, "
            "and one schedule scaled to each would be wrong if they share a floor such as eta_min: "
            "pass learning_rate as a list, with a schedule for each."
        )


def _rate(given: ScalarOrSchedule) -> Rate:
    if callable(given):
        return GroupSchedule(given)
    return float(hyperparameters.scalar("learning_rate", given, hyperparameters.NON_NEGATIVE))


def _base_rate(group: ParameterGroup) -> float:
    return group.rate if group.initial_rate is None else group.initial_rate


def _value(schedule: GroupSchedule, step: int) -> float:
    return float(jnp.asarray(schedule(jnp.int32(step))))


def _fits(schedule: GroupSchedule, group: ParameterGroup, steps: int) -> bool:
    # A checkpoint saved before `scheduler.step()` still has the last step's rate.
    # The absolute tolerance is float32's error at the end of a cosine.
    return any(
        math.isclose(
            _value(schedule, step), group.rate, rel_tol=1e-3, abs_tol=2e-7 * _base_rate(group)
        )
        for step in (steps, max(steps - 1, 0))
    )
