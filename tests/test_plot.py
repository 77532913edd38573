"""What the pictures show, and where."""

import itertools

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
import scipy.stats
import xarray as xr

from optax_ada import dynamics, plot, sweeps
from tests.pictures import darkness, visible_ticks
from tests.sweeps.support import logistic, quiet_sweep

SPAN = {"steps": 900, "transient": 600, "progress": False}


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


def in_view(ax, line):
    ax.figure.canvas.draw()
    return all(ax.bbox.contains(*point) for point in ax.transData.transform(line.get_xydata()))


@pytest.mark.parametrize("start", [0.0, 0.001, 0.02, None])
@pytest.mark.parametrize(
    "ends", [np.linspace(0.02, 1, 25), np.geomspace(1e-7, 0.9, 25), [0.02] * 23 + [0.9, 1]]
)
def test_a_rising_curve_is_shown_whole(start, ends):
    first = ends if start is None else np.full(25, start)
    ax = plot.loss(runs_of(np.stack([first, ends], 1), rate=np.arange(25)))
    assert len(ax.lines) == 1 and in_view(ax, ax.lines[0])


@pytest.mark.parametrize("records", [[-1], [0, 1]])
def test_a_run_that_blows_up_is_marked_instead(records):
    values = np.array([[1, 0.5], [1, 0.1], [1, 0.3], [1, 1e20], [1, np.nan]])[:, records]
    ax = plot.loss(runs_of(values, rate=np.arange(5)))
    marks = {line.get_label(): line.get_xdata().tolist() for line in ax.lines[1:]}
    assert marks == {"blowing up": [3], "diverged": [4]} and ax.get_ylim()[1] < 1


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("draw", [plot.loss, plot.lyapunov, plot.spectrum])
def test_a_second_curve_leaves_the_first_in_view(draw, order):
    ax = plt.subplots()[1]
    for size, rates in [(1e-3, np.geomspace(1e-4, 1, 9)), (1e4, np.linspace(0, 2, 9))][::order]:
        runs = runs_of(size * np.random.default_rng(0).uniform(1, 2, (9, 16)), rate=rates)
        runs["lyapunov"] = np.log(size) * runs["loss"].mean("step") / size
        draw(dynamics.spectrum(runs["loss"][0]) if draw is plot.spectrum else runs, ax=ax)
    first, second = (
        line for line in ax.lines if len(line.get_xdata()) > 7 and line.get_ls() == "-"
    )
    assert in_view(ax, first) and in_view(ax, second) and first.get_color() != second.get_color()


def test_a_diagram_shows_zeros_and_what_was_drawn_before_it():
    ax = plot.bifurcation(runs_of(np.array([[0], [1e-6], [1e-3], [1]]), rate=np.arange(4)))
    assert darkness(ax, 0, ax.get_ylim()[0] * 1.05) > 0.6
    ax = plt.subplots()[1]
    (line,) = ax.plot([0, 1], [50, 60])
    plot.bifurcation(runs_of(np.ones((2, 1)), rate=[0, 1]), ax=ax)
    assert in_view(ax, line) and darkness(ax, 0.5, 1) > 0.6


DECAYS = [[0, *np.logspace(-9, -1, 9)], [0, 1e-5, 1e-2], 1 - np.geomspace(0.5, 1e-5, 10)]


def pixels_apart(ax, values):
    ax.figure.canvas.draw()
    places = ax.get_xaxis_transform().transform([(value, 0.5) for value in values])
    assert all(ax.bbox.contains(*place) for place in places)
    return np.diff(places[:, 0]).min()


@pytest.mark.parametrize("decays", DECAYS)
def test_decays_get_room_each(decays):
    runs = runs_of(np.arange(len(decays))[:, None] + np.zeros(8), decay=decays)
    runs["lyapunov"] = runs["loss"].mean("step")
    pictures = [plot.loss(runs), plot.lyapunov(runs), plot.bifurcation(runs)]
    for ax in [*pictures, plot.spectrogram(dynamics.spectrum(runs["loss"]))]:
        assert pixels_apart(ax, decays) > 30
    assert darkness(pictures[2], decays[1], 1) > 0.6 and darkness(pictures[2], decays[1], 0) == 0


def test_tuning_shows_every_decay_and_a_rising_score():
    system = sweeps.training(
        lambda w, decay: (w - 1) ** 2 + decay * w**2, 0.0, lambda: optax.sgd(0.4)
    )
    found = sweeps.tune(
        system, {"decay": DECAYS[0]}, steps=30, trials=64, metric="loss", progress=False
    )
    (ax,) = plot.tuning(found)
    assert pixels_apart(ax, DECAYS[0]) > 10 and all(in_view(ax, line) for line in ax.lines)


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


def runs_of(values, **coords):
    return xr.Dataset({"loss": ([*coords, "step"], values)}, coords)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("level", [np.log(2), 0.1, -0.7, 0.0, 3e-9])
def test_runs_that_all_settle_at_one_value_are_a_flat_line(level, dtype):
    values = np.full((50, 20), level, dtype)
    values[::7] *= 1 + np.finfo(dtype).eps
    ax = plot.bifurcation(runs_of(values, rate=np.linspace(1, 2, 50)))
    low, high = ax.get_ylim()
    assert low < level < high
    assert min(darkness(ax, rate, level) for rate in (1.01, 1.1)) > 0.6


@pytest.mark.parametrize("count", [5, 30])
@pytest.mark.parametrize("ends", [(0.0101, 0.0103), (0.3, 0.30001), (1e-4, 9e-4), (2, 150)])
def test_ticks_are_legible_on_a_narrow_log_zoom(ends, count):
    grid = np.geomspace(*ends, count)
    report = xr.Dataset({"fit": (("a", "b"), np.eye(count))}, {"a": grid, "b": grid})
    ax = plot.regime_map(report, "fit", ax=plt.subplots(figsize=(5, 3))[1])
    ax.figure.canvas.draw()
    for axis in (ax.xaxis, ax.yaxis):
        labels = visible_ticks(axis)
        assert len({label.get_text() for label in labels}) == len(labels) >= 2
        boxes = [label.get_window_extent() for label in labels]
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_a_spectrogram_is_bright_at_each_runs_frequency():
    tones = np.linspace(0.4, 0.1, 7) ** 2 * 2.5
    waves = np.sin(2 * np.pi * tones[:, None] * np.arange(128))
    ax = plot.spectrogram(dynamics.spectrum(runs_of(waves, rate=np.arange(7.0))["loss"]))
    for rate in (0, 2, 5):
        assert darkness(ax, rate, tones[rate]) < 0.5 < darkness(ax, rate, 0.5 - tones[rate] / 2)
        assert darkness(ax, 6 - rate, tones[rate]) > 0.5


def test_every_regime_has_a_colour_of_its_own():
    names = ["settled", "drifting", "periodic", "quasiperiodic"]
    names += ["oscillating", "noisy", "chaotic", "diverged"]
    report = xr.Dataset({"regime": (("a", "kind"), [names] * 2)}, {"a": [1, 2], "kind": names})
    ax = plot.regime_map(report)
    assert [label.get_text() for label in ax.get_yticklabels()] == names
    assert len({darkness(ax, 1, row) for row in range(8)}) == 8
    assert darkness(ax, 1, 7) == 1


def test_tables_and_strings():
    rates = np.array([3.0, 1.0, 2.0])
    runs = runs_of(np.stack([rates, 2 * rates])[..., None], kind=["a", "b"], rate=rates)
    ax = plot.loss(runs)
    curves = {line.get_label(): line.get_ydata().tolist() for line in ax.lines}
    assert curves == {"kind a": [1, 2, 3], "kind b": [2, 4, 6]}
    with pytest.raises(ValueError, match="axis of numbers, and 'kind' holds"):
        plot.bifurcation(runs.isel(rate=0))

    table = runs.sel(kind="a").swap_dims(rate="trial").assign_coords(b2=("trial", [0.9] * 3))
    assert plot.loss(table).lines[0].get_xdata().tolist() == [1, 2, 3]
    table["b2"] = "trial", [0.9, 0.5, 0.7]
    with pytest.raises(ValueError, match=r"differ in \['rate', 'b2'\].*swap_dims\(trial='rate'\)"):
        plot.loss(table)
    assert plot.bifurcation(table.swap_dims(trial="b2")).get_xlabel() == "b2"
    ax = plot.spectrum(dynamics.spectrum(table["loss"].isel(step=[0] * 8) * np.arange(8)))
    assert ax.lines[0].get_label() == "rate 3, b2 0.9"


def test_a_real_table_beside_an_axis_of_tuples():
    system = sweeps.iterated_map(lambda x, r, ends: ends[0] * r * x * (ends[1] - x), 0.3)
    grid = {"trial": [{"r": 2.8}, {"r": 2.0}, {"r": 3.2}], "ends": [(1, 1), (0.5, 1)]}
    runs = sweeps.sweep(system, grid, **SPAN)
    lines = plot.loss(runs, "x").lines
    assert [line.get_label() for line in lines] == ["ends (1, 1)", "ends (0.5, 1)"]
    np.testing.assert_allclose(lines[0].get_xydata()[:2], [[2, 0.5], [2.8, 1 - 1 / 2.8]], 1e-5)
    assert plot.regime_map(runs.isel(step=-1), "x").get_xlabel() == "r"


def test_sharpness_is_drawn_under_its_threshold():
    plain = sweeps.training(lambda w: jnp.sum(np.array([3, 1]) * w**2) / 2, np.ones(2), optax.sgd)
    rates = np.linspace(0.1, 0.5, 9)
    runs = quiet_sweep(dynamics.with_sharpness(plain), {"learning_rate": rates}, steps=3)
    few, many = plot.sharpness(runs.isel(learning_rate=[0, 8])), plot.sharpness(runs)
    assert (few.get_xlabel(), many.get_xlabel()) == ("step", "learning rate")
    assert [line.get_linestyle() for line in few.lines[:4]] == ["-", "--"] * 2
    np.testing.assert_allclose([line.get_ydata()[1] for line in few.lines[:4]], [3, 20, 3, 4], 1e-4)
    np.testing.assert_allclose(many.lines[1].get_ydata(), 2 / rates, 1e-4)
    with pytest.raises(ValueError, match="with_sharpness"):
        plot.sharpness(runs[["loss"]])


def test_tuning_sets_stopped_and_diverged_trials_apart():
    def optimizer(rate, momentum, nesterov):
        return optax.sgd(rate, momentum if nesterov is not None else None, bool(nesterov))

    system = sweeps.training(lambda w: 9 * w[0] ** 2 + w[1] ** 2 + 1, np.ones(2), optimizer)
    space = {"rate": scipy.stats.loguniform(1e-4, 30), "momentum": scipy.stats.uniform(0, 0.9)}
    space["nesterov"] = [None, True]
    found = sweeps.tune(system, space, steps=90, trials=96, progress=False)
    rate, momentum, nesterov = plot.tuning(found)
    assert (rate.get_xscale(), momentum.get_xscale()) == ("log", "linear")
    assert {label.get_text() for label in nesterov.get_xticklabels()} == {"None", "True"}
    drawn, trials = {line.get_label(): line.get_xydata() for line in rate.lines}, found.trials
    np.testing.assert_allclose(drawn["best"], [[found.best["rate"], found.score]])
    for label, query in {
        "finished": "steps == 90 and not diverged",
        "stopped early": "steps < 90 and not diverged",
        "diverged": "diverged",
    }.items():
        assert drawn[label][:, 0].tolist() == trials.query(query)["rate"].tolist() != []
    assert rate.get_ylim()[0] < found.score < rate.get_ylim()[1] < 1e5 < trials["score"].max()
    with pytest.raises(ValueError, match="one Axes for each"):
        plot.tuning(found, ax=rate)


def test_tuning_draws_the_curves_and_the_best_step():
    observe = {"held_out": lambda w: (w - 0.5) ** 2}
    system = sweeps.training(lambda w: (w - 1) ** 2, 0.0, optax.sgd, observe=observe)
    space = {"learning_rate": scipy.stats.loguniform(1e-2, 3)}
    options = {"metric": "held_out", "keep": "best", "every": 2, "progress": False}
    found = sweeps.tune(system, space, steps=40, trials=32, **options)
    (ax,) = plot.tuning(found, curves=True)
    *trials, best, star = ax.lines
    steps, rate = best.get_xdata(), found.best["learning_rate"]
    recorded, exact = np.isfinite(best.get_ydata()), (0.5 - (1 - 2 * rate) ** steps) ** 2
    np.testing.assert_allclose(best.get_ydata()[recorded], exact[recorded], atol=1e-5)
    assert star.get_xydata().tolist() == [[found.step, found.score]] and in_view(ax, star)
    assert len(trials) == len(found.trials) and ax.get_ylim()[1] < 1e4
    assert plot.tuning(found)[0].lines[2].get_xydata().tolist() == [[rate, found.score]]
    assert plot.tuning(found, curves="loss")[0].get_ylabel() == "loss"


def test_a_curve_that_rises_a_thousandfold_and_levels_off_stays_in_view():
    observe = {"accuracy": lambda w: 2e-5 + 0.4 * w**2}
    system = sweeps.training(lambda w: (w - 1) ** 2, 0.0, optax.sgd, observe=observe)
    grid = {"learning_rate": np.geomspace(1e-5, 0.5, 25)}
    ax = plot.loss(quiet_sweep(system, grid, steps=40), "accuracy")
    assert ax.get_ylim()[1] > 0.4
    assert "blowing up" not in ax.get_legend_handles_labels()[1]
