"""From a request to its outcome."""

import contextlib
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from optax_ada._engine import plan, processes, results, runner, settings, store, tracing
from optax_ada._engine.iteration import Iteration, State
from optax_ada._engine.leaves import nbytes
from optax_ada._engine.plan import Plan
from optax_ada._engine.program import program_for
from optax_ada._engine.request import Group, Outcome, Recorder, Request, Store
from optax_ada._engine.states import Kept, States
from optax_ada._engine.task import PlannedGroup, Task
from optax_ada._engine.tracing import Traced


def run(
    system: Iteration[State],
    request: Request[State],
    recorder: Recorder,
    resume: Store | None = None,
    report: Callable[[float], None] | None = None,
    shared: bool = True,
) -> Outcome[State]:
    """Does the runs. `report` is told the share that is done, about ten times a second.

    If they are `shared`, every process of `jax.distributed` must make the same call.
    """
    shared = shared and jax.process_count() > 1
    together = processes.together if shared else contextlib.nullcontext
    with settings.engine_settings(), contextlib.ExitStack() as stack:
        groups = request.points.groups()
        with together():
            traces = trace(system, request)
            arrays = results.allocate(request, recorder, groups, traces)
            plans = [_plan(request, recorder, *pair) for pair in zip(groups, traces, strict=True)]
            identity = store.Identity(request, recorder, traces, arrays)
            folder = stack.enter_context(store.opened(resume, identity)) if resume else None
        stored = folder.plans(plans) if folder else None
        if shared:
            processes.check_same([identity.request, identity.program])
        plans = processes.agreed(stored or plans, bool(stored)) if shared else stored or plans
        planned = [
            PlannedGroup(
                request,
                recorder,
                arrays,
                group.rows,
                kept,
                traced,
                own,
                program_for(traced, own, request.schedule),
            )
            for group, kept, traced, own in zip(groups, arrays.kept, traces, plans, strict=True)
        ]
        numbers = itertools.count()
        tasks = [
            Task(group, next(numbers), i) for group in planned for i in range(group.plan.tasks)
        ]
        own_tasks = [task for task in tasks if not shared or processes.is_own(task)]
        with together():
            saver = folder.attach(planned, own_tasks) if folder else None
        with together():
            runner.run_tasks({task: task.length for task in own_tasks}, saver, report)
        if shared:
            processes.gather(arrays, tasks)
    chunk = max(own.chunk for own in plans)
    return Outcome(arrays.records, arrays.diverged_at, _states(request, planned), chunk)


def trace(system: Iteration[State], request: Request[State]) -> list[Traced[State]]:
    """The system traced for each group. What is wrong with it shows here, before any run."""
    values = request.points.take(np.zeros(1, int))
    point = {name: jax.ShapeDtypeStruct((), axis.dtype) for name, axis in values.items()}
    platform = settings.local_devices()[0].platform
    with settings.engine_settings():
        return [
            tracing.traced(system, group.static, point, request.settings, platform)
            for group in request.points.groups()
        ]


def chunk_for(traces: Sequence[Traced], lanes: int, every: int) -> int:
    """A chunk size that suits all these traces, if each has work for so many lanes."""
    device = settings.local_devices()[0]
    return min(plan.chunk_size(traced.cost, device, lanes, every) for traced in traces)


def _plan(request: Request, recorder: Recorder, group: Group, traced: Traced) -> Plan:
    schedule, size = request.schedule, len(group.rows)
    chunk = request.chunk or chunk_for([traced], size // max(schedule.chain, 1), schedule.every)
    if recorder.summarizes:
        one_run = max(len(schedule.recorded) * nbytes(traced.record), 1)
        chunk = min(chunk, plan.power_of_two_within(results.SUMMARY_BYTES // one_run))
    # A lane holds only its latest run, so runs whose states matter get a lane each.
    has_states = request.keep_at is not None or request.start is not None
    depth = schedule.chain or (1 if has_states else plan.depth_for(size, chunk))
    return Plan(size, chunk, depth, schedule.chain > 0)


def _states(request: Request[State], planned: Sequence[PlannedGroup]) -> States[State]:
    """The kept lanes, in the order of their runs."""
    if request.keep_at is None:
        return States(0, [])
    by_row = {
        int(row): Kept(group.traced, lane)
        for group in planned
        for row, lane in zip(group.rows[:: group.plan.depth], group.kept, strict=True)
    }
    return States(request.keep_at, [by_row[row] for row in sorted(by_row)])
