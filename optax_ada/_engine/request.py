"""What the engine is asked for, and what it answers."""

import dataclasses
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import chex
import numpy as np

from optax_ada._engine.iteration import State
from optax_ada._engine.states import States

Seen = TypeVar("Seen")
Arrays: TypeAlias = dict[str, np.ndarray]

NEVER = -1
"""The value of `diverged_at` for a run that stayed finite."""


class Group(NamedTuple):
    """The runs that share their static values, and so a program. `rows` numbers them, ascending."""

    static: Mapping[str, Hashable]
    rows: np.ndarray


class Points(Protocol):
    """The points to run at, such as a product grid or a table."""

    @property
    def size(self) -> int: ...

    def groups(self) -> Sequence[Group]: ...

    def take(self, rows: np.ndarray) -> Arrays:
        """The traced values of these runs, each in the shape of `rows`."""

    def describe(self) -> Mapping[str, object]:
        """What tells these points from any others, in JSON's types."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Each run takes the steps from `start` up to `steps`, and records from `transient` on.

    With `chain` above 0, so many consecutive runs of a group each start from the final state of
    the one before.
    """

    steps: int
    transient: int = 0
    every: int = 1
    chain: int = 0
    lead_in: int = 0
    start: int = 0

    @property
    def length(self) -> int:
        return self.steps - self.start

    @property
    def recorded(self) -> range:
        return range(self.transient, self.steps, self.every)

    def columns(self, start: int, stop: int) -> slice:
        """Which records the steps from `start` up to `stop` give."""
        return slice(*(len(range(self.transient, end, self.every)) for end in (start, stop)))


@dataclasses.dataclass(frozen=True)
class Request(Generic[State]):
    """Which runs to do.

    Attributes:
        settings: Scalars that all runs share. They are traced, so other values need no compile.
        start: A state for each run, kept at step `schedule.start`, to continue from.
        keep_at: Keeps the state that each run, or the last of each chain, has at this step.
        chunk: The runs side by side, for a caller whose requests should share one program.
        spare_step: Whether the last step serves only to record the state before it. If the
            user's loader has no batch left for it, it gets step 0's.
    """

    points: Points
    schedule: Schedule
    settings: chex.ArrayTree = ()
    start: States[State] | None = None
    keep_at: int | None = None
    chunk: int | None = None
    spare_step: bool = False


class Records(NamedTuple, Generic[Seen]):
    """What `step` and `observe` gave for some runs, with leading axes (runs, records)."""

    seen: Seen
    observed: Seen
    diverged_at: np.ndarray


class Recorder(NamedTuple, Generic[Seen]):
    """Turns records into named results. It is first tried on zeros, before any run.

    If it `summarizes`, it gets whole runs and gives a few values for each. If not, it may only
    name the arrays. `spare_bytes` is memory that the caller needs beside the results.
    """

    reduce: Callable[[Records[Seen]], Arrays]
    summarizes: bool = False
    spare_bytes: int = 0


class Series(NamedTuple):
    """Folders that hold stretches of one system's runs. Probing one of them serves for all.

    Attributes:
        steps: The length of the whole runs, or 0 if each folder is probed over its own steps.
        probed: The traces that the folders opened so far have vouched for.
        known: What `Identity` has computed of those traces, so that it does so only once.
    """

    steps: int
    probed: set[Hashable]
    known: dict[int, tuple[str, object]]


class Store(NamedTuple):
    """A resume folder.

    Attributes:
        purpose: What the recorder computes, if it summarizes.
        environment: The versions and the hardware, which decide the rounding.
        trusted: The user vouches for a folder that cannot prove that it holds the same system.
    """

    path: str | os.PathLike[str]
    environment: Mapping[str, str]
    trusted: bool = False
    purpose: str = ""
    series: Series | None = None


class Outcome(NamedTuple, Generic[State]):
    """Results with a row for each run. `states` is empty unless the request kept them."""

    records: Arrays
    diverged_at: np.ndarray
    states: States[State]
    chunk: int
