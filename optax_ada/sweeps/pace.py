"""Cuts runs into segments short enough for a progress bar and Ctrl-C. No result depends on it."""

from optax_ada.sweeps.grid import Schedule
from optax_ada.sweeps.program import Program, Segment

_SEGMENT_SECONDS = 0.15
_MOST_GROWTH = 32


class Pace:
    """Learns how many steps fit into a segment."""

    def __init__(self, program: Program, schedule: Schedule):
        self._program, self._schedule = program, schedule
        # Apart, since observables can make a recorded step far slower than a transient one.
        self._transient_steps = self._recorded_steps = 2
        self._whole_runs = 0

    def next(self, clock: int, turns: int) -> Segment:
        """The segment that follows `clock` steps of a task of `turns` runs."""
        schedule, program = self._schedule, self._program
        turn, start = divmod(clock, schedule.steps)
        room = min(program.most_runs, program.most_records // len(schedule.recorded))
        if start == 0 and (runs := min(self._whole_runs, room, turns - turn)):
            return Segment(turn, runs, 0, schedule.steps)
        if start < schedule.transient:
            end = schedule.lead_in if start < schedule.lead_in else schedule.transient
            return Segment(turn, 1, start, min(start + self._transient_steps, end))
        length = min(self._recorded_steps, program.most_records * schedule.every)
        return Segment(turn, 1, start, min(start + length, schedule.steps))

    def learn(self, segment: Segment, seconds: float) -> None:
        schedule, length = self._schedule, segment.stop - segment.start
        growth = min(_SEGMENT_SECONDS / max(seconds, 1e-9), _MOST_GROWTH)
        if length == schedule.steps:
            self._whole_runs = int(segment.runs * growth)
            return
        fitting = max(1, int(length * growth))
        if segment.start < schedule.transient:
            self._transient_steps = fitting
        else:
            self._recorded_steps = fitting
        cost = schedule.transient / self._transient_steps
        cost += (schedule.steps - schedule.transient) / self._recorded_steps
        self._whole_runs = int(cost <= 1)
