"""The points of a sweep: a product of axes, each of which is a list of values or a table."""

import copy
import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeGuard

import numpy as np
import pandas as pd

from optax_ada import _engine
from optax_ada.sweeps._axes import Column, check_distinct, column

Table: TypeAlias = "Sequence[Mapping[str, object]] | pd.DataFrame"
GridLike: TypeAlias = "Mapping[str, object] | Table"

_TABLE_AXIS = "trial"


class _Axis(NamedTuple):
    """A plain axis is one column, with the axis's own name. A table has `labels` of its own."""

    labels: np.ndarray
    columns: dict[str, Column]

    def groups(self) -> list[tuple[dict[str, Hashable], np.ndarray]]:
        """Each set of static values, and the places along the axis that have it."""
        static = {name: own.objects for name, own in self.columns.items() if own.traced is None}
        if not static:
            return [({}, np.arange(len(self.labels)))]
        places: dict[Hashable, list[int]] = {}
        for place, values in enumerate(zip(*static.values(), strict=True)):
            places.setdefault(_engine.typed_key(values), []).append(place)
        return [
            ({name: objects[found[0]] for name, objects in static.items()}, np.array(found))
            for found in places.values()
        ]

    @property
    def traced(self) -> dict[str, np.ndarray]:
        return {name: own.traced for name, own in self.columns.items() if own.traced is not None}


class Grid:
    """Runs are numbered in row-major order."""

    def __init__(self, grid: GridLike):
        if _is_table(grid):
            grid = {_TABLE_AXIS: grid}
        if not isinstance(grid, Mapping):
            raise TypeError(
                "grid must map names to values, such as {'learning_rate': [0.01, 0.1]}, or be a "
                f"list of such points or a DataFrame; got a {type(grid).__name__}."
            )
        if not grid:
            raise ValueError("The grid is empty: give it an axis, such as learning_rate.")
        self._axes = {dim: _axis(dim, given) for dim, given in grid.items()}
        for dim, axis in self._axes.items():
            check_distinct(dim, list(axis.columns.values()))
        tables = [dim for dim, given in grid.items() if _is_table(given)]
        names = [*tables, *(name for axis in self._axes.values() for name in axis.columns)]
        for name in names:
            if not isinstance(name, str) or name in ("step", "diverged_at"):
                raise ValueError(f"A grid axis cannot be named {name!r}.")
            if names.count(name) > 1:
                raise ValueError(f"The grid has {name!r} twice, as an axis or a table's column.")
        self.dims = tuple(self._axes)
        self.shape = tuple(len(axis.labels) for axis in self._axes.values())
        self.size = math.prod(self.shape)

    @property
    def coords(self) -> dict[str, tuple[str, np.ndarray]]:
        """For each axis, and each column of a table: its dimension and its labels."""
        own = {dim: (dim, axis.labels) for dim, axis in self._axes.items()}
        return own | {
            name: (dim, values.labels)
            for dim, axis in self._axes.items()
            for name, values in axis.columns.items()
        }

    @property
    def traced(self) -> dict[str, np.ndarray]:
        return {name: own for axis in self._axes.values() for name, own in axis.traced.items()}

    def with_static(self, names: Collection[str]) -> "Grid":
        """The same grid, with these names given as Python values."""
        grid = copy.copy(self)
        grid.__dict__.pop("_groups", None)
        grid._axes = {
            dim: axis._replace(
                columns={n: c.as_static() if n in names else c for n, c in axis.columns.items()}
            )
            for dim, axis in self._axes.items()
        }
        return grid

    def chain_length(self) -> int:
        """The runs of one warm start."""
        dim = self.dims[-1]
        if len(self._axes[dim].groups()) > 1:
            raise ValueError(
                f"A warm start runs along the last axis, {dim!r}, whose values each have their own "
                "program and state. Put an axis of traced numbers last."
            )
        return self.shape[-1]

    def groups(self) -> Sequence[_engine.Group]:
        return self._groups

    def take(self, rows: np.ndarray) -> _engine.Arrays:
        places = np.unravel_index(rows, self.shape)
        return {
            name: values[place]
            for axis, place in zip(self._axes.values(), places, strict=True)
            for name, values in axis.traced.items()
        }

    def describe(self) -> Mapping[str, object]:
        columns = [pair for axis in self._axes.values() for pair in axis.columns.items()]
        return {
            "axes": [name for name, _ in columns],
            "grid values": _engine.digest(own.identity for _, own in columns),
            # The same columns give other points as a table than as a product.
            "tables": [list(axis.columns) for axis in self._axes.values() if len(axis.columns) > 1],
        }

    def extremes(self) -> Iterator[dict[str, object]]:
        """Points that between them hold each group's least and greatest value of each name."""
        for static, places in self._combinations():
            ends = [
                [
                    own[find(values[own])]
                    for values in axis.traced.values()
                    for find in (np.argmin, np.argmax)
                ]
                or [own[0]]
                for axis, own in zip(self._axes.values(), places, strict=True)
            ]
            corners = {
                tuple(each[i % len(each)] for each in ends): 0 for i in range(max(map(len, ends)))
            }
            for corner in corners:
                yield {**self.take(np.ravel_multi_index(corner, self.shape)), **static}

    @functools.cached_property
    def _groups(self) -> list[_engine.Group]:
        combinations = list(self._combinations())
        if len(combinations) == 1:
            return [_engine.Group(combinations[0][0], np.arange(self.size))]
        return [
            _engine.Group(static, np.ravel_multi_index(np.ix_(*places), self.shape).ravel())
            for static, places in combinations
        ]

    def _combinations(self) -> Iterator[tuple[dict[str, Hashable], list[np.ndarray]]]:
        for picked in itertools.product(*(axis.groups() for axis in self._axes.values())):
            static = {name: value for values, _ in picked for name, value in values.items()}
            yield static, [places for _, places in picked]


def _is_table(given: object) -> TypeGuard[Table]:
    if isinstance(given, list | tuple):
        return len(given) > 0 and isinstance(given[0], Mapping)
    return isinstance(given, pd.DataFrame)


def _axis(dim: str, given: object) -> _Axis:
    if not _is_table(given):
        only = column(dim, given)
        return _Axis(only.labels, {dim: only})
    if isinstance(given, pd.DataFrame):
        columns = {name: values.to_numpy() for name, values in given.items()}
        if len(columns) < given.shape[1]:
            raise ValueError(f"The table {dim!r} has two columns of one name.")
        index = np.array(given.index.tolist())
        named = given.index.is_unique and index.ndim == 1 and index.dtype.kind in "iU"
        labels = index if named else np.arange(len(given))
    else:
        columns, labels = _columns_of(dim, given), np.arange(len(given))
    if not columns:
        raise ValueError(f"The table {dim!r} has no columns.")
    return _Axis(labels, {name: column(name, values) for name, values in columns.items()})


def _columns_of(dim: str, rows: Iterable[Mapping[str, object]]) -> dict[str, list[object]]:
    first, *_ = rows
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping) or row.keys() != first.keys():
            raise ValueError(
                f"Every row of the table {dim!r} must be a dict with the same names. Row 0 has "
                f"{list(first)}, but row {index} is {row!r}. Where a name does not apply, give it "
                "any value that your function ignores."
            )
    return {name: [row[name] for row in rows] for name in first}
