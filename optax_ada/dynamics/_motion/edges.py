"""Where exactly does one regime give way to another?"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping

import jax
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from optax_ada.dynamics._motion import rules
from optax_ada.dynamics._motion.diagnosis import diagnose
from optax_ada.sweeps import System
from optax_ada.sweeps._shared import Grid

_UNKNOWN, _HELD = "undetermined", "held"
# Bounds the search for a boundary at exactly 0, which no relative tolerance can close in on.
_MOST_ROUNDS = 64


def boundaries(
    system: System,
    grid: Mapping[str, object],
    *,
    steps: int,
    transient: int,
    rtol: float = 1e-3,
    label: Callable[[xr.Dataset], ArrayLike] | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Bisects every change of regime or period on a coarse grid, all in the same sweeps.

    It misses a window that lies between two points of the same regime. Right at a bifurcation
    runs converge too slowly to be judged, so `lower` and `upper` can stay further apart than
    `rtol`: a longer transient narrows that. The runs between them are undetermined, or are still
    closing in on a cycle. A `diverging` run counts as "diverged".

    Args:
        system: As for `diagnose`, and so are `steps`, `transient` and `progress`.
        grid: One axis with several values. Any others have a single one.
        rtol: How closely to find `lower` and `upper`, relative to their size.
        label: `label(report)` gives each run of a `diagnose` report a label of your own, such as
            `report["fit"] > 0.9`.

    Returns:
        A row for each boundary: the labels `below` and `above` it; `lower` and `upper`, the
        nearest values known to lie on either side; and `value`, halfway between them.
        `attrs["runs"]` counts the runs spent.

    Example:
        >>> import jax
        >>> from optax_ada import dynamics, sweeps
        >>> logistic = sweeps.iterated_map(lambda x, r: r * x * (1 - x), 0.3)
        >>> with jax.enable_x64():
        ...     found = dynamics.boundaries(
        ...         logistic, {"r": [2.5, 3.3]}, steps=20_000, transient=18_000, progress=False
        ...     )
        >>> found[["below", "above", "value"]].round(2)
             below       above  value
        0  settled  periodic 2    3.0
    """
    if isinstance(grid, Mapping):
        # Each round reads the axes again, which an iterator would not allow.
        grid = {name: list(own) if isinstance(own, Iterator) else own for name, own in grid.items()}
    axis, probes = _varied_axis(grid)
    if not 0 < rtol < 1:
        raise ValueError(f"rtol must be between 0 and 1; got {rtol}.")
    labels: dict[float, Hashable] = {}
    for _ in range(_MOST_ROUNDS):
        report = diagnose(
            system, {**grid, axis: probes}, steps=steps, transient=transient, progress=progress
        )
        found = _regime(report) if label is None else np.ravel(label(report)).tolist()
        labels.update(zip(probes, found, strict=True))
        probes = [
            _middle(low, high)
            for low, high in itertools.pairwise(sorted(labels))
            if labels[low] != labels[high]
            and {labels[low], labels[high]} != {_UNKNOWN, _HELD}
            and _can_split(low, high, rtol)
        ]
        # Progress is shown for the coarse grid only: each later round is a handful of runs.
        progress = False
        if not probes:
            break
    table = pd.DataFrame(_rows(labels), columns=["below", "above", "lower", "upper", "value"])
    table.attrs["runs"] = len(labels)
    return table


def _varied_axis(grid: Mapping[str, object]) -> tuple[str, list[float]]:
    """Its name, and its values in order."""
    asked = Grid(grid)
    varied = [dim for dim, size in zip(asked.dims, asked.shape, strict=True) if size > 1]
    if len(varied) != 1:
        raise ValueError(f"boundaries needs exactly one axis with several values; got {varied}.")
    (axis,) = varied
    values = asked.coords[axis][1]
    if axis not in asked.traced or values.dtype == bool:
        raise ValueError(
            f"boundaries tries values between those of {axis!r}, so that must be a plain list of "
            "numbers, and not a table or a static axis."
        )
    return axis, np.unique(values).astype(float).tolist()


def _regime(report: xr.Dataset) -> list[str]:
    unsure = {rules.CRITERIA["held"].reason: _HELD, rules.CRITERIA["fading"].reason: _UNKNOWN}
    # Whether a run has overflowed yet depends only on its length, so that is no boundary.
    regimes = report["regime"].where(report["regime"] != "diverging", "diverged")
    columns = (each.values.ravel() for each in (regimes, report["period"], report["reason"]))
    return [
        unsure.get(reason, f"{regime} {period}" if period > 1 else regime)
        for regime, period, reason in zip(*columns, strict=True)
    ]


def _rows(
    labels: dict[float, Hashable],
) -> Iterator[tuple[Hashable, Hashable, float, float, float]]:
    known = sorted(value for value, name in labels.items() if name not in (_UNKNOWN, _HELD))
    for low, high in itertools.pairwise(known):
        below, above = labels[low], labels[high]
        # A run that is held on an unstable fixed point already lies beyond the settled ones.
        held = [value for value, name in labels.items() if name == _HELD and low < value < high]
        if held and below == "settled":
            high = min(held)
        elif held and above == "settled":
            low = max(held)
        if below != above:
            yield below, above, low, high, _middle(low, high)


def _can_split(low: float, high: float, rtol: float) -> bool:
    """Whether they are far enough apart, and the runs' type has a number between them."""
    rounded = np.array([low, _middle(low, high), high], jax.dtypes.canonicalize_dtype(float))
    return high - low > rtol * max(abs(low), abs(high)) and bool((np.diff(rounded) > 0).all())


def _middle(low: float, high: float) -> float:
    return float(np.sqrt(low) * np.sqrt(high)) if low > 0 else (low + high) / 2
