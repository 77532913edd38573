"""One number for each run, against the grid's axis."""

from typing import SupportsFloat

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from optax_ada.plot._regimes import with_bands
from optax_ada.plot._scales import MARK, label_for, labelled_axes, make_room, unused_colours
from optax_ada.plot._selection import axis_of_choices, over_one_axis, pick, run_label

# A run is blowing up if it ends this many times above where a typical run was first recorded.
_BLOW_UP = 1e3


def loss(
    runs: xr.Dataset,
    variable: str = "loss",
    *,
    suggestion: SupportsFloat | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The last recorded value against the grid's axis: the median of the seeds, and their range.

    Along the top, a cross marks a run that diverged. A triangle marks one that is blowing up, and
    is left out of the y range: it doubled in its second half, to 1,000 times a typical start.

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
    values = values if "step" in values.dims else values.expand_dims("step")
    values = values.isel(step=[0, (values.sizes["step"] - 1) // 2, -1])
    choices = axis_of_choices(values, pooled=("seed", "step"))
    values, axis = over_one_axis(values, pooled=("seed", "step", *choices))
    grid, curves = values[axis].values, values.transpose(..., "step").values.astype(float)
    last = curves[..., -1]
    ax = labelled_axes(ax, axis, grid, f"final {variable}")
    too_high = blows_up(np.where(np.isfinite(last)[..., None], curves, np.nan))
    make_room(ax, last[~too_high])
    positions = np.ndindex(*(values.sizes[dim] for dim in choices))
    for position, colour in zip(positions, unused_colours(ax), strict=False):
        index = dict(zip(choices, position, strict=True))
        ends = values.isel({"step": -1, **index}).values.reshape(len(grid), -1)
        seeds = np.sort(np.where(np.isfinite(ends), ends, np.inf), axis=1)
        label = run_label(values, index) or label_for(variable)
        # A point between two runs that diverged has no line to show it.
        ax.plot(grid, np.median(seeds, 1), ".-", ms=3, color=colour, label=label)
        ax.fill_between(grid, seeds[:, 0], seeds[:, -1], color=colour, alpha=0.2, lw=0)
    mark_top(ax, grid[too_high.reshape(len(grid), -1).any(1)], "^", "blowing up")
    mark_top(ax, grid[~np.isfinite(last).reshape(len(grid), -1).all(1)], "x", "diverged")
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
    errors = over_one_axis(report.get("lyapunov_error", 0 * values))[0].values.ravel()
    shown = np.concatenate([[0], exponent - 2 * errors, exponent, exponent + 2 * errors])
    if (exponent > 0).any():
        # At a superstable point the exponent falls without bound.
        usual = np.quantile(exponent[np.isfinite(exponent)], [0.05, 1])
        shown = shown.clip(-2 * abs(usual).max())
    make_room(ax, shown)
    colour = next(unused_colours(ax))
    ax.axhline(0, color="black", linewidth=0.6)
    ax.plot(grid, exponent, color=colour, linewidth=1)
    ax.fill_between(grid, exponent - 2 * errors, exponent + 2 * errors, fc=colour, alpha=0.25)
    return with_bands(ax, report if "regime" in report else None)


def blows_up(curves: np.ndarray) -> np.ndarray:
    """Which curves are on their way to infinity, and would flatten all the others.

    The steps are along the last axis, and a curve that ended early has NaN from there on.
    """
    ends = np.maximum(np.isfinite(curves).sum(-1) - 1, 0)
    places = np.stack([0 * ends, ends // 2, ends], -1)
    first, middle, last = np.moveaxis(abs(np.take_along_axis(curves, places, -1)), -1, 0)
    sizes = first[np.isfinite(first) & (first > 0)]
    ceiling = _BLOW_UP * np.quantile(sizes, 0.5, method="lower") if sizes.size else np.inf
    # A curve that has levelled off, or has a single record, counts only at a far greater height.
    is_high = ((last > ceiling) & (last / 2 > middle)) | (last > ceiling * _BLOW_UP**2)
    return is_high & (last > last[~is_high & np.isfinite(last)].max(initial=0))


def mark_top(ax: Axes, places: np.ndarray, marker: str, label: str) -> None:
    """Puts a marker along the top at each of `places`."""
    if len(places):
        top = np.full(len(places), 0.98)
        label = "" if label in ax.get_legend_handles_labels()[1] else label
        ax.plot(places, top, "k" + marker, ms=4, transform=ax.get_xaxis_transform(), label=label)
