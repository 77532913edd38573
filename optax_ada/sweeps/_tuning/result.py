"""What a search returns."""

import dataclasses
import sys
from collections.abc import Hashable, Mapping
from typing import Generic

import numpy as np
import pandas as pd
import xarray as xr

from optax_ada.sweeps._system import State
from optax_ada.sweeps._tuning.space import shown

# A relative gain under this may come from rounding alone.
_LEAST_GAIN = 1e-5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuning(Generic[State]):
    """What `tune` found. Printing it gives a summary.

    Attributes:
        best: The best point, in Python values.
        trial: Its number in `trials` and `curves`.
        step: The updates that `state` and `score` have had: `steps`, unless `keep="best"`.
        score: Its `metric` there, averaged over the seeds.
        first_score: The same before any update.
        state: Its state there, with the first seed. For `training`, the trained weights are
            `state.params`.
        trials: A row for each trial: its point as a sweep labels it, the `steps` that it got, its
            `score`, whether it `diverged`, and its `round`.
        curves: The observables over (trial, step), averaged over the seeds. They are NaN after a
            trial was stopped or diverged.
        searched: The names that were not fixed.
        edges: The names whose best value is at the "lower" or "upper" end of the space.
        timed_out: Whether `timeout` ended the search.

    Example:
        >>> import optax
        >>> from optax_ada import sweeps
        >>> system = sweeps.training(lambda w: w**2, 1.0, optax.sgd)
        >>> found = sweeps.tune(system, {"learning_rate": [0.1, 0.5, 2]}, steps=9, progress=False)
        >>> found.trials.sort_values("learning_rate")["score"].round(2).tolist()[:2]
        [0.02, 0.0]
    """

    best: dict[str, Hashable]
    trial: int
    step: int
    score: float
    first_score: float
    state: State
    trials: pd.DataFrame
    curves: xr.Dataset
    metric: str
    maximize: bool
    keep: str
    steps: int
    searched: tuple[str, ...]
    edges: Mapping[str, str]
    timed_out: bool
    _printed_in_this_cell: list[str] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        trials = self.trials
        labels = {name: trials[name].tolist()[self.trial] for name in self.searched}
        point = ", ".join(f"{name}={shown(label, 4)}" for name, label in labels.items())
        finished = int(((trials["steps"] == self.steps) & ~trials["diverged"]).sum())
        diverged = int(trials["diverged"].sum())
        lines = [
            f"{'Highest' if self.maximize else 'Lowest'} {self.metric} after {self.step:,} steps: "
            f"{self.score:.4g}, at {point}.",
            f"Of {len(trials):,} trials, {finished:,} ran to the end, "
            f"{len(trials) - finished - diverged:,} were stopped early and {diverged:,} diverged.",
        ]
        return "\n".join(lines + self.advice())

    def advice(self) -> list[str]:
        """A line for each thing that the user should know before trusting the result."""
        sign = -1 if self.maximize else 1
        lines = ["The timeout ended the search before all trials had run."] * self.timed_out
        if unscored := int((self.trials["score"].isna() & ~self.trials["diverged"]).sum()):
            lines.append(
                f"{self.metric} is NaN for {unscored:,} of the {len(self.trials):,} trials, which "
                "did not diverge. They rank last."
            )
        lines += [
            f"The best {name} lies at the {end} edge of the space: a wider range may do better."
            for name, end in self.edges.items()
        ]
        earlier = self.curves[self.metric][:, 1:]
        costs = np.where(earlier.isnull(), np.inf, sign * earlier.values)
        best = earlier[np.unravel_index(costs.argmin(), costs.shape)]
        if _beats(costs.min(), sign * self.score):
            lines.append(
                f"An earlier {self.metric} was better: {best.item():.4g}, in trial "
                f"{best.trial.item()} after {best.step.item():,} steps. "
                'keep="best" returns such a state.'
            )
        if not np.isnan(self.first_score) and not _beats(costs.min(), sign * self.first_score):
            lines.append(
                f"No trial helped: the best began with {self.metric} at {self.first_score:.4g}. "
                "The rates may all be too high or too low, or the gradient zero."
            )
        return lines

    def _print(self, lines: list[str]) -> None:
        """Prints lines of the summary, which a notebook then leaves out of this cell's result."""
        print(*lines, sep="\n", end="\n" * bool(lines))
        if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
            printed = self._printed_in_this_cell
            printed += lines

            def forget(result: object) -> None:
                printed.clear()
                shell.events.unregister("post_run_cell", forget)

            shell.events.register("post_run_cell", forget)

    def _ipython_display_(self) -> None:
        for line in repr(self).splitlines():
            if line not in self._printed_in_this_cell:
                print(line)


def _beats(cost: float, other: float) -> bool:
    return cost < other and not np.isclose(cost, other, rtol=_LEAST_GAIN, atol=0)
