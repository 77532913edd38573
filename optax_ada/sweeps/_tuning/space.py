"""A search space, as scikit-learn writes one. Each searched name is one side of a unit cube."""

import collections
import math
import numbers
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_ada import _engine
from optax_ada.sweeps._axes import Static, column, is_array, items_of, label_of, plain

Values = dict[str, Hashable]

# Keeps the values of an unbounded distribution finite, and those of a bounded one off its bounds.
_MARGIN = 1e-4
_EDGE = 0.03
# A discrete distribution is read at these quantiles, to list its values.
_QUANTILES = (np.arange(4096) + 0.5) / 4096


class Side(NamedTuple):
    """One searched name. `choices` is empty for a distribution.

    `cells` has a place for each value, and is empty if the values are continuous.
    """

    value_at: Callable[[np.ndarray], list[Hashable]]
    choices: Sequence[Hashable]
    cells: np.ndarray
    is_static: bool
    is_ordered: bool


class Space:
    def __init__(self, space: Mapping[str, object]):
        if not isinstance(space, Mapping):
            raise TypeError(
                "space must map names to SciPy distributions, lists of choices or fixed values; "
                f"got a {type(space).__name__}."
            )
        self.names = list(space)
        self.sides: dict[str, Side] = {}
        self.fixed: Values = {}
        self._keys: dict[tuple[int, ...], Hashable] = {}
        for name, given in space.items():
            inner = given.values if isinstance(given, Static) else given
            lists = (list, range, set, frozenset, *[tuple] * isinstance(given, Static))
            if _is_distribution(inner):
                self.sides[name] = _distribution(name, inner, isinstance(given, Static))
            elif isinstance(inner, list | tuple) and _holds_a_distribution(inner):
                raise ValueError(
                    f"{name!r} has a distribution inside a {type(inner).__name__}, where it is not "
                    "sampled. Give each distribution a name of its own, and combine the values in "
                    "your function."
                )
            elif isinstance(inner, lists) or (is_array(inner) and np.ndim(inner)):
                self.sides[name] = _choice(name, inner, isinstance(given, Static))
            else:
                self.fixed[name] = plain(name, inner)
        if not self.sides:
            raise ValueError(
                f"The space has nothing to search: all of {self.fixed} are fixed. Give a range as "
                "a distribution, such as scipy.stats.loguniform(1e-5, 1), and choices as a list."
            )

    def points(self, places: np.ndarray) -> list[Values]:
        """The point at each row of `places`, which lie in the unit cube."""
        inside = np.clip(places, _MARGIN, 1 - _MARGIN)
        columns = {
            name: side.value_at(inside[:, i]) for i, (name, side) in enumerate(self.sides.items())
        }
        return [
            {
                name: columns[name][row] if name in columns else self.fixed[name]
                for name in self.names
            }
            for row in range(len(places))
        ]

    def completed(self, given: Mapping[str, object]) -> tuple[np.ndarray, Values]:
        """The place and the point for some given values. Other names get their middle value."""
        if not isinstance(given, Mapping) or given.keys() - set(self.names):
            raise ValueError(
                f"first must be a list of dicts with some of the names {self.names}; got {given!r}."
            )
        place = np.full(len(self.sides), 0.5)
        point = self.points(place[None])[0] | {name: plain(name, given[name]) for name in given}
        for index, (name, side) in enumerate(self.sides.items()):
            if name in given:
                place[index], point[name] = _located(name, side, point[name])
        return place, point

    def size(self, names: Iterable[str]) -> float:
        """How many combinations of values these names have."""
        sides = [self.sides[name] for name in names if name in self.sides]
        return math.prod(len(side.cells) or math.inf for side in sides)

    def nearest_untried(self, place: np.ndarray, tried: Container[Hashable]) -> np.ndarray | None:
        """In a finite space, the nearest place whose `key_of` is not `tried`, if there is one."""
        cells = [side.cells for side in self.sides.values()]
        start = tuple(int(abs(own - u).argmin()) for own, u in zip(cells, place, strict=True))
        waiting, seen = collections.deque([start]), {start}
        while waiting:
            cell = waiting.popleft()
            place = np.array([own[index] for own, index in zip(cells, cell, strict=True)])
            if cell not in self._keys:
                self._keys[cell] = key_of(self.points(place[None])[0])
            if self._keys[cell] not in tried:
                return place
            for axis, own in enumerate(cells):
                for index in cell[axis] - 1, cell[axis] + 1:
                    neighbour = *cell[:axis], index, *cell[axis + 1 :]
                    if 0 <= index < len(own) and neighbour not in seen:
                        seen.add(neighbour)
                        waiting.append(neighbour)
        return None

    def describe(self) -> str:
        """A digest that tells this space from others, in any process."""
        values = {name: [value] for name, value in self.fixed.items()} | {
            name: side.choices or side.value_at(_QUANTILES[::273])
            for name, side in self.sides.items()
        }
        return _engine.digest(np.array([name, *map(shown, values[name])]) for name in self.names)

    @property
    def static_names(self) -> set[str]:
        """A fixed value needs only one program, so it is passed as it is."""
        return {*self.fixed, *(name for name, side in self.sides.items() if side.is_static)}

    def at_the_edge(self, place: np.ndarray) -> dict[str, str]:
        """The names whose value is at the "lower" or "upper" end of an ordered side."""
        edges = {}
        for (name, side), u in zip(self.sides.items(), place, strict=True):
            ends = side.value_at(np.array([_MARGIN, np.clip(u, _MARGIN, 1 - _MARGIN), 1 - _MARGIN]))
            # Of two choices, either is at an end. And there is nothing to try below 0.
            if side.is_ordered and len(side.choices) not in (1, 2):
                if u > 1 - _EDGE or ends[1] == ends[2]:
                    edges[name] = "upper"
                elif (u < _EDGE or ends[1] == ends[0]) and not _starts_at_zero(side):
                    edges[name] = "lower"
        return edges


def key_of(point: Values) -> Hashable:
    return _engine.typed_key(tuple(point.values()))


def shown(value: object, digits: int = 7) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else label_of(value)


def _starts_at_zero(side: Side) -> bool:
    return side.value_at(np.zeros(1))[0] == 0


def _located(name: str, side: Side, value: Hashable) -> tuple[float, Hashable]:
    """The place nearest to a value, and the value in the type of the side's own."""
    places = side.cells if len(side.cells) else _QUANTILES
    values = side.value_at(places)
    if value in values:
        return places[values.index(value)], values[values.index(value)]
    if side.is_ordered and isinstance(value, numbers.Real):
        number = float(value)
        if isinstance(values[0], float) or number.is_integer():
            typed = number if isinstance(values[0], float) else int(number)
            return places[abs(np.array(values) - number).argmin()], typed
    raise ValueError(
        f"first gives {name!r} the value {value!r}, but the space has values such as {values[:5]}."
    )


def _is_distribution(value: object) -> bool:
    return any(hasattr(value, method) for method in ("ppf", "icdf", "rvs"))


def _holds_a_distribution(value: object) -> bool:
    if isinstance(value, Static):
        return _holds_a_distribution(value.values)
    if isinstance(value, list | tuple):
        return any(map(_holds_a_distribution, value))
    return _is_distribution(value)


def _distribution(name: str, given: Any, is_static: bool) -> Side:
    try:
        quantile = given.ppf if hasattr(given, "ppf") else given.icdf
        median = np.asarray(quantile(0.5), float)
    except (AttributeError, TypeError, ValueError):
        median = np.asarray(np.nan)
    if median.shape or not np.isfinite(median):
        raise ValueError(
            f"The distribution of {name!r} has no finite quantiles. Give a SciPy distribution of "
            "one number with valid parameters, such as loguniform(1e-5, 1), whose bounds are "
            "above 0 and ascending, or uniform(low, width)."
        )
    is_discrete = hasattr(given, "pmf") and not (hasattr(given, "pdf") and given.pmf(median) == 0)
    if is_static and not is_discrete:
        raise ValueError(
            f"{name!r} is static and continuous, so every trial would need a program of its own. "
            "Give it a list of choices."
        )
    listed, starts, counts = np.unique(
        quantile(_QUANTILES) if is_discrete else [], return_index=True, return_counts=True
    )
    is_whole = is_discrete and not (listed % 1).any()

    def value_at(u: np.ndarray) -> list[Hashable]:
        values = quantile(np.maximum(u, _MARGIN) if is_discrete else u)
        if is_discrete:
            return [int(v) if is_whole and not v % 1 else float(v) for v in values]
        # The shortest digits that give the number that the run gets.
        return [float(f"{v:.12g}" if jax.enable_x64.value else str(np.float32(v))) for v in values]

    return Side(value_at, (), _QUANTILES[starts + counts // 2], is_static, True)


def _choice(name: str, given: object, is_static: bool) -> Side:
    if isinstance(given, set | frozenset):
        raise TypeError(f"The choices of {name!r} are a set, whose order varies. Give a list.")
    items = items_of(name, given)
    values = column(name, Static(items) if is_static else items)
    is_numeric = values.labels.dtype.kind in "iuf"
    choices = list(values.objects) if values.traced is None else values.labels.tolist()
    if is_numeric:
        # In order, so that a neighbour in the cube is a neighbour in value.
        choices = [choices[first] for first in np.unique(values.labels, return_index=True)[1]]

    def value_at(u: np.ndarray) -> list[Hashable]:
        return [choices[index] for index in (u * len(choices)).astype(int)]

    cells = (np.arange(len(choices)) + 0.5) / len(choices)
    return Side(value_at, choices, cells, values.traced is None, is_numeric)
