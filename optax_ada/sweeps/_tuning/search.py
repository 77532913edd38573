"""The search itself: its rounds, their rungs, and the best trial so far."""

import math
import time
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple

import numpy as np
import pandas as pd

from optax_ada import _engine
from optax_ada.sweeps._metric import refuse_an_accuracy
from optax_ada.sweeps._progress import Progress
from optax_ada.sweeps._system import State
from optax_ada.sweeps._tuning import ladder, proposals
from optax_ada.sweeps._tuning.folder import RoundsPlan, SearchFolder
from optax_ada.sweeps._tuning.ladder import Round, Rung
from optax_ada.sweeps._tuning.result import Tuning
from optax_ada.sweeps._tuning.runner import Runner, Stretch
from optax_ada.sweeps._tuning.space import Space, Values, key_of, shown
from optax_ada.sweeps._tuning.trials import Ranking, Score, Trial, curves, table

# A round whose states would take more goes in parts. The limit is fixed, and not a share of the
# free memory, so that a search repeats.
_KEPT_BYTES = 2**30
_LEAST_IN_A_PART = 2
_EVALUATIONS = {"last": 9, "best": 27}
_MOST_IN_A_TIMED_ROUND, _MOST_PILOTS = 1024, 8


class Options(NamedTuple):
    """The arguments of `tune`. `first` has a place and a point for each.

    `trials_so_far` is what 0.2 was given, for a folder that it wrote.
    """

    steps: int
    trials: int
    keep: str
    every: int | None
    first: list[tuple[np.ndarray, Values]]
    stop_early: bool
    seed: int
    may_be_accuracy: bool
    trials_so_far: int = 0


class _Best(NamedTuple, Generic[State]):
    """`states` are the trial's latest kept ones up to its score's step, if it has any."""

    trial: Trial
    score: Score
    states: _engine.States[State] | None


class _OutOfTimeError(Exception):
    pass


class Search(Generic[State]):
    def __init__(
        self,
        space: Space,
        runner: Runner[State],
        folder: SearchFolder,
        options: Options,
        deadline: float,
        callback: Callable[[pd.DataFrame], object] | None,
    ):
        self._space, self._runner, self._folder, self._options = space, runner, folder, options
        self._deadline, self._callback = deadline, callback
        self._ranking = Ranking(runner.metric, runner.maximize, options.keep)
        self._every = options.every or math.ceil(options.steps / _EVALUATIONS[options.keep])
        self._random = np.random.RandomState(options.seed)
        self._trials: dict[Hashable, Trial] = {}
        self._best: _Best[State] | None = None
        self._bar: Progress | None = None
        self._share_done = 0.0
        self._seconds_per_update = 0.0
        self._open_plan()

    def run(self, bar: Progress | None) -> Tuning[State]:
        self._bar, number = bar, 0
        try:
            given = [Trial(place, point, 0) for place, point in self._options.first]
            for index, part in enumerate(self._parts(given)):
                self._climb(f"first-{index}", part, self._rungs_for_all(len(part)), len(part))
            while number < len(self._plan.rounds):
                self._play_round(number)
                number += 1
        except _OutOfTimeError:
            return self._result(timed_out=True)
        if bar:
            bar(1)
        return self._result(timed_out=False)

    def _open_plan(self) -> None:
        space, runner, options = self._space, self._runner, self._options
        asked = {name: getattr(options, name) for name in ("steps", "seed", "keep", "every")} | {
            "space": space.describe(),
            "first": [list(map(shown, point.values())) for _, point in options.first],
            "stop_early": options.stop_early,
            "metric": runner.metric,
            "maximize": runner.maximize,
            "seeds": runner.seeds,
        }
        trials = max(options.trials - len(options.first), 0)
        stored = self._folder.opened(asked, trials)
        self._plan = plan = stored or RoundsPlan(
            [], max(_KEPT_BYTES // runner.state_bytes, _LEAST_IN_A_PART)
        )
        earlier = len(plan.rounds)
        plan.rounds = ladder.rounds(trials, plan.rounds)
        if self._folder.lacks_a_plan:
            old = ladder.rounds(options.trials_so_far, is_old=True)
            plan.rounds, plan.old_rounds = ladder.rounds(trials, old), len(old)
        elif not stored and space.size(space.sides) <= options.trials and trials:
            # All points fit into one round. It stops few of them, as a later round does.
            plan.rounds = [Round(trials, False)]
        last = (plan.rounds or [Round(len(options.first), True)])[-1]
        # A chunk that is wider than the trials at hand wastes time. Under a timeout few may fit.
        is_timed = self._deadline < math.inf
        most = min(space.size(space.sides), _MOST_PILOTS if is_timed else math.inf)
        self._chunk = runner.chunk(int(min(self._rungs(last)[-1].trials, most)), options.steps)
        if is_timed and earlier < len(plan.rounds):
            self._split_round(earlier, _MOST_IN_A_TIMED_ROUND)
            if not (stored or self._folder.is_old or options.first):
                wild = ladder.wild_cards(self._rungs(plan.rounds[0]))
                plan.pilots = max(min(wild, _MOST_PILOTS, 2 * self._chunk // runner.seeds), 1)

    def _play_round(self, number: int) -> None:
        plan = self._plan
        self._fit_into_the_time_left(number)
        trials = self._proposed(number, plan.rounds[number])
        if not number and (pilots := trials[: plan.pilots]):
            # They would run to the end anyway. Done first, they give a result early, and the speed.
            self._climb("pilots", pilots, self._rungs_for_all(len(pilots)), 0)
            self._fit_into_the_time_left(number, len(pilots))
            trials = trials[: plan.rounds[0].trials]
        # The rungs are sized for the whole round, so the fewer new points, the fewer are stopped.
        rungs, parts = self._rungs(plan.rounds[number]), self._parts(trials)
        for index, part in enumerate(parts):
            worth = plan.rounds[number].trials / len(parts)
            self._climb(self._folder.part_name(number, index), part, rungs, worth)

    def _proposed(self, number: int, planned: Round) -> list[Trial]:
        space, steps, is_old = self._space, self._options.steps, number < self._plan.old_rounds
        scored = [trial for trial in self._trials.values() if self._ranking.can_win(trial, steps)]
        if planned.explores or not scored:
            places = proposals.spread_out(space, planned.trials, self._random)
        else:
            scored.sort(key=lambda trial: self._ranking.score(trial).cost)
            ranked = np.array([trial.place for trial in scored])
            places = proposals.around(space, ranked, planned.trials, self._random)
        # 0.2 ran a stopped point again if it came up again, and dropped other repeats.
        tried = {k for k, t in self._trials.items() if not is_old or t.diverged or t.steps == steps}
        new, replaces_repeats = [], space.size(space.sides) < math.inf and not is_old
        for place, point in zip(places, space.points(places), strict=True):
            if key_of(point) in tried and replaces_repeats:
                if (place := space.nearest_untried(place, tried)) is None:
                    break
                (point,) = space.points(place[None])
            if key_of(point) not in tried:
                tried.add(key_of(point))
                new.append(Trial(place, point, number))
        return new

    def _fit_into_the_time_left(self, number: int, least: int = 1) -> None:
        """Shrinks a round until it would take at most half of that time."""
        if self._deadline == math.inf or not self._seconds_per_update or self._folder.holds(number):
            return
        updates = (self._deadline - time.monotonic()) / 2 / self._seconds_per_update
        trials, explores = self._plan.rounds[number]
        trials = min(trials, _MOST_IN_A_TIMED_ROUND)
        while trials > least:
            rungs = self._rungs(Round(trials, explores))
            if ladder.work(rungs).sum() * trials / rungs[0].trials <= updates:
                break
            trials = max(trials * 3 // 4, least)
        self._split_round(number, trials)

    def _split_round(self, number: int, trials: int) -> None:
        rounds = self._plan.rounds
        if (rest := rounds[number].trials - trials) > 0:
            rounds[number : number + 1] = rounds[number]._replace(trials=trials), Round(rest, False)

    def _rungs(self, planned: Round) -> list[Rung]:
        options, count = self._options, min(planned.trials, self._plan.part)
        # By default the evaluations follow the rungs. Otherwise the rungs follow them.
        every = 1 if options.keep == "last" and not options.every else self._every
        rungs = ladder.rungs(count, options.steps, every, planned.explores)
        return rungs if options.stop_early else [Rung(rung.steps, count) for rung in rungs]

    def _rungs_for_all(self, count: int) -> list[Rung]:
        return [Rung(rung.steps, count) for rung in self._rungs(Round(count, True))]

    def _parts(self, trials: list[Trial]) -> list[list[Trial]]:
        size = self._plan.part
        return [trials[start : start + size] for start in range(0, len(trials), size)]

    def _climb(self, name: str, trials: list[Trial], rungs: list[Rung], worth: float) -> None:
        """Takes trials up the rungs. On the progress bar that is `worth` so many trials."""
        self._trials |= {key_of(trial.point): trial for trial in trials}
        wild, work, states = set(trials[: ladder.wild_cards(rungs)]), ladder.work(rungs), None
        # Pilots are ranked with the others, but have run already.
        running = [trial for trial in trials if not trial.steps]
        for index, rung in enumerate(rungs):
            share = worth / self._options.trials * work[index] / work.sum()
            if running:
                states = self._advance(f"{name}-rung-{index}", running, states, rung.steps, share)
            self._share_done += share
            if rung is rungs[-1]:
                return
            trials = [trial for trial in trials if trial.diverged_at > rung.steps]
            chosen = ladder.survivors(
                [self._ranking.score(trial, rung.steps).cost for trial in trials],
                [trial in wild for trial in trials],
                list(map(self._kinds, trials)),
                rungs[index + 1].trials,
            )
            trials = [trials[i] for i in chosen]
            rows = [row for row, trial in enumerate(running) if trial in trials]
            running, states = [running[row] for row in rows], self._states_of(states, rows)

    def _advance(
        self,
        name: str,
        trials: list[Trial],
        start: _engine.States[State] | None,
        steps: int,
        share: float,
    ) -> _engine.States[State]:
        """Runs one rung, and notes its results."""
        show = self._bar.part(self._share_done, self._share_done + share) if self._bar else None
        reports: list[float] = []

        def report(done: float) -> None:
            reports.append(done)
            if show:
                show(done)
            if done < 1 and time.monotonic() > self._deadline:
                raise _OutOfTimeError

        began, points = time.monotonic(), [trial.point for trial in trials]
        store = self._folder.store(name, self._plan)
        ran = self._runner.run(points, start, steps, self._every, self._chunk, store, report)
        if self._options.may_be_accuracy and not start and not trials[0].round:
            refuse_an_accuracy(ran.records["held_out"], ran.records.get("loss"))
        # The first report is the share that the folder held.
        if is_new := not store or reports[0] < 1:
            updates = len(trials) * (steps - trials[0].steps) * (1 - reports[0] % 1)
            self._seconds_per_update = (time.monotonic() - began) / updates
        self._note(trials, start, ran)
        if is_new and self._callback:
            self._callback(table(self._started(), self._space, self._ranking))
        if is_new and self._deadline < math.inf:
            # There will be no time for this at the end.
            self._reach_the_best_step()
        return ran.states

    def _note(
        self, trials: list[Trial], start: _engine.States[State] | None, ran: Stretch[State]
    ) -> None:
        with np.errstate(all="ignore"):
            means = {name: values.mean(1) for name, values in ran.records.items()}
        for row, trial in enumerate(trials):
            own = {name: values[row] for name, values in means.items()}
            trial.extend(own | {"step": ran.steps}, ran.diverged_at[row])
        costs = {
            row: self._ranking.score(trial).cost
            for row, trial in enumerate(trials)
            if self._ranking.can_win(trial, self._options.steps)
        }
        if costs and (not self._best or min(costs.values()) < self._best.score.cost):
            row = min(costs, key=costs.__getitem__)
            score = self._ranking.score(trials[row])
            states = ran.states if score.step == ran.states.step else start
            self._best = _Best(trials[row], score, self._states_of(states, [row]))

    def _reach_the_best_step(self) -> None:
        """States are kept only where rungs end, so the best trial's steps since then are repeated.

        That costs far less than copying every trial's state at every evaluation would.
        """
        best = self._best
        if best and not (best.states and best.states.step == best.score.step):
            step, number = best.score.step, self._started().index(best.trial)
            store = self._folder.store(f"trial-{number}-step-{step}", self._plan)
            ran = self._runner.run([best.trial.point], best.states, step, step, self._chunk, store)
            self._best = best._replace(states=ran.states)

    def _states_of(
        self, states: _engine.States[State] | None, rows: list[int]
    ) -> _engine.States[State] | None:
        seeds = self._runner.seeds
        return states and states.take(row * seeds + seed for row in rows for seed in range(seeds))

    def _kinds(self, trial: Trial) -> list[Hashable]:
        names = (name for name, side in self._space.sides.items() if side.choices)
        return [(name, _engine.typed_key(trial.point[name])) for name in names]

    def _started(self) -> list[Trial]:
        return [trial for trial in self._trials.values() if trial.steps]

    def _result(self, timed_out: bool) -> Tuning[State]:
        self._reach_the_best_step()
        if not (self._best and (states := self._best.states)):
            raise self._why_none_won(timed_out)
        (trial, score, _), trials = self._best, self._started()
        return Tuning(
            best=dict(trial.point),
            trial=trials.index(trial),
            step=score.step,
            score=score.value,
            first_score=float(trial.curves[self._ranking.metric][0]),
            state=states.state(0),
            trials=table(trials, self._space, self._ranking),
            curves=curves(trials),
            **self._ranking._asdict(),
            steps=self._options.steps,
            searched=tuple(self._space.sides),
            edges=self._space.at_the_edge(trial.place),
            timed_out=timed_out,
        )

    def _why_none_won(self, timed_out: bool) -> Exception:
        trials = self._started()
        if timed_out:
            return TimeoutError(
                "No trial had finished with a score by the timeout, which counts compiling too. "
                "Allow more time or fewer steps. With a resume_dir, the next call goes on."
            )
        if all(trial.diverged_at == 0 for trial in trials):
            return ValueError(
                "All trials diverged: the loss was not finite before any update. Look for a NaN or "
                "an infinity in the data and in the initial weights."
            )
        if any(trial.steps == self._options.steps and not trial.diverged for trial in trials):
            metric = self._ranking.metric
            return ValueError(f"No trial has a score: {metric!r} is not finite at the end of any.")
        return ValueError(
            "All trials diverged, except any that were stopped early. Search lower learning rates."
        )
