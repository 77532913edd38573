"""One number for each run, against the grid's axis."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from optax_ada.plot._regimes import with_bands
from optax_ada.plot._scales import LINE, MARK, label_for, labelled_axes, value_range
from optax_ada.plot._selection import only_axis, pick, rising


def loss(
    runs: xr.Dataset, variable: str = "loss", *, suggestion: Any = None, ax: Axes | None = None
) -> Axes:
    """The last recorded value against the grid's axis: the median of the seeds, and their range.

    Args:
        runs: A sweep over one axis, and optionally `seed`.
        variable: What to draw.
        suggestion: A rate to mark, such as `dynamics.suggest_learning_rate` returns.
        ax: Where to draw.

    Example:
        >>> import optax
        >>> from optax_ada import plot, sweeps
        >>> system = sweeps.training(lambda w: w**2, 1.0, optax.sgd)
        >>> grid = {"learning_rate": [0.001, 0.01, 0.1]}
        >>> runs = sweeps.sweep(system, grid, steps=9, progress=False)
        >>> plot.loss(runs, suggestion=0.1).get_xscale()
        'log'
    """
    values = pick(runs, variable)
    axis = only_axis(values, pooled=("seed", "step"))
    final = rising(values.isel(step=-1) if "step" in values.dims else values, axis)
    grid, seeds = (
        final[axis].values,
        final.transpose(axis, ...).values.reshape(final.sizes[axis], -1),
    )
    ax = labelled_axes(ax, axis, grid, f"final {variable}")
    seeds = np.sort(np.where(np.isfinite(seeds), seeds, np.inf), axis=1)
    middle = np.median(seeds, 1)
    (line,) = ax.plot(grid, middle, color=LINE if not ax.lines else None, label=label_for(variable))
    ax.fill_between(grid, seeds[:, 0], seeds[:, -1], color=line.get_color(), alpha=0.2, linewidth=0)
    if np.isfinite(middle).any():
        # A run on its way to infinity would flatten all the others.
        ceiling = 10 * abs(middle[np.isfinite(middle)][0])
        shown = seeds[seeds <= max(ceiling, seeds.min())]
        low, high, log = value_range(np.array([shown.min(), shown.max()]), None)
        ax.set(yscale="log" if log else "linear", ylim=(low, high))
    failed = np.isinf(seeds).any(1)
    if failed.any():
        top = np.full(failed.sum(), 0.98)
        ax.plot(grid[failed], top, "kx", ms=4, transform=ax.get_xaxis_transform(), label="diverged")
    if suggestion is not None:
        rate = float(suggestion)
        ax.axvline(rate, color=MARK, linestyle="--", label=f"suggested: {rate:.3g}")
    ax.legend(fontsize="small")
    return ax


def lyapunov(report: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The exponent against the grid's axis, within two standard errors, under a band of regimes.

    Example:
        >>> from optax_ada import dynamics, plot, study
        >>> grid = {"learning_rate": [0.2, 0.7, 1.2]}
        >>> system = study.error_map()
        >>> report = dynamics.diagnose(system, grid, steps=900, transient=99, progress=False)
        >>> plot.lyapunov(report).get_ylabel()
        'Lyapunov exponent per step'
    """
    axis = only_axis(pick(report, "lyapunov"))
    report = rising(report, axis)
    grid, exponent = report[axis].values, report["lyapunov"].values.ravel()
    ax = labelled_axes(ax, axis, grid, "Lyapunov exponent per step")
    ax.axhline(0, color="black", linewidth=0.6)
    ax.plot(grid, exponent, color=LINE, linewidth=1)
    if "lyapunov_error" in report:
        margin = 2 * report["lyapunov_error"].values.ravel()
        ax.fill_between(grid, exponent - margin, exponent + margin, color=LINE, alpha=0.25, lw=0)
    if (exponent > 0).any():
        # At a superstable point the exponent falls without bound.
        ax.set_ylim(
            bottom=max(ax.get_ylim()[0], -2 * np.nanmax(abs(np.nanquantile(exponent, [0.05, 1]))))
        )
    return with_bands(ax, report if "regime" in report else None)
