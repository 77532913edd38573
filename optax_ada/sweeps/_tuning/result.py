"""What a search returns."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Generic

import pandas as pd

from optax_ada.sweeps._axes import label_of
from optax_ada.sweeps._system import State

COLUMNS = "steps", "score", "diverged", "round"
"""What the table of trials has besides the hyper-parameters."""

# A relative gain under this may come from rounding alone.
_LEAST_GAIN = 1e-5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuning(Generic[State]):
    """What `tune` found. Printing it gives a summary.

    Attributes:
        best: The best point, in Python values.
        score: Its `metric` after `steps` updates, averaged over the seeds.
        first_score: The same before any update.
        state: Its state after `steps` updates, with the first seed. For `training`, the trained
            weights are `state.params`.
        trials: A row for each trial: its point, the `steps` that it got, its `score` there (NaN if
            it `diverged`) and its `round`.
        searched: The names that were not fixed.
        edges: The names whose best value is at the "lower" or "upper" end of the space.

    Example:
        >>> import optax
        >>> from optax_ada import sweeps
        >>> system = sweeps.training(lambda w: w**2, 1.0, optax.sgd)
        >>> found = sweeps.tune(system, {"learning_rate": [0.1, 0.5, 2]}, steps=9, progress=False)
        >>> found.trials.sort_values("learning_rate")["score"].round(2).tolist()[:2]
        [0.02, 0.0]
    """

    best: dict[str, Hashable]
    score: float
    first_score: float
    state: State
    trials: pd.DataFrame
    metric: str
    maximize: bool
    steps: int
    searched: tuple[str, ...]
    edges: Mapping[str, str]

    def __repr__(self) -> str:
        trials = self.trials
        point = ", ".join(f"{name}={_shown(self.best[name])}" for name in self.searched)
        finished = int(((trials["steps"] == self.steps) & ~trials["diverged"]).sum())
        diverged = int(trials["diverged"].sum())
        lines = [
            f"{'Highest' if self.maximize else 'Lowest'} {self.metric} after {self.steps:,} steps: "
            f"{self.score:.4g}, at {point}.",
            f"Of {len(trials):,} trials, {finished:,} ran to the end, "
            f"{len(trials) - finished - diverged:,} were stopped early and {diverged:,} diverged.",
        ]
        return "\n".join(lines + self.advice())

    def advice(self) -> list[str]:
        """A line for each thing that the user should know before trusting the result."""
        gain = (self.score - self.first_score) * (1 if self.maximize else -1)
        lines = [
            f"The best {name} lies at the {end} edge of the space: a wider range may do better."
            for name, end in self.edges.items()
        ]
        if gain <= _LEAST_GAIN * abs(self.first_score):
            lines.append(
                f"No trial helped: the best began with {self.metric} at {self.first_score:.4g}. "
                "The rates may all be too high or too low, or the gradient zero."
            )
        return lines


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else label_of(value)
