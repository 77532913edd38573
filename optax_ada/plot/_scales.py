"""Axes, scales and cells that suit a grid."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colors, scale, transforms
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from optax_ada.plot._ticks import distinct_labels, set_scale

LINE, MARK = "#0072B2", "#D55E00"
# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
PALETTE = (LINE, MARK, "#009E73", "#CC79A7", "#E69F00", "#000000")
_SPARE_COLOURS = ("#56B4E9", "#882255", "#999933", "#888888")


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
        earlier = (line.get_xdata() for line in ax.lines if line.get_transform() is ax.transData)
        values = np.concatenate([grid, *earlier])
        set_grid_scale(ax.xaxis, np.unique(values[np.isfinite(values)]))
    return ax


def legend_beside(ax: Axes, handles: Sequence[Artist] | None = None) -> None:
    ax.legend(
        handles=handles, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False
    )


def unused_colours(ax: Axes) -> Iterator[str]:
    """Colours for new curves, beginning with those that no line on `ax` has."""
    used = {colors.to_hex(line.get_color()).upper() for line in ax.lines}
    return itertools.cycle(sorted([*PALETTE, *_SPARE_COLOURS], key=used.__contains__))


def set_y_range(ax: Axes, shown: Range) -> None:
    set_scale(ax.yaxis, "log" if shown.log else "linear")
    ax.set_ylim(shown.low, shown.high)


def make_room(ax: Axes, values: np.ndarray) -> None:
    """Before drawing `values`, fits the y axis to them and to whatever it shows already."""
    earlier = ax.dataLim.intervaly
    if np.isfinite(earlier).all():
        low, high = sorted(ax.get_ylim())
        values = np.append(values, np.clip(earlier, low, high))
    if (finite := values[np.isfinite(values)]).size:
        set_y_range(ax, value_range(np.array([finite.min(), finite.max()])))


def set_grid_scale(axis: Axis, grid: np.ndarray) -> None:
    """Gives `axis` the scale that spaces these rising values most evenly."""
    name, transform = _spacing(grid)
    if isinstance(transform, scale.SymmetricalLogTransform):
        set_scale(axis, name, linthresh=transform.linthresh)
    elif name != "linear" or axis.get_scale() != "log" or grid[0] <= 0:
        set_scale(axis, name)
    if name == "logit":
        ticks = grid[:: -(-len(grid) // 6)].astype(float)
        axis.set_ticks(ticks, [f"{1 - float(gap):.15g}" for gap in distinct_labels(1 - ticks, 2)])
        axis.set_ticks([], minor=True)


def _spacing(grid: np.ndarray) -> tuple[str, transforms.Transform]:
    if is_geometric(grid):
        return "log", scale.LogTransform(10)
    # Decays such as b2 are swept geometrically in 1 - b.
    if grid[0] > 0 and 1 - grid[0] > 10 * (1 - grid[-1]) and is_geometric(1 - grid[::-1]):
        return "logit", scale.LogitTransform()
    # A weight decay is often 0, and then geometric.
    if len(grid) > 2 and grid[0] == 0 and 0 < 10 * grid[1] <= grid[-1]:
        symlog = scale.SymmetricalLogTransform(10, 10 ** np.floor(np.log10(grid[1]) + 1e-6), 1)
        if _unevenness(symlog.transform(grid)) < _unevenness(grid):
            return "symlog", symlog
    return "linear", transforms.IdentityTransform()


def is_geometric(grid: np.ndarray) -> bool:
    """Whether rising values are spaced more evenly in their logarithms."""
    is_positive = len(grid) > 2 and 0 < grid[0] < grid[-1]
    return bool(is_positive and _unevenness(np.log(grid)) < _unevenness(grid))


def _unevenness(x: np.ndarray) -> float:
    return abs((x - x[0]) / (x[-1] - x[0]) - np.linspace(0, 1, len(x))).sum()


def cell_edges(grid: np.ndarray) -> np.ndarray:
    """The borders of cells around rising values, on the scale that `set_grid_scale` gives them."""
    transform = _spacing(grid)[1]
    x = np.asarray(transform.transform_non_affine(grid.astype(float)))
    padded = np.pad(x, 1, "reflect", reflect_type="odd")
    edges = (padded[1:] + padded[:-1]) / 2
    if len(x) == 1:
        edges += np.array([-0.5, 0.5]) * (abs(x[0]) or 1)
    return np.asarray(transform.inverted().transform_non_affine(edges))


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
