"""From a request to its outcome."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from optax_ada._engine import plan, processes, results, runner, settings, store, tracing
from optax_ada._engine.feeding import Pages
from optax_ada._engine.iteration import SEED, Iteration, State
from optax_ada._engine.leaves import nbytes
from optax_ada._engine.plan import Plan
from optax_ada._engine.program import program_for
from optax_ada._engine.request import Group, Outcome, Points, Recorder, Request, Store
from optax_ada._engine.states import Kept, States
from optax_ada._engine.task import PlannedGroup, Task
from optax_ada._engine.tracing import Traced

# Dividing the runs by seed needs a program of its own, so it must be clearly faster.
_LEAST_GAIN_BY_SEED = 1.25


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
            traces = trace(system, request.points, request.settings)
            arrays = results.allocate(request, recorder, groups, traces)
            plans = [_plan(request, recorder, *pair) for pair in zip(groups, traces, strict=True)]
            known = resume.series.known if resume and resume.series else {}
            identity = store.Identity(request, recorder, traces, arrays, known)
            folder = stack.enter_context(store.opened(resume, identity)) if resume else None
        stored = folder.plans(plans) if folder else None
        plans = stored or plans
        if shared:
            processes.check_same([identity.request, identity.program])
            plans = processes.agreed(plans, bool(stored))
        planned = [
            each
            for group, kept, traced, own in zip(groups, arrays.kept, traces, plans, strict=True)
            for each in _divided(request, recorder, arrays, group.rows, kept, traced, own, resume)
        ]
        numbers = itertools.count()
        tasks = [
            Task(group, next(numbers), i) for group in planned for i in range(group.plan.tasks)
        ]
        own_tasks = [task for task in tasks if not shared or processes.is_own(task)]
        with together():
            saver = folder.attach(plans, planned, own_tasks) if folder else None
        with together():
            runner.run_tasks({task: task.length for task in own_tasks}, saver, report)
        if shared:
            processes.gather(arrays, tasks)
    chunk = max(own.chunk for own in plans)
    return Outcome(arrays.records, arrays.diverged_at, _states(request, planned), chunk)


def trace(system: Iteration[State], points: Points, shared: object = ()) -> list[Traced[State]]:
    """The system traced for each group. What is wrong with it shows here, before any run."""
    values = points.take(np.zeros(1, int))
    point = {name: jax.ShapeDtypeStruct((), axis.dtype) for name, axis in values.items()}
    platform = settings.local_devices()[0].platform
    with settings.engine_settings():
        return [
            tracing.traced(system, group.static, point, shared, platform)
            for group in points.groups()
        ]


def chunk_for(traces: Sequence[Traced], lanes: int, every: int, seeds: int = 1) -> int:
    """A chunk size that suits all these traces, if each has so many lanes, over so many seeds."""
    return min(_fastest(traced, lanes, every, seeds, False, None)[0] for traced in traces)


def _fastest(
    traced: Traced, lanes: int, every: int, seeds: int, chained: bool, chunk: int | None
) -> tuple[int, bool]:
    """The chunk, and whether to divide the runs by seed. With `seeds` of 0 they cannot be."""
    device, options = settings.local_devices()[0], []
    can_share = seeds > 0 and SEED in traced.point
    for by_seed in [can_share] if traced.feed or not can_share else [False, True]:
        cost, count = traced.shared(by_seed, chained)[1], seeds if by_seed else 1
        each = math.ceil(lanes / count)
        size = chunk or plan.chunk_size(cost, device, each, every, count)
        duration = plan.duration(cost, device, size, each, every, count)
        options.append((duration * (_LEAST_GAIN_BY_SEED if by_seed else 1), size, by_seed))
    return min(options)[1:]


def _plan(request: Request, recorder: Recorder, group: Group, traced: Traced) -> Plan:
    schedule, size = request.schedule, len(group.rows)
    chain, seeds = max(schedule.chain, 1), 0
    if SEED in traced.point:
        chains = request.points.take(group.rows)[SEED].reshape(-1, chain)
        seeds = len(np.unique(chains)) if (chains == chains[:, :1]).all() else 0
        if traced.feed and not seeds:
            raise ValueError("With streamed data, a warm start cannot run along the axis `seed`.")
    chained = schedule.chain > 0
    chunk, by_seed = _fastest(traced, size // chain, schedule.every, seeds, chained, request.chunk)
    if recorder.summarizes:
        one_run = max(len(schedule.recorded) * nbytes(traced.record), 1)
        chunk = min(chunk, plan.power_of_two_within(results.SUMMARY_BYTES // one_run))
    # A lane holds only its latest run, so runs whose states matter get a lane each.
    has_states = request.keep_at is not None or request.start is not None
    depth = schedule.chain or (1 if has_states else plan.depth_for(size, chunk))
    return Plan(size, chunk, depth, chained, by_seed)


def _divided(
    request: Request,
    recorder: Recorder,
    arrays: results.Results,
    rows: np.ndarray,
    kept: np.ndarray,
    traced: Traced,
    whole: Plan,
    resume: Store | None,
) -> Iterator[PlannedGroup]:
    """A group as it is, or the runs of each of its seeds."""
    program = program_for(traced, whole, request.schedule)
    pages = traced.feed and Pages(traced.feed, request, resume is not None)
    seeds = request.points.take(rows)[SEED] if whole.by_seed else None
    for seed in [None] if seeds is None else np.unique(seeds).tolist():
        own = rows if seeds is None else rows[seeds == seed]
        own_kept, kept = kept[: len(own) // whole.depth], kept[len(own) // whole.depth :]
        own_plan = whole._replace(size=len(own))
        yield PlannedGroup(
            request, recorder, arrays, own, own_kept, traced, own_plan, program, pages, seed
        )


def _states(request: Request[State], planned: Sequence[PlannedGroup]) -> States[State]:
    """The kept lanes, in the order of their runs."""
    if request.keep_at is None:
        return States(0, [])
    by_row = {
        int(row): Kept(group.traced, lane, request.points.take(row))
        for group in planned
        # A chain keeps the state of its last run.
        for row, lane in zip(
            group.rows.reshape(-1, group.plan.depth)[:, -1], group.kept, strict=True
        )
    }
    return States(request.keep_at, [by_row[row] for row in sorted(by_row)])
