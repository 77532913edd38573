"""Reaches the engine directly, for what a sweep does not show."""

import jax

from optax_ada import _engine
from optax_ada._engine import plan, program, tracing
from optax_ada.sweeps import _bridge
from optax_ada.sweeps._grid import Grid

NAMED = _engine.Recorder(lambda records: {**records.seen, **records.observed})


def run(system, grid, schedule, **request):
    asked = _engine.Request(Grid(grid), schedule, **request)
    return _engine.run(_bridge.plain(system), asked, NAMED)


def traced(system, grid):
    return _engine.trace(_bridge.plain(system), Grid(grid))[0]


def lowered(system, grid, chunk, schedule=None):
    own = plan.Plan(chunk, chunk, 1, False)
    built = program.program_for(traced(system, grid), own, schedule or _engine.Schedule(100))
    with _engine.engine_settings():
        return built.trace(jax.local_devices()[0]).lower()


def use_chunk(monkeypatch, chunk):
    monkeypatch.setattr(plan, "chunk_size", lambda *_: chunk)


def take_the_gpu_branches(monkeypatch):
    """The program is built as for a GPU, and runs on the device that there is."""
    real = tracing.traced
    monkeypatch.setattr(tracing, "traced", lambda *args: real(*args[:-1], "gpu"))
