"""Where exactly does one regime give way to another?"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from optax_ada.dynamics._diagnosis import diagnose
from optax_ada.sweeps.grid import Grid
from optax_ada.sweeps.system import System

_UNKNOWN = "undetermined"
# Bounds the search for a boundary at exactly 0, which no relative tolerance can close in on.
_MOST_ROUNDS = 64


def boundaries(
    system: System,
    grid: Mapping[str, Any],
    *,
    steps: int,
    transient: int,
    rtol: float = 1e-3,
    label: Callable[[xr.Dataset], Any] | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Bisects every change of regime or period on a coarse grid, all in the same sweeps.

    It misses a window that lies between two points of the same regime. Right at a bifurcation
    runs converge too slowly to be judged, so `lower` and `upper` can stay further apart than
    `rtol`, with undetermined runs between them: a longer transient narrows that.

    Args:
        system: As for `diagnose`, and so are `steps`, `transient` and `progress`.
        grid: One axis with several values. Any others have a single one.
        rtol: How closely to find `lower` and `upper`, relative to their size.
        label: `label(report)` gives each run of a `diagnose` report a label of your own, such as
            `report["fit"] > 0.9`.

    Returns:
        A row for each boundary: the labels `below` and `above` it; `lower`, the last value with
        the one, and `upper`, the first with the other; and `value`, halfway between them.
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
    coords = Grid(grid).coords
    varied = [name for name, values in coords.items() if len(values) > 1]
    if len(varied) != 1:
        raise ValueError(f"boundaries needs exactly one axis with several values; got {varied}.")
    if not 0 < rtol < 1:
        raise ValueError(f"rtol must be between 0 and 1; got {rtol}.")
    (axis,) = varied
    labels: dict[float, Any] = {}
    probes = np.unique(coords[axis]).astype(float).tolist()
    for _ in range(_MOST_ROUNDS):
        report = diagnose(
            system, coords | {axis: probes}, steps=steps, transient=transient, progress=progress
        )
        labels.update(zip(probes, np.ravel((label or _regime)(report)).tolist(), strict=True))
        probes = [
            middle
            for low, high in itertools.pairwise(sorted(labels))
            if labels[low] != labels[high]
            and high - low > rtol * max(abs(low), abs(high))
            and low < (middle := _middle(low, high)) < high
        ]
        # Progress is shown for the coarse grid only: each later round is a handful of runs.
        progress = False
        if not probes:
            break
    known = sorted(value for value, name in labels.items() if name != _UNKNOWN)
    table = pd.DataFrame(
        [
            (labels[low], labels[high], low, high, _middle(low, high))
            for low, high in itertools.pairwise(known)
            if labels[low] != labels[high]
        ],
        columns=["below", "above", "lower", "upper", "value"],
    )
    table.attrs["runs"] = len(labels)
    return table


def _regime(report: xr.Dataset) -> list[str]:
    pairs = zip(report["regime"].values.ravel(), report["period"].values.ravel(), strict=True)
    return [f"{regime} {period}" if period > 1 else regime for regime, period in pairs]


def _middle(low: float, high: float) -> float:
    return float(np.sqrt(low) * np.sqrt(high)) if low > 0 else (low + high) / 2
