"""States kept on the host, from which runs can continue."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple

import jax
import numpy as np

from optax_ada._engine.iteration import State
from optax_ada._engine.leaves import unpacked
from optax_ada._engine.tracing import Traced


class Kept(NamedTuple, Generic[State]):
    """One lane as a row of bytes, and the trace that can read it."""

    traced: Traced[State]
    row: np.ndarray


@dataclasses.dataclass(frozen=True)
class States(Generic[State]):
    """The states of some runs, all after `step` steps."""

    step: int
    runs: Sequence[Kept[State]]

    def take(self, indices: Iterable[int]) -> "States[State]":
        """Some of them. They are copied, so that the memory of the others can be freed."""
        chosen = (self.runs[index] for index in indices)
        return States(self.step, [Kept(traced, row.copy()) for traced, row in chosen])

    def state(self, index: int) -> State:
        """One run's state, as the system's own pytree."""
        traced, row = self.runs[index]
        _, *leaves = unpacked(row[None], traced.lane)
        return traced.unpack(jax.device_put([leaf[0] for leaf in leaves]))
