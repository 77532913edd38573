"""Collects what runs record, and labels it."""

import functools
import importlib.metadata
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import psutil
import xarray as xr

from optax_ada.sweeps.grid import Grid, Schedule
from optax_ada.sweeps.program import NEVER
from optax_ada.sweeps.tracing import nbytes

FORMAT_VERSION = 1

Arrays = dict[str, np.ndarray]
Summary = Callable[[Arrays], Arrays]
"""Reduces the records of some runs, and their `diverged_at`, to a few values for each."""


def record_specs(observables: Mapping[str, Any], schedule: Schedule) -> dict[str, Any]:
    """The shape and type of everything that one run records."""
    steps = len(schedule.recorded)
    specs = {
        name: jax.ShapeDtypeStruct((steps, *spec.shape), spec.dtype)
        for name, spec in observables.items()
    }
    return specs | {"diverged_at": jax.ShapeDtypeStruct((), np.int32)}


def allocate(specs: Mapping[str, Any], runs: int) -> Arrays:
    needed, available = runs * nbytes(specs), psutil.virtual_memory().available
    if needed > available:
        raise MemoryError(
            f"The result of {runs:,} runs needs {needed / 2**30:,.1f} GiB, and "
            f"{available / 2**30:.1f} GiB of memory is free. Record less, with a larger `every` or "
            "`transient` or fewer observables, or sweep the grid in parts."
        )
    return {name: np.zeros((runs, *spec.shape), spec.dtype) for name, spec in specs.items()}


def summary_specs(summarize: Summary, specs: Mapping[str, Any]) -> dict[str, Any]:
    example = allocate(specs, 1) | {"diverged_at": np.full(1, NEVER, np.int32)}
    return {name: np.empty_like(array[0, ...]) for name, array in summarize(example).items()}


@functools.cache
def environment(device: jax.Device) -> dict[str, str]:
    """What, besides the system, decides the bits of a result."""
    versions = {
        f"{name}_version": importlib.metadata.version(name.replace("_", "-"))
        for name in ("optax_ada", "jax", "optax")
    }
    return versions | {"device": device.device_kind}


def check_names(observables: Mapping[str, Any], grid: Grid) -> None:
    if taken := observables.keys() & {*grid.coords, "step", "diverged_at"}:
        raise ValueError(f"The observable {taken.pop()!r} has the name of an axis or a result.")


def dataset(arrays: Arrays, grid: Grid, steps: range | None, attrs: dict[str, Any]) -> xr.Dataset:
    """Labels arrays that have a row for each run, followed by an axis of `steps` if given."""
    variables = {}
    for name, array in arrays.items():
        dims = [*grid.coords, *(["step"] if steps and name != "diverged_at" else [])]
        shaped = array.reshape(grid.shape + array.shape[1:])
        dims += [f"{name}_dim_{axis}" for axis in range(shaped.ndim - len(dims))]
        variables[name] = (dims, shaped)
    coords = grid.coords | ({"step": np.array(steps, np.int32)} if steps else {})
    return xr.Dataset(variables, coords, {"format_version": FORMAT_VERSION, **attrs})
