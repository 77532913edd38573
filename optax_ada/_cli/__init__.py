"""The command line: reads the flags, runs one job, and saves its picture."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from optax_ada._cli import _arguments, _main_job, _paper_figures


def main(argv: Sequence[str] | None = None) -> None:
    options = _arguments.parse(argv)
    figure = Figure(layout="constrained")
    if options.paper:
        _paper_figures.draw(figure)
    else:
        _main_job.draw(figure, options.optimizer, options.range, options.count, options.steps)
    figure.savefig(options.output, dpi=100)
    print(f"Wrote {options.output}")
