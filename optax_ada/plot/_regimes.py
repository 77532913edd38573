"""Regimes as colours: in a band along another picture, or over two axes."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colors, patches
from matplotlib.axes import Axes

from optax_ada.plot._scales import cell_edges, is_geometric, label_for, labelled_axes, value_range
from optax_ada.plot._selection import only_axis, pick, rising

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
_REGIME_COLOURS = {
    "drifting": "#56B4E9",
    "settled": "#009E73",
    "periodic": "#F0E442",
    "quasiperiodic": "#CC79A7",
    "chaotic": "#D55E00",
    "diverged": "#000000",
    "undetermined": "#BBBBBB",
}


def regime_map(report: xr.Dataset, variable: str = "regime", *, ax: Axes | None = None) -> Axes:
    """The regimes of a report over two axes, the first across. Or a number, such as `fit`.

    Example:
        >>> from optax_ada import dynamics, plot, sweeps
        >>> system = sweeps.iterated_map(lambda x, a, b: a * x * (1 - x) + b, 0.3)
        >>> grid = {"a": [2.5, 3.2, 3.9], "b": [0.0, 0.01]}
        >>> report = dynamics.diagnose(system, grid, steps=900, transient=300, progress=False)
        >>> plot.regime_map(report).get_ylabel()
        'b'
    """
    values = pick(report, variable)
    values = values.squeeze() if values.ndim > 2 else values
    if values.ndim != 2:
        raise ValueError(f"A map needs two axes; got {values.dims}. Pick others' values with .sel.")
    across, up = map(str, values.dims)
    values = rising(rising(values, across), up)
    x, y = values[across].values, values[up].values
    ax = labelled_axes(ax, across, x, up)
    # Decays are swept geometrically in 1 - b, which a logit scale spaces evenly.
    decay = bool(((y > 0) & (y < 1)).all()) and is_geometric(1 - y[::-1]) and not is_geometric(y)
    ax.set_yscale("logit" if decay else "log" if is_geometric(y) else "linear")
    edges = cell_edges(x), 1 - cell_edges(1 - y[::-1])[::-1] if decay else cell_edges(y)
    if variable == "regime":
        _draw_regimes(ax, *edges, values.values.T)
    else:
        image = np.ma.masked_invalid(values.values.T.astype(float))
        norm = "log" if image.count() and value_range(image.compressed(), None)[2] else "linear"
        mesh = ax.pcolormesh(*edges, image, cmap="cividis", norm=norm, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label=label_for(variable))
    if decay:
        ticks = y[:: -(-len(y) // 6)]
        ax.set_yticks(ticks, [f"{1 - float(f'{1 - tick:.1g}'):g}" for tick in ticks])
        ax.set_yticks([], minor=True)
    elif len(y) <= 8:
        ax.set_yticks(y, [f"{value:.3g}" for value in y])
        ax.set_yticks([], minor=True)
    return ax


def with_bands(ax: Axes, report: xr.Dataset | None) -> Axes:
    if report is not None:
        regime = pick(report, "regime")
        axis = only_axis(regime)
        regime, limits = rising(regime, axis), {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
        edges = cell_edges(regime[axis].values), np.array([0.965, 1])
        _draw_regimes(ax, *edges, regime.values.reshape(1, -1), transform=ax.get_xaxis_transform())
        ax.set(**limits)
    return ax


def _draw_regimes(
    ax: Axes, x: np.ndarray, y: np.ndarray, regimes: np.ndarray, **style: Any
) -> None:
    masks = {name: regimes == name for name in _REGIME_COLOURS}
    codes = np.argmax(list(masks.values()), 0)
    palette = colors.ListedColormap(list(_REGIME_COLOURS.values()))
    ax.pcolormesh(
        x, y, codes, cmap=palette, vmin=-0.5, vmax=palette.N - 0.5, rasterized=True, **style
    )
    keys = [
        patches.Patch(color=colour, label=name)
        for name, colour in _REGIME_COLOURS.items()
        if masks[name].any()
    ]
    ax.legend(
        handles=keys, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False
    )
