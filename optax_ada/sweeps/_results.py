"""Labels what the runs recorded."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
import optax
import xarray as xr

from optax_ada import _engine
from optax_ada._version import VERSION
from optax_ada.sweeps._grid import Grid

FORMAT_VERSION = 1

Folder = str | os.PathLike[str]


def environment() -> dict[str, str]:
    """What, besides the system, decides the bits of a result."""
    versions = {"optax_ada": VERSION, "jax": jax.__version__, "optax": optax.__version__}
    return {f"{name}_version": version for name, version in versions.items()} | _engine.hardware()


def store(
    folder: Folder | None, trusted: bool, purpose: str = "", series: _engine.Series | None = None
) -> _engine.Store | None:
    if folder is None:
        return None
    # Another version of a model's library may trace the same model differently.
    libraries = [sys.modules[name] for name in ("flax", "equinox") if name in sys.modules]
    versions = {f"{each.__name__}_version": each.__version__ for each in libraries}
    return _engine.Store(folder, environment() | versions, bool(trusted), purpose, series)


def trailing_dims(name: str, count: int) -> list[str]:
    return [f"{name}_dim_{axis}" for axis in range(count)]


def check_names(variables: Iterable[str], dims: Iterable[str], grid: Grid) -> None:
    """Refuses names that would collide in the dataset, or that no netCDF file can hold."""
    names = [*grid.coords, "diverged_at", *dict.fromkeys(dims), *variables]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(
                f"{name!r} is the name of an axis or a result, and also of another. Rename the "
                "grid's axis or the observable."
            )
        if name in ("", ".") or "/" in name or "\0" in name:
            raise ValueError(
                f"The name {name!r} cannot be saved to netCDF, where names are not empty and have "
                "no '/'. Use a name such as 'train_loss'."
            )


def dataset(
    outcome: _engine.Outcome,
    grid: Grid,
    schedule: _engine.Schedule,
    description: str,
    dims: Mapping[str, Sequence[str]],
    coords: Mapping[str, np.ndarray],
) -> xr.Dataset:
    """`dims` names the axes that each result has after those of the grid."""
    arrays = outcome.records | {"diverged_at": outcome.diverged_at}
    variables = {
        name: ((*grid.dims, *dims.get(name, ())), array.reshape(grid.shape + array.shape[1:]))
        for name, array in arrays.items()
    }
    attrs = {
        "format_version": FORMAT_VERSION,
        "steps": schedule.steps,
        "transient": schedule.transient,
        "every": schedule.every,
        "warm_start": int(schedule.chain > 0),
        "system": description,
        "x64": int(jax.enable_x64.value),
        "chunk": outcome.chunk,
    }
    return xr.Dataset(variables, {**grid.coords, **coords}, attrs | environment())
