"""The calls that run a system."""

import os
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr

from optax_ada.sweeps import identity, processes
from optax_ada.sweeps.engine import Job
from optax_ada.sweeps.grid import Grid, Schedule
from optax_ada.sweeps.results import Summary
from optax_ada.sweeps.resume import ResumeFolder
from optax_ada.sweeps.system import System


def sweep(
    system: System,
    grid: Mapping[str, Any],
    *,
    steps: int,
    transient: int = 0,
    every: int = 1,
    warm_start: bool = False,
    resume_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Runs `system` at every point of `grid`, on all cores, devices and processes.

    Args:
        system: From `training`, `iterated_map` or `System`. Reuse it: it is compiled only once.
        grid: Maps names to 1-D values. The runs are their product.
        steps: Steps in each run, the transient included.
        transient: Steps at the start of each run that are not recorded.
        every: Records every so many steps after the transient.
        warm_start: Starts each run from the whole final state of the one before it along the
            last axis, unless that one diverged. `t` starts from 0 again.
        resume_dir: A folder to save progress in. The same call continues from it.
        progress: Shows a progress bar.

    Returns:
        A variable for each observable, over the grid's axes and then `step`. `diverged_at` is the
        first step at which a run's observables or state were not finite, or -1.

    Example:
        >>> import optax
        >>> from optax_ada import sweeps
        >>> system = sweeps.training(lambda w: w**2, 1.0, optax.sgd)
        >>> runs = sweeps.sweep(system, {"learning_rate": [0.1, 1.5]}, steps=100, progress=False)
        >>> runs["loss"].dims, runs["diverged_at"].values.tolist()
        (('learning_rate', 'step'), [-1, 64])
    """
    job = Job(system, Grid(grid), Schedule.checked(steps, transient, every, warm_start), None)
    if resume_dir is not None:
        identity.attach_folder(job, ResumeFolder(resume_dir))
    return _complete(job, progress)


def summarized(
    system: System, grid: Grid, schedule: Schedule, summarize: Summary, progress: bool
) -> xr.Dataset:
    """A sweep that keeps only a summary of each run, so its memory does not grow with the steps."""
    return _complete(Job(system, grid, schedule, summarize), progress)


def _complete(job: Job, progress: bool) -> xr.Dataset:
    job.run(processes.own_tasks(job), progress)
    processes.gather(job)
    return job.dataset()


def final_state(system: System, point: Mapping[str, Any], *, steps: int) -> Any:
    """Repeats one run of a sweep, with the same compiled program, and returns its last state.

    Args:
        system: The sweep's system. For `training`, the result's `params` are the trained weights.
        point: One value for each axis. For a warm-started run, give the last axis as the list of
            its values up to the chosen one.
        steps: Steps in each run.

    Example:
        >>> import optax
        >>> from optax_ada import sweeps
        >>> system = sweeps.training(lambda w: w**2, 1.0, optax.sgd)
        >>> sweeps.final_state(system, {"learning_rate": 0.25}, steps=3).params
        Array(0.125, dtype=float32)
    """
    grid = Grid({name: np.atleast_1d(value) for name, value in point.items()})
    if grid.size != grid.shape[-1]:
        raise ValueError(f"Only the last axis of point may have several values; got {grid.shape}.")
    job = Job(system, grid, Schedule.checked(steps, 0, steps, warm_start=True), None)
    lanes = job.run(range(1), progress=False)
    assert lanes is not None
    leaves = zip(job.program.leave(lanes).state, job.traced.state, strict=True)
    return job.traced.unpack([jnp.asarray(leaf[0].reshape(spec.shape)) for leaf, spec in leaves])
