"""The trials of a search, and how they rank."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from optax_ada import _engine
from optax_ada.sweeps._axes import Static, column
from optax_ada.sweeps._results import trailing_dims
from optax_ada.sweeps._tuning.space import Space, Values

COLUMNS = "steps", "score", "diverged", "round"
"""What the table of trials has besides the hyper-parameters."""


@dataclasses.dataclass(eq=False)
class Trial:
    """A point that has had so many `steps`. `curves` has its observables, and their `step`."""

    place: np.ndarray
    point: Values
    round: int
    steps: int = 0
    diverged_at: float = math.inf
    curves: _engine.Arrays = dataclasses.field(default_factory=dict)

    @property
    def diverged(self) -> bool:
        return self.diverged_at <= self.steps

    def extend(self, curves: _engine.Arrays, diverged_at: float) -> None:
        self.steps, self.diverged_at = int(curves["step"][-1]), diverged_at
        self.curves = {
            name: np.concatenate([self.curves.get(name, new[:0]), new])
            for name, new in curves.items()
        }


class Score(NamedTuple):
    """A trial's metric at a step. As a `cost` lower is better, and NaN has become infinity."""

    cost: float
    step: int
    value: float


class Ranking(NamedTuple):
    """A trial is scored by its "last" or its "best" evaluation, as `keep` says."""

    metric: str
    maximize: bool
    keep: str

    def score(self, trial: Trial, by_step: float = math.inf) -> Score:
        steps, values = trial.curves["step"], trial.curves[self.metric]
        last = int(steps.searchsorted(by_step, "right")) - 1
        # Step 0 is left out: all trials tie there, and none would rank above another.
        first = 1 if self.keep == "best" else last
        costs = (-1 if self.maximize else 1) * values[first : last + 1]
        costs = np.where(np.isnan(costs), np.inf, costs)
        index = first + int(costs.argmin())
        return Score(float(costs.min()), int(steps[index]), float(values[index]))

    def can_win(self, trial: Trial, steps: int) -> bool:
        has_run = trial.steps > 0 if self.keep == "best" else trial.steps == steps
        return has_run and self.score(trial).cost < math.inf


def table(trials: Sequence[Trial], space: Space, ranking: Ranking) -> pd.DataFrame:
    columns = {}
    for name in space.names:
        side, values = space.sides.get(name), [trial.point[name] for trial in trials]
        if side and not side.is_static:
            columns[name] = np.array(values)
        else:
            # A label may depend on the other choices, and must not change as more are tried.
            others = side.choices if side else []
            columns[name] = column(name, Static([*others, *values])).labels[len(others) :]
    rows = [(t.steps, ranking.score(t).value, t.diverged, t.round) for t in trials]
    results = dict(zip(COLUMNS, zip(*rows, strict=True), strict=True))
    return pd.DataFrame({**columns, **results}).rename_axis("trial")


def curves(trials: Sequence[Trial]) -> xr.Dataset:
    """All trials are evaluated at the same steps, until they stop."""
    longest = dict(max(trials, key=lambda trial: trial.steps).curves)
    coords = {"trial": np.arange(len(trials)), "step": longest.pop("step")}
    variables = {}
    for name, example in longest.items():
        array = np.full((len(trials), *example.shape), np.nan)
        for row, trial in zip(array, trials, strict=True):
            row[: len(trial.curves[name])] = trial.curves[name]
        variables[name] = [*coords, *trailing_dims(name, example.ndim - 1)], array
    return xr.Dataset(variables, coords)
