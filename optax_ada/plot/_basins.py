"""The basins' shares."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from optax_ada.plot._regimes import BASIN_COLOURS, basin_names
from optax_ada.plot._scales import cell_edges, labelled_axes, legend_beside
from optax_ada.plot._selection import over_one_axis, pick


def basins(found: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The share of the starts in each basin, stacked from the largest up, against the other axis.

    Args:
        found: From `dynamics.attractors`, with one axis beside those of the starts.
        ax: Where to draw.

    Example:
        >>> from optax_ada import dynamics, plot, sweeps
        >>> wells = sweeps.iterated_map(lambda x, rate: x + rate * (x - x**3), lambda start: start)
        >>> grid = {"rate": [0.2, 0.6, 1.1], "start": [-0.5, 0.5, 2.0]}
        >>> found = dynamics.attractors(
        ...     wells, grid, over="start", steps=300, transient=200, progress=False
        ... )
        >>> plot.basins(found).get_xlabel()
        'rate'
    """
    share, axis = over_one_axis(pick(found, "share"), pooled=("rank",))
    grid = share[axis].values
    ax = labelled_axes(ax, axis, grid, "share of the starts")
    tops = np.c_[share.values.reshape(len(grid), -1).cumsum(1), np.ones(len(grid))]
    names, bottom = basin_names(np.r_[: share.sizes["rank"], -1]), np.zeros(len(grid))
    # The last rank of each name is the top of that name's layer.
    for name, top in dict(zip(names, tops.T, strict=True)).items():
        if not np.allclose(top, bottom):
            colour = BASIN_COLOURS[name]
            ax.stairs(top, cell_edges(grid), baseline=bottom, fill=True, color=colour, label=name)
        bottom = top
    ax.set(xlim=cell_edges(grid)[[0, -1]], ylim=(0, 1))
    legend_beside(ax)
    return ax
