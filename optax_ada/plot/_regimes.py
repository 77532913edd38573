"""Regimes as colours: in a band along another picture, or over two axes."""

import numpy as np
import xarray as xr
from matplotlib import colors, patches
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.transforms import Transform

from optax_ada.plot._scales import (
    cell_edges,
    label_for,
    labelled_axes,
    legend_beside,
    set_grid_scale,
    value_range,
)
from optax_ada.plot._selection import by_column, is_numeric, over_one_axis, pick, rising
from optax_ada.plot._ticks import distinct_labels

# Mostly Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
_REGIME_COLOURS = {
    "drifting": "#56B4E9",
    "settled": "#009E73",
    "periodic": "#F0E442",
    "quasiperiodic": "#CC79A7",
    "oscillating": "#E69F00",
    "noisy": "#0072B2",
    "chaotic": "#D55E00",
    "diverging": "#661100",
    "diverged": "#000000",
    "undetermined": "#BBBBBB",
}
_RANKED = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00"]
BASIN_COLOURS = {f"basin {rank}": colour for rank, colour in enumerate(_RANKED)}
BASIN_COLOURS |= {"smaller basins": "#F0E442", "no attractor": "#DDDDDD"}


def regime_map(report: xr.Dataset, variable: str | None = None, *, ax: Axes | None = None) -> Axes:
    """The regimes of `diagnose`, or the basins of `attractors`, over two axes, the first across.

    `variable` picks a number to draw instead, such as `fit`.

    Example:
        >>> from optax_ada import dynamics, plot, sweeps
        >>> system = sweeps.iterated_map(lambda x, a, b: a * x * (1 - x) + b, 0.3)
        >>> grid = {"a": [2.5, 3.2, 3.9], "b": [0.0, 0.01]}
        >>> report = dynamics.diagnose(system, grid, steps=900, transient=300, progress=False)
        >>> plot.regime_map(report).get_ylabel()
        'b'
    """
    variable = variable or ("attractor" if "attractor" in report else "regime")
    values = pick(report, variable)
    values = values.squeeze() if values.ndim > 2 else values
    if values.ndim != 2:
        raise ValueError(f"A map needs two axes; got {values.dims}. Pick others' values with .sel.")
    values, across = by_column(values, values.dims[0])
    values, up = by_column(values, values.dims[1])
    for name in (across, up):
        values = rising(values, name) if is_numeric(values[name]) else values
    ax = labelled_axes(ax, across, None, up)
    edges = _lay_out(ax, ax.xaxis, values[across]), _lay_out(ax, ax.yaxis, values[up])
    if variable == "regime":
        _draw_names(ax, *edges, values.values.T, _REGIME_COLOURS, ax.transData)
    elif variable == "attractor":
        _draw_names(ax, *edges, basin_names(values.values.T), BASIN_COLOURS, ax.transData)
    else:
        image = np.ma.masked_invalid(values.values.T.astype(float))
        norm = "log" if image.count() and value_range(image.compressed()).log else "linear"
        mesh = ax.pcolormesh(*edges, image, cmap="cividis", norm=norm, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label=label_for(variable))
    return ax


def basin_names(ranks: np.ndarray) -> np.ndarray:
    """The key in `BASIN_COLOURS` for each value of `attractor`."""
    return np.array(list(BASIN_COLOURS))[np.minimum(ranks, len(_RANKED))]


def _lay_out(ax: Axes, axis: Axis, coordinate: xr.DataArray) -> np.ndarray:
    """Gives `axis` a scale and ticks that suit the coordinate. Returns the borders of its cells."""
    values = coordinate.values
    if not is_numeric(coordinate):
        axis.set_ticks(range(len(values)), list(map(str, values)))
        return np.arange(len(values) + 1) - 0.5
    set_grid_scale(axis, values)
    if len(values) <= 8 and axis is ax.yaxis and axis.get_scale() != "logit":
        axis.set_ticks(values, distinct_labels(values))
        axis.set_ticks([], minor=True)
    return cell_edges(values)


def with_bands(ax: Axes, report: xr.Dataset | None) -> Axes:
    if report is not None:
        regime, axis = over_one_axis(pick(report, "regime"))
        limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
        edges = cell_edges(regime[axis].values), np.array([0.965, 1])
        names = regime.values.reshape(1, -1)
        _draw_names(ax, *edges, names, _REGIME_COLOURS, ax.get_xaxis_transform())
        ax.set(**limits)
    return ax


def _draw_names(
    ax: Axes,
    x: np.ndarray,
    y: np.ndarray,
    names: np.ndarray,
    colours: dict[str, str],
    transform: Transform,
) -> None:
    if unknown := set(names.ravel()) - colours.keys():
        raise ValueError(
            f"These are not regimes of dynamics.diagnose: {sorted(map(str, unknown))}."
        )
    masks = {name: names == name for name in colours}
    codes = np.argmax(list(masks.values()), 0)
    palette = colors.ListedColormap(list(colours.values()))
    ax.pcolormesh(
        x,
        y,
        codes,
        cmap=palette,
        vmin=-0.5,
        vmax=palette.N - 0.5,
        rasterized=True,
        transform=transform,
    )
    keys = [
        patches.Patch(color=colour, label=name)
        for name, colour in colours.items()
        if masks[name].any()
    ]
    legend_beside(ax, keys)
