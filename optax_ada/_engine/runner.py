"""Runs tasks on threads, one for each core or device."""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Protocol

import jax

from optax_ada._engine import settings
from optax_ada._engine.loop import Lanes
from optax_ada._engine.program import Placed
from optax_ada._engine.task import Task

_REFRESH_SECONDS = 0.1
_STOP_SECONDS = 0.7
_SAVE_SECONDS = 1.0
_SAVE_SHARE = 0.05

# Starting a thread takes as long as a small sweep. These start when needed, and are used again.
_threads = futures.ThreadPoolExecutor(2**16, "sweep")


class Saver(Protocol):
    """Where progress is saved."""

    def save(self, task: Task) -> float:
        """Returns the seconds that every save costs, however little is new."""

    def stay_open_for(self, worker: "futures.Future[None]") -> None:
        """After Ctrl-C, a worker may still be saving when the call has returned."""


def run_tasks(
    goals: Mapping[Task, int], saver: Saver | None, report: Callable[[float], None] | None
) -> None:
    """Advances each task to the clock that is its goal. `report` gets the share that is done."""
    if report:
        # Before any work, this is the share that a resume folder held.
        report(_share_done(goals))
    waiting = collections.deque(task for task, goal in goals.items() if task.clock < goal)
    groups = dict.fromkeys(task.group for task in waiting)
    alone = any(group.traced.functions.factorize_stacks for group in groups)
    # Two threads that each give LAPACK a stack of matrices can deadlock.
    alone = alone and settings.local_devices()[0].platform == "cpu"
    devices = settings.workers()[: 1 if alone else len(waiting)]
    for group in groups:
        for device in devices:
            group.on(device)
    crew = _Crew(goals, waiting, saver, jax.enable_x64.value, threading.Event())
    running: list[futures.Future[None]] = []
    try:
        for device in devices:
            running.append(_threads.submit(crew.work, device))
            if saver:
                saver.stay_open_for(running[-1])
        while True:
            done, left = futures.wait(running, _REFRESH_SECONDS, futures.FIRST_EXCEPTION)
            for worker in done:
                worker.result()
            if report:
                report(_share_done(goals))
            if not left:
                return
    except BaseException:
        crew.stop.set()
        # Workers save and leave after their segment. One that is compiling is not waited for.
        futures.wait(running, _STOP_SECONDS)
        raise


def _share_done(goals: Mapping[Task, int]) -> float:
    runs = sum(len(task.rows) for task in goals)
    done = sum(len(task.rows) * (task.clock / goal) for task, goal in goals.items())
    return done / runs if runs else 1.0


@dataclasses.dataclass(frozen=True)
class _Crew:
    """What the worker threads share."""

    goals: Mapping[Task, int]
    waiting: collections.deque[Task]
    saver: Saver | None
    x64: bool
    stop: threading.Event

    def work(self, device: jax.Device) -> None:
        with settings.engine_settings(), jax.enable_x64(self.x64):
            while not self.stop.is_set():
                try:
                    task = self.waiting.popleft()
                except IndexError:
                    return
                self._advance(task, device)

    def _advance(self, task: Task, device: jax.Device) -> None:
        placed, schedule = task.group.on(device), task.group.request.schedule
        pace, goal, keep = placed.program.pace(schedule), self.goals[task], task.keep_clock
        lanes = placed.enter(task.first_lanes())
        placed.compiled.result()
        save_at, loaded, points = time.monotonic() + _SAVE_SECONDS, None, []
        stopping = self.stop.is_set()
        while not stopping:
            try:
                page, until = task.page(keep if keep and task.clock < keep else goal)
            except Exception:
                # The steps before a loader's error are sound, so the next call need not redo them.
                if task.clock:
                    self._pause(task, placed, lanes)
                raise
            segment = pace.next(task.clock, until)
            if loaded != (segment.turn, segment.turns):
                loaded, points = (segment.turn, segment.turns), placed.points(task.values(segment))
            began = time.monotonic()
            advanced = placed.advance(lanes, points, page, segment, schedule)
            pace.learn(segment, time.monotonic() - began)
            lanes = advanced.lanes
            task.file(segment, advanced)
            task.clock += segment.turns * (segment.stop - segment.start)
            if task.clock == keep:
                task.kept[...] = placed.leave(lanes)[: len(task.kept)]
            stopping = task.clock == goal or self.stop.is_set()
            if stopping or (self.saver and time.monotonic() > save_at):
                spent = self._pause(task, placed, lanes)
                save_at = time.monotonic() + max(_SAVE_SECONDS, spent / _SAVE_SHARE)
        if task.clock == task.length:
            task.release()

    def _pause(self, task: Task, placed: Placed, lanes: Lanes) -> float:
        """Hands the lanes to the task, and saves it. Returns the seconds that this cost."""
        began = time.monotonic()
        task.lanes = None if task.clock == task.length else placed.leave(lanes)
        spent = time.monotonic() - began
        return spent + (self.saver.save(task) if self.saver else 0)
