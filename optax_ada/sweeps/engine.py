"""Runs a plan's tasks on threads, one for each core or device."""

import functools
import queue
import sys
import threading
import time
from concurrent import futures
from typing import Any

import jax
import numpy as np
import xarray as xr
from tqdm import tqdm

from optax_ada.sweeps import cache, results
from optax_ada.sweeps import plan as planning
from optax_ada.sweeps.grid import Grid, Schedule
from optax_ada.sweeps.pace import Pace
from optax_ada.sweeps.program import Lanes, Program, Segment
from optax_ada.sweeps.resume import Checkpoint, ResumeFolder
from optax_ada.sweeps.system import System
from optax_ada.sweeps.tracing import nbytes

_REFRESH_SECONDS = 0.1
_STOP_SECONDS = 0.7
_SAVE_SECONDS = 1.0
_SAVE_SHARE = 0.05
_SUMMARY_BYTES = 2**26


class Job:
    """One sweep: its plan, its compiled program and the arrays that it fills."""

    def __init__(
        self, system: System, grid: Grid, schedule: Schedule, summarize: results.Summary | None
    ):
        self.system, self.grid, self.schedule, self._summarize = system, grid, schedule, summarize
        self.traced = cache.traced(system, grid)
        results.check_names(self.traced.observables, grid)
        self.device = planning.local_devices()[0]
        self._specs = results.record_specs(self.traced.observables, schedule)
        chunk = planning.chunk_size(self.traced, self.device, grid, schedule)
        if summarize:
            chunk = min(chunk, planning.power_of_two_within(_SUMMARY_BYTES // nbytes(self._specs)))
        self.plan = planning.Plan.of(grid, schedule, chunk)
        kept = results.summary_specs(summarize, self._specs) if summarize else self._specs
        self.arrays = results.allocate(kept, grid.size)
        self.folder: ResumeFolder | None = None
        self._stop = threading.Event()
        self._x64 = jax.enable_x64.value

    @functools.cached_property
    def program(self) -> Program:
        key = self.traced, self.plan.chunk, self.device.platform
        return cache.cached(self.system, key, lambda: Program(*key))

    def dataset(self) -> xr.Dataset:
        attrs = self.schedule.request
        how = {"system": self.system.description, "x64": int(self._x64), "chunk": self.plan.chunk}
        steps = None if self._summarize else self.schedule.recorded
        return results.dataset(
            self.arrays, self.grid, steps, attrs | how | results.environment(self.device)
        )

    def run(self, tasks: range, progress: bool) -> Lanes | None:
        """Fills the rows of `tasks`. If that is a single task, returns its lanes at the end."""
        waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
        for task in tasks:
            waiting.put(task)
        self._clocks = dict.fromkeys(tasks, 0)
        self._pace = Pace(self.program, self.schedule)
        alone = self.device.platform == "cpu" and self.traced.has_batched_lapack
        devices = planning.workers()[: 1 if alone else len(tasks)]
        consts = {device: self.program.consts(device) for device in set(devices)}
        total = sum(self._runs_done(task, self._length(task)) for task in tasks)
        pool = futures.ThreadPoolExecutor(max(len(devices), 1), "sweep")
        running: list[futures.Future[Lanes | None]] = []
        try:
            running += [pool.submit(self._work, waiting, d, consts[d]) for d in devices]
            with _progress_bar(total, progress) as bar:
                while True:
                    done, left = futures.wait(running, _REFRESH_SECONDS, futures.FIRST_EXCEPTION)
                    ends = [future.result() for future in done]
                    runs = sum(map(self._runs_done, tasks, self._clocks.values()))
                    bar.set_postfix_str("" if runs else "compiling", refresh=False)
                    bar.update(runs - bar.n)
                    if not left:
                        return ends[0] if len(tasks) == 1 else None
        except BaseException:
            self._stop.set()
            # Workers save and leave after their segment. One that is compiling is not waited for.
            futures.wait(running, _STOP_SECONDS)
            raise
        finally:
            pool.shutdown(wait=False)

    def _length(self, task: int) -> int:
        return self.plan.turns(task) * self.schedule.steps

    def _runs_done(self, task: int, clock: int) -> float:
        rows = self.plan.rows(task)
        return (rows.stop - rows.start) * (clock / self._length(task))

    def _work(self, waiting: "queue.SimpleQueue[int]", device: jax.Device, consts: Any) -> Any:
        lanes = None
        with jax.enable_x64(self._x64):
            while not self._stop.is_set():
                try:
                    task = waiting.get_nowait()
                except queue.Empty:
                    break
                lanes = self._run_task(task, device, consts)
        return lanes

    def _run_task(self, task: int, device: jax.Device, consts: Any) -> Lanes:
        rows = {name: array[self.plan.rows(task)] for name, array in self.arrays.items()}
        start = Checkpoint(0, self.program.blank(), rows)
        clock, lanes, _ = self.folder.load(task, start) if self.folder else start
        self._clocks[task] = clock
        lanes = self.program.enter(lanes, device)
        pieces: list[results.Arrays] = []
        save_at = time.monotonic() + _SAVE_SECONDS
        while clock < self._length(task) and not self._stop.is_set():
            segment = self._pace.next(clock, self.plan.turns(task))
            runs = self.plan.runs(task, segment.first_run, segment.runs)
            points = self.grid.points(np.minimum(runs, self.grid.size - 1))
            began = time.monotonic()
            lanes, records, diverged_at = self.program(
                consts, lanes, points, segment, self.schedule
            )
            self._pace.learn(segment, time.monotonic() - began)
            self._keep(runs, segment, records, diverged_at, pieces)
            self._clocks[task] = clock = clock + segment.runs * (segment.stop - segment.start)
            finished = clock == self._length(task)
            began = time.monotonic()
            if self.folder and (finished or self._stop.is_set() or began > save_at):
                state = None if finished else self.program.leave(lanes)
                self.folder.save(task, Checkpoint(clock, state, rows))
                now = time.monotonic()
                save_at = now + max(_SAVE_SECONDS, (now - began) / _SAVE_SHARE)
        return lanes

    def _keep(
        self,
        runs: np.ndarray,
        segment: Segment,
        records: results.Arrays,
        diverged_at: np.ndarray,
        pieces: list[results.Arrays],
    ) -> None:
        """Stores a segment's records, or gathers them in `pieces` until a run is whole."""
        real = runs < self.grid.size
        if not self._summarize:
            # With no idle lanes, the records are copied only once.
            kept: Any = ... if real.all() else real
            columns = slice(*map(self.schedule.records_before, (segment.start, segment.stop)))
            for name, array in records.items():
                self.arrays[name][runs[kept], columns] = array[kept]
            self.arrays["diverged_at"][runs[kept]] = diverged_at[kept]
            return
        rows, records = runs[real], {name: array[real] for name, array in records.items()}
        pieces.append(records)
        if segment.stop == self.schedule.steps:
            whole = {name: np.concatenate([piece[name] for piece in pieces], 1) for name in records}
            pieces.clear()
            for name, array in self._summarize(whole | {"diverged_at": diverged_at[real]}).items():
                self.arrays[name][rows] = array


def _progress_bar(runs: float, shown: bool) -> tqdm:
    # Plain text works in terminals and in notebooks, with or without widgets.
    layout = "{percentage:3.0f}%|{bar}| {n:,.0f}/{total:,.0f} runs [{elapsed}<{remaining}{postfix}]"
    # A log file keeps every redraw.
    interval = _REFRESH_SECONDS if sys.stderr.isatty() else 5 * _REFRESH_SECONDS
    return tqdm(total=runs, disable=not shown, bar_format=layout, mininterval=interval, miniters=0)
