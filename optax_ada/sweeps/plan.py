"""How a sweep's runs are divided. It follows from shapes and hardware, so results repeat."""

import dataclasses
import math
import os

import jax
import numpy as np

from optax_ada.sweeps.grid import Grid, Schedule
from optax_ada.sweeps.program import LEAST_VECTOR
from optax_ada.sweeps.tracing import TracedSystem

# Elements that a chunk works on. On a CPU: enough to repay the cost of calling each
# kernel, and few enough to stay in a core's cache. On a GPU: enough for every multiprocessor.
_CPU_WORK, _CPU_MOST_LANES = 3 * 2**17, 512
_GPU_WORK, _GPU_MOST_LANES = 2**26, 2**17
# With the runs last, kernels are fewer and cheaper to call.
_VECTOR_WORK = 2**15
_CPU_MEMORY = 2**29
_STEPS_IN_A_COMPILE = 4096
_TASKS_PER_WORKER, _LEAST_TASKS = 16, 64


def local_devices() -> list[jax.Device]:
    """This process's devices, of the kind that JAX would use by default."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=getattr(default, "platform", default))


def workers() -> list[jax.Device]:
    """The device of each thread: one thread for each device, and on a CPU for each core."""
    devices = local_devices()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = max(len(devices), cores or 1) if devices[0].platform == "cpu" else len(devices)
    return [devices[index % len(devices)] for index in range(count)]


def chunk_size(system: TracedSystem, device: jax.Device, grid: Grid, schedule: Schedule) -> int:
    """The number of runs side by side, a power of two.

    It depends on the grid only if idle lanes would cost more than compiling a narrower program.
    """
    work = max(system.work, 1)
    if device.platform == "cpu":
        budget, memory = _CPU_WORK, _CPU_MEMORY
        lanes = min(budget // work, _CPU_MOST_LANES)
        if system.is_small:
            lanes = max(min(lanes, max(_VECTOR_WORK // work, 2 * LEAST_VECTOR)), LEAST_VECTOR)
    else:
        budget, memory = _GPU_WORK, (device.memory_stats() or {}).get("bytes_limit", 2**33) // 2
        lanes = min(budget // work, _GPU_MOST_LANES)
    full = power_of_two_within(min(lanes, memory // max(system.peak_bytes, 1)))
    depth = grid.shape[-1] if schedule.warm_start else 1
    each = math.ceil(grid.size / depth / (len(workers()) * jax.process_count()))
    needed = power_of_two_within(2 * each - 1)
    idle_work = (full - needed) * work * depth * schedule.steps
    return needed if idle_work > _STEPS_IN_A_COMPILE * budget else full


def power_of_two_within(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Independent tasks. In a task, each of `chunk` lanes does up to `depth` runs in turn."""

    size: int
    chunk: int
    depth: int
    warm_start: bool

    @classmethod
    def of(cls, grid: Grid, schedule: Schedule, chunk: int) -> "Plan":
        tasks = max(_LEAST_TASKS, _TASKS_PER_WORKER * len(workers()) * jax.process_count())
        depth = grid.shape[-1] if schedule.warm_start else math.ceil(grid.size / (chunk * tasks))
        return cls(grid.size, chunk, depth, schedule.warm_start)

    @property
    def tasks(self) -> int:
        return math.ceil(self.size / (self.chunk * self.depth))

    def rows(self, task: int) -> slice:
        """The runs of a task."""
        span = self.chunk * self.depth
        return slice(task * span, min((task + 1) * span, self.size))

    def turns(self, task: int) -> int:
        """The number of runs that the task's first lane does."""
        rows = self.rows(task)
        return self.depth if self.warm_start else math.ceil((rows.stop - rows.start) / self.chunk)

    def runs(self, task: int, first_turn: int, turns: int) -> np.ndarray:
        """Run numbers, of shape (turns, chunk). Those of idle lanes are `size` or more."""
        turn, lane = np.arange(first_turn, first_turn + turns)[:, None], np.arange(self.chunk)
        offset = lane * self.depth + turn if self.warm_start else turn * self.chunk + lane
        return self.rows(task).start + offset
