"""Picks what to draw out of a result."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

import numpy as np
import xarray as xr

Dim = TypeVar("Dim", bound=Hashable)
Result = TypeVar("Result", xr.Dataset, xr.DataArray)


def pick(result: xr.Dataset | xr.DataArray, name: str | None) -> xr.DataArray:
    if isinstance(result, xr.DataArray):
        return result
    if name is not None and name not in result:
        raise ValueError(f"The result has no {name!r}, only {list(map(str, result))}.")
    return result[name or next(iter(result))]


def over_one_axis(values: xr.DataArray, pooled: tuple[str, ...] = ()) -> tuple[xr.DataArray, str]:
    """`values` sorted along its only axis that is not `pooled`, which comes first, and its name."""
    dims = [str(dim) for dim in values.dims if dim not in pooled]
    dims = [dim for dim in dims if values.sizes[dim] > 1] or dims[:1]
    if len(dims) != 1:
        raise ValueError(f"This picture needs one axis; got {dims}. Pick others' values with .sel.")
    values, axis = by_column(values, dims[0])
    if not is_numeric(values[axis]):
        raise ValueError(
            f"This picture needs an axis of numbers, and {axis!r} holds "
            f"{values[axis].values[:3].tolist()}."
        )
    return rising(values, axis).transpose(axis, ...), axis


def by_column(values: xr.DataArray, dim: Hashable) -> tuple[xr.DataArray, str]:
    """Replaces the axis of a table by the one column that varies along it. Returns its name too."""
    varied = _varied_columns(values, dim)
    if not varied:
        return values, str(dim)
    if len(varied) > 1:
        raise ValueError(
            f"The rows of the table {dim!r} differ in {varied}. Choose the one to draw against "
            f"with .swap_dims({dim}={varied[0]!r}).reset_coords(drop=True)."
        )
    return values.swap_dims({dim: varied[0]}), varied[0]


def axis_of_choices(values: xr.DataArray, pooled: tuple[str, ...]) -> list[str]:
    """Of two axes, the one that holds strings or else a table, in a list. Otherwise no axis."""
    dims = [str(dim) for dim, size in values.sizes.items() if size > 1 and dim not in pooled]
    named = [dim for dim in dims if not is_numeric(values[dim])]
    tables = [dim for dim in dims if _varied_columns(values, dim)]
    return (named + tables)[:1] if len(dims) == 2 else []


def is_numeric(coordinate: xr.DataArray) -> bool:
    return coordinate.dtype.kind in "fiu"


def rising(result: Result, axis: str) -> Result:
    return result if (np.diff(result[axis].astype(float)) >= 0).all() else result.sortby(axis)


def run_label(result: xr.Dataset | xr.DataArray, index: Mapping[Dim, int]) -> str:
    """Names one run by its value on each axis of `index`, or by its row of a table."""
    names = [name for dim in index for name in _varied_columns(result, dim) or [str(dim)]]
    values = {name: result[name].isel(index, missing_dims="ignore").item() for name in names}
    return ", ".join(
        f"{str(name).replace('_', ' ')} {format(value, '.4g' if isinstance(value, float) else '')}"
        for name, value in values.items()
    )


def _varied_columns(result: xr.Dataset | xr.DataArray, dim: Hashable) -> list[str]:
    """The columns that vary along `dim`, if it is a table: its rows are numbered or named."""
    if result[dim].dtype.kind == "f":
        return []
    columns = {
        str(name): column
        for name, column in result.coords.items()
        if column.dims == (dim,) and name != dim
    }
    return [name for name, column in columns.items() if len(set(column.values.tolist())) > 1]
