"""Reads the values of one name, as users write them."""

import collections
import dataclasses
import functools
import numbers
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from optax_ada import _engine
from optax_ada.sweeps._system import name_of

# Among many random values, a few round to the same float32 by chance.
_MOST_MERGED_BY_CHANCE = 0.1


@dataclasses.dataclass(frozen=True)
class Static:
    values: object


def static(values: Iterable[object]) -> Static:
    """Marks numbers that must reach the system as Python values, such as a layer's width.

    Each value gets a program of its own. Strings, None, tuples and functions need no mark. In a
    table, mark the column's single values: `{"width": sweeps.static(16), ...}`.

    Example:
        >>> import jax.numpy as jnp
        >>> from optax_ada import sweeps
        >>> system = sweeps.System(lambda n: jnp.ones(n), lambda x, t, n: (x, {"sum": x.sum()}))
        >>> runs = sweeps.sweep(system, {"n": sweeps.static([2, 5])}, steps=1, progress=False)
        >>> runs["sum"].values.tolist()
        [[2.0], [5.0]]
    """
    return Static(values)


class Column(NamedTuple):
    """The values of one name along one axis.

    `labels` go into the dataset. The system gets `traced` values, or else `objects` as they are.
    """

    labels: np.ndarray
    traced: np.ndarray | None
    objects: Sequence[Hashable] = ()

    def as_static(self) -> "Column":
        return self if self.traced is None else Column(self.labels, None, self.labels.tolist())

    @property
    def identity(self) -> np.ndarray:
        """The values as resume folders know them, which is without their packages."""
        if self.traced is not None:
            return self.traced
        is_text = self.labels.dtype.kind == "U"
        return _labels(self.objects, with_packages=False) if is_text else self.labels


def column(name: str, given: object) -> Column:
    _refuse_masked(name, given)
    if isinstance(given, Static):
        return _static_column(name, items_of(name, given.values))
    if isinstance(given, range) or (is_array(given) and np.asarray(given).dtype.kind not in "OU"):
        return _traced_column(name, _one_dimensional(name, np.array(given)))
    items = items_of(name, given)
    # One item of each type is enough, and far quicker for a long list.
    if all(map(_is_number, dict(zip(map(type, items), items, strict=True)).values())):
        return _traced_column(name, _one_dimensional(name, np.array(items)))
    return _static_column(name, items)


def is_array(value: object) -> TypeGuard[np.ndarray]:
    """Whether it is an array or a scalar of NumPy, JAX, xarray or the like, and not a type."""
    return hasattr(value, "__array__") and not isinstance(value, str | type)


def _is_number(value: object) -> bool:
    return is_array(value) or isinstance(value, numbers.Number)


def _refuse_masked(name: str, given: object) -> None:
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        raise ValueError(f"Grid axis {name!r} has masked values. Drop them with compressed().")


def items_of(name: str, given: object) -> list[object]:
    _refuse_masked(name, given)
    if is_array(given):
        return _one_dimensional(name, np.asarray(given)).tolist()
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise ValueError(
            f"Grid axis {name!r} must be a 1-D list or array, or a table; got {given!r}. "
            "Put a single value in a list."
        )
    if not (items := list(given)):
        raise ValueError(f"Grid axis {name!r} is empty.")
    if any(item is np.ma.masked for item in items):
        _refuse_masked(name, np.ma.masked)
    return items


def _one_dimensional(name: str, values: np.ndarray) -> np.ndarray:
    if values.ndim != 1:
        advice = (
            "If each row is one value, such as a pair of betas, give a list of tuples. If each "
            "column has a name, give a table: a list of dicts or a DataFrame. If each element is "
            "one value, use ravel()."
            if values.ndim
            else "Put a single value in a list."
        )
        raise ValueError(
            f"Grid axis {name!r} must be a 1-D list or array; got shape {values.shape}. {advice}"
        )
    if not values.size:
        raise ValueError(f"Grid axis {name!r} is empty.")
    return values


def _traced_column(name: str, values: np.ndarray) -> Column:
    if jnp.issubdtype(values.dtype, jnp.floating):
        values = values.astype(np.float32) if values.itemsize < 4 else values
    elif values.dtype.kind not in "biu":
        raise TypeError(f"Grid axis {name!r} must hold real numbers; got {values[:3].tolist()}.")
    dtype = jax.dtypes.canonicalize_dtype({"f": float, "b": bool}.get(values.dtype.kind, int))
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype)
    bad = ~np.isfinite(rounded) if values.dtype.kind == "f" else rounded != values
    if bad.any():
        raise ValueError(
            f"Grid axis {name!r} must hold values that are finite in {dtype}; "
            f"got {values[bad][0]} at index {bad.argmax()}."
            + (
                " A DataFrame turns None into NaN: a list of dicts keeps it."
                if np.isnan(values).any()
                else ""
            )
        )
    if values.dtype.kind == "f":
        # XLA takes a number below the least normal one as 0.
        lost = (values != 0) & (abs(rounded) < np.finfo(dtype).tiny)
        if lost.any():
            raise ValueError(
                f"Grid axis {name!r} has the value {values[lost][0]}, which is 0 in {dtype}. Run "
                "the sweep inside `with jax.enable_x64():`, or use a larger value."
            )
    return Column(values, rounded)


def check_distinct(dim: str, columns: Sequence[Column]) -> None:
    """Refuses an axis whose points become the same when they are rounded for the program."""
    floats = [(own.labels, own.traced) for own in columns if own.traced is not None]
    if all(
        rounded.itemsize >= given.itemsize or given.dtype.kind != "f" for given, rounded in floats
    ):
        return
    if any((rounded[1:] > rounded[:-1]).all() for _, rounded in floats):
        return
    given = [_codes(own.labels) for own in columns]
    got = [_codes(own.labels if own.traced is None else own.traced) for own in columns]
    distinct, left = (len(np.unique(_row_codes(each))) for each in (given, got))
    in_order = len(given) == 1 and len(np.unique(np.sign(np.diff(given[0]))).nonzero()[0]) == 1
    if left < distinct * (1 if in_order else 1 - _MOST_MERGED_BY_CHANCE):
        raise ValueError(
            f"Grid axis {dim!r} has {distinct:,} different values, but float32 can tell only "
            f"{left:,} apart. Run the sweep inside `with jax.enable_x64():`, or use fewer values "
            "or a wider range."
        )


def _codes(values: np.ndarray) -> np.ndarray:
    """Numbers the distinct values in order. Those as close as 0.3 and 0.1 + 0.2 count as one."""
    ordered, codes = np.unique(values, return_inverse=True)
    if values.dtype != np.float64:
        return codes
    return np.r_[0, np.cumsum(np.diff(ordered) > 4 * np.spacing(abs(ordered[1:])))][codes]


def _row_codes(codes: Sequence[np.ndarray]) -> np.ndarray:
    return functools.reduce(lambda rows, own: _codes(rows * len(own) + own), codes)


def _static_column(name: str, items: list[object]) -> Column:
    objects = [plain(name, item) for item in items]
    if all(isinstance(value, numbers.Real) for value in objects):
        return Column(np.array(objects), None, objects)
    return Column(_labels(objects, with_packages=True), None, objects)


def _labels(objects: Sequence[Hashable], with_packages: bool) -> np.ndarray:
    """Different values that print alike are told apart by their packages, or else by a number."""
    distinct = {_engine.typed_key(value): value for value in objects}
    short = collections.Counter(map(label_of, distinct.values()))
    long = collections.Counter(map(_with_package, distinct.values()))
    seen: collections.Counter[str] = collections.Counter()
    labels: dict[Hashable, str] = {}
    for key, value in distinct.items():
        text = label_of(value)
        if with_packages and long[_with_package(value)] < short[text]:
            text = _with_package(value)
        seen[text] += 1
        labels[key] = text if seen[text] == 1 else f"{text} #{seen[text]}"
    return np.array([labels[_engine.typed_key(value)] for value in objects])


def _with_package(value: object) -> str:
    function = value.func if isinstance(value, functools.partial) else value
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return f"{package}.{label_of(value)}".lstrip(".")


def plain(name: str, item: object) -> Hashable:
    """A static value in Python's own types."""
    if isinstance(item, Static):
        return plain(name, item.values)
    if isinstance(item, np.str_):
        return str(item)
    if is_array(item):
        return plain(name, np.asarray(item).tolist())
    if isinstance(item, list) or type(item) is tuple:
        return tuple(plain(name, part) for part in item)
    if isinstance(item, float) and np.isnan(item):
        raise ValueError(f"Grid axis {name!r} has a missing value (NaN).")
    if not isinstance(item, Hashable):
        raise TypeError(
            f"{name!r} holds a {type(item).__name__}, which can change and so cannot stand for a "
            "program. Give a name for it, and look the value up in your function."
        )
    return item


def label_of(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, functools.partial):
        arguments = [
            *map(label_of, value.args),
            *(f"{k}={label_of(v)}" for k, v in value.keywords.items()),
        ]
        return f"{label_of(value.func)}({', '.join(arguments)})"
    if hasattr(value, "__name__"):
        return name_of(value)
    # An address would differ in the next process, whose resume folder would then be refused.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
