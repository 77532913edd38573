"""Axes, scales and cells that suit a grid."""

from collections.abc import Hashable
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from optax_ada.plot._ticks import set_scale

LINE, MARK = "#0072B2", "#D55E00"
# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
PALETTE = (LINE, MARK, "#009E73", "#CC79A7", "#E69F00", "#000000")


class Range(NamedTuple):
    """The limits of an axis, and its scale."""

    low: float
    high: float
    log: bool


def label_for(name: Hashable) -> str:
    return str(name or "value").replace("_", " ")


def labelled_axes(ax: Axes | None, across: str, grid: np.ndarray | None, up: Hashable) -> Axes:
    ax = plt.subplots(figsize=(8, 4.5), layout="constrained")[1] if ax is None else ax
    ax.set(xlabel=label_for(across), ylabel=label_for(up))
    if grid is not None:
        set_scale(ax.xaxis, "log" if is_geometric(grid) else ax.get_xscale())
    return ax


def set_y_range(ax: Axes, shown: Range) -> None:
    set_scale(ax.yaxis, "log" if shown.log else "linear")
    ax.set_ylim(shown.low, shown.high)


def is_geometric(grid: np.ndarray) -> bool:
    """Whether rising values are spaced more evenly in their logarithms."""
    if len(grid) < 3 or grid[0] <= 0 or grid[0] == grid[-1]:
        return False
    even = np.linspace(0, 1, len(grid))
    linear, log = (abs((x - x[0]) / (x[-1] - x[0]) - even).sum() for x in (grid, np.log(grid)))
    return bool(log < linear)


def cell_edges(grid: np.ndarray) -> np.ndarray:
    """The borders of cells around rising values."""
    log = is_geometric(grid)
    x = np.log(grid) if log else grid.astype(float)
    padded = np.pad(x, 1, "reflect", reflect_type="odd")
    edges = (padded[1:] + padded[:-1]) / 2
    if len(x) == 1:
        edges += np.array([-0.5, 0.5]) * (abs(x[0]) or 1)
    return np.exp(edges) if log else edges


def group_columns(grid: np.ndarray, most: float) -> tuple[np.ndarray, np.ndarray]:
    """Groups values into equally full columns. Returns their borders, and each value's column."""
    width = int(np.ceil(len(grid) / most))
    edges = cell_edges(grid)
    return np.append(edges[:-1:width], edges[-1]), np.arange(len(grid)) // width


def value_range(points: np.ndarray, limits: tuple[float, float] | None = None) -> Range:
    """Limits that leave out far outliers, and whether the scale is logarithmic."""
    finite = points[np.isfinite(points)].astype(float)
    if not finite.size:
        raise ValueError("There is nothing to draw: no value is finite, so every run diverged.")
    if limits is not None:
        return Range(*limits, limits[0] > 0 and limits[1] > 100 * limits[0])
    sample = finite[:: -(-finite.size // 100_003)]
    positive = sample[sample > 0]
    log = finite.min() >= 0 and positive.size > 0 and _spans_decades(positive)
    everything, sample = (np.log(finite[finite > 0]), np.log(positive)) if log else (finite, sample)
    low, high = np.quantile(sample, [0.005, 0.995])
    reach = (high - low) / 2
    low, high = max(everything.min(), low - reach), min(everything.max(), high + reach)
    # Values that differ only by rounding are one flat line.
    rounding = 16 * np.finfo(points.dtype if points.dtype.kind == "f" else float).eps
    flat = high - low <= rounding * abs(high)
    margin = (0.06 * abs(high) or 1) if flat else 0.06 * (high - low)
    low, high = low - margin, high + margin
    return Range(np.exp(low), np.exp(high), True) if log else Range(low, high, False)


def _spans_decades(positive: np.ndarray) -> bool:
    low, high = (
        np.quantile(positive, [0.05, 0.95]) if positive.size > 2 else np.sort(positive)[[0, -1]]
    )
    return bool(high > 20 * low)
