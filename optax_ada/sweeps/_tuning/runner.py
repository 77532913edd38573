"""Runs trials from one step to a later one, on the engine."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_ada import _engine
from optax_ada.sweeps import _bridge, _metric
from optax_ada.sweeps._axes import Static
from optax_ada.sweeps._grid import Grid
from optax_ada.sweeps._system import Observables, State, System
from optax_ada.sweeps._tuning.space import Space, Values

_FULL_LOSS = "full_loss"
# An observable with more numbers than this has no curve: 256 trials could fill the memory.
_LARGEST_RECORDED = 1000


class Stretch(NamedTuple, Generic[State]):
    """`records` has the axes (trials, seeds, `steps`), and is NaN from a trial's `diverged_at` on.

    `states` has one for each trial and seed.
    """

    steps: np.ndarray
    records: _engine.Arrays
    diverged_at: np.ndarray
    states: _engine.States[State]


class Runner(Generic[State]):
    """Checks the `examples` against the system at once, so that no mistake shows only later.

    If it `is_old`, it records what 0.2 did, for that version's folders: only the metric and the
    loss, and only at the end of each rung.
    """

    def __init__(
        self,
        system: System[State],
        space: Space,
        examples: Sequence[Values],
        metric: str | None,
        maximize: bool | None,
        steps: int,
        seeds: int,
        is_old: bool,
    ):
        self.seeds, self._static, self._is_old = seeds, space.static_names, is_old
        training = system.training
        has_full_loss = bool(training and training.full_loss)
        # Rows can fill any step's batch, but a function of the step may end with the run.
        self._loader_ends_at = math.inf if has_full_loss else steps
        # The loss of one minibatch would mostly rank the trials' luck.
        is_noisy = training and has_full_loss and any(map(training.draws_batches, examples))
        loss = _FULL_LOSS if is_noisy else "loss"
        # The metric is foreseen here if it can be, so that the system is traced only once.
        foreseen = metric or ("held_out" if system.observe else loss)
        form = _scored_by(foreseen, system, maximize, is_old)
        grid = _bridge.prepared(system, form, self._grid(examples))
        self._static = set(space.names) - set(grid.traced)
        scalars = [name for name, shape in _curve_shapes(form, grid).items() if not shape]
        scalars += [_FULL_LOSS] * (
            has_full_loss and _FULL_LOSS not in scalars and _FULL_LOSS in (metric, loss)
        )
        self.metric = metric or _metric.default_metric(
            scalars, lambda: _bridge.names_in_loss(system, form, grid) & set(space.sides), loss
        )
        if self.metric not in scalars:
            raise ValueError(
                f"metric must name one of the scalar observables {scalars}; got {metric!r}."
            )
        self.maximize = _metric.higher_is_better(self.metric, maximize)
        self._form = _scored_by(self.metric, system, maximize, is_old)
        self._shapes = _curve_shapes(self._form, grid)
        if is_old:
            self._shapes = {name: () for name in (self.metric, "loss") if name in scalars}
        self._traces = _engine.trace(self._form, grid)
        self.state_bytes = seeds * max(traced.lane_bytes for traced in self._traces)

    def chunk(self, trials: int, steps: int) -> int:
        """One width for the whole search, so that each program is compiled only once."""
        lanes = max(trials * self.seeds // len(self._traces), 1)
        return _engine.chunk_for(self._traces, lanes, steps, self.seeds)

    def run(
        self,
        points: Sequence[Values],
        start: _engine.States[State] | None,
        steps: int,
        every: int,
        chunk: int,
        store: _engine.Store | None,
        report: Callable[[float], None] | None = None,
    ) -> Stretch[State]:
        """Runs until `steps` updates are done. It records that step, and `every` step before it."""
        begin, every = start.step if start else 0, steps if self._is_old else every
        first = range(steps, begin, -every)[-1] if start else 0
        # A step's record comes before its update, so one more step is taken, and thrown away.
        schedule = _engine.Schedule(steps + 1, first, every, start=begin)
        grid, is_spare = self._grid(points), steps == self._loader_ends_at
        request = _engine.Request(
            grid, schedule, start=start, keep_at=steps, chunk=chunk, spare_step=is_spare
        )
        outcome = _engine.run(self._form, request, _engine.Recorder(self._wanted), store, report)
        ends = np.where(outcome.diverged_at == _engine.NEVER, np.inf, outcome.diverged_at)
        diverged_at = np.where(ends > steps, np.inf, ends).reshape(-1, self.seeds).min(1)
        recorded, records = np.array(schedule.recorded), {}
        for name, array in outcome.records.items():
            records[name] = array.astype(float).reshape(len(points), self.seeds, *array.shape[1:])
            records[name].swapaxes(1, 2)[recorded >= diverged_at[:, None]] = np.nan
        return Stretch(recorded, records, diverged_at, outcome.states)

    def _wanted(self, records: _engine.Records[_engine.Arrays]) -> _engine.Arrays:
        arrays = {**records.seen, **records.observed}
        return {name: arrays[name] for name in self._shapes}

    def _grid(self, points: Sequence[Values]) -> Grid:
        rows = [
            {
                name: Static(value) if name in self._static else value
                for name, value in point.items()
            }
            for point in points
        ]
        return Grid({"_trial": rows} | ({"seed": range(self.seeds)} if self.seeds > 1 else {}))


def _curve_shapes(form: _engine.Iteration, grid: Grid) -> dict[str, tuple[int, ...]]:
    """The observables that get a curve: the small ones that have one shape at all points."""
    first, *others = (
        {name: spec.shape for specs in traced.record for name, spec in specs.items()}
        for traced in _engine.trace(form, grid)
    )
    return {
        name: shape
        for name, shape in first.items()
        if math.prod(shape) <= _LARGEST_RECORDED and name not in ("step", "trial")
        if all(other.get(name) == shape for other in others)
    }


def _scored_by(
    metric: str, system: System[State], maximize: bool | None, is_old: bool
) -> _engine.Iteration[State]:
    """The form of a system that records `metric`. It is kept, with its programs."""
    if metric == _FULL_LOSS and system.training and system.training.full_loss:
        return _bridge.adapted(system, (metric, is_old), lambda own: _with_full_loss(own, is_old))
    if maximize:
        return _bridge.adapted(system, metric, lambda own: _allowing_a_perfect_score(metric, own))
    return _bridge.plain(system)


def _with_full_loss(system: System[State], is_old: bool) -> _engine.Iteration[State]:
    training, others = system.training, system.observe

    def observe(state: State, /, **point: object) -> Observables:
        assert training and training.full_loss
        if is_old:
            # 0.2 took all the rows at once, and its folders know the program that does so.
            rows = training.data.batch({"batch_size": None}, 0, ())
            return {_FULL_LOSS: training.loss(state, rows, point)}
        seen = others(state, **point) if others else {}
        return {_FULL_LOSS: training.full_loss(state, **point), **seen}

    return _bridge.plain(dataclasses.replace(system, observe=observe))


def _allowing_a_perfect_score(metric: str, system: System[State]) -> _engine.Iteration[State]:
    """A step that records infinity has diverged, unless that is the score to be maximized."""
    form = _bridge.plain(system)

    def step(*args: Any) -> _engine.Stepped[State]:
        stepped = form.step(*args)
        if metric not in (seen := dict(stepped.seen)):
            return stepped
        seen[metric] = jnp.minimum(seen[metric], 0)
        return stepped._replace(was_finite=_engine.all_finite(seen))

    return dataclasses.replace(form, step=step)
