"""The paper's four figures, redrawn from `study.reconstructed`. Rates here are in units of 1e-3."""

import jax
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from optax_ada import dynamics, plot, study

_Span = tuple[float, float]

_BLOCKS = [(0, 4), (1.7, 2.5), (1.75, 1.92), (1.92, 1.98)]
_BLOCKS += [(1.98, 2.02), (2.08, 2.36), (2.35, 2.45), (3.37, 3.42)]
_SPECTRA = [(1.75, 1.8), (1.825, 1.9), (1.925, 1.975), (1.99, 2.0), (2.1, 2.15)]
_SPECTRA += [(2.35, 2.41), (2.41, 2.419), (2.42, 2.45), (3.385, 3.395), (3.4, 3.405)]


def draw(figure: Figure) -> None:
    """Runs the paper's sweeps, prints the 10-epoch block structure, and fills `figure`."""
    ten, five = study.paper_sweep(10), study.paper_sweep(5)
    hundred = study.paper_sweep(100, 80_000)
    with jax.enable_x64():
        report = dynamics.diagnose_chain(
            study.reconstructed(),
            {"learning_rate": study.paper_rates()},
            steps=9,
            observable="output_weight",
            tolerance=1e-4,
        )
    print("Block structure at 10 epochs:")
    print(dynamics.blocks(report, min_runs=30).to_string(index=False, float_format="{:.4g}".format))

    figures: dict[str, tuple[xr.Dataset, list[_Span], list[_Span]]] = {
        "Figure 1: 100 epochs": (hundred, [(0, 8), (0, 1.6)], [(0.8, 0.81), (2, 2.01)]),
        "Figure 2: 5 epochs": (five, [(0, 4), (0.8, 1.2), (1.6, 2.2), (3, 4)], []),
        "Figure 3: 10 epochs": (ten, _BLOCKS, []),
        "Figure 4: spectra at 10 epochs": (ten, [], _SPECTRA),
    }
    rows = [len(diagrams + spectra) // 4 for _, diagrams, spectra in figures.values()]
    figure.set_size_inches(17, 3 * sum(rows))
    parts = figure.subfigures(len(rows), squeeze=False, height_ratios=rows)[:, 0]
    for part, height, (title, (runs, diagrams, spectra)) in zip(
        parts, rows, figures.items(), strict=True
    ):
        part.suptitle(title, fontweight="bold")
        panels = [(_diagram, span) for span in diagrams] + [(_spectrum, span) for span in spectra]
        axes = part.subplots(height, len(panels) // height)
        for ax, (panel, span) in zip(axes.flat, panels, strict=True):
            panel(runs["orbit"].sel(learning_rate=slice(span[0] / 1e3, span[1] / 1e3)), span, ax)


def _diagram(orbit: xr.DataArray, span: _Span, ax: Axes) -> None:
    # The map flips the sign at each iterate, so the lower half of the picture mirrors the upper.
    plot.bifurcation(orbit.where(orbit > 0), ax=ax)
    ax.set_ylabel("error map, upper branch")
    ax.ticklabel_format(axis="x", scilimits=(-3, -3))


def _spectrum(orbit: xr.DataArray, span: _Span, ax: Axes) -> None:
    plot.spectrum(dynamics.spectrum(orbit.values.ravel()), ax=ax)
    # The transform puts a comb into every spectrum. Show few enough teeth to see between them.
    ax.set_xlim(max(0, 0.5 - 14 / orbit.sizes["iterate"]), 0.5)
    ax.set_title(f"rates {span[0]:g}e-3 to {span[1]:g}e-3", fontsize="medium")
