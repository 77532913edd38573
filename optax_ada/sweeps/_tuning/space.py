"""A search space, as scikit-learn writes one. Each searched name is one side of a unit cube."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from optax_ada.sweeps._axes import Static, column, is_array, items_of, plain

# Keeps the values of an unbounded distribution finite, and those of a bounded one off its bounds.
_MARGIN = 1e-4
_EDGE = 0.03
# Only a discrete distribution has whole numbers at all of these quantiles.
_ODD_QUANTILES = np.sqrt([0.02, 0.2, 0.7])


class Side(NamedTuple):
    """One searched name. `choices` is empty for a distribution."""

    value_at: Callable[[np.ndarray], list[Hashable]]
    choices: Sequence[Hashable]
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
        self.fixed: dict[str, Hashable] = {}
        for name, given in space.items():
            inner = given.values if isinstance(given, Static) else given
            lists = (list, range, set, frozenset, *[tuple] * isinstance(given, Static))
            if any(hasattr(inner, method) for method in ("ppf", "icdf", "rvs")):
                self.sides[name] = _distribution(name, inner, isinstance(given, Static))
            elif isinstance(inner, lists) or (is_array(inner) and np.ndim(inner)):
                self.sides[name] = _choice(name, inner, isinstance(given, Static))
            else:
                self.fixed[name] = plain(name, inner)
        if not self.sides:
            raise ValueError(
                f"The space has nothing to search: all of {self.fixed} are fixed. Give a range as "
                "a distribution, such as scipy.stats.loguniform(1e-5, 1), and choices as a list."
            )

    def points(self, places: np.ndarray) -> list[dict[str, Hashable]]:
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


def _starts_at_zero(side: Side) -> bool:
    return side.value_at(np.zeros(1))[0] == 0


def _distribution(name: str, given: object, is_static: bool) -> Side:
    quantile = getattr(given, "ppf", None) or getattr(given, "icdf", None)
    try:
        sample = np.asarray(quantile(_ODD_QUANTILES), float) if quantile else None
    except (TypeError, ValueError):
        sample = None
    if quantile is None or sample is None or sample.shape != (3,) or not np.isfinite(sample).all():
        raise ValueError(
            f"The distribution of {name!r} has no finite quantiles. Give a SciPy distribution of "
            "one number with valid parameters, such as loguniform(1e-5, 1), whose bounds are "
            "above 0 and ascending, or uniform(low, width)."
        )
    is_whole = bool((sample == sample.round()).all())
    if is_static and not is_whole:
        raise ValueError(
            f"{name!r} is static and continuous, so every trial would need a program of its own. "
            "Give it a list of choices."
        )

    def value_at(u: np.ndarray) -> list[Hashable]:
        values = quantile(np.maximum(u, _MARGIN) if is_whole else u)
        if is_whole:
            return [int(value) for value in values]
        # The shortest digits that give the number that the run gets.
        return [float(f"{v:.12g}" if jax.enable_x64.value else str(np.float32(v))) for v in values]

    return Side(value_at, (), is_static, True)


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

    return Side(value_at, choices, values.traced is None, is_numeric)
