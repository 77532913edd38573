"""Shares a request between the processes of `jax.distributed`."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_ada._engine.leaves import packed
from optax_ada._engine.plan import Plan
from optax_ada._engine.results import Results
from optax_ada._engine.task import Task

_MESSAGE_BYTES = 2**26


def check_same(description: object) -> None:
    """Raises in every process unless all give the same description, which JSON can hold."""
    digest = np.frombuffer(hashlib.sha256(json.dumps(description).encode()).digest(), np.uint8)
    if (multihost_utils.process_allgather(digest) != digest).any():
        raise ValueError(
            "The processes were given different sweeps. Each must call with the same system, "
            "data, grid and steps, on the same versions."
        )


def agreed(plans: Sequence[Plan], stored: bool) -> list[Plan]:
    """Hosts may differ in cores or memory. A plan from a folder wins, or else the first host's."""
    own = np.array([[stored, plan.chunk, plan.depth, plan.by_seed] for plan in plans], np.int32)
    offers = multihost_utils.process_allgather(own)
    from_folders = offers[offers[:, 0, 0] > 0]
    if (from_folders != from_folders[:1]).any():
        raise ValueError(
            "The processes' resume folders come from separate calls, which divided the runs "
            "differently. Give all processes the same folder, or the folders of one call."
        )
    chosen = (from_folders if len(from_folders) else offers)[0].tolist()
    return [
        plan._replace(chunk=chunk, depth=depth, by_seed=bool(by_seed))
        for plan, (_, chunk, depth, by_seed) in zip(plans, chosen, strict=True)
    ]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the body raises in one process, the others raise too, and do not wait for it forever."""

    def any_failed(failed: bool) -> bool:
        return bool(multihost_utils.process_allgather(np.array(failed)).any())

    try:
        yield
    except Exception:
        any_failed(True)
        raise
    if any_failed(False):
        raise RuntimeError("The sweep failed in another process: see the error there.")


def is_own(task: Task) -> bool:
    return task.number % jax.process_count() == jax.process_index()


def gather(results: Results, tasks: Sequence[Task]) -> None:
    """Gives every process the rows that the others filled."""
    owners = np.zeros(len(results.diverged_at), np.int32)
    for task in tasks:
        owners[task.rows] = task.number % jax.process_count()
        _share(task.kept, np.full(len(task.kept), task.number % jax.process_count()))
    for array in (results.diverged_at, *results.records.values()):
        _share(array, owners)


def _share(array: np.ndarray, owners: np.ndarray) -> None:
    if not array.size:
        return
    step = max(1, _MESSAGE_BYTES // (jax.process_count() * array[:1].nbytes))
    for start in range(0, len(array), step):
        block = array[start : start + step]
        # As bytes, so that no type is narrowed or refused on the way.
        copies = multihost_utils.process_allgather(packed([block]))
        chosen = copies[owners[start : start + step], np.arange(len(block))]
        block[...] = chosen.view(array.dtype).reshape(block.shape)
