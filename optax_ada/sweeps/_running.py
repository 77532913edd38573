"""The calls that run a system."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from optax_ada import _engine
from optax_ada.sweeps import _bridge, _results
from optax_ada.sweeps._axes import Static, is_array
from optax_ada.sweeps._counts import checked_span, whole_number
from optax_ada.sweeps._grid import Grid, GridLike
from optax_ada.sweeps._observables import check_disjoint
from optax_ada.sweeps._progress import progress_bar
from optax_ada.sweeps._system import State, System


def sweep(
    system: System,
    grid: GridLike,
    *,
    steps: int,
    transient: int = 0,
    every: int = 1,
    warm_start: bool = False,
    resume_dir: _results.Folder | None = None,
    trust_resume_dir: bool = False,
    progress: bool = True,
) -> xr.Dataset:
    """Runs `system` at every point of `grid`, on all cores, devices and processes.

    Args:
        system: From `training`, `iterated_map` or `System`. Reuse it, and so its compiled code.
        grid: Maps names to axes, whose product is the runs. An axis is a list of values, or a
            table of points: a list of dicts or a DataFrame. A table alone is the axis `trial`.
            Numbers are traced. Other values, and `static` numbers, get a program each.
        steps: Steps in each run, the transient included.
        transient: Steps at the start of each run that are not recorded.
        every: Records every so many steps after the transient.
        warm_start: Starts each run from the whole final state of the one before it along the
            last axis, unless that one diverged. `t` starts from 0 again.
        resume_dir: A folder to save progress in. The same call continues from it.
        trust_resume_dir: Vouches for a folder that cannot prove that it holds this system.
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
    span, every = checked_span(steps, transient), whole_number("every", every, 1)
    form = _bridge.plain(system)
    points = _bridge.prepared(system, form, Grid(grid))
    schedule = _engine.Schedule(*span, every, points.chain_length() if warm_start else 0)
    dims: dict[str, list[str]] = {}

    def named(records: _engine.Records[_engine.Arrays]) -> _engine.Arrays:
        arrays = {**records.seen, **records.observed}
        if not dims:
            # The engine first tries this on one run of zeros, before any real one.
            check_disjoint(records.seen, records.observed)
            for name, array in arrays.items():
                dims[name] = ["step", *_results.trailing_dims(name, array.ndim - 2)]
            _results.check_names(
                arrays, ["step", *(d for own in dims.values() for d in own)], points
            )
        return arrays

    recorded = schedule.recorded
    # pandas may copy the coordinate `step` into 64 bits for its index.
    recorder = _engine.Recorder(named, spare_bytes=12 * len(recorded))
    with progress_bar(points.size, "runs", progress, resume_dir) as report:
        store = _results.store(resume_dir, trust_resume_dir)
        outcome = _engine.run(form, _engine.Request(points, schedule), recorder, store, report)
    step = np.arange(recorded.start, recorded.stop, recorded.step, dtype=np.int32)
    runs = _results.dataset(outcome, points, schedule, system.description, dims, {"step": step})
    runs.attrs["names_in_loss"] = " ".join(sorted(_bridge.names_in_loss(system, form, points)))
    return runs


def final_state(system: System[State], point: Mapping[str, object], *, steps: int) -> State:
    """Repeats one run of a sweep, and returns its last state.

    Args:
        system: The sweep's system. For `training`, the result's `params` are the trained weights.
        point: One value for each axis. For a warm-started run, give the last axis as the list of
            its values up to the chosen one. A tuple is one value, as it is on an axis.
        steps: Steps in each run.

    Example:
        >>> import optax
        >>> from optax_ada import sweeps
        >>> system = sweeps.training(lambda w: w**2, 1.0, optax.sgd)
        >>> sweeps.final_state(system, {"learning_rate": 0.25}, steps=3).params
        Array(0.125, dtype=float32)
    """
    steps, form = whole_number("steps", steps, 1), _bridge.plain(system)
    points = Grid({name: _as_axis(value) for name, value in point.items()})
    if points.size != points.shape[-1]:
        raise ValueError(
            f"Only the last axis of point may have several values; got {points.shape}."
        )
    points = _bridge.prepared(system, form, points)
    schedule = _engine.Schedule(steps, steps, chain=points.chain_length() if points.size > 1 else 0)
    request: _engine.Request[State] = _engine.Request(points, schedule, keep_at=steps)
    nothing: _engine.Recorder[object] = _engine.Recorder(lambda records: {})
    return _engine.run(form, request, nothing, shared=False).states.state(0)


def _as_axis(value: object) -> object:
    if isinstance(value, Static):
        return Static(_as_axis(value.values))
    if is_array(value):
        return np.atleast_1d(np.asarray(value))
    return value if isinstance(value, list | range) else [value]
