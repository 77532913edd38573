"""Runs trials from one step to a later one, and reads their scores."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple

import numpy as np

from optax_ada import _engine
from optax_ada.sweeps import _bridge, _results
from optax_ada.sweeps._axes import Static
from optax_ada.sweeps._grid import Grid, GridLike
from optax_ada.sweeps._observables import Recorded, recorded
from optax_ada.sweeps._system import State, System
from optax_ada.sweeps._tuning.space import Space

Points = Sequence[Mapping[str, Hashable]]

_FULL_LOSS = "full_loss"


class Stage(NamedTuple, Generic[State]):
    """`scores` has the mean over the seeds for each trial, or NaN if any of them `diverged`.

    `records` are means too. `states` has one for each trial and seed.
    """

    scores: np.ndarray
    diverged: np.ndarray
    records: _engine.Arrays
    states: _engine.States[State]


class Stages(Generic[State]):
    """Checks the `examples` against the system at once, so that no mistake shows only later."""

    def __init__(
        self,
        system: System[State],
        space: Space,
        examples: Points,
        metric: str | None,
        seeds: int,
        resume_dir: _results.Folder | None,
        trusted: bool,
    ):
        self.seeds, self._resume_dir, self._trusted = seeds, resume_dir, trusted
        self._form, self._static = _bridge.plain(system), space.static_names
        grid, request = _bridge.prepared(
            system,
            self._form,
            self._table(examples),
            lambda grid: _engine.Request(grid, _engine.Schedule(1)),
        )
        self._static = set(space.names) - set(grid.traced)
        self._traces = _engine.trace(self._form, request)
        scalars = [
            name for specs in self._traces[0].record for name, s in specs.items() if not s.shape
        ]
        has_batches = system.training and any(map(system.training.draws_batches, examples))
        if metric is None:
            # The loss of one minibatch would mostly rank the trials' luck.
            metric = "held_out" if "held_out" in scalars else _FULL_LOSS if has_batches else "loss"
        if metric == _FULL_LOSS and metric not in scalars and system.training:
            self._form = _bridge.adapted(system, _FULL_LOSS, _observing_full_loss)
            self._traces = _engine.trace(self._form, request)
        elif metric not in scalars:
            raise ValueError(
                f"metric must name one of the scalar observables {scalars}; got {metric!r}."
            )
        self.metric = metric
        self.state_bytes = seeds * max(traced.lane_bytes for traced in self._traces)

    def chunk(self, trials: int, steps: int) -> int:
        """One width for the whole search, so that each program is compiled only once."""
        lanes = max(trials * self.seeds // len(self._traces), 1)
        return _engine.chunk_for(self._traces, lanes, steps)

    def run(
        self,
        name: str,
        points: Points,
        start: _engine.States[State] | None,
        steps: int,
        chunk: int,
        report: Callable[[float], None] | None,
    ) -> Stage[State]:
        """Runs until `steps` updates are done. New runs also record their first step."""
        # A step's record comes before its update, so one more step is taken, and thrown away.
        first = start.step if start else 0
        schedule = _engine.Schedule(steps + 1, steps if start else 0, steps, start=first)
        request = _engine.Request(
            Grid(self._table(points)), schedule, start=start, keep_at=steps, chunk=chunk
        )
        folder = None if self._resume_dir is None else Path(self._resume_dir) / name
        store = _results.store(folder, self._trusted, "tune")
        outcome = _engine.run(self._form, request, _engine.Recorder(self._wanted), store, report)
        diverged = (outcome.diverged_at != _engine.NEVER) & (outcome.diverged_at <= steps)
        last = outcome.records[self.metric][:, -1].astype(float)
        scores = np.where(diverged | ~np.isfinite(last), np.nan, last).reshape(-1, self.seeds)
        with np.errstate(all="ignore"):
            means = {
                name: values.reshape(len(points), self.seeds, -1).mean(1)
                for name, values in outcome.records.items()
            }
        return Stage(scores.mean(1), diverged.reshape(-1, self.seeds).any(1), means, outcome.states)

    def _wanted(self, records: _engine.Records[_engine.Arrays]) -> _engine.Arrays:
        arrays = {**records.seen, **records.observed}
        return {
            name: arrays[name]
            for name in (self.metric, "loss")
            if name in arrays and arrays[name].ndim <= arrays[self.metric].ndim
        }

    def _table(self, points: Points) -> GridLike:
        rows = [
            {
                name: Static(value) if name in self._static else value
                for name, value in point.items()
            }
            for point in points
        ]
        return {"_trial": rows, "seed": range(self.seeds)} if self.seeds > 1 else {"_trial": rows}


def _observing_full_loss(system: System[State]) -> _engine.Iteration[State]:
    assert system.training and system.training.full_loss
    full_loss = system.training.full_loss

    def observe(state: State, point: _engine.Point) -> Recorded:
        loss = full_loss(state, **point)
        return recorded({_FULL_LOSS: loss}, "loss_fn")

    return dataclasses.replace(_bridge.plain(system), observe=observe)
