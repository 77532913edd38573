"""The command line's flags."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase

from optax_ada._cli._main_job import OPTIMIZERS

_DESCRIPTION = (
    "Sweeps the learning rate of AMSGrad and AdaDelta on one neuron, where they double their way "
    "to chaos, and on the paper's digit network. Prints the regimes, and draws them."
)
_LEAST_STEPS = 64


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m optax_ada", description=_DESCRIPTION)
    add = parser.add_argument
    add("--optimizer", choices=[*OPTIMIZERS, "both"], default="both", help="default: both")
    add(
        "--range",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="of the digit network's rates (default: 1e-5 1 for amsgrad, 1e-2 1e3 for adadelta)",
    )
    add("--count", type=int, default=1000, help="of the rates in each sweep (default: 1000)")
    add(
        "--steps",
        type=int,
        default=600,
        help="in each run of the digit network; the last half is judged (default: 600)",
    )
    add("--output", type=Path, default=Path("optax_ada.png"), help="default: optax_ada.png")
    add("--paper", action="store_true", help="draw the paper's four figures instead")
    options = parser.parse_args(argv)
    if options.range and not all(1e-30 < rate < 1e30 for rate in options.range):
        parser.error("--range needs two positive rates, between 1e-30 and 1e30")
    if options.range and options.range[0] == options.range[1]:
        parser.error("--range needs two different rates")
    if options.count < 2 or options.steps < _LEAST_STEPS:
        parser.error(f"--count must be at least 2, and --steps at least {_LEAST_STEPS}")
    formats = FigureCanvasBase.get_supported_filetypes()
    if options.output.suffix[1:].lower() not in formats or not options.output.parent.is_dir():
        parser.error("--output must be in an existing folder, and end like .png, .pdf or .svg")
    return options
