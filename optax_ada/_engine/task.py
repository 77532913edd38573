"""One task: where it stands, and where its records go."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from optax_ada._engine import results
from optax_ada._engine.feeding import Pages
from optax_ada._engine.pace import Segment
from optax_ada._engine.plan import Plan
from optax_ada._engine.program import Advanced, Placed, Program
from optax_ada._engine.request import Arrays, Recorder, Request
from optax_ada._engine.tracing import Traced


@dataclasses.dataclass(frozen=True, eq=False)
class PlannedGroup:
    """A group's runs, or those of one `seed` if the plan divides them so, with what they share."""

    request: Request
    recorder: Recorder
    results: results.Results
    rows: np.ndarray
    kept: np.ndarray
    traced: Traced
    plan: Plan
    program: Program
    pages: Pages | None
    seed: int | None
    _placed: dict[jax.Device, Placed] = dataclasses.field(default_factory=dict)

    def on(self, device: jax.Device) -> Placed:
        if device not in self._placed:
            self._placed[device] = self.program.on(device, self.request.settings)
        return self._placed[device]


class Region(NamedTuple):
    """Some elements of an array, as `array[index]`."""

    array: np.ndarray
    where: tuple[np.ndarray | slice, ...]


@dataclasses.dataclass(eq=False)
class Task:
    """`number` counts through all groups, and `index` within this one.

    `clock` counts the steps that each lane has taken, over all turns. `lanes` holds them as
    bytes while the task is paused.
    """

    group: PlannedGroup
    number: int
    index: int
    clock: int = 0
    lanes: np.ndarray | None = None

    @property
    def length(self) -> int:
        return self.group.plan.turns(self.index) * self.group.request.schedule.length

    @property
    def rows(self) -> np.ndarray:
        return self.group.rows[self.group.plan.span(self.index)]

    @property
    def keep_clock(self) -> int | None:
        """When the lanes are kept: at the request's step, in the last turn."""
        request = self.group.request
        if request.keep_at is None:
            return None
        return self.length - (request.schedule.steps - request.keep_at)

    @property
    def kept(self) -> np.ndarray:
        """This task's share of the kept lanes."""
        chunk = self.group.plan.chunk
        return self.group.kept[self.index * chunk : (self.index + 1) * chunk]

    def first_lanes(self) -> np.ndarray | None:
        """The lanes to go on from, or None for new runs."""
        start = self.group.request.start
        if self.clock or start is None:
            return self.lanes
        return np.stack([start.runs[row].row for row in self._padded_rows(0, 1)[0]])

    def page(self, goal: int) -> tuple[list[np.ndarray], int]:
        """The batches for the next steps, and the clock up to which they reach, at most `goal`."""
        pages, schedule = self.group.pages, self.group.request.schedule
        if pages is None:
            return [], goal
        t = schedule.start + self.clock % schedule.length
        left = min(pages.length - t % pages.length, schedule.steps - t)
        return pages.holding(self.group.seed, t), min(self.clock + left, goal)

    def batches_checksum(self) -> int:
        """Of the batches from the host that the steps so far have used, or 0 if there are none."""
        pages, schedule = self.group.pages, self.group.request.schedule
        stop = schedule.start + min(self.clock, schedule.length)
        return pages.checksum(self.group.seed, stop) if pages else 0

    def values(self, segment: Segment) -> Arrays:
        return self.group.request.points.take(self._padded_rows(segment.turn, segment.turns))

    def file(self, segment: Segment, advanced: Advanced) -> None:
        """Puts a segment's records into the results, or aside until they can be summarized."""
        group, schedule = self.group, self.group.request.schedule
        runs = group.plan.runs(self.index, segment.turn, segment.turns)
        real = runs < group.plan.size
        rows, diverged_at = group.rows[runs[real]], advanced.diverged_at[real]
        group.results.diverged_at[rows] = diverged_at
        columns = schedule.columns(segment.start, segment.stop)
        if not group.recorder.summarizes:
            named = results.reduced(group.recorder, group.traced, advanced.records, diverged_at)
            # The turns with idle lanes come last, and all have equally many.
            full = int(real.all(1).sum())
            for turns, lanes in (
                (slice(full), slice(None)),
                (slice(full, None), slice(real[-1].sum())),
            ):
                where = group.rows[runs[turns, lanes]]
                for name, array in named.items() if where.size else ():
                    _put(group.results.records[name][:, columns], where, array[turns, lanes])
            return
        if segment.stop - segment.start == schedule.length:
            whole = [array[real] for array in advanced.records]
        else:
            whole = [unfinished[: len(rows)] for unfinished in self._unfinished]
            for unfinished, array in zip(whole, advanced.records, strict=True):
                _as_items(unfinished[:, columns])[...] = _as_items(array[0, : len(rows)])
        if segment.stop == schedule.steps:
            for name, array in results.reduced(
                group.recorder, group.traced, whole, diverged_at
            ).items():
                group.results.records[name][rows] = array

    def release(self) -> None:
        """Frees what a finished task no longer needs."""
        self.lanes = None
        self.__dict__.pop("_unfinished", None)

    def changes(self, since: int, until: int) -> Iterator[Region]:
        """All that the steps between two clocks write, so that a save costs only what is new."""
        group, schedule = self.group, self.group.request.schedule
        (first, begin), (last, end) = (divmod(clock, schedule.length) for clock in (since, until))
        finished = self._real_rows(first, last)
        yield Region(group.results.diverged_at, (finished,))
        if (keep := self.keep_clock) is not None and since < keep <= until:
            yield Region(self.kept, (slice(None),))
        # Spans of turns and of steps: the rest of a turn, whole turns, and the start of a turn.
        spans = [(last, last + 1, begin if first == last else 0, end)] if end else []
        arrays = [group.results.records[name] for name in sorted(group.results.records)]
        if group.recorder.summarizes:
            yield from (Region(array, (finished,)) for array in arrays)
        elif first < last:
            spans += [
                (first, first + 1, begin, schedule.length),
                (first + 1, last, 0, schedule.length),
            ]
        for turn, stop_turn, start, stop in spans:
            columns = schedule.columns(schedule.start + start, schedule.start + stop)
            if group.recorder.summarizes:
                yield from (Region(array, (slice(None), columns)) for array in self._unfinished)
            else:
                rows = self._real_rows(turn, stop_turn)
                yield from (Region(array, (rows, columns)) for array in arrays)

    @functools.cached_property
    def _unfinished(self) -> list[np.ndarray]:
        """The records of the runs under way, which a summary needs whole."""
        records = len(self.group.request.schedule.recorded)
        return results.blank_records(self.group.traced, len(self._real_rows(0, 1)), records)

    def _real_rows(self, turn: int, stop_turn: int) -> np.ndarray:
        runs = self.group.plan.runs(self.index, turn, stop_turn - turn)
        return self.group.rows[runs[runs < self.group.plan.size]]

    def _padded_rows(self, turn: int, turns: int) -> np.ndarray:
        """Rows of shape (turns, chunk). Idle lanes repeat the last run."""
        runs = self.group.plan.runs(self.index, turn, turns)
        return self.group.rows[np.minimum(runs, self.group.plan.size - 1)]


def _put(array: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """`array[rows] = values`. For consecutive rows a slice does it, many times faster."""
    first, last = rows[0, 0], rows[-1, -1]
    if last - first + 1 == rows.size and (np.diff(rows[0]) == 1).all():
        array[first : last + 1].reshape(values.shape, copy=False)[...] = values
    else:
        array[rows] = values


def _as_items(records: np.ndarray) -> np.ndarray:
    """A view with one item for each run and step. NumPy transposes short rows far more slowly."""
    rows = records.reshape(*records.shape[:2], math.prod(records.shape[2:]), copy=False)
    return rows.view(f"V{rows.shape[2] * rows.itemsize}") if rows.size else rows
