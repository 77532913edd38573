"""Finds what is the same in all lanes of a chunk, so that it is computed and held only once."""

from typing import NamedTuple

from optax_ada import _jaxpr
from optax_ada._engine.layouts import Functions


class Sharing(NamedTuple):
    """For each array of the state, and each traced name, whether it varies between lanes."""

    state: tuple[bool, ...]
    point: tuple[bool, ...]

    @classmethod
    def of(cls, functions: Functions, point: tuple[bool, ...], chained: bool) -> "Sharing":
        """An array varies if a varying name reaches it, at the start or in any number of steps."""
        count = len(functions.init.body.outvars)
        # A chain starts afresh in each lane that diverged, and a side effect belongs to each run.
        if chained or not functions.are_plain:
            return cls((True,) * count, point)
        sharing = cls(tuple(_reached(_jaxpr.inputs_read(functions.init.body), point)), point)
        steps = [
            (step, _jaxpr.inputs_read(step.body)[:count])
            for step in (functions.step, functions.lead)
            if step
        ]
        while True:
            after = (_reached(reads, sharing.arguments(step)) for step, reads in steps)
            state = tuple(map(any, zip(sharing.state, *after, strict=True)))
            if state == sharing.state:
                return sharing
            sharing = cls(state, point)

    def arguments(self, function: _jaxpr.Function) -> tuple[bool, ...]:
        """The same for a function of the state, then of what all runs share, then of the point."""
        between = len(function.body.invars) - len(self.state) - len(self.point)
        return self.state + (False,) * between + self.point


def _reached(reads: list[frozenset[int]], varies: tuple[bool, ...]) -> list[bool]:
    return [any(varies[index] for index in inputs) for inputs in reads]
