"""Checks a folder of format 1, which holds no evidence but its results, by doing its runs again."""

from collections.abc import Sequence

import numpy as np

from optax_ada._engine import runner
from optax_ada._engine.task import Task

_RELATIVE_TOLERANCE = 1e-3
# A value that has fallen this far below its run's usual size is mostly rounding.
_ROUNDING = 1e-6


def agrees(tasks: Sequence[Task]) -> bool:
    """Whether every stored record comes out the same. Those of chaotic runs cannot.

    The tasks keep their stored records. They go on from the replay's states, since a state with
    no record yet could be any system's.
    """
    goals = {task: task.clock for task in tasks if task.clock}
    if not goals:
        return True
    regions = [region for task, clock in goals.items() for region in task.changes(0, clock)]
    stored = [array[where] for array, where in regions]
    for task in goals:
        task.clock, task.lanes = 0, None
    runner.run_tasks(goals, None, None)
    for (array, where), old in zip(regions, stored, strict=True):
        if old.size and not _close(old, array[where]):
            return False
        array[where] = old
    return True


def _close(old: np.ndarray, new: np.ndarray) -> bool:
    if old.dtype.kind != "f":
        return np.array_equal(old, new)
    sizes = np.nan_to_num(abs(old), posinf=0)
    usual = np.maximum(sizes[:, :1], np.median(sizes, axis=1, keepdims=True))
    with np.errstate(all="ignore"):
        close = abs(new - old) <= _RELATIVE_TOLERANCE * sizes + _ROUNDING * usual
    return bool((close | ~(np.isfinite(old) | np.isfinite(new))).all())
