"""What a sweep is asked for: a grid of points, and the steps to run and record at each."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Steps are counted in int32, and two counts are added.
_MOST_STEPS = 2**30


def whole_number(name: str, value: Any, least: int, most: int = _MOST_STEPS) -> int:
    number = value.item() if getattr(value, "shape", None) == () else value
    if not (isinstance(number, numbers.Real) and least <= float(number) <= most) or number % 1:
        raise ValueError(f"{name} must be a whole number from {least} to {most}; got {value!r}.")
    return int(float(number))


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The steps of each run."""

    steps: int
    transient: int
    every: int
    warm_start: bool
    # Steps of the transient for which a `LeadInSystem` takes its cheaper step.
    lead_in: int = 0

    @classmethod
    def checked(cls, steps: Any, transient: Any, every: Any, warm_start: Any) -> "Schedule":
        steps, transient = whole_number("steps", steps, 1), whole_number("transient", transient, 0)
        if transient >= steps:
            raise ValueError(
                f"transient ({transient}) must be less than steps ({steps}), which includes it."
            )
        return cls(steps, transient, whole_number("every", every, 1), bool(warm_start))

    @property
    def request(self) -> dict[str, int]:
        """What the caller asked for, as results and resume folders record it."""
        names = "steps", "transient", "every", "warm_start"
        return {name: int(getattr(self, name)) for name in names}

    @property
    def recorded(self) -> range:
        return range(self.transient, self.steps, self.every)

    def records_before(self, step: int) -> int:
        return len(range(self.transient, step, self.every))


class Grid:
    """The product of named axes. Runs are numbered in row-major order."""

    def __init__(self, axes: Mapping[str, Any]):
        if not isinstance(axes, Mapping):
            raise TypeError(
                "grid must map names to values, such as {'learning_rate': [0.01, 0.1]}; "
                f"got a {type(axes).__name__}."
            )
        if not axes:
            raise ValueError("The grid is empty: give it an axis, such as learning_rate.")
        self.coords = {name: _checked_axis(name, values) for name, values in axes.items()}
        self.values = {name: _rounded(name, values) for name, values in self.coords.items()}
        self.shape = tuple(map(len, self.coords.values()))
        self.size = math.prod(self.shape)

    def points(self, runs: np.ndarray) -> dict[str, np.ndarray]:
        indices = np.unravel_index(runs, self.shape)
        return {name: axis[i] for (name, axis), i in zip(self.values.items(), indices, strict=True)}

    def extremes(self) -> Iterator[dict[str, Any]]:
        """Points that between them hold the least and the greatest value of each axis."""
        yield {name: axis.min() for name, axis in self.values.items()}
        yield {name: axis.max() for name, axis in self.values.items()}


def _checked_axis(name: str, given: Any) -> np.ndarray:
    if not isinstance(name, str) or name in ("step", "diverged_at"):
        raise ValueError(f"A grid axis cannot be named {name!r}.")
    values = np.array(given)
    if values.ndim != 1:
        raise ValueError(
            f"Grid axis {name!r} must be a 1-D list or array; got shape {values.shape}. "
            "Put a single value in a list."
        )
    if not values.size:
        raise ValueError(f"Grid axis {name!r} is empty.")
    if jnp.issubdtype(values.dtype, jnp.floating):
        return values.astype(np.float32) if values.itemsize < 4 else values
    if values.dtype.kind not in "biu":
        raise TypeError(
            f"Grid axis {name!r} must hold real numbers; got {values[:3].tolist()}. "
            "For other choices, run one sweep for each and join them with xarray.concat."
        )
    return values


def _rounded(name: str, values: np.ndarray) -> np.ndarray:
    """The values as the compiled program gets them."""
    exact = values.dtype.kind != "f"
    dtype = jax.dtypes.canonicalize_dtype({"f": float, "b": bool}.get(values.dtype.kind, int))
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype)
    bad = rounded != values if exact else ~np.isfinite(rounded)
    if bad.any():
        raise ValueError(
            f"Grid axis {name!r} must hold values that are finite in {dtype}; "
            f"got {values[bad][0]} at index {bad.argmax()}."
        )
    return rounded
