"""Single steps from known states, which show whether two programs are the same system.

Other versions and devices round differently, and chaos magnifies that over a run. One step leaves
it no time to. So each probe must agree, and none can outvote another.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_ada import _jaxpr
from optax_ada._engine import settings
from optax_ada._engine.leaves import packed, unpacked
from optax_ada._engine.pace import Segment
from optax_ada._engine.request import NEVER, Schedule
from optax_ada._engine.task import PlannedGroup

_POINTS, _TIMES = 8, 24
# How far the position is pushed. The far states reach the branches that clip or saturate.
_PUSHES = 0.0, 0.01, 0.3, 3.0, 100.0
_GENTLE_PUSHES = 0.0, 0.01
_RELATIVE_TOLERANCE = 1e-4
# No rounding moves the first step of a run this far, even with 16-bit products.
_DECISIVE_DIFFERENCE = 0.05
_ROUNDINGS, _NOISE_FACTOR = 4, 30


class Probes(NamedTuple):
    """Measurements, how far rounding may move each, and which no user's word can overrule."""

    values: np.ndarray
    tolerances: np.ndarray
    is_decisive: np.ndarray

    def differing(self, other: "Probes") -> np.ndarray:
        if self.values.shape != other.values.shape:
            return np.ones(len(self.values), bool)
        with np.errstate(invalid="ignore"):
            # An overflow makes the tolerance infinite or NaN, and then proves nothing.
            apart = abs(self.values - other.values) > self.tolerances + other.tolerances
        sound = [np.isfinite(each.values + each.tolerances) for each in (self, other)]
        return apart | (self.is_decisive & (sound[0] != sound[1]))


def take(groups: list[PlannedGroup], steps: int) -> Probes:
    """Probes at times up to `steps`, or if that is 0 up to the end of the groups' runs."""
    last = max((steps or groups[0].request.schedule.steps) - 1, 1)
    with np.errstate(all="ignore"):
        cases = [case for group in groups for case in _cases(group, last)]
    return Probes(*map(np.concatenate, zip(*cases, strict=True)))


def _cases(group: PlannedGroup, last: int) -> Iterator[Probes]:
    chunk = group.plan.chunk
    count = math.ceil(min(_POINTS, group.plan.size) / chunk) * chunk
    rows = group.rows[np.linspace(0, group.plan.size - 1, count).astype(int)]
    # The middle of the grid goes last: its runs are the likeliest to move and to stay finite.
    rows = np.roll(rows, count // 2 // chunk * chunk)
    # A while loop may never end from a state that no run reaches.
    pushes = _PUSHES if group.traced.functions.are_predictable else _GENTLE_PUSHES
    times = np.geomspace(1, last, len(pushes)).round().astype(int)
    even_times = np.linspace(1, last, _TIMES).astype(int)
    for some in rows.reshape(-1, chunk):
        stepper = _Stepper(group, some)
        start, records = stepper.step(None, 0)
        values, sizes = stepper.measure(records)
        for slack, decides in (10 * stepper.tolerance, False), (_DECISIVE_DIFFERENCE, True):
            yield Probes(values, slack * sizes, np.full(len(values), decides))
        for push, t in zip(pushes, times, strict=True):
            yield stepper.probe(start, push, int(t))
    # One set of points is enough to follow a schedule.
    for t in np.unique(even_times).tolist():
        yield stepper.probe([_at_time(leaf, t) for leaf in start], 0.0, t)


class _Stepper:
    """Takes single steps with the sweep's own program, so nothing more is compiled."""

    def __init__(self, group: PlannedGroup, rows: np.ndarray):
        self._traced, self._placed = group.traced, group.on(settings.local_devices()[0])
        self._points = self._placed.points(group.request.points.take(rows[None]))
        # Every probe gets the first batch, so that no loader is called for a step ahead of time.
        pages, first = group.pages, group.request.schedule.start
        self._page = [
            np.broadcast_to(array[first % len(array)], array.shape)
            for array in (pages.holding(group.seed, first) if pages else [])
        ]
        self._lanes = np.unique(np.linspace(0, len(rows) - 1, _POINTS).astype(int))
        types = {_jaxpr.dtype_of(var) for e in group.traced.written.equations for var in e.outvars}
        self.tolerance = max([_RELATIVE_TOLERANCE, *map(_eps, types)])

    def step(
        self, state: list[np.ndarray] | None, t: int
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The state after step `t`, and that step's records."""
        placed = self._placed
        finite = np.full(placed.program.chunk, NEVER, np.int32)
        lanes = placed.enter(None if state is None else packed([finite, *state]))
        done = placed.advance(
            lanes, self._points, self._page, Segment(0, 1, t, t + 1), Schedule(t + 1, t)
        )
        _, *after = unpacked(placed.leave(done.lanes), self._traced.lane)
        return after, [records[0] for records in done.records]

    def probe(self, start: list[np.ndarray], push: float, t: int) -> Probes:
        """A step from a pushed state. Another from a few roundings away gauges the noise."""
        pushed = [
            _pushed(leaf, push, index) if moves else leaf
            for index, (leaf, moves) in enumerate(zip(start, self._traced.moving, strict=True))
        ]
        jittered = [
            _jittered(leaf, index) if moves and leaf.itemsize > 2 else leaf
            for index, (leaf, moves) in enumerate(zip(pushed, self._traced.moving, strict=True))
        ]
        (values, slack), (nearby, _) = (self._change(state, t) for state in (pushed, jittered))
        noise = _NOISE_FACTOR * abs(values - nearby)
        return Probes(values, slack + noise, np.zeros(len(values), bool))

    def measure(self, arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """For each array and a few lanes: a randomly weighted sum, and the sum of the sizes."""
        rows = [_real(array[self._lanes]) for array in arrays] or [np.zeros((1, 1))]
        sums = [row @ (1 + _random(row.shape[1], 0) / 2) for row in rows]
        return np.concatenate(sums), np.concatenate([abs(row).sum(1) for row in rows])

    def _change(self, state: list[np.ndarray], t: int) -> tuple[np.ndarray, np.ndarray]:
        """What a step records and how it changes the state, and the slack for rounding."""
        after, records = self.step(state, t)
        # Integers may hold rounded bits, such as packed moments, which no tolerance can compare.
        pairs = [pair for pair in zip(state, after, strict=True) if _eps(pair[0].dtype)]
        pairs = pairs or list(zip(state, after, strict=True))
        values, sizes = self.measure([*records, *(_real(new) - _real(old) for old, new in pairs)])
        _, roundings = self.measure(
            [
                *(0 * _real(each) for each in records),
                *(_eps(new.dtype) * _real(new) for _, new in pairs),
            ]
        )
        return values, self.tolerance * sizes + roundings


def _random(size: int, seed: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy versions.
    return np.random.RandomState(seed).uniform(-1, 1, size)


def _real(array: np.ndarray) -> np.ndarray:
    """A row of float64 for each lane."""
    rows = array.reshape(len(array), -1)
    return (
        np.hstack([rows.real, rows.imag]).astype(float)
        if rows.dtype.kind == "c"
        else rows.astype(float)
    )


def _eps(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def _pushed(leaf: np.ndarray, push: float, seed: int) -> np.ndarray:
    return (leaf + push * _random(leaf[0].size, seed).reshape(leaf.shape[1:])).astype(leaf.dtype)


def _jittered(leaf: np.ndarray, seed: int) -> np.ndarray:
    signs = np.sign(_random(leaf[0].size, seed + 1)).reshape(leaf.shape[1:])
    return (leaf * (1 + _ROUNDINGS * _eps(leaf.dtype) * signs)).astype(leaf.dtype)


def _at_time(leaf: np.ndarray, t: int) -> np.ndarray:
    """Sets a step counter, such as the one that an optimizer's schedule reads, to `t`."""
    counts = leaf.ndim == 1 and leaf.dtype == np.int32 and (leaf == 1).all()
    return np.full_like(leaf, t) if counts else leaf
