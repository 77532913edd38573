"""Trains the paper's digit network over many learning rates, and reports what happens."""

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure, SubFigure

import optax_ada
from optax_ada import _paper_figures, dynamics, plot, study, sweeps

_OPTIMIZERS: dict[str, tuple[str, Any, tuple[float, float]]] = {
    "amsgrad": ("AMSGrad", optax_ada.amsgrad, (1e-5, 1.0)),
    "adadelta": ("AdaDelta", optax_ada.adadelta, (1e-2, 1e3)),
}
_LEAST_STEPS = 64


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse(argv)
    figure = Figure(layout="constrained")
    if options.paper:
        _paper_figures.draw(figure)
    else:
        names = [options.optimizer] if options.optimizer != "both" else list(_OPTIMIZERS)
        figure.set_size_inches(7 * len(names), 8.5)
        for name, column in zip(names, figure.subfigures(1, len(names), False)[0], strict=True):
            _report(name, options, column)
    figure.savefig(options.output, dpi=100)
    print(f"Wrote {options.output}")


def _report(name: str, options: argparse.Namespace, figure: SubFigure) -> None:
    title, optimizer, usual_range = _OPTIMIZERS[name]
    low, high = sorted(options.range or usual_range)
    print(f"{title}: {options.count:,} rates from {low:g} to {high:g}, {options.steps} steps each")
    system, grid = (
        study.training(optimizer),
        {"learning_rate": np.geomspace(low, high, options.count)},
    )
    span = {"steps": options.steps, "transient": options.steps // 2}
    runs = sweeps.sweep(system, grid, **span)
    report = dynamics.diagnose(system, grid, **span)

    table = dynamics.blocks(report, min_runs=max(1, options.count // 100))
    print(table.to_string(index=False, float_format="{:.3g}".format))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The reason repeats it.
        suggestion = dynamics.suggest_learning_rate(runs, "error")
    error = runs["error"].sel(learning_rate=suggestion.best_rate)[-1]
    print(f"Learns best near {suggestion.best_rate:.3g}, to an error of {error:.3g}.")
    print(suggestion, end="\n\n")

    top, middle, bottom = figure.subplots(3, sharex=True)
    figure.suptitle(f"{title} on the digit network")
    plot.loss(runs, "error", suggestion=suggestion, ax=top).label_outer()
    plot.bifurcation(runs, "output_weight", report=report, ax=middle).label_outer()
    plot.lyapunov(report[["lyapunov", "lyapunov_error"]], ax=bottom)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m optax_ada", description=__doc__)
    add = parser.add_argument
    add("--optimizer", choices=[*_OPTIMIZERS, "both"], default="both", help="default: both")
    add(
        "--range",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="of the learning rates (default: 1e-5 1 for amsgrad, 1e-2 1e3 for adadelta)",
    )
    add("--count", type=int, default=1000, help="of the learning rates (default: 1000)")
    add(
        "--steps", type=int, default=600, help="in each run; the last half is judged (default: 600)"
    )
    add("--output", type=Path, default=Path("optax_ada.png"), help="default: optax_ada.png")
    add("--paper", action="store_true", help="draw the paper's four figures instead")
    options = parser.parse_args(argv)
    if options.range and not all(1e-30 < rate < 1e30 for rate in options.range):
        parser.error("--range needs two positive rates, between 1e-30 and 1e30")
    if options.count < 2 or options.steps < _LEAST_STEPS:
        parser.error(f"--count must be at least 2, and --steps at least {_LEAST_STEPS}")
    formats = FigureCanvasBase.get_supported_filetypes()
    if options.output.suffix[1:].lower() not in formats or not options.output.parent.is_dir():
        parser.error("--output must be in an existing folder, and end like .png, .pdf or .svg")
    return options


if __name__ == "__main__":
    main()
