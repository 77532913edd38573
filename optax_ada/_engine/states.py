"""States kept on the host, from which runs can continue."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, NamedTuple

import jax
import numpy as np

from optax_ada._engine.iteration import State
from optax_ada._engine.leaves import unpacked
from optax_ada._engine.tracing import Traced


class Kept(NamedTuple, Generic[State]):
    """One lane as a row of bytes, the trace that can read it, and its run's traced values."""

    traced: Traced[State]
    row: np.ndarray
    point: Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class States(Generic[State]):
    """The states of some runs, all after `step` steps."""

    step: int
    runs: Sequence[Kept[State]]

    def take(self, indices: Iterable[int]) -> "States[State]":
        """Some of them. They are copied, so that the memory of the others can be freed."""
        chosen = (self.runs[index] for index in indices)
        return States(self.step, [kept._replace(row=kept.row.copy()) for kept in chosen])

    def state(self, index: int) -> State:
        """One run's state, as the system's own pytree."""
        traced, row, point = self.runs[index]
        _, *leaves = unpacked(row[None], traced.lane)
        state = traced.unpack(jax.device_put([leaf[0] for leaf in leaves]))
        # The shortest digits give back the 0.1 that the user wrote, which float32 had rounded.
        values = {
            name: float(str(value)) if value.dtype.kind == "f" else value.item()
            for name, value in point.items()
        }
        return traced.restore(state, {**values, **traced.static}) if traced.restore else state
