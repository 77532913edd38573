"""What the engine iterates."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import chex
import jax
import numpy as np

State = TypeVar("State")

Point: TypeAlias = Mapping[str, object]
"""A run's values by name: Python values where they are static, and traced scalars elsewhere."""


class Stepped(NamedTuple, Generic[State]):
    """The result of step `t`. A run has diverged at `t` or at `t + 1` if a flag is False."""

    state: State
    seen: chex.ArrayTree
    was_finite: jax.Array
    is_finite: jax.Array


Step: TypeAlias = Callable[..., Stepped[State]]

SEED = "seed"
"""The name whose value decides a run's batches. Runs with the same one can share work."""

CHECKSUMMED = "checksummed_data"
"""The scope of a callback that only reads data whose checksum is a constant of the program."""


class Feed(NamedTuple):
    """Batches that the host supplies.

    Attributes:
        batch: The shapes and types of one.
        read: `read(steps, seed, out)` writes a range of them into the rows of some arrays, one for
            each leaf. The seed is None unless it is traced.
    """

    batch: chex.ArrayTree
    read: Callable[[range, int | None, list[np.ndarray]], None]


@dataclasses.dataclass(frozen=True, eq=False)
class Iteration(Generic[State]):
    """One run, as pure functions. Its traces and programs are kept for as long as it lives.

    Attributes:
        init: The first state.
        step: `step(state, t, point, settings)`, and last the batch if there is a feed. The
            settings are those of the request.
        position: The arrays that must be finite when a run ends.
        observe: More to record, computed only on recorded steps, from the state before the step.
        lead: A cheaper step, which serves for the first `Schedule.lead_in` steps.
        feed: Gives the `Feed` for some static values, or None if they need none.
        restore: Makes what the user gets of a kept state.
    """

    init: Callable[[Point], State]
    step: Step[State]
    position: Callable[[State], list[jax.Array]]
    observe: Callable[[State, Point], chex.ArrayTree] | None = None
    lead: Step[State] | None = None
    feed: Callable[[Point], Feed | None] | None = None
    restore: Callable[[State, Point], Any] | None = None


def typed_key(value: Hashable) -> Hashable:
    """A key under which 1, 1.0 and True differ, as they may for the function that gets them."""
    return type(value), tuple(map(typed_key, value)) if isinstance(value, tuple) else value
