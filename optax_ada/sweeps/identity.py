"""Tells one sweep from another, for resume folders and between processes."""

import dataclasses
import hashlib
import re
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from optax_ada.sweeps import results
from optax_ada.sweeps.engine import Job
from optax_ada.sweeps.layouts.interpreter import bind, dtype_of, interpret, shape_of
from optax_ada.sweeps.resume import Checkpoint, ResumeFolder
from optax_ada.sweeps.tracing import Function, raw

_REPLAYED_TASKS = 3


def manifest(job: Job) -> dict[str, Any]:
    observables = job.traced.observables
    request = job.schedule.request | {
        "axes": list(job.grid.coords),
        "grid values": _digest(job.grid.values.values()),
        "observables": {name: f"{spec.dtype}{spec.shape}" for name, spec in observables.items()},
    }
    return {
        "request": request,
        "system": _digest(part for function in job.traced.functions for part in _parts(function)),
        "environment": results.environment(job.device),
        "chunk": job.plan.chunk,
        "depth": job.plan.depth,
    }


def attach_folder(job: Job, folder: ResumeFolder) -> None:
    """Makes `job` continue from `folder` with the plan stored there, if it is the same sweep."""
    wanted = manifest(job)
    stored = folder.open(wanted)
    differing = [
        key for key, value in wanted["request"].items() if stored["request"].get(key) != value
    ]
    job.plan = dataclasses.replace(job.plan, chunk=stored["chunk"], depth=stored["depth"])
    if not differing and stored["system"] != wanted["system"]:
        # Other versions trace the same system into another program, so only its results can tell.
        if stored["environment"] != wanted["environment"] and _replays(job, folder):
            warnings.warn(
                f"{folder.path} was written with {stored['environment']}. A replay of some of its "
                "runs agrees with this system, so the sweep continues, equal up to rounding.",
                stacklevel=4,
            )
        else:
            differing = ["system (its code, initial state or data)"]
    if differing:
        raise ValueError(
            f"{folder.path} holds another sweep, which differs in: {', '.join(differing)}. "
            "Use another resume_dir, or delete this one."
        )
    job.folder = folder


def _replays(job: Job, folder: ResumeFolder) -> bool:
    """Whether most stored runs, of a few tasks, come out the same. Chaotic ones cannot."""
    saved = folder.saved_tasks()
    agreeing: list[bool] = []
    for task in saved[:: max(1, len(saved) // _REPLAYED_TASKS)]:
        rows = {name: array[job.plan.rows(task)] for name, array in job.arrays.items()}
        stored = {name: np.zeros_like(array) for name, array in rows.items()}
        clock = folder.load(task, Checkpoint(0, job.program.blank(), stored)).clock
        job.run(range(task, task + 1), progress=False)
        turns, step = divmod(clock, job.schedule.steps)
        runs = job.plan.runs(task, 0, max(turns, 1))
        compared = runs[runs < job.grid.size] - job.plan.rows(task).start
        columns = slice(None if turns else job.schedule.records_before(step))
        same = np.ones(len(compared), bool)
        for name in job.traced.observables:
            old, new = stored[name][compared, columns], rows[name][compared, columns]
            close = np.isclose(old, new, rtol=1e-3, atol=1e-6, equal_nan=True)
            # No instability has had time to grow in the first run's first records.
            if job.schedule.transient == 0 and not close[0, : 1 + 2 // job.schedule.every].all():
                return False
            same &= close.all(tuple(range(1, close.ndim)))
        agreeing.extend(same)
    return not agreeing or bool(np.mean(agreeing) > 0.5)


def _parts(function: Function) -> list[Any]:
    """The function's program as text, which includes inner constants, and the arrays it uses."""
    specs = [jax.ShapeDtypeStruct(shape_of(var), dtype_of(var)) for var in function.jaxpr.invars]
    run = jax.jit(lambda args: interpret(function.jaxpr, [], args, lambda x: x, bind, calls={}))
    text = run.lower(specs).as_text()
    # Functions' names do not change what they compute.
    names: dict[str, str] = {}
    text = re.sub(
        r"(?<=call )@\S+(?=\()|(?<=private )@\S+(?=\()",
        lambda m: names.setdefault(m[0], f"@{len(names)}"),
        text,
    )
    return [np.frombuffer(text.encode(), np.uint8), *map(raw, function.consts)]


def _digest(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in map(np.asarray, arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
