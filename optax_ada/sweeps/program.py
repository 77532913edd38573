"""The compiled loop, which advances a chunk of runs side by side.

Every count is an argument, so one program serves any grid, schedule and pace.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ada.sweeps.grid import Schedule
from optax_ada.sweeps.layouts import LanesFirst, LanesLast
from optax_ada.sweeps.tracing import TracedSystem, is_inexact, nbytes

NEVER = -1
"""The value of `diverged_at` for a run that stayed finite."""

LEAST_VECTOR = 16
"""The fewest lanes that fill a CPU's vector registers."""

_BUFFER_BYTES = 2**21
_MOST_RECORDS = 8192
_MOST_RUNS = 256
_CPU_OPTIONS = {
    # Higher levels unroll loops, which doubles the compile time and gains nothing here.
    "xla_backend_optimization_level": 1,
    "xla_cpu_prefer_vector_width": 512,
    # Each core has a chunk of its own, so splitting a loop between cores only adds waiting.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


class Lanes(NamedTuple):
    """Where each lane of a chunk stands: its flattened state, and whether its run has diverged."""

    state: list[Any]
    diverged_at: Any


class Segment(NamedTuple):
    """Steps `start` to `stop` of consecutive runs. Only whole runs come more than one at a time."""

    first_run: int
    runs: int
    start: int
    stop: int


class Program:
    """A system compiled for one chunk size on one kind of device."""

    def __init__(self, system: TracedSystem, chunk: int, platform: str):
        self.system, self.chunk, self._cpu = system, chunk, platform == "cpu"
        vectors = self._cpu and system.is_small and chunk >= LEAST_VECTOR
        self._layout = LanesLast(chunk) if vectors else LanesFirst(chunk, self._cpu)
        record_bytes = chunk * max(1, nbytes(system.observables))
        buffer_bytes = _BUFFER_BYTES if self._cpu else 32 * _BUFFER_BYTES
        self.most_records = min(max(buffer_bytes // record_bytes, 1), _MOST_RECORDS)
        self.most_runs = min(self.most_records, _MOST_RUNS)
        self._compiled = jax.jit(
            self._advance, donate_argnums=1, compiler_options=_CPU_OPTIONS if self._cpu else None
        )

    def consts(self, device: jax.Device) -> Any:
        return jax.device_put([function.consts for function in self.system.functions], device)

    def blank(self) -> Lanes:
        """Lanes before their first run. They count as diverged, so that even a warm start inits."""
        state = [
            np.zeros((self.chunk, *_flat_shape(spec)), spec.dtype) for spec in self.system.state
        ]
        return Lanes(state, np.zeros(self.chunk, np.int32))

    def enter(self, lanes: Lanes, device: jax.Device) -> Lanes:
        """Puts lanes on a device, in the program's layout."""
        shapes = (spec.shape for spec in self.system.state)
        state = list(map(self._layout.enter, lanes.state, shapes))
        return jax.device_put(lanes._replace(state=state), device, may_alias=False)

    def leave(self, lanes: Lanes) -> Lanes:
        """Copies lanes to the host, with a row for each."""
        state = [self._layout.leave(np.array(leaf)) for leaf in lanes.state]
        return Lanes(state, np.array(lanes.diverged_at))

    def __call__(
        self, consts: Any, lanes: Lanes, points: Any, segment: Segment, schedule: Schedule
    ) -> tuple[Lanes, dict[str, np.ndarray], np.ndarray]:
        """Runs a segment, consuming `lanes`. `points` holds arrays of shape (runs, chunk).

        Returns the lanes, records of shape (runs, chunk, records, ...) and `diverged_at` of
        shape (runs, chunk).
        """
        _, runs, start, stop = segment
        arguments = self._arguments(points, segment, schedule)
        lanes, buffers, diverged_at = self._compiled(consts, lanes, *arguments)
        each = schedule.records_before(stop) - schedule.records_before(start)
        records = {
            name: np.asarray(buffers[name])[: runs * each]
            .reshape(runs, each, self.chunk, *spec.shape)
            .swapaxes(1, 2)
            for name, spec in self.system.observables.items()
        }
        return lanes, records, np.asarray(diverged_at)[:runs]

    def lower(self, device: jax.Device, points: Any) -> jax.stages.Lowered:
        """The program as XLA gets it, to read when tuning."""
        arguments = self._arguments(points, Segment(0, 1, 0, 1), Schedule(1, 0, 1, False))
        lanes = self.enter(self.blank(), device)
        return self._compiled.lower(self.consts(device), lanes, *arguments)

    def _arguments(self, points: Any, segment: Segment, schedule: Schedule) -> tuple[Any, Any]:
        shape = self.most_runs, self.chunk
        counts = np.array([*segment[1:], *dataclasses.astuple(schedule)], np.int32)
        return {name: np.resize(axis, shape) for name, axis in points.items()}, counts

    def _advance(self, consts: Any, lanes: Lanes, points: Any, counts: jax.Array) -> Any:
        runs, start, stop, steps, transient, every, warm, lead_in = counts
        layout = self._layout
        init, step, observe, position, *lead_steps = (
            functools.partial(layout.evaluate, function.jaxpr, own)
            for function, own in zip(self.system.functions, consts, strict=True)
        )

        def leave(arrays: list[jax.Array]) -> list[jax.Array]:
            return list(map(layout.leave, arrays))

        def stepped(function: Any, point: list[Any], t: jax.Array, lanes: Lanes) -> Any:
            results = function(lanes.state, [t], point)
            state, seen = results[: len(lanes.state)], leave(results[len(lanes.state) :])
            diverged_at = _mark(lanes.diverged_at, seen, t)
            if self.system.checks_whole_state:
                diverged_at = _mark(diverged_at, leave(state), t + 1)
            return Lanes(state, diverged_at), seen

        def one_step(point: list[Any], t: jax.Array, carry: Any) -> Any:
            before, buffers, slot = carry
            recorded = (t >= transient) & (lax.rem(t - transient, every) == 0)
            extras = self._extras(recorded, lambda: leave(observe(before.state, [], point)))
            lanes, seen = stepped(step, point, t, before)
            # An unrecorded step writes too, into the slot that the next recorded one overwrites.
            buffers = [
                lax.dynamic_update_index_in_dim(
                    buffer, value, slot, 0, allow_negative_indices=False
                )
                for buffer, value in zip(buffers, seen + extras, strict=True)
            ]
            return lanes, buffers, slot + recorded.astype(jnp.int32)

        def one_run(run: jax.Array, carry: Any) -> Any:
            (state, diverged_at), buffers, slot, outcomes = carry
            point = [axis[run] for axis in jax.tree.leaves(points)]
            afresh = (start == 0) & ((warm == 0) | (diverged_at != NEVER))
            state = [
                lax.select(layout.spread(afresh, old), new, old)
                for new, old in zip(init([], [], point), state, strict=True)
            ]
            lanes = Lanes(state, jnp.where(start == 0, NEVER, diverged_at))
            middle = jnp.clip(lead_in, start, stop) if lead_steps else start
            if lead_steps:
                lanes = lax.fori_loop(
                    start,
                    middle,
                    lambda t, lanes: stepped(lead_steps[0], point, t, lanes)[0],
                    lanes,
                )
            (state, diverged_at), buffers, slot = lax.fori_loop(
                middle, stop, functools.partial(one_step, point), (lanes, buffers, slot)
            )
            # Kept out of the lanes until a run ends, so that no result depends on the pace.
            outcome = _mark(diverged_at, leave(position(state, [], [])), stop)
            diverged_at = jnp.where(stop == steps, outcome, diverged_at)
            return Lanes(state, diverged_at), buffers, slot, outcomes.at[run].set(diverged_at)

        specs = self.system.step.result[1], self.system.observe.result
        buffers = [
            jnp.zeros((self.most_records + 1, self.chunk, *_flat_shape(spec)), spec.dtype)
            for spec in jax.tree.leaves(specs)
        ]
        outcomes = jnp.zeros((self.most_runs, self.chunk), jnp.int32)
        lanes, buffers, _, outcomes = lax.fori_loop(
            jnp.int32(0), runs, one_run, (lanes, buffers, jnp.int32(0), outcomes)
        )
        seen, extras = jax.tree.unflatten(jax.tree.structure(specs), buffers)
        return lanes, seen | extras, outcomes

    def _extras(self, recorded: jax.Array, observe: Any) -> list[jax.Array]:
        specs = jax.tree.leaves(self.system.observe.result)
        blanks = [jnp.zeros((self.chunk, *_flat_shape(spec)), spec.dtype) for spec in specs]
        return lax.cond(recorded, observe, lambda: blanks) if specs else []


def _flat_shape(spec: Any) -> tuple[int, ...]:
    return (math.prod(spec.shape),) if spec.shape else ()


def _mark(diverged_at: jax.Array, arrays: list[jax.Array], t: jax.Array) -> jax.Array:
    """Sets `diverged_at` to `t` in lanes where an array is, for the first time, not finite."""
    first_time = diverged_at == NEVER
    broken = jnp.zeros_like(first_time)
    for array in filter(is_inexact, arrays):
        broken |= ~jnp.isfinite(array).all(tuple(range(1, array.ndim)))
    return jnp.where(first_time & broken, t, diverged_at)
