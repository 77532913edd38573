"""How a group's runs are divided. It follows from shapes and hardware, so results repeat."""

import math
from typing import NamedTuple

import jax
import numpy as np

from optax_ada._engine import settings
from optax_ada._engine.cost import Cost
from optax_ada._engine.layouts import LEAST_VECTOR

# The elements that a chunk keeps in memory. On a CPU: enough to repay the cost of calling each
# kernel, and few enough to stay in a core's cache. On a GPU: enough for every multiprocessor.
_CPU_ELEMENTS, _CPU_MOST_LANES = 2**21, 512
_MOST_LANES_FIRST = 32
_GPU_ELEMENTS, _GPU_MOST_LANES = 2**28, 2**17
# With the lanes last, kernels are fewer and cheaper to call.
_VECTOR_ELEMENTS = 2**15
# Two vectors of runs that each keep this many elements still fit into a core's cache.
_CACHED_ELEMENTS = 12_000
_CPU_MEMORY = 2**29
# Starting an operation takes about as long as computing this many of its elements.
_CPU_START, _GPU_START = 300, 200_000
# Where lanes share work, a chunk grows until their own work is this many times as much.
_OWN_OVER_SHARED = 4
_TASKS_PER_WORKER, _LEAST_TASKS = 16, 64


class Plan(NamedTuple):
    """Independent tasks. In a task, each of `chunk` lanes does up to `depth` runs in turn.

    A lane's runs are consecutive if they are `chained`. Otherwise a turn's runs are. If the
    runs are divided `by_seed`, each seed's runs have tasks of their own, and share their batches.
    """

    size: int
    chunk: int
    depth: int
    chained: bool
    by_seed: bool = False

    @property
    def tasks(self) -> int:
        return math.ceil(self.size / (self.chunk * self.depth))

    def span(self, task: int) -> slice:
        """The runs of a task."""
        each = self.chunk * self.depth
        return slice(task * each, min((task + 1) * each, self.size))

    def turns(self, task: int) -> int:
        """The number of runs that the task's first lane does."""
        span = self.span(task)
        return self.depth if self.chained else math.ceil((span.stop - span.start) / self.chunk)

    def runs(self, task: int, first_turn: int, turns: int) -> np.ndarray:
        """Run numbers, of shape (turns, chunk). Those of idle lanes are `size` or more."""
        turn, lane = np.arange(first_turn, first_turn + turns)[:, None], np.arange(self.chunk)
        offset = lane * self.depth + turn if self.chained else turn * self.chunk + lane
        return self.span(task).start + offset


def all_workers() -> int:
    return len(settings.workers()) * jax.process_count()


def depth_for(size: int, chunk: int) -> int:
    """Enough tasks to keep all workers busy to the end, and not many more."""
    return math.ceil(size / (chunk * max(_LEAST_TASKS, _TASKS_PER_WORKER * all_workers())))


def chunk_size(cost: Cost, device: jax.Device, lanes: int, every: int, seeds: int = 1) -> int:
    """The runs side by side, if there is work for so many `lanes` in each of so many `seeds`.

    It is a power of two, so that a few programs serve all counts. It does not depend on the
    number of steps, so a longer run repeats a shorter one bit for bit.
    """
    memory = _CPU_MEMORY
    if device.platform != "cpu":
        memory = max(settings.memory_of(device) // 2 - cost.shared_bytes, 0)
        most = min(_GPU_ELEMENTS // cost.live, _GPU_MOST_LANES)
    elif cost.is_small:
        least = LEAST_VECTOR * (2 if cost.live <= _CACHED_ELEMENTS else 1)
        most = np.clip(_VECTOR_ELEMENTS // cost.live, least, _CPU_MOST_LANES)
    else:
        repays = _OWN_OVER_SHARED * cost.step.shared_elements / (cost.step.elements + 1)
        cached = np.clip(_CPU_ELEMENTS // cost.live, 1, _MOST_LANES_FIRST)
        most = max(cached, min(int(repays), _CPU_MOST_LANES))
    most = power_of_two_within(min(int(most), memory // cost.peak_bytes))
    if lanes >= 4 * most * all_workers():
        return most
    chunks = (1 << power for power in range(most.bit_length()))
    return min(chunks, key=lambda chunk: duration(cost, device, chunk, lanes, every, seeds))


def duration(
    cost: Cost, device: jax.Device, chunk: int, lanes: int, every: int, seeds: int
) -> float:
    """About how long one step of all the runs takes, counted in array elements."""
    operations, elements, shared = cost.each_step(1 / every)
    is_cpu, workers = device.platform == "cpu", all_workers()
    tasks = seeds * math.ceil(lanes / chunk)
    speed = 2 if is_cpu and cost.is_small and chunk >= LEAST_VECTOR else 1
    own = operations * (_CPU_START if is_cpu else _GPU_START) + chunk * elements / speed
    # Where shared work matters it is large, and XLA spreads it over the cores that have no task.
    return math.ceil(tasks / workers) * own + tasks * shared / workers


def power_of_two_within(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)
