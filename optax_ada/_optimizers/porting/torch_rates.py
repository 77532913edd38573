"""Each torch parameter group's learning rate, checked against the checkpoint."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from optax_ada._optimizers import hyperparameters
from optax_ada._optimizers.hyperparameters import Scalar, ScalarOrSchedule
from optax_ada._optimizers.porting.torch_state import Group, Run


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The user's schedule for one group. Groups with equal ones can share an optimizer."""

    original: Callable[[jax.Array], Scalar]
    factor: float = 1.0
    steps_missed: int = 0  # By a layer that was thawed late.

    def __call__(self, count: jax.Array) -> Scalar:
        return self.factor * self.original(count + self.steps_missed)

    def __hash__(self) -> int:
        # The user's schedule may not be hashable.
        return hash((self.factor, self.steps_missed))


Rate: TypeAlias = float | Schedule


def rates_of(run: Run, given: ScalarOrSchedule | Sequence[ScalarOrSchedule] | None) -> list[Rate]:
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
        # torch's schedulers mostly multiply each group's own rate by one shared curve.
        fitting = (group for group in groups if _fits(Schedule(given), group, run.steps))
        base = _base_rate(next(fitting, groups[0]))
        rates = [Schedule(given, _base_rate(group) / base if base else 1.0) for group in groups]
    elif len(set(map(_base_rate, groups))) > 1:
        raise ValueError(
            f"The parameter groups have their own rates, {[group.rate for group in groups]}: "
            "pass learning_rate as a list, with one entry for each."
        )
    else:
        rates = [_rate(given)] * len(groups)

    for number, (rate, group) in enumerate(zip(rates, groups, strict=True)):
        if isinstance(rate, Schedule) and not _fits(rate, group, run.steps):
            raise ValueError(
                f"learning_rate gives {_value(rate, run.steps):.6g} at step {run.steps}, but the "
                f"checkpoint's rate there is {group.rate:.6g} (parameter group {number}). The "
                "schedule is called with the optimizer steps since the torch run began, not with "
                "epochs. Groups with differently shaped schedules need a list, one for each."
            )
    return rates


def _rate(given: ScalarOrSchedule) -> Rate:
    if callable(given):
        return Schedule(given)
    return float(hyperparameters.scalar("learning_rate", given, hyperparameters.NON_NEGATIVE))


def _base_rate(group: Group) -> float:
    return group.rate if group.initial_rate is None else group.initial_rate


def _value(schedule: Schedule, step: int) -> float:
    return float(jnp.asarray(schedule(jnp.int32(step))))


def _fits(schedule: Schedule, group: Group, steps: int) -> bool:
    # A checkpoint saved before `scheduler.step()` still has the last step's rate.
    # The absolute tolerance is float32's error at the end of a cosine.
    return any(
        math.isclose(
            _value(schedule, step), group.rate, rel_tol=1e-3, abs_tol=2e-7 * _base_rate(group)
        )
        for step in (steps, max(steps - 1, 0))
    )
