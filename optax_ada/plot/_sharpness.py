"""The edge of stability."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from optax_ada.plot._scales import PALETTE, labelled_axes, legend_beside, make_room, unused_colours
from optax_ada.plot._selection import over_one_axis, run_label

_NAMES = ("preconditioned_sharpness", "stability_threshold")


def sharpness(runs: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The preconditioned sharpness of each run against the step, with its threshold dashed.

    At the edge of stability, a curve rises to its threshold and stays near it. For more than six
    settings along one axis, the last record is drawn against that axis instead. Runs in
    minibatches have no threshold. If the optimizer has none, the plain sharpness is drawn.

    Args:
        runs: A sweep of a system from `dynamics.with_sharpness`. Seeds share a colour.
        ax: Where to draw.

    Example:
        >>> import jax.numpy as jnp, optax
        >>> from optax_ada import dynamics, plot, sweeps
        >>> system = sweeps.training(lambda w: (jnp.prod(w) - 2) ** 2, jnp.ones(2), optax.sgd)
        >>> system, grid = dynamics.with_sharpness(system), {"learning_rate": [0.1, 0.2]}
        >>> plot.sharpness(sweeps.sweep(system, grid, steps=20, progress=False)).get_xlabel()
        'step'
    """
    if not set(_NAMES) <= runs.keys():
        raise ValueError("These runs have no sharpness: sweep dynamics.with_sharpness(system).")
    name = _NAMES[0] if np.isfinite(runs[_NAMES[0]]).any() else "sharpness"
    both = xr.concat([runs[name], runs[_NAMES[1]]], "curve")
    dims = [dim for dim in both.dims if dim not in ("curve", "seed", "step")]
    across = "step"
    if "step" not in both.dims or np.prod([both.sizes[dim] for dim in dims]) > len(PALETTE):
        last = both.isel(step=-1, missing_dims="ignore")
        (both, across), dims = over_one_axis(last, pooled=("curve", "seed")), []
    grid = both[across].values
    ax = labelled_axes(ax, across, grid, name)
    make_room(ax, _within_reach(both.transpose("curve", ...).values))
    positions = np.ndindex(*(both.sizes[dim] for dim in dims))
    for colour, position in zip(unused_colours(ax), positions, strict=False):
        index = dict(zip(dims, position, strict=True))
        curves = both.isel(index).transpose("curve", across, ...).values.reshape(2, len(grid), -1)
        lines = ax.plot(grid, curves[0], color=colour, lw=1.2)
        lines[0].set_label(run_label(both, index) or name.replace("_", " "))
        ax.plot(grid, curves[1], color=colour, lw=1, linestyle="--")
    if np.isfinite(runs[_NAMES[1]]).any():
        ax.plot([], [], color="grey", lw=1, linestyle="--", label="threshold")
    elif name != "sharpness":
        ax.plot([], [], linestyle="", label="no threshold with minibatches")
    legend_beside(ax)
    return ax


def _within_reach(curves: np.ndarray) -> np.ndarray:
    """The values to show: a run that blows up would flatten the others."""
    values, thresholds = curves
    return np.append(values[~(abs(values) > 100 * thresholds)], thresholds)
