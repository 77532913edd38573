"""Shares a sweep between the processes of `jax.distributed`."""

import dataclasses
import hashlib
import json

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_ada.sweeps import identity
from optax_ada.sweeps.engine import Job

_MESSAGE_BYTES = 2**26


def own_tasks(job: Job) -> range:
    """Checks that all processes run one sweep, and returns this one's share."""
    if jax.process_count() > 1:
        if job.folder is None:
            # Hosts may differ in cores or memory. The first one's plan is everyone's.
            sizes = np.array([job.plan.chunk, job.plan.depth], np.int32)
            chunk, depth = multihost_utils.broadcast_one_to_all(sizes).tolist()
            job.plan = dataclasses.replace(job.plan, chunk=chunk, depth=depth)
        manifest = identity.manifest(job) | {"environment": None}
        digest = np.frombuffer(hashlib.sha256(json.dumps(manifest).encode()).digest(), np.uint8)
        if (multihost_utils.process_allgather(digest) != digest).any():
            raise ValueError(
                "The processes were given different sweeps. Each must call with the same system, "
                "data, grid and steps, on the same versions."
            )
    return range(jax.process_index(), job.plan.tasks, jax.process_count())


def gather(job: Job) -> None:
    """Gives every process the rows that the others filled."""
    count = jax.process_count()
    if count == 1:
        return
    for array in job.arrays.values():
        owner = np.arange(len(array)) // (job.plan.chunk * job.plan.depth) % count
        # As bytes, so that no type is narrowed or refused on the way.
        rows = array.reshape(len(array), -1).view(np.uint8)
        step = max(1, _MESSAGE_BYTES // (count * max(rows.shape[1], 1)))
        for start in range(0, len(rows), step):
            block = rows[start : start + step]
            copies = multihost_utils.process_allgather(block)
            block[...] = copies[owner[start : start + step], np.arange(len(block))]
