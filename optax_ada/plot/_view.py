"""The sweep behind `explore`: one run for each pixel in view."""

import bisect
import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import xarray as xr
from matplotlib.axis import Axis

from optax_ada.plot._scales import label_for
from optax_ada.plot._selection import pick
from optax_ada.sweeps import System, sweep
from optax_ada.sweeps._shared import whole_number


class Sampled(NamedTuple):
    """The runs in view, with an axis for each range.

    Attributes:
        name: Of the variable.
        values: Its records, along a last axis. NaN for a run that diverged or could not run.
        diverged_at: As in a sweep.
        notes: What the reader should know about them.
    """

    name: str
    values: np.ndarray
    diverged_at: np.ndarray
    notes: list[str]

    def resolution_notes(self, pixels: np.ndarray) -> list[str]:
        """Says if the variable's type is too coarse for an axis with these pixels."""
        return _too_coarse(self.name, pixels.astype(self.values.dtype))


def pixel_values(axis: Axis, count: int) -> np.ndarray:
    """The values at the centres of `count` equal cells across the visible part of `axis`."""
    scale = axis.get_transform()
    start, stop = scale.transform(axis.get_view_interval())
    return scale.inverted().transform(start + (stop - start) * (np.arange(count) + 0.5) / count)


class View:
    """Sweeps one system over changing ranges, always with the settings that held at first."""

    def __init__(
        self,
        system: System,
        ranges: Mapping[str, Sequence[float] | float | str | None],
        variable: str | None,
        steps: int,
        transient: int,
    ):
        if not isinstance(ranges, Mapping):
            raise TypeError("ranges must map names to (low, high), as {'learning_rate': (0.1, 1)}.")
        given = {name: _as_list(value) for name, value in ranges.items()}
        self.fixed = {name: values for name, values in given.items() if len(values) == 1}
        self.ranges = {
            name: _checked_range(name, values) for name, values in given.items() if len(values) != 1
        }
        if len(self.ranges) not in (1, 2):
            raise ValueError(
                f"explore needs one or two ranges (low, high); got {len(self.ranges)}."
            )
        self.system, self.variable = system, variable
        self.steps = whole_number("steps", steps, 1)
        transient = whole_number("transient", transient, 0, self.steps - 1)
        self.transient = transient if len(self.ranges) == 1 else self.steps - 1
        # A redraw happens later, outside the caller's `with` blocks.
        self.dtype = jax.dtypes.canonicalize_dtype(float)
        self.matmul_precision = jax.default_matmul_precision.value
        self._valid: dict[str, float] = {}
        self._last: tuple[list[bytes], Sampled] | None = None

    def sample(self, *axes: np.ndarray) -> Sampled:
        """The runs at these values of each range."""
        with np.errstate(over="ignore"):
            axes = tuple(values.astype(self.dtype) for values in axes)
        key = [values.tobytes() for values in axes]
        if self._last is None or self._last[0] != key:
            self._last = key, self._sample(dict(zip(self.ranges, axes, strict=True)))
        return self._last[1]

    def _sample(self, grid: dict[str, np.ndarray]) -> Sampled:
        notes = [note for name, values in grid.items() for note in _too_coarse(name, values)]
        allowed = np.ones([len(values) for values in grid.values()], bool)
        try:
            runs = self._sweep(grid, self.steps, self.transient)
        except ValueError as error:
            if not self._valid:
                raise
            # The view has reached values that the system refuses, such as a negative rate.
            notes.append(f"The system refuses the blank part. {error}")
            kept = {name: grid[name].clip(*ends) for name, ends in self._accepted(grid).items()}
            runs = self._sweep(kept, self.steps, self.transient)
            inside = np.meshgrid(*(kept[name] == grid[name] for name in grid), indexing="ij")
            allowed = np.logical_and.reduce(inside)
        self._valid = self._valid or {name: v[len(v) // 2] for name, v in grid.items()}
        name = self.variable or ("loss" if len(grid) == 2 and "loss" in runs else None)
        chosen = pick(runs, name)
        elements = {dim: 0 for dim in chosen.dims if dim not in (*grid, "step")}
        values = chosen.isel(elements).values.reshape(*allowed.shape, -1)
        diverged_at = np.where(allowed, runs["diverged_at"].values, -1)
        label = f"{chosen.name}{[0] * len(elements) or ''}"
        if chosen.name != "diverged_at":
            values = np.where((diverged_at < 0)[..., None], values, np.nan)
        if (diverged_at >= 0).all():
            notes.append("Every run in view diverged.")
        return Sampled(label, np.where(allowed[..., None], values, np.nan), diverged_at, notes)

    def _accepted(self, grid: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The ends of the part of each range that the system accepts, found by bisection."""
        ends = {name: np.full(2, value) for name, value in self._valid.items()}

        def is_refused(name: str, value: float) -> bool:
            try:
                self._sweep(ends | {name: np.full(2, value)}, 1, 0)
            except ValueError:
                return True
            return False

        for name, valid in self._valid.items():
            values, refused = np.sort(grid[name]), functools.partial(is_refused, name)
            for side, outwards in enumerate([values[values < valid][::-1], values[values > valid]]):
                if count := bisect.bisect_left(outwards, True, key=refused):
                    ends[name][side] = outwards[count - 1]
        return ends

    def _sweep(self, grid: dict[str, np.ndarray], steps: int, transient: int) -> xr.Dataset:
        with (
            jax.enable_x64(self.dtype == np.float64),
            jax.default_matmul_precision(self.matmul_precision),
        ):
            runs = sweep(
                self.system, self.fixed | grid, steps=steps, transient=transient, progress=False
            )
        return runs.squeeze(list(self.fixed))


def _as_list(given: object) -> list[object]:
    values = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
    return [
        value.item() if isinstance(value, np.ndarray | jax.Array) and not value.ndim else value
        for value in values
    ]


def _checked_range(name: str, values: list[object]) -> tuple[float, float]:
    ends = sorted(float(value) for value in values if isinstance(value, numbers.Real))
    if not (len(values) == len(set(ends)) == 2 and np.isfinite(ends).all()):
        raise ValueError(
            f"{name!r} must be a range (low, high) of two different numbers, or one fixed value; "
            f"got {values[:3]}{'...' * (len(values) > 3)}."
        )
    return ends[0], ends[1]


def _too_coarse(name: str, pixels: np.ndarray) -> list[str]:
    """A note, if neighbouring pixels have been rounded to one value."""
    distinct = len(np.unique(pixels))
    if distinct == len(pixels):
        return []
    advice = "" if pixels.dtype == np.float64 else " Open it under jax.enable_x64() to go deeper."
    count = f"{distinct} value{'s' * (distinct > 1)}"
    return [f"{pixels.dtype} has run out: it has only {count} of {label_for(name)} here.{advice}"]
