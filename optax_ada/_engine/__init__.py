"""Runs a system at many points. Arrays go in and arrays come out: no xarray, and no Optax.

A *lane* holds one run at a time, and a *chunk* is the lanes that one compiled program advances
side by side. A *task* is a chunk whose lanes each do a few runs, one after another, in *turns*.
A *segment* is the stretch of a task that one call of the program covers. A *group* is the runs
that have the same static values, and so one program.
"""

from optax_ada._engine.api import chunk_for, run, trace
from optax_ada._engine.iteration import CHECKSUMMED, Feed, Iteration, Point, Stepped, typed_key
from optax_ada._engine.leaves import all_finite, fitted, inexact_leaves, settled
from optax_ada._engine.meshes import off_mesh
from optax_ada._engine.request import (
    NEVER,
    Arrays,
    Group,
    Outcome,
    Recorder,
    Records,
    Request,
    Schedule,
    Series,
    Store,
)
from optax_ada._engine.settings import engine_settings, hardware, matmul_precision
from optax_ada._engine.states import States
from optax_ada._engine.store import AnotherSweepError, digest, replacing, stored_request

__all__ = [
    "CHECKSUMMED",
    "NEVER",
    "AnotherSweepError",
    "Arrays",
    "Feed",
    "Group",
    "Iteration",
    "Outcome",
    "Point",
    "Recorder",
    "Records",
    "Request",
    "Schedule",
    "Series",
    "States",
    "Stepped",
    "Store",
    "all_finite",
    "chunk_for",
    "digest",
    "engine_settings",
    "fitted",
    "hardware",
    "inexact_leaves",
    "matmul_precision",
    "off_mesh",
    "replacing",
    "run",
    "settled",
    "stored_request",
    "trace",
    "typed_key",
]
