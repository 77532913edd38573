"""Picks what to draw out of a result."""

from typing import Any

import numpy as np
import xarray as xr


def pick(result: xr.Dataset | xr.DataArray, name: str | None) -> xr.DataArray:
    if isinstance(result, xr.DataArray):
        return result
    if name is not None and name not in result:
        raise ValueError(f"The result has no {name!r}, only {list(map(str, result))}.")
    return result[name or next(iter(result))]


def only_axis(values: xr.DataArray, pooled: tuple[str, ...] = ()) -> str:
    dims = [str(dim) for dim in values.dims if dim not in pooled]
    dims = [dim for dim in dims if values.sizes[dim] > 1] or dims[:1]
    if len(dims) != 1:
        raise ValueError(f"This picture needs one axis; got {dims}. Pick others' values with .sel.")
    return dims[0]


def rising(result: Any, axis: str) -> Any:
    return result if (np.diff(result[axis]) >= 0).all() else result.sortby(axis)
