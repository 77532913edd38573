"""What the engine iterates."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import chex
import jax

State = TypeVar("State")

Point: TypeAlias = Mapping[str, object]
"""A run's values by name: Python values where they are static, and traced scalars elsewhere."""


class Stepped(NamedTuple, Generic[State]):
    """The result of step `t`. A run has diverged at `t` or at `t + 1` if a flag is False."""

    state: State
    seen: chex.ArrayTree
    was_finite: jax.Array
    is_finite: jax.Array


Step: TypeAlias = Callable[[State, jax.Array, Point, chex.ArrayTree], Stepped[State]]


@dataclasses.dataclass(frozen=True, eq=False)
class Iteration(Generic[State]):
    """One run, as pure functions. Its traces and programs are kept for as long as it lives.

    Attributes:
        init: The first state.
        step: `step(state, t, point, settings)`. The settings are those of the request.
        position: The arrays that must be finite when a run ends.
        observe: More to record, computed only on recorded steps, from the state before the step.
        lead: A cheaper step, which serves for the first `Schedule.lead_in` steps.
    """

    init: Callable[[Point], State]
    step: Step[State]
    position: Callable[[State], list[jax.Array]]
    observe: Callable[[State, Point], chex.ArrayTree] | None = None
    lead: Step[State] | None = None


def typed_key(value: Hashable) -> Hashable:
    """A key under which 1, 1.0 and True differ, as they may for the function that gets them."""
    return type(value), tuple(map(typed_key, value)) if isinstance(value, tuple) else value
