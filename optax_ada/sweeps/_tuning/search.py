"""The search itself."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Generic

import numpy as np
import pandas as pd

from optax_ada import _engine
from optax_ada.sweeps import _results
from optax_ada.sweeps._counts import whole_number
from optax_ada.sweeps._direction import higher_is_better
from optax_ada.sweeps._progress import progress_bar
from optax_ada.sweeps._system import State, System
from optax_ada.sweeps._tuning import ladder, proposals
from optax_ada.sweeps._tuning.result import COLUMNS, Tuning
from optax_ada.sweeps._tuning.space import Space
from optax_ada.sweeps._tuning.stages import Stage, Stages

# A round whose states would take more is split into heats. The limit is fixed, and not a share of
# the free memory, so that a search repeats.
_KEPT_BYTES = 2**30
_LEAST_IN_A_HEAT = 2


def tune(
    system: System[State],
    space: Mapping[str, object],
    *,
    steps: int,
    trials: int = 256,
    metric: str | None = None,
    maximize: bool | None = None,
    seeds: int = 1,
    seed: int = 0,
    resume_dir: _results.Folder | None = None,
    trust_resume_dir: bool = False,
    progress: bool = True,
) -> Tuning[State]:
    """Finds the point of `space` with the best `metric` after `steps` updates, and keeps its state.

    Half of the trials cover the space evenly, and the rest go to rounds around the best so far.
    In each round most trials are stopped early. Some run to the end whatever their early scores,
    so that a slow starter can win.

    Args:
        system: As for `sweep`.
        space: Maps each name to a SciPy distribution, a list of choices, or a fixed value. Wrap
            numbers that change shapes in `static`.
        steps: The updates of a trial that runs to the end.
        trials: The most points to try.
        metric: A scalar observable. By default `held_out` if there is one, and else `loss`,
            or with minibatches `full_loss`: the loss on all the data.
        maximize: Whether a higher metric is better. Needed unless training lowers the metric.
        seeds: Averages each score over the `seed` values from 0 up to this count.
        seed: Seeds the search.
        resume_dir: As for `sweep`, and so is `trust_resume_dir`.
        progress: Shows a progress bar, and prints a summary. Without it, only what needs your
            attention is printed, such as a best point at the edge of the space.

    Raises:
        ValueError: If no trial reached the end without diverging.

    Example:
        >>> import optax, scipy.stats
        >>> from optax_ada import sweeps
        >>> system = sweeps.training(lambda w: w**2, 1.0, optax.sgd)
        >>> space = {"learning_rate": scipy.stats.loguniform(1e-3, 10)}
        >>> found = sweeps.tune(system, space, steps=3, progress=False)
        >>> round(found.best["learning_rate"], 1), bool(abs(found.state.params) < 1e-3)
        (0.5, True)
    """
    steps, trials = whole_number("steps", steps, 1), whole_number("trials", trials, 1)
    seeds, seed = whole_number("seeds", seeds, 1), whole_number("seed", seed, 0, 2**32 - 1)
    cube = Space(space)
    if taken := sorted({*COLUMNS, *["seed"] * (seeds > 1)} & set(cube.names)):
        raise ValueError(f"The space cannot have the name {taken[0]!r}, which tune uses itself.")
    random = np.random.RandomState(seed)
    first, *later = ladder.rounds(trials)
    places = proposals.spread_out(cube, first, random)
    # Each side's ends too, since a later round may come close to them.
    ends = [np.where(side, end, places[0]) for side in np.eye(len(cube.sides)) for end in (0, 1)]
    examples = cube.points(np.vstack([places, *ends]))
    stages = Stages(system, cube, examples, metric, seeds, resume_dir, trust_resume_dir)
    with progress_bar(trials, "trials", progress, resume_dir) as report:
        search = _Search(cube, stages, steps, [first, *later], maximize, report)
        search.play_round(0, places)
        for number, count in enumerate(later, 1):
            if len(ranked := search.best_places()):
                places = proposals.around(cube, ranked, count, random)
            else:
                places = proposals.spread_out(cube, count, random)
            search.play_round(number, places)
    found = search.result()
    if progress:
        print(found)
    elif advice := found.advice():
        print(*advice, sep="\n")
    return found


@dataclasses.dataclass
class _Trial:
    place: np.ndarray
    point: dict[str, Hashable]
    round: int
    steps: int = 0
    score: float = math.nan
    first_score: float = math.nan
    diverged: bool = False


class _Search(Generic[State]):
    """The trials so far, and the state of the best."""

    def __init__(
        self,
        space: Space,
        stages: Stages[State],
        steps: int,
        rounds: list[int],
        maximize: bool | None,
        report: Callable[[float], None] | None,
    ):
        self._space, self._stages, self._steps, self._report = space, stages, steps, report
        self._maximize = maximize
        if maximize is not None:
            self._maximize = higher_is_better(stages.metric, maximize, np.zeros((0, 0)), None)
        self._heat = max(_KEPT_BYTES // stages.state_bytes, _LEAST_IN_A_HEAT)
        self._trials: dict[Hashable, _Trial] = {}
        self._best: tuple[_Trial, _engine.States[State]] | None = None
        self._started_finite = False
        self._shares = np.cumsum([0, *rounds]) / sum(rounds)
        typical = ladder.rungs(min(rounds[-1], self._heat), steps, len(rounds) == 1)
        self._chunk = stages.chunk(typical[-1].trials, steps)

    def play_round(self, number: int, places: np.ndarray) -> None:
        fresh: dict[Hashable, _Trial] = {}
        for place, point in zip(places, self._space.points(places), strict=True):
            # A space of choices gives the same point again. One that was stopped gets a new chance.
            old = self._trials.get(key := _engine.typed_key(tuple(point.values())))
            if old is None or not (old.diverged or old.steps == self._steps):
                fresh.setdefault(key, _Trial(place, point, number))
        self._trials |= fresh
        new = list(fresh.values())
        heats = [new[start : start + self._heat] for start in range(0, len(new), self._heat)]
        # The rungs are sized for the whole round, so the fewer new points, the fewer are stopped.
        rungs = ladder.rungs(min(len(places), self._heat), self._steps, number == 0)
        shares = np.linspace(self._shares[number], self._shares[number + 1], len(heats) + 1)
        for index, heat in enumerate(heats):
            self._play_heat(f"round-{number}-heat-{index}", heat, rungs, shares[index : index + 2])
        if self._report:
            self._report(self._shares[number + 1])

    def best_places(self) -> np.ndarray:
        """Those of the trials that reached the end, the best first."""
        done = [
            t for t in self._trials.values() if t.steps == self._steps and not math.isnan(t.score)
        ]
        return np.array([trial.place for trial in sorted(done, key=self._cost)])

    def result(self) -> Tuning[State]:
        rows = [
            (*trial.point.values(), trial.steps, trial.score, trial.diverged, trial.round)
            for trial in self._trials.values()
        ]
        table = pd.DataFrame(rows, columns=[*self._space.names, *COLUMNS], dtype=object)
        # pandas would turn a None among numbers or strings into NaN.
        typed = [name for name in table if not any(value is None for value in table[name])]
        table[typed] = table[typed].infer_objects()
        if self._best is None:
            raise ValueError(self._why_none_finished())
        trial, states = self._best
        return Tuning(
            dict(trial.point),
            trial.score,
            trial.first_score,
            states.state(0),
            table.rename_axis("trial"),
            self._stages.metric,
            bool(self._maximize),
            self._steps,
            tuple(self._space.sides),
            self._space.at_the_edge(trial.place),
        )

    def _why_none_finished(self) -> str:
        if not self._started_finite:
            return (
                "All trials diverged: the loss was not finite before any update. Look for a NaN or "
                "an infinity in the data and in the initial weights."
            )
        if any(t.steps == self._steps and not t.diverged for t in self._trials.values()):
            return f"No trial has a score: {self._stages.metric!r} is not finite at the end of any."
        return (
            "All trials diverged, except any that were stopped early. Search lower learning rates."
        )

    def _play_heat(
        self, name: str, trials: list[_Trial], rungs: list[ladder.Rung], shares: np.ndarray
    ) -> None:
        is_wild = np.arange(len(trials)) < ladder.wild_cards(rungs)
        work = np.cumsum(
            [0, *(np.diff([0, *(r.steps for r in rungs)]) * [r.trials for r in rungs])]
        )
        marks = np.interp(work, work[[0, -1]], shares)
        seeds, states = self._stages.seeds, None
        for index, (rung, following) in enumerate(itertools.zip_longest(rungs, rungs[1:])):
            points = [trial.point for trial in trials]
            report = self._reporter(*marks[index : index + 2])
            stage = self._stages.run(
                f"{name}-rung-{index}", points, states, rung.steps, self._chunk, report
            )
            self._settle_direction(stage)
            for row, trial in enumerate(trials):
                trial.steps, trial.score = rung.steps, float(stage.scores[row])
                trial.diverged = bool(stage.diverged[row])
                if not index:
                    trial.first_score = float(stage.records[self._stages.metric][row, 0])
            if not index:
                first = stage.records.get("loss", stage.records[self._stages.metric])[:, 0]
                self._started_finite |= bool(np.isfinite(first).any())
            costs, kinds = np.array(list(map(self._cost, trials))), list(map(self._kinds, trials))
            chosen = ladder.survivors(costs, is_wild, kinds, following.trials if following else 1)
            if not chosen:
                return
            trials, is_wild = [trials[i] for i in chosen], is_wild[chosen]
            states = stage.states.take(i * seeds + seed for i in chosen for seed in range(seeds))
            # The states of the stopped trials go before the next rung's are made.
            del stage
        if states and self._cost(trials[0]) < (
            self._cost(self._best[0]) if self._best else math.inf
        ):
            self._best = trials[0], states.take([0])

    def _settle_direction(self, stage: Stage[State]) -> None:
        values = stage.records[self._stages.metric]
        # A metric that has not moved yet cannot show its direction.
        if self._maximize is None and len(np.unique(values[np.isfinite(values)])) > 1:
            self._maximize = higher_is_better(
                self._stages.metric, None, values, stage.records.get("loss")
            )

    def _cost(self, trial: _Trial) -> float:
        """Lower is better. A sound run whose metric is not yet a number ranks last, but goes on."""
        if math.isnan(trial.score) and not trial.diverged:
            return math.inf
        return -trial.score if self._maximize else trial.score

    def _kinds(self, trial: _Trial) -> list[Hashable]:
        names = (name for name, side in self._space.sides.items() if side.choices)
        return [(name, _engine.typed_key(trial.point[name])) for name in names]

    def _reporter(self, start: float, end: float) -> Callable[[float], None] | None:
        report = self._report
        return (lambda share: report(start + share * (end - start))) if report else None
