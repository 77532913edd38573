"""Runs a system with a probe riding along, and keeps only a summary of each run."""

import abc
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from optax_ada import _engine
from optax_ada._engine import Arrays, Point, Stepped
from optax_ada.sweeps import _bridge, _results
from optax_ada.sweeps._grid import Grid
from optax_ada.sweeps._observables import Recorded
from optax_ada.sweeps._progress import progress_bar
from optax_ada.sweeps._system import State, System

Carried = TypeVar("Carried")
Evidence = TypeVar("Evidence")
Found = TypeVar("Found", covariant=True)
Settings = TypeVar("Settings", contravariant=True)
Seen = dict[str, jax.Array]


class Run(NamedTuple, Generic[State]):
    """The user's system at one point, as pure functions.

    `position` lists floating-point arrays. `noisy` says that the steps at this point see random
    batches, or that the system was declared noisy.
    """

    init: Callable[[], State]
    step: Callable[[State, jax.Array], tuple[State, Seen]]
    position: Callable[[State], list[jax.Array]]
    noisy: bool


@dataclasses.dataclass(frozen=True)
class Probe(abc.ABC, Generic[Carried, Found, Settings]):
    """Takes a run's steps, and gathers evidence on the way. Equal probes share their programs."""

    @abc.abstractmethod
    def init(self, run: Run[State], state: State) -> Carried: ...

    @abc.abstractmethod
    def step(
        self, run: Run[State], state: State, carried: Carried, t: jax.Array, settings: Settings
    ) -> tuple[State, Seen, Carried, Found]: ...

    def lead(
        self, run: Run[State], state: State, carried: Carried, t: jax.Array, settings: Settings
    ) -> tuple[State, Seen, Carried]:
        """A cheaper step, for the start of the transient. By default it gathers nothing."""
        return *run.step(state, t), carried


class Measured(NamedTuple, Generic[Evidence]):
    """Some runs. The evidence and the scalar observables have the leading axes (runs, records)."""

    evidence: Evidence
    observables: Arrays
    diverged_at: np.ndarray


class _Probed(NamedTuple, Generic[State, Carried]):
    state: State
    carried: Carried


def measure(
    system: System,
    grid: Grid,
    probe: Probe[Carried, Evidence, Settings],
    settings: Settings,
    summarize: Callable[[Measured[Evidence]], Arrays],
    *,
    purpose: str,
    steps: int,
    transient: int,
    lead_in: int = 0,
    warm_start: bool = False,
    dims: Mapping[str, Sequence[str]] | None = None,
    added: Collection[str] = (),
    resume_dir: _results.Folder | None = None,
    trust_resume_dir: bool = False,
    progress: bool = True,
) -> xr.Dataset:
    """A sweep whose memory does not grow with runs times steps.

    Args:
        settings: Scalars for the probe. They are traced, so other values need no compile.
        summarize: Gives a few named values for each run. It is first tried on a run of zeros.
        purpose: Tells this measurement's resume folders from those of others. Its first word names
            the measurement. Change the rest whenever the probe or the results' meaning changes.
        lead_in: The steps of the transient for which the probe's `lead` serves.
        dims: Names the axes that a result has after those of the grid.
        added: Names that the caller will add to the dataset, and no axis may have.
    """
    trailing, shared = dims or {}, jax.tree.map(_scalar, settings)
    form = _bridge.adapted(system, probe, functools.partial(_with_probe, probe))
    points = _bridge.prepared(system, form, grid, shared)
    chain = points.chain_length() if warm_start else 0
    schedule = _engine.Schedule(steps, transient, 1, chain, lead_in)
    request: _engine.Request = _engine.Request(points, schedule, shared)

    def summary(records: _engine.Records) -> Arrays:
        evidence, observables = records.seen
        measured = Measured(evidence, observables, records.diverged_at)
        # Runs that diverged or stand still give NaN, which is no cause for a warning.
        with np.errstate(all="ignore"):
            arrays = {name: np.asarray(array) for name, array in summarize(measured).items()}
        arrays.pop("diverged_at", None)
        _results.check_names(
            [*arrays, *added], (d for own in trailing.values() for d in own), points
        )
        return arrays

    with progress_bar(points.size, "runs", progress, resume_dir) as report:
        store = _results.store(_current_folder(resume_dir, purpose), trust_resume_dir, purpose)
        outcome = _engine.run(
            form, request, _engine.Recorder(summary, summarizes=True), store, report
        )
    return _results.dataset(outcome, points, schedule, system.description, trailing, {})


def _current_folder(folder: _results.Folder | None, purpose: str) -> _results.Folder | None:
    """`folder`, or a subfolder if another version of this measurement wrote it.

    A folder keeps only each run's results, so they cannot be converted: the runs are done again.
    """
    if folder is None:
        return None
    path = Path(folder).expanduser()
    stored, name = str(_engine.stored_request(path).get("purpose", "")), purpose.split()[0]
    if stored == purpose or stored.partition(" ")[0] != name:
        return folder
    subfolder = path / purpose.replace(" ", "-")
    if not subfolder.exists():
        warnings.warn(
            f"Another version of {name} wrote {path}, and its results differ from this one's. Its "
            f"files are left as they are, and the runs are done again in {subfolder}.",
            stacklevel=4,
        )
    return subfolder


def _scalar(value: float) -> np.ndarray:
    return np.asarray(value, jax.dtypes.canonicalize_dtype(np.asarray(value).dtype))


def _with_probe(probe: Probe, system: System) -> _engine.Iteration[_Probed]:
    def run_at(point: Point, *fed: object) -> Run:
        def step(state: State, t: jax.Array) -> tuple[State, Seen]:
            new, seen = _bridge.take_step(system, point, state, t, *fed)
            return _engine.fitted(new, state), seen

        def init() -> object:
            return _engine.settled(system.init(**point), lambda state: step(state, jnp.int32(0))[0])

        noisy = system.noisy
        if system.training and "batch_size" in point:
            noisy = system.training.draws_batches(point)
        return Run(init, step, functools.partial(_bridge.position, system), noisy)

    def init(point: Point) -> _Probed:
        run = run_at(point)
        state = run.init()
        return _Probed(state, probe.init(run, state))

    def step(
        old: _Probed, t: jax.Array, point: Point, settings: object, *fed: object
    ) -> Stepped[_Probed]:
        state, seen, carried, evidence = probe.step(run_at(point, *fed), *old, t, settings)
        scalars = Recorded((name, value) for name, value in seen.items() if not value.shape)
        record = evidence, scalars
        return Stepped(_Probed(state, carried), record, *_bridge.finite_flags(system, state, seen))

    def lead(
        old: _Probed, t: jax.Array, point: Point, settings: object, *fed: object
    ) -> Stepped[_Probed]:
        state, seen, carried = probe.lead(run_at(point, *fed), *old, t, settings)
        return Stepped(_Probed(state, carried), (), *_bridge.finite_flags(system, state, seen))

    return _engine.Iteration(
        init,
        step,
        lambda probed: _bridge.position(system, probed.state),
        lead=lead,
        feed=system.training.feed if system.training else None,
    )
