"""Compiles a system's loop, and moves arrays to it and from it."""

import functools
import os
import weakref
from concurrent import futures
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from optax_ada import _jaxpr
from optax_ada._engine import feeding, layouts, settings
from optax_ada._engine.leaves import nbytes, packed, unpacked
from optax_ada._engine.loop import Blocks, Counts, Lanes, Loop
from optax_ada._engine.pace import Capacity, Pace, Segment
from optax_ada._engine.plan import Plan
from optax_ada._engine.request import Arrays, Schedule
from optax_ada._engine.tracing import Traced

# A buffer of records is fetched whole, however few it holds.
_CPU_BUFFER_BYTES, _GPU_BUFFER_BYTES = 2**21, 2**23
_MOST_RECORDS = 8192
_MOST_TURNS, _MOST_POINTS = 256, 2**15
# A GPU's wait for the host takes about as long as a small step, so this many steps share one.
_BLOCK_STEPS = 8
# Even a slow core does this many elements, or starts this many operations, within a segment.
_QUICK_ELEMENTS, _QUICK_OPERATIONS = 2**26, 2**20

_compiler = futures.ThreadPoolExecutor(settings.cores(), "sweep-compiler")
_programs: "weakref.WeakKeyDictionary[Traced, dict[Shape, Program]]" = weakref.WeakKeyDictionary()


class Shape(NamedTuple):
    """All that a program depends on, besides the system."""

    chunk: int
    turns: int
    blocks: Blocks
    chained: bool
    by_seed: bool


class Advanced(NamedTuple):
    """After a segment. The records have the leading axes (turns, chunk, records)."""

    lanes: Lanes
    records: list[np.ndarray]
    diverged_at: np.ndarray


def program_for(traced: Traced, plan: Plan, schedule: Schedule) -> "Program":
    turns = 1 if plan.depth == 1 else max(min(_MOST_TURNS, _MOST_POINTS // plan.chunk), 1)
    shape = Shape(plan.chunk, turns, _blocks(traced, schedule), plan.chained, plan.by_seed)
    programs = _programs.setdefault(traced, {})
    if shape not in programs:
        programs[shape] = Program(traced, shape)
    return programs[shape]


def _blocks(traced: Traced, schedule: Schedule) -> Blocks:
    if traced.platform == "cpu":
        return Blocks()
    observes = bool(jax.tree.leaves(traced.functions.observe.result))
    always = not observes or schedule.every == 1
    return Blocks(_BLOCK_STEPS, always, observes and always and schedule.transient > schedule.start)


def _xla_options(platform: str, mostly_shared: bool) -> dict[str, Any]:
    if platform == "cpu":
        # Higher levels unroll loops, which doubles the compile time and gains nothing here.
        options = {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}
        # Where each core has a chunk of its own, splitting a loop between cores only adds waiting.
        serial = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
        return options if mostly_shared else options | serial
    # Atomic sums, and kernels chosen by timing, would change the bits from call to call.
    name = "xla_gpu_deterministic_ops"
    user_chose = name in os.environ.get("XLA_FLAGS", "")
    return {name: True} if platform == "gpu" and not user_chose else {}


class Program:
    """A system compiled for one chunk size on one kind of device.

    Attributes:
        lane: The shape and type of each array that one lane holds.
        varies: For each of those, whether it differs between lanes.
        held: The shape and type of each on the device, for the whole chunk.
        record: The shape and type of each array of one record.
    """

    def __init__(self, traced: Traced, shape: Shape):
        # The trace itself is not held, so that it and its programs go when the system does.
        sharing, self._cost = traced.shared(shape.by_seed, shape.chained)
        self.lane, self.on_cpu = traced.lane, traced.platform == "cpu"
        self.varies = True, *sharing.state
        self._inputs = jax.tree.leaves(traced.point), jax.tree.leaves(traced.settings)
        self.record = jax.tree.leaves(traced.record)
        self.chunk, (_, elements, shared) = shape.chunk, self._cost.step
        mostly_shared = shared > self.chunk * elements and not self._cost.is_small
        self.options = _xla_options(traced.platform, mostly_shared)
        buffer = _CPU_BUFFER_BYTES if self.on_cpu else _GPU_BUFFER_BYTES
        records = min(max(buffer // (self.chunk * max(nbytes(self.record), 1)), 1), _MOST_RECORDS)
        self._page = []
        if traced.feed:
            length = feeding.page_length(traced.feed)
            records = min(records, length)
            self._page = [((length, *x.shape), x.dtype) for x in jax.tree.leaves(traced.feed.batch)]
        layout = layouts.choose(traced.functions, traced.platform, self.chunk, self._cost.is_small)
        self.held = tuple(
            (layout.shape(leaf.shape) if varies else leaf.shape, leaf.dtype)
            for leaf, varies in zip(self.lane, self.varies, strict=True)
        )
        capacity = Capacity(min(shape.turns, records), records)
        self.loop = Loop(traced.functions, layout, sharing, capacity, shape.blocks, shape.chained)
        self._compiled: dict[jax.Device, futures.Future[jax.stages.Compiled]] = {}
        self._paces: dict[Schedule, Pace] = {}

    def pace(self, schedule: Schedule) -> Pace:
        """It is kept, so that a repeated call starts at full speed."""
        if schedule not in self._paces:
            operations, elements, shared = self._cost.each_step(1 / schedule.every)
            guess = min(
                _QUICK_ELEMENTS / (self.chunk * elements + shared + 1),
                _QUICK_OPERATIONS / (operations + 1),
            )
            # The trace does not say how long a while loop or a callback takes.
            foreseen = self.loop.functions.are_predictable
            self._paces[schedule] = Pace(
                schedule, self.loop.capacity, int(guess) if foreseen else 1
            )
        return self._paces[schedule]

    def trace(self, device: jax.Device) -> jax.stages.Traced:
        """The whole loop. Its `lower().as_text()` is what XLA gets."""
        sharding = jax.sharding.make_single_device_sharding(device)

        def spec(shape: tuple[int, ...], dtype: chex.ArrayDType) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        loop, (point, shared) = self.loop, self._inputs
        consts = [
            [spec(_jaxpr.shape_of(var), _jaxpr.dtype_of(var)) for var in function.body.constvars]
            for function in loop.functions
        ]
        first, *state = (spec(*each) for each in self.held)
        return jax.jit(loop.advance, donate_argnums=1).trace(
            consts,
            Lanes(first, state),
            [spec((loop.capacity.turns, self.chunk), axis.dtype) for axis in point],
            [spec(leaf.shape, leaf.dtype) for leaf in shared],
            [spec(*each) for each in self._page],
            spec((len(Counts._fields),), np.int32),
        )

    def on(self, device: jax.Device, shared: chex.ArrayTree) -> "Placed":
        """Puts the data on `device`, and starts to compile in the background if need be."""
        if device not in self._compiled:
            # Lowered here, because JAX's settings belong to the calling thread.
            self._compiled[device] = _compiler.submit(
                self.trace(device).lower().compile, self.options
            )
        consts = self.loop.functions.consts_on(device)
        shared = jax.tree.leaves(shared)
        return Placed(self, device, self._compiled[device], consts, shared)


class Placed(NamedTuple):
    """A program with its data on one device. Outside it, lanes are rows of bytes."""

    program: Program
    device: jax.Device
    compiled: "futures.Future[jax.stages.Compiled]"
    consts: list[list[jax.Array]]
    settings: list[np.ndarray]

    def enter(self, rows: np.ndarray | None) -> Lanes:
        """Puts lanes on the device. Blank ones count as diverged, so that even a chain inits."""
        program, layout = self.program, self.program.loop.layout
        if rows is not None:
            leaves = zip(unpacked(rows, program.lane), program.varies, strict=True)
            first, *state = self._sent([layout.enter(x) if own else x[0] for x, own in leaves])
        elif program.on_cpu:
            first, *state = (np.zeros(*each) for each in program.held)
        else:
            with jax.default_device(self.device):
                first, *state = _zeros(program.held)
        return Lanes(first, state)

    def leave(self, lanes: Lanes) -> np.ndarray:
        """Copies lanes to the host."""
        program, arrays = self.program, jax.device_get([lanes.diverged_at, *lanes.state])
        return packed(
            [
                program.loop.layout.leave(x)
                if own
                else np.broadcast_to(x, (program.chunk, *x.shape))
                for x, own in zip(arrays, program.varies, strict=True)
            ]
        )

    def points(self, values: Arrays) -> list[chex.Array]:
        """The traced values of some turns, as the program takes them."""
        shape = self.program.loop.capacity.turns, self.program.chunk
        axes = [np.resize(axis, shape) for axis in jax.tree.leaves(values)]
        return self._sent(axes)

    def advance(
        self,
        lanes: Lanes,
        points: list[chex.Array],
        page: list[np.ndarray],
        segment: Segment,
        schedule: Schedule,
    ) -> Advanced:
        """Runs a segment, consuming `lanes`."""
        _, turns, start, stop = segment
        span = schedule.steps, schedule.transient, schedule.every, schedule.lead_in
        counts = np.array(Counts(turns, start, stop, *span), np.int32)
        lanes, buffers, outcomes = self.compiled.result()(
            self.consts, lanes, points, self.settings, self._sent(page), counts
        )
        buffers, outcomes = jax.device_get((buffers, outcomes))
        columns = schedule.columns(start, stop)
        shape = turns, columns.stop - columns.start, self.program.chunk
        records = [
            buffer[: turns * shape[1]].reshape(*shape, *spec.shape).swapaxes(1, 2)
            for buffer, spec in zip(buffers, self.program.record, strict=True)
        ]
        return Advanced(lanes, records, outcomes[:turns])

    def _sent(self, arrays: list[np.ndarray]) -> list[Any]:
        """A program on a CPU takes NumPy's arrays faster than `device_put` does."""
        return arrays if self.program.on_cpu else jax.device_put(arrays, self.device)


# One call makes them all. On a GPU, a call for each array would take longer than a short sweep.
@functools.partial(jax.jit, static_argnums=0)
def _zeros(specs: tuple[tuple[tuple[int, ...], np.dtype], ...]) -> list[jax.Array]:
    return [jnp.zeros(*spec) for spec in specs]
