"""Power spectra."""

import numpy as np
import xarray as xr
from matplotlib import colors
from matplotlib.axes import Axes

from optax_ada.plot._scales import PALETTE, group_columns, labelled_axes, make_room, unused_colours
from optax_ada.plot._selection import over_one_axis, pick, run_label

_SPECTRUM_DECADES = 10


def spectrum(found: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Power against frequency for one or a few runs of `dynamics.spectrum`, with lines marked.

    Example:
        >>> from optax_ada import dynamics, plot
        >>> plot.spectrum(dynamics.spectrum([0.0, 1.0, 0.0, -1.0] * 16)).get_yscale()
        'log'
    """
    power = pick(found, "power")
    dims = [dim for dim in power.dims if dim != "frequency"]
    count = power.size // power.sizes["frequency"]
    if count > len(PALETTE):
        raise ValueError(f"{count} spectra are too many: pick some with .sel, or use spectrogram.")
    ax = labelled_axes(ax, _frequency_label(found), None, "power")
    floor = _power_floor(power.values)
    make_room(ax, floor * np.array([1, 10**_SPECTRUM_DECADES]))
    positions = np.ndindex(*(power.sizes[dim] for dim in dims))
    for position, colour in zip(positions, unused_colours(ax), strict=False):
        index = dict(zip(dims, position, strict=True))
        one, label = found.isel(index), run_label(found, index)
        ax.plot(
            one["frequency"], np.maximum(one["power"], floor), color=colour, lw=0.9, label=label
        )
        ax.plot(one["harmonic_frequency"], one["harmonic_power"], "o", color=colour, ms=3)
    if dims:
        ax.legend(fontsize="small")
    return ax


def spectrogram(found: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The power of `dynamics.spectrum` as colour, over the grid's axis and frequency.

    Example:
        >>> from optax_ada import dynamics, plot, study, sweeps
        >>> grid = {"learning_rate": [0.2, 0.7, 1.2]}
        >>> runs = sweeps.sweep(study.error_map(), grid, steps=300, transient=100, progress=False)
        >>> plot.spectrogram(dynamics.spectrum(runs["x"])).get_ylabel()
        'frequency (cycles per step)'
    """
    power, axis = over_one_axis(pick(found, "power"), pooled=("frequency",))
    power = power.transpose("frequency", axis, ...)
    grid, image = power[axis].values, power.values.reshape(power.shape[:2])
    ax = labelled_axes(ax, axis, grid, _frequency_label(found))
    x_edges, column = group_columns(grid, ax.bbox.width * 0.7)
    y_edges, row = group_columns(power["frequency"].values, ax.bbox.height / 2)
    # The maximum keeps a line that is thinner than a pixel.
    for along, cell in enumerate((row, column)):
        image = np.fmax.reduceat(image, np.searchsorted(cell, np.arange(cell[-1] + 1)), along)
    floor = _power_floor(image)
    norm = colors.LogNorm(floor, floor * 10**_SPECTRUM_DECADES)
    mesh = ax.pcolormesh(x_edges, y_edges, np.maximum(image, floor), norm=norm, rasterized=True)
    mesh.set_cmap("cividis")
    ax.figure.colorbar(mesh, ax=ax, label="power")
    return ax


def _frequency_label(found: xr.Dataset) -> str:
    return f"frequency (cycles per {'step' if found.attrs['along'] == 'step' else 'sample'})"


def _power_floor(power: np.ndarray) -> float:
    return float(np.max(power, where=np.isfinite(power), initial=0) or 1) / 10**_SPECTRUM_DECADES
