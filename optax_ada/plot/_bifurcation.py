"""Bifurcation diagrams."""

import numpy as np
import xarray as xr
from matplotlib import colors
from matplotlib.axes import Axes

from optax_ada.plot._regimes import with_bands
from optax_ada.plot._scales import group_columns, labelled_axes, make_room, set_y_range, value_range
from optax_ada.plot._selection import over_one_axis, pick

INK = colors.LinearSegmentedColormap.from_list("ink", ["#9DB8D2", "#04121F"])


def bifurcation(
    runs: xr.Dataset | xr.DataArray,
    variable: str | None = None,
    *,
    report: xr.Dataset | None = None,
    ylim: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Every recorded value against the grid's axis, darker where a run's values gather.

    Args:
        runs: A sweep over one axis (seeds are pooled), or one of its variables.
        variable: What to draw. By default the first.
        report: From `dynamics.diagnose`: adds a band of regimes along the top.
        ylim: The values to show. By default all but outliers and diverged runs.
        ax: Where to draw.

    Example:
        >>> import numpy as np
        >>> from optax_ada import plot, study, sweeps
        >>> grid = {"learning_rate": np.linspace(0, 1.25, 200)}
        >>> runs = sweeps.sweep(study.error_map(), grid, steps=300, transient=200, progress=False)
        >>> plot.bifurcation(runs).get_xlabel()
        'learning rate'
    """
    values = pick(runs, variable)
    if isinstance(runs, xr.Dataset) and "diverged_at" in runs and (runs["diverged_at"] < 0).any():
        values = values.where(runs["diverged_at"] < 0)
    values, axis = over_one_axis(values, pooled=("seed", "step", "iterate"))
    grid, points = values[axis].values, values.values.reshape(values.sizes[axis], -1)
    ax = labelled_axes(ax, axis, grid, values.name)
    low, high, log = shown = value_range(points, ylim)
    if ylim is None and ax.has_data():
        make_room(ax, np.array([low, high]))
    else:
        set_y_range(ax, shown)
    rows = max(int(ax.bbox.height), 50)
    y_edges = (np.geomspace if log else np.linspace)(low, high, rows + 1)
    x_edges, column = group_columns(grid, ax.bbox.width)
    with np.errstate(all="ignore"):
        height = np.log(points / low) / np.log(high / low) if log else (points - low) / (high - low)
    if log and ylim is None:
        # A loss of exactly 0 has no log, and belongs at the bottom of the scale.
        height[points == 0] = 0
    shade = shading(height, column, rows)
    ax.pcolormesh(x_edges, y_edges, shade, cmap=INK, vmin=0, vmax=1, rasterized=True)
    return with_bands(ax, report)


def shading(height: np.ndarray, column: np.ndarray, rows: int) -> np.ma.MaskedArray:
    """How dark each cell is, from 0 to 1, and masked where it is empty.

    `height` has a row of points for each run, from 0 at the bottom of the picture to 1 at its top.
    `column` is each run's column.
    """
    # Points outside the picture, and NaN, go to a spare row. A mask would be far slower.
    row = np.where((height >= 0) & (height < 1), height * rows, rows).astype(np.int32)
    cells = (row + (column * (rows + 1))[:, None]).ravel("K")
    counts = (
        np.bincount(cells, minlength=(rows + 1) * (column[-1] + 1)).reshape(-1, rows + 1).T[:-1]
    )
    # Two cells thick, since a line thinner than a pixel can vanish.
    counts[1:] = np.maximum(counts[1:], counts[:-1])
    # Each column has its own scale, or a fixed point would leave chaos too faint to see.
    return np.ma.masked_equal(np.sqrt(counts / np.maximum(counts.max(0), 1)), 0)
