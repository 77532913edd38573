"""The loop that is compiled: it advances a chunk of runs side by side.

Every count is an argument, so one program serves any values, schedule and pace.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
from jax import lax

from optax_ada import _jaxpr
from optax_ada._engine.layouts import Functions, Layout
from optax_ada._engine.leaves import Leaves
from optax_ada._engine.pace import Capacity
from optax_ada._engine.request import NEVER
from optax_ada._engine.sharing import Sharing

Carry = TypeVar("Carry")


class Lanes(NamedTuple):
    """Where each lane of a chunk stands: when its run diverged, and its state in a layout.

    An array of the state that is the same in all lanes is held once.
    """

    diverged_at: jax.Array
    state: Leaves


class Counts(NamedTuple):
    """A segment and its schedule. The program gets them as one array, in a single transfer."""

    turns: chex.Numeric
    start: chex.Numeric
    stop: chex.Numeric
    steps: chex.Numeric
    transient: chex.Numeric
    every: chex.Numeric
    lead_in: chex.Numeric


class Blocks(NamedTuple):
    """How steps are grouped.

    On a GPU, XLA waits for the host at each turn of a loop whose length it does not know, and at
    each branch. So steps go in blocks of a fixed `length`, and only those left over go singly.
    Unless it `observes_always`, the loop stops at each recorded step to observe. If it
    `skips_transient`, a second copy of the step takes the transient, unobserved.
    """

    length: int = 1
    observes_always: bool = False
    skips_transient: bool = False


_Kept = tuple[Lanes, Leaves]
"""The lanes, and the buffers of their records."""


class _Recording(NamedTuple):
    lanes: Lanes
    buffers: Leaves
    slot: jax.Array


@dataclasses.dataclass(frozen=True)
class Loop:
    """Steps of one system in one layout."""

    functions: Functions
    layout: Layout
    sharing: Sharing
    capacity: Capacity
    blocks: Blocks
    chained: bool

    def advance(
        self,
        consts: Sequence[Leaves],
        lanes: Lanes,
        points: Leaves,
        settings: Leaves,
        page: Leaves,
        counts: jax.Array,
    ) -> tuple[Lanes, Leaves, jax.Array]:
        """Runs a segment. `points` holds arrays of shape (turns, chunk), and `page` the batches.

        Returns the lanes, buffers of shape (records, chunk, size), and each turn's `diverged_at`.
        """
        chunk, count = self.layout.chunk, Counts(*counts)

        def one_turn(
            turn: chex.Numeric, carry: tuple[_Recording, jax.Array]
        ) -> tuple[_Recording, jax.Array]:
            recording, outcomes = carry
            point = [
                axis[turn] if varies else axis[turn, 0]
                for axis, varies in zip(points, self.sharing.point, strict=True)
            ]
            recording, outcome = _Turn(self, consts, point, settings, page, count).run(recording)
            return recording, lax.dynamic_update_index_in_dim(outcomes, outcome, turn, 0)

        # One spare slot takes the writes of the steps after the last recorded one.
        specs = jax.tree.leaves((self.functions.step.result.seen, self.functions.observe.result))
        buffers = [_zeros((self.capacity.records + 1, chunk), spec) for spec in specs]
        carry = (
            _Recording(lanes, buffers, jnp.int32(0)),
            jnp.zeros((self.capacity.turns, chunk), "int32"),
        )
        if self.capacity.turns == 1:
            recording, outcomes = one_turn(0, carry)
        else:
            recording, outcomes = lax.fori_loop(jnp.int32(0), count.turns, one_turn, carry)
        return recording.lanes, recording.buffers, outcomes


@dataclasses.dataclass(frozen=True)
class _Turn:
    """The steps of a segment for one run in each lane."""

    loop: Loop
    consts: Sequence[Leaves]
    point: Leaves
    settings: Leaves
    page: Leaves
    count: Counts

    def run(self, recording: _Recording) -> tuple[_Recording, jax.Array]:
        functions, sharing, count = self.loop.functions, self.loop.sharing, self.count
        lanes = lax.cond(count.start == 0, self._begun, lambda lanes: lanes, recording.lanes)
        start = count.start
        if functions.lead or self.loop.blocks.skips_transient:
            end = count.lead_in if functions.lead else count.transient
            start = jnp.clip(end, count.start, count.stop)
            step = functools.partial(self._stepped, functions.lead or functions.step)
            lanes = self._repeat(count.start, start, lambda *args: step(*args)[0], lanes)
        lanes, buffers, slot = self._record(start, recording._replace(lanes=lanes))
        # The position is checked only when a run ends, so that no result depends on the pace.
        (finite,) = self._call(functions.ends_finite, lanes.state, sharing.state)
        outcome = _marked(lanes.diverged_at, finite | (count.stop < count.steps), count.stop)
        # A chain's next run starts afresh if this check failed. Other lanes do not keep its result,
        # because a run that is continued later has not ended here.
        diverged_at = outcome if self.loop.chained else lanes.diverged_at
        return _Recording(Lanes(diverged_at, lanes.state), buffers, slot), outcome

    def _call(
        self,
        function: _jaxpr.Function,
        args: Leaves,
        args_vary: Sequence[bool],
        first_results_vary: tuple[bool, ...] = (),
    ) -> Leaves:
        consts = self.consts[[each is function for each in self.loop.functions].index(True)]
        rest = (True,) * (len(function.body.outvars) - len(first_results_vary))
        return self.loop.layout.evaluate(
            function, consts, args, args_vary, first_results_vary + rest
        )

    def _begun(self, lanes: Lanes) -> Lanes:
        """The lanes at step 0. A chain keeps its state, unless the run before it diverged."""
        sharing = self.loop.sharing
        state = self._call(self.loop.functions.init, self.point, sharing.point, sharing.state)
        if self.loop.chained:
            afresh = lanes.diverged_at != NEVER
            state = [
                lax.select(self.loop.layout.spread(afresh, old), new, old)
                for new, old in zip(state, lanes.state, strict=True)
            ]
        return Lanes(jnp.full_like(lanes.diverged_at, NEVER), state)

    def _stepped(self, step: _jaxpr.Function, t: jax.Array, lanes: Lanes) -> tuple[Lanes, Leaves]:
        batch = [array[lax.rem(t, jnp.int32(len(array)))] for array in self.page]
        args, sharing = [*lanes.state, t, *self.settings, *batch, *self.point], self.loop.sharing
        *results, was_finite, is_finite = self._call(
            step, args, sharing.arguments(step), sharing.state
        )
        state, seen = results[: len(lanes.state)], results[len(lanes.state) :]
        new = Lanes(_marked(_marked(lanes.diverged_at, was_finite, t), is_finite, t + 1), state)
        return new, list(map(self.loop.layout.leave, seen))

    def _is_recorded(self, t: jax.Array) -> jax.Array:
        return (t >= self.count.transient) & (
            lax.rem(t - self.count.transient, self.count.every) == 0
        )

    def _observed(self, t: jax.Array, lanes: Lanes) -> Leaves:
        function, layout = self.loop.functions.observe, self.loop.layout

        def observe() -> Leaves:
            args, vary = lanes.state + self.point, self.loop.sharing.arguments(function)
            return list(map(layout.leave, self._call(function, args, vary)))

        blanks = [_zeros((layout.chunk,), spec) for spec in jax.tree.leaves(function.result)]
        if not blanks or self.loop.blocks.observes_always:
            return observe()
        return lax.cond(self._is_recorded(t), observe, lambda: blanks)

    def _record(self, start: chex.Numeric, recording: _Recording) -> _Recording:
        blocks, count = self.loop.blocks, self.count

        def records_before(t: chex.Numeric) -> jax.Array:
            return lax.div(jnp.maximum(t - count.transient, 0) + count.every - 1, count.every)

        first_slot = recording.slot - records_before(start)

        def one_step(t: jax.Array, carry: _Kept, observed: Leaves | None = None) -> _Kept:
            observed = self._observed(t, carry[0]) if observed is None else observed
            lanes, seen = self._stepped(self.loop.functions.step, t, carry[0])
            # An unrecorded step writes too, into the slot that the next recorded one overwrites.
            slot = first_slot + records_before(t)
            return lanes, [
                lax.dynamic_update_index_in_dim(
                    buffer, value, slot, 0, allow_negative_indices=False
                )
                for buffer, value in zip(carry[1], seen + observed, strict=True)
            ]

        def to_next_record(loop: tuple[jax.Array, _Kept]) -> tuple[jax.Array, _Kept]:
            t, carry = loop
            stop = jnp.minimum(count.transient + records_before(t + 1) * count.every, count.stop)
            step = functools.partial(one_step, observed=self._observed(t, carry[0]))
            return stop, self._repeat(t, stop, step, carry)

        kept = recording.lanes, recording.buffers
        if blocks.length == 1 or blocks.observes_always:
            kept = self._repeat(start, count.stop, one_step, kept)
        else:
            _, kept = lax.while_loop(
                lambda loop: loop[0] < count.stop, to_next_record, (start, kept)
            )
        return _Recording(*kept, first_slot + records_before(count.stop))

    def _repeat(
        self,
        start: chex.Numeric,
        stop: chex.Numeric,
        step: Callable[[jax.Array, Carry], Carry],
        carry: Carry,
    ) -> Carry:
        length = self.loop.blocks.length

        def one_step(_: jax.Array, timed: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
            return timed[0] + 1, step(*timed)

        def block(_: jax.Array, timed: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
            return lax.fori_loop(0, length, one_step, timed)

        if length > 1:
            start, carry = lax.fori_loop(0, (stop - start) // length, block, (start, carry))
        return lax.fori_loop(start, stop, step, carry)


def _zeros(leading: tuple[int, ...], spec: jax.ShapeDtypeStruct) -> jax.Array:
    flat = (math.prod(spec.shape),) if spec.shape else ()
    return jnp.zeros((*leading, *flat), spec.dtype)


def _marked(diverged_at: jax.Array, finite: jax.Array, t: chex.Numeric) -> jax.Array:
    """Sets `diverged_at` to `t` in the lanes that are, for the first time, not finite."""
    return jnp.where((diverged_at == NEVER) & ~finite, t, diverged_at)
