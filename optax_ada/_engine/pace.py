"""Cuts runs into segments short enough for a progress bar and Ctrl-C. No result depends on it."""

import itertools
from typing import NamedTuple

from optax_ada._engine.request import Schedule

_SEGMENT_SECONDS = 0.15
_MOST_GROWTH = 32
# A segment lasts at least this many times as long as an empty one would.
_FIXED_COSTS = 5


class Segment(NamedTuple):
    """Steps `start` to `stop` of consecutive turns. Only whole runs come several at a time."""

    turn: int
    turns: int
    start: int
    stop: int


class Capacity(NamedTuple):
    """The most turns and records that one call of a program can hold."""

    turns: int
    records: int


class _Gauge:
    """Learns how many steps, or whole runs, fit into a segment."""

    def __init__(self, guess: int):
        self.count = max(guess, 1)
        self._shortest: tuple[int, float] | None = None

    def learn(self, count: int, seconds: float) -> None:
        fewest, least = self._shortest = min(self._shortest or (count, seconds), (count, seconds))
        fixed = 0.0
        if count > fewest:
            # The line through this segment and the shortest one gives the cost of the call alone.
            fixed = min(least - fewest * (seconds - least) / (count - fewest), least, seconds)
        growth = max(_SEGMENT_SECONDS, _FIXED_COSTS * fixed) / max(seconds, 1e-9)
        fitting = int(count * min(growth, _MOST_GROWTH))
        if growth >= 1:
            self.count = max(fitting, self.count, 2)
        else:
            # One step cannot show whether the call or the step is slow. Two can.
            self.count = max(fitting, 1) if count > 1 else 2


class Pace:
    """Chooses the segments of one schedule. `guess` is a number of steps that is surely quick."""

    def __init__(self, schedule: Schedule, capacity: Capacity, guess: int):
        self._schedule, self._capacity = schedule, capacity
        # Each kind of step has its own speed: observables can make a recorded one far slower.
        edges = schedule.start, schedule.lead_in, schedule.transient, schedule.steps
        self._spans = [
            (range(max(start, schedule.start), stop), _Gauge(guess))
            for start, stop in itertools.pairwise(edges)
        ]
        self._whole_runs = _Gauge(guess // schedule.length)

    def next(self, clock: int, until: int) -> Segment:
        """The segment that follows `clock` steps of a task, and ends by `until` steps."""
        schedule = self._schedule
        turn, done = divmod(clock, schedule.length)
        start = schedule.start + done
        if not done and sum(len(steps) / gauge.count for steps, gauge in self._spans) <= 1:
            capacity = min(
                self._capacity.turns, self._capacity.records // max(len(schedule.recorded), 1)
            )
            if turns := min(self._whole_runs.count, capacity, (until - clock) // schedule.length):
                return Segment(turn, turns, start, schedule.steps)
        steps, gauge = self._span(start)
        length = min(gauge.count, steps.stop - start, until - clock)
        if start >= schedule.transient:
            length = min(length, self._capacity.records * schedule.every)
        return Segment(turn, 1, start, start + length)

    def learn(self, segment: Segment, seconds: float) -> None:
        steps, gauge = self._span(segment.start)
        if segment.stop - segment.start == self._schedule.length:
            self._whole_runs.learn(segment.turns, seconds)
            if segment.turns == 1 and seconds > 4 * _SEGMENT_SECONDS:
                gauge.learn(len(steps), seconds)
        else:
            gauge.learn(segment.stop - segment.start, seconds)

    def _span(self, step: int) -> tuple[range, _Gauge]:
        return next(span for span in self._spans if step in span[0])
