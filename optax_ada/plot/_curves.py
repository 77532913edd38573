"""One number for each run, against the grid's axis."""

from typing import SupportsFloat

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from optax_ada.plot._regimes import with_bands
from optax_ada.plot._scales import LINE, MARK, label_for, labelled_axes, set_y_range, value_range
from optax_ada.plot._selection import axis_of_choices, over_one_axis, pick, run_label


def loss(
    runs: xr.Dataset,
    variable: str = "loss",
    *,
    suggestion: SupportsFloat | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The last recorded value against the grid's axis: the median of the seeds, and their range.

    Args:
        runs: A sweep over one axis, and optionally `seed`. A second axis of choices, such as
            `convention` or a table, gets a curve for each.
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
    final = values.isel(step=-1) if "step" in values.dims else values
    choices = axis_of_choices(final, pooled=("seed",))
    final, axis = over_one_axis(final, pooled=("seed", *choices))
    grid = final[axis].values
    ax = labelled_axes(ax, axis, grid, f"final {variable}")
    shown, failed = [], np.zeros(len(grid), bool)
    for position in np.ndindex(*(final.sizes[dim] for dim in choices)):
        index = dict(zip(choices, position, strict=True))
        ends = final.isel(index).values.reshape(len(grid), -1)
        seeds = np.sort(np.where(np.isfinite(ends), ends, np.inf), axis=1)
        middle, label = np.median(seeds, 1), run_label(final, index) or label_for(variable)
        (line,) = ax.plot(grid, middle, color=None if ax.lines or choices else LINE, label=label)
        ax.fill_between(grid, seeds[:, 0], seeds[:, -1], color=line.get_color(), alpha=0.2, lw=0)
        failed |= np.isinf(seeds).any(1)
        if np.isfinite(middle).any():
            # A run on its way to infinity would flatten all the others.
            ceiling = 10 * abs(middle[np.isfinite(middle)][0])
            shown += [seeds.min(), seeds[seeds <= max(ceiling, seeds.min())].max()]
    if shown:
        set_y_range(ax, value_range(np.array([min(shown), max(shown)])))
    mark_diverged(ax, grid[failed])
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
    values, axis = over_one_axis(pick(report, "lyapunov"))
    grid, exponent = values[axis].values, values.values.ravel()
    ax = labelled_axes(ax, axis, grid, "Lyapunov exponent per step")
    ax.axhline(0, color="black", linewidth=0.6)
    ax.plot(grid, exponent, color=LINE, linewidth=1)
    if "lyapunov_error" in report:
        margin = 2 * over_one_axis(report["lyapunov_error"])[0].values.ravel()
        ax.fill_between(grid, exponent - margin, exponent + margin, color=LINE, alpha=0.25, lw=0)
    if (exponent > 0).any():
        # At a superstable point the exponent falls without bound.
        ax.set_ylim(
            bottom=max(ax.get_ylim()[0], -2 * np.nanmax(abs(np.nanquantile(exponent, [0.05, 1]))))
        )
    return with_bands(ax, report if "regime" in report else None)


def mark_diverged(ax: Axes, places: np.ndarray) -> None:
    """Puts a cross along the top at each of `places`."""
    if len(places):
        top = np.full(len(places), 0.98)
        ax.plot(places, top, "kx", ms=4, transform=ax.get_xaxis_transform(), label="diverged")
