"""Pictures that sweep again when the view changes."""

import io
import pickle
import re

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from matplotlib.backend_bases import LocationEvent, MouseButton, MouseEvent, NavigationToolbar2

import optax_ada
from optax_ada import plot, sweeps
from tests.pictures import colour, darkness
from tests.sweeps.support import counted_compiles, logistic

LOGISTIC = logistic()
SPAN = {"steps": 500, "transient": 400}


def small_axes():
    return plt.subplots(figsize=(4, 3), layout="constrained")[1]


def note(ax):
    ax.figure.canvas.draw()
    return ax.texts[0].get_text().replace("\n", " ")


def mouse(ax, name, x, y):
    held = {MouseButton.LEFT} if name == "motion_notify_event" else None
    event = MouseEvent(name, ax.figure.canvas, x, y, MouseButton.LEFT, buttons=held)
    ax.figure.canvas.callbacks.process(name, event)


def test_a_zoom_shows_detail_finer_than_the_first_pixels_and_compiles_nothing():
    ax = plot.explore(LOGISTIC, {"r": (4, 2.5)}, **SPAN, ax=small_axes())
    assert darkness(ax, 3.2, 0.7995) > 0.6 and darkness(ax, 3.2, 0.65) == 0
    with counted_compiles() as compiles:
        ax.set(xlim=(2.7, 2.701), ylim=(0.6295, 0.6299))
        for r in (2.7001, 2.7005, 2.7009):
            assert darkness(ax, r, 1 - 1 / r) > 0.6
            assert darkness(ax, r, 1 - 1 / r + 4e-5) == 0
    assert not compiles and not note(ax)
    toolbar = Toolbar(ax.figure.canvas)
    mouse(ax, "motion_notify_event", *ax.transData.transform((2.7005, 1 - 1 / 2.7005)))
    assert re.fullmatch(r"\(x, y\) = \(2\.700\d+, 0\.629\d+\)", toolbar.message)


def test_the_toolbar_sweeps_once_for_each_gesture(monkeypatch):
    ax = plot.explore(LOGISTIC, {"r": (2.5, 2.7)}, **SPAN, ax=small_axes())
    toolbar, swept = NavigationToolbar2(ax.figure.canvas), []

    def recorded(system, grid, **options):
        swept.append(grid["r"])
        return sweeps.sweep(system, grid, **options)

    monkeypatch.setattr("optax_ada.plot._view.sweep", recorded)
    ax.figure.canvas.draw()
    toolbar.pan()
    mouse(ax, "button_press_event", 300, 150)
    for x in (280, 250, 200):
        mouse(ax, "motion_notify_event", x, 150)
        ax.figure.canvas.draw()
    assert not swept
    mouse(ax, "button_release_event", 200, 150)
    assert len(swept) == 1 and ax.get_xlim()[1] > 2.75
    np.testing.assert_allclose(swept[0][[0, -1]], ax.get_xlim(), atol=1e-3)
    assert len(swept[0]) == pytest.approx(ax.bbox.width, rel=0.1)


class Toolbar(NavigationToolbar2):
    message = ""

    def set_message(self, message):
        self.message = message


def with_toolbar():
    ax = small_axes()
    return ax, Toolbar(ax.figure.canvas)


def is_current(ax):
    return np.allclose(ax.images[0].get_extent()[:2], ax.get_xlim())


@pytest.mark.parametrize("then", ["leave", "home", "save"])
def test_a_drag_whose_release_is_lost_stops_nothing(then):
    ax, toolbar = with_toolbar()
    plot.explore(LOGISTIC, {"r": (2.5, 4)}, **SPAN, ax=ax)
    ax.set_xlim(3, 3.2)
    toolbar.pan()
    mouse(ax, "button_press_event", 300, 150)
    mouse(ax, "motion_notify_event", 100, 150)
    assert not is_current(ax)
    if then == "leave":
        leave = LocationEvent("figure_leave_event", ax.figure.canvas, 0, 150)
        ax.figure.canvas.callbacks.process(leave.name, leave)
        panned = ax.get_xlim()
        mouse(ax, "motion_notify_event", 200, 150)
        assert ax.get_xlim() == panned
    elif then == "home":
        toolbar.home()
    else:
        ax.figure.savefig(io.BytesIO())
    assert is_current(ax)


def test_home_is_the_opening_view_of_every_axes():
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(6, 2))
    toolbar = Toolbar(figure.canvas)
    plot.explore(LOGISTIC, {"r": (2.5, 4)}, **SPAN, ax=left).set_xlim(3, 3.1)
    plot.explore(LOGISTIC, {"r": (2, 3)}, **SPAN, ax=middle).set_xlim(2.1, 2.2)
    right.set_xlim(7, 8)
    figure.canvas.draw()
    assert [ax.get_xlim() for ax in figure.axes] == [(3, 3.1), (2.1, 2.2), (7, 8)]
    toolbar.home()
    assert [ax.get_xlim() for ax in figure.axes] == [(2.5, 4), (2, 3), (7, 8)]


def test_it_says_that_it_computes_and_survives_an_interrupt(monkeypatch):
    ax, toolbar = with_toolbar()
    plot.explore(LOGISTIC, {"r": (2.5, 4)}, **SPAN, ax=ax)
    messages = []

    def interrupted(*args, **options):
        messages.append(toolbar.message)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("optax_ada.plot._view.sweep", interrupted)
        ax.set_xlim(2.6, 3)
        assert "Interrupted" in note(ax) and darkness(ax, 2.8, 1 - 1 / 2.8) > 0.6
        assert (messages, toolbar.message) == (["Computing..."], "")
        with pytest.raises(KeyboardInterrupt):
            ax.figure.savefig(io.BytesIO())
    mouse(ax, "button_press_event", 300, 150)
    mouse(ax, "button_release_event", 300, 150)
    assert is_current(ax) and not note(ax)


def test_a_maps_cursor_colours_and_pickle():
    ax, toolbar = with_toolbar()
    system = sweeps.iterated_map(lambda x, a, b: (a > 0) * a**4 / (b < 1.8), 0.0)
    plot.explore(system, {"a": (-1, 1), "b": (1, 2)}, steps=3, ax=ax)

    def cursor(a, b):
        ax.figure.canvas.draw()
        mouse(ax, "motion_notify_event", *ax.transData.transform((a, b)))
        return toolbar.message.partition("\n")[2]

    assert float(cursor(0.9, 1.5).removeprefix("final x = ")) == pytest.approx(0.9**4, rel=0.1)
    assert (cursor(-0.5, 1.5), cursor(0.5, 1.9)) == ("final x = 0", "diverged at step 1")
    assert darkness(ax, -0.5, 1.5) > 0.8
    with pytest.raises(TypeError, match=r"plot\.explore cannot be pickled.*savefig"):
        pickle.dumps(ax.figure)


def test_home_from_log_colours_to_linear_ones():
    ax, toolbar = with_toolbar()
    system = sweeps.iterated_map(lambda x, a, b: a**5 * b, 0.0)
    plot.explore(system, {"a": (-1, 1), "b": (1, 2)}, steps=2, ax=ax)
    bar, opened = ax.figure.axes[-1], colour(ax, 0.9, 1.5)
    ax.set_xlim(0, 1)
    assert not note(ax) and bar.get_yscale() == "log"
    toolbar.home()
    assert bar.get_yscale() == "linear"
    np.testing.assert_allclose(colour(ax, 0.9, 1.5), opened, atol=0.05)


@pytest.mark.parametrize("x64", [False, True])
def test_it_keeps_its_precision_and_says_when_that_runs_out(x64):
    with jax.enable_x64(x64):
        ax = plot.explore(LOGISTIC, {"r": (2.5, 4)}, **SPAN, ax=small_axes())
    with jax.enable_x64(not x64):
        ax.set_xlim(2.7, 2.7 + 1e-6)
        assert ("float32 has run out" in note(ax) and "enable_x64" in note(ax)) == (not x64)
        if x64:
            ax.set_ylim(1 - 1 / 2.7, 1 - 1 / (2.7 + 1e-6))
            assert darkness(ax, 2.7 + 3e-7, 1 - 1 / (2.7 + 3e-7)) > 0.6 and not note(ax)
        ax.set_xlim(2.7, 2.7 + 2e-14)
        assert f"float{64 if x64 else 32} has run out" in note(ax)


@pytest.mark.parametrize("variable", [None, "diverged_at"])
def test_a_map_has_its_border_where_the_closed_form_does(variable):
    def optimizer(rate, momentum, nesterov):
        return optax.sgd(rate, momentum)

    system = sweeps.training(lambda w: w * w / 2, 1.0, optimizer)
    ranges = {"rate": (0.05, 9), "momentum": (0.0, 0.9), "nesterov": 0}
    ax = plot.explore(system, ranges, variable, steps=400, ax=small_axes())
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "linear")

    def is_orange(rate, momentum):
        red, green, blue = colour(ax, rate, momentum)
        return red > 1.5 * green and green >= blue

    for limits in ({}, {"xlim": (2, 4.5), "ylim": (0.8, 0.1)}):
        ax.set(**limits)
        for momentum in (0.2, 0.7):
            edge = 2 * (1 + momentum)
            assert is_orange(1.15 * edge, momentum) and not is_orange(0.95 * edge, momentum)


def test_a_view_beyond_what_the_system_allows():
    system = sweeps.training(lambda w: w * w + 1, 1.0, optax_ada.amsgrad)
    ax = plot.explore(system, {"learning_rate": (0, 1)}, steps=50, ax=small_axes())
    ax.set_xlim(-1, 1)
    assert "learning_rate must be" in note(ax)
    assert darkness(ax, 0.5, 2) > 0 and darkness(ax, -0.5, 2) == 0
    ax.set_xlim(3, -1)
    assert min(darkness(ax, rate, 2) for rate in (0.03, 2.9)) > 0 == darkness(ax, -0.05, 2)
    # The range ends at a value that is itself refused.
    ax = plot.explore(system, {"learning_rate": 0.1, "b1": (0, 1)}, steps=50, ax=small_axes())
    ax.set_xlim(0, 2)
    assert "b1 must be" in note(ax)
    ax = plot.explore(LOGISTIC, {"r": jax.numpy.array([2.5, 4])}, **SPAN, ax=small_axes())
    ax.set_xlim(5, 6)
    assert note(ax) == "Every run in view diverged."


def test_saving_in_a_vector_format_sweeps_too():
    system = sweeps.iterated_map(lambda x, a, b: a * x + b, [1.0, 2.0])
    ax = plot.explore(system, {"a": (0, 0.5), "b": (1, 2)}, steps=40, ax=small_axes())
    assert ax.figure.axes[-1].get_ylabel() == "final x[0]"
    ax.set_ylim(100, 101)
    ax.figure.savefig(io.BytesIO(), format="pdf")
    assert ax.images[0].get_array().min() == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"r": (3, 3)}, "two different numbers"),
        ({"r": np.linspace(3, 4, 9)}, r"must be a range \(low, high\)"),
        ({"r": (3, np.inf)}, "must be a range"),
        ({"r": 3}, "one or two ranges"),
    ],
)
def test_bad_ranges_are_named(ranges, message):
    with pytest.raises(ValueError, match=message):
        plot.explore(LOGISTIC, ranges, **SPAN)
    assert not plt.get_fignums()
