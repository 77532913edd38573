"""What the pictures show, and where."""

import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

from optax_ada import dynamics, plot, sweeps
from tests.sweeps.support import logistic, quiet_sweep

SPAN = {"steps": 900, "transient": 600, "progress": False}


def darkness(ax, x, y):
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3]
    column, row = ax.transData.transform((x, y)).astype(int)
    return 1 - pixels[row - 2 : row + 3, column - 1 : column + 2].mean(2).min() / 255


@pytest.mark.parametrize("space", [np.linspace, np.geomspace])
@pytest.mark.parametrize("size", [(8, 4.5), (3, 2)])
def test_a_bifurcation_diagram_has_ink_on_the_attractor_only(space, size):
    runs = sweeps.sweep(logistic(), {"r": space(4.2, 2.5, 700)}, **SPAN)
    _, ax = plt.subplots(figsize=size)
    assert plot.bifurcation(runs, ax=ax) is ax
    assert ax.get_xscale() == ("log" if space is np.geomspace else "linear")
    for rate in np.linspace(2.55, 2.95, 9):
        assert darkness(ax, rate, 1 - 1 / rate) > 0.6
    assert darkness(ax, 3.2, 0.7995) > 0.6
    assert darkness(ax, 3.2, 0.65) == 0


def test_every_picture_is_labelled():
    system, grid = logistic(), {"r": np.linspace(2.5, 4.1, 50)}
    runs, report = sweeps.sweep(system, grid, **SPAN), dynamics.diagnose(system, grid, **SPAN)
    found = dynamics.spectrum(runs["x"])
    pictures = [
        plot.bifurcation(runs["x"], report=report),
        plot.lyapunov(report),
        plot.spectrogram(found),
        plot.spectrum(found.isel(r=[20, 40])),
        plot.loss(runs, "x"),
    ]
    for ax in pictures:
        ax.figure.canvas.draw()
        assert ax.get_xlabel() and ax.get_ylabel()
    names = {text.get_text() for text in pictures[0].get_legend().get_texts()}
    assert names == set(report["regime"].values)


def test_loss_marks_the_suggestion_and_ignores_blow_ups():
    system = sweeps.training(lambda w: w * w + 1, 3.0, optax.sgd)
    runs = quiet_sweep(system, {"learning_rate": np.geomspace(1e-4, 9, 60)}, steps=40)
    suggestion = dynamics.suggest_learning_rate(runs)
    ax = plot.loss(runs, suggestion=suggestion)
    assert ax.lines[-1].get_xdata()[0] == suggestion.rate
    assert ax.get_ylim()[1] < 200


def test_a_regime_map_puts_each_run_in_its_cell():
    system = sweeps.iterated_map(lambda x, r, b2: r * b2 * x * (1 - x), 0.3)
    report = dynamics.diagnose(system, {"r": [9.0, 2.5, 3.3], "b2": [0.9, 0.99, 0.999]}, **SPAN)
    ax = plot.regime_map(report)
    assert ax.get_yscale() == "logit"
    assert darkness(ax, 9.0, 0.99) == 1
    assert darkness(ax, 3.3, 0.999) < darkness(ax, 2.5, 0.999) < 1
    assert plot.regime_map(report, "lyapunov").figure.axes[1].get_ylabel() == "lyapunov"
    with pytest.raises(ValueError, match=r"one axis.*\.sel"):
        plot.lyapunov(report)
