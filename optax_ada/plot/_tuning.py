"""The trials of a search."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from optax_ada.plot._curves import blows_up, mark_top
from optax_ada.plot._scales import (
    LINE,
    MARK,
    labelled_axes,
    legend_beside,
    make_room,
    set_grid_scale,
)
from optax_ada.plot._selection import pick
from optax_ada.sweeps import Tuning

_PANELS_IN_A_ROW = 4


def tuning(
    found: Tuning, *, curves: bool | str = False, ax: Axes | Sequence[Axes] | None = None
) -> np.ndarray:
    """Each trial's score against each hyper-parameter that `sweeps.tune` searched.

    Trials that were stopped early are hollow and grey, since their scores come from fewer steps.
    A star marks the best, and the marks along the top are as in `loss`.

    Args:
        found: What `sweeps.tune` returned.
        curves: Draws each trial's learning curve instead: of the metric, or of a named observable.
        ax: Where to draw: one Axes for each name in `found.searched`, or one for the curves.

    Returns:
        An array of those Axes.

    Example:
        >>> import optax, scipy.stats
        >>> from optax_ada import plot, sweeps
        >>> system = sweeps.training(lambda w: w**2 + 1, 1.0, optax.sgd)
        >>> space = {"learning_rate": scipy.stats.loguniform(1e-3, 10)}
        >>> found = sweeps.tune(system, space, steps=9, trials=32, metric="loss", progress=False)
        >>> plot.tuning(found)[0].get_xlabel()
        'learning rate'
    """
    names, trials = ["step"] if curves else list(found.searched), found.trials
    panels = _panels(len(names)) if ax is None else np.array(ax, object).ravel()
    if len(panels) != len(names):
        raise ValueError(f"ax must hold one Axes for each of {names}; got {len(panels)}.")
    scores, diverged = trials["score"].to_numpy(float), trials["score"].isna().to_numpy()
    finished = (trials["steps"].to_numpy() == found.steps) & ~diverged
    stopped, best = ~finished & ~diverged, found.trial
    if curves:
        records = pick(found.curves, found.metric if curves is True else curves)
        _draw_curves(panels[0], records, finished, best, found.step)
        return panels
    too_high = blows_up(found.curves[found.metric].values)
    too_high[best] = False
    # With keep="best", a trial can have an ordinary score from before it blew up.
    too_high &= abs(scores) > np.nanmax(abs(scores[~too_high]))
    for panel, name in zip(panels, names, strict=True):
        labelled_axes(panel, name, None, found.metric)
        x = _places(panel, trials[name])
        make_room(panel, scores[~too_high])
        hollow = {"color": "#888888", "mfc": "none", "ms": 3.5, "mew": 0.7}
        panel.plot(x[stopped], scores[stopped], "o", label="stopped early", **hollow)
        panel.plot(x[finished], scores[finished], "o", color=LINE, ms=4, label="finished")
        panel.plot(x[best], scores[best], "*", color=MARK, ms=12, label="best")
        mark_top(panel, x[too_high], "^", "blowing up")
        mark_top(panel, x[diverged], "x", "diverged")
    legend_beside(panels[-1])
    return panels


def _draw_curves(
    ax: Axes, records: xr.DataArray, finished: np.ndarray, best: int, best_step: int
) -> None:
    if records.ndim != 2:
        raise ValueError(f"A curve needs one number a step; {records.name!r} has {records.dims}.")
    steps, values = records["step"].values, records.transpose("trial", "step").values
    labelled_axes(ax, "step", None, records.name)
    make_room(ax, values[~blows_up(values)])
    for rows, label, colour, width in (
        (~finished, "stopped early", "#AAAAAA", 0.6),
        (finished, "finished", LINE, 0.8),
        ([best], "best", MARK, 2),
    ):
        for number, curve in enumerate(values[rows]):
            ax.plot(steps, curve, color=colour, lw=width, label="" if number else label)
    ax.plot(best_step, values[best, np.searchsorted(steps, best_step)], "*", color=MARK, ms=12)
    legend_beside(ax)


def _panels(count: int) -> np.ndarray:
    if not count:
        raise ValueError("There is nothing to draw: no hyper-parameter varied in this search.")
    rows = -(-count // _PANELS_IN_A_ROW)
    columns = -(-count // rows)
    figure = plt.figure(figsize=(max(6, 3 * columns + 1.5), 3.2 * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, 1 + i) for i in range(count)], object)


def _places(ax: Axes, column: pd.Series) -> np.ndarray:
    """Where each trial goes along the x axis, which gets a scale and ticks to suit."""
    if column.dtype.kind in "fiu" and column.nunique() > 8 and column.notna().all():
        values = column.to_numpy(float)
        # Later trials gather around the best, so only the first show how the space was sampled.
        first = values[: max(8, len(values) // 4)]
        set_grid_scale(ax.xaxis, np.unique([*first, values.min(), values.max()]))
        return values
    ordered = column.sort_values() if column.dtype.kind in "fiub" else column
    choices = list(dict.fromkeys(map(_choice_label, ordered)))
    long = sum(map(len, choices)) > 24
    ax.set_xticks(
        range(len(choices)), choices, rotation=30 * long, ha="right" if long else "center"
    )
    ax.set_xlim(-0.5, len(choices) - 0.5)
    # Spread the trials of one choice, or they would hide each other.
    spread = np.random.default_rng(0).uniform(-0.2, 0.2, len(column))
    return np.array([choices.index(_choice_label(value)) for value in column]) + spread


def _choice_label(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
