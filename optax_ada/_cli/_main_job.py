"""The main job: each optimizer's route to chaos on one neuron, and its rates on the digits."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import optax
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import optax_ada
from optax_ada import dynamics, plot, study


class Optimizer(NamedTuple):
    title: str
    make: Callable[..., optax.GradientTransformation]
    usual_rates: tuple[float, float]


OPTIMIZERS = {
    "amsgrad": Optimizer("AMSGrad", optax_ada.amsgrad, (1e-5, 1.0)),
    "adadelta": Optimizer("AdaDelta", optax_ada.adadelta, (1e-2, 1e3)),
}


def draw(
    figure: Figure, optimizer: str, rates: Sequence[float] | None, count: int, steps: int
) -> None:
    """Runs the sweeps, prints their tables, and fills `figure` with a column for each optimizer."""
    names = list(OPTIMIZERS) if optimizer == "both" else [optimizer]
    figure.set_size_inches(7.5 * len(names), 9)
    columns = figure.subplots(3, len(names), squeeze=False, height_ratios=[2.2, 1, 1]).T
    for name, (top, _, _) in zip(names, columns, strict=True):
        _cascade(name, count, top)
    for name, (_, middle, bottom) in zip(names, columns, strict=True):
        chosen = OPTIMIZERS[name]
        low, high = sorted(rates or chosen.usual_rates)
        _digit_network(chosen, np.geomspace(low, high, count), steps, middle, bottom)


def _cascade(name: str, count: int, ax: Axes) -> None:
    title = f"{OPTIMIZERS[name].title} on one neuron"
    found = study.cascade(name, count)
    _print_table(title, found, max(1, count // 200))
    print()
    plot.bifurcation(found, "weight", report=found, ax=ax)
    ax.set_title(f"{title}: period doubling to chaos")


def _digit_network(
    optimizer: Optimizer, rates: np.ndarray, steps: int, top: Axes, bottom: Axes
) -> None:
    title = f"{optimizer.title} on the digit network"
    system, grid = study.training(optimizer.make), {"learning_rate": rates}
    runs = dynamics.diagnose(
        system, grid, steps=steps, transient=steps // 2, record=["error", "output_weight"]
    )
    _print_table(title, runs, max(1, len(rates) // 100))
    suggestion = _suggest(runs)
    top.sharex(bottom)
    plot.loss(runs, "error", suggestion=suggestion, ax=top).set(title=title, xlabel="")
    top.tick_params(labelbottom=False)
    plot.bifurcation(runs, "output_weight", report=runs, ax=bottom)


def _print_table(title: str, report: xr.Dataset, min_runs: int) -> None:
    rates, steps = report["learning_rate"].values, report.attrs["steps"]
    print(f"{title}: {len(rates):,} rates from {rates[0]:g} to {rates[-1]:g}, {steps:,} steps each")
    table = dynamics.blocks(report, min_runs=min_runs)
    print(table.to_string(index=False, float_format="{:.3g}".format))


def _suggest(runs: xr.Dataset) -> dynamics.Suggestion | None:
    """Prints the suggested rate, or why there is none."""
    try:
        # The printed reason repeats the warning about an end of the grid.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            suggestion = dynamics.suggest_learning_rate(runs, "error", maximize=False)
    except ValueError as reason:
        print(reason, end="\n\n")
        return None
    error = runs["error"].sel(learning_rate=suggestion.best_rate)[-1]
    print(f"Learns best near {suggestion.best_rate:.3g}, to an error of {error:.3g}.")
    print(suggestion, end="\n\n")
    return suggestion
