"""Basins, against closed forms, known crises and plain loops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib import colors
from matplotlib.figure import Figure

import optax_ada
from optax_ada import dynamics, plot, study, sweeps
from tests.sweeps.support import quiet_sweep

CUBIC = sweeps.iterated_map(lambda x, a: a * x - x**3, lambda start: start)
LOGISTIC = sweeps.iterated_map(lambda x, r: r * x * (1 - x), lambda start: start)


def attractors(system, grid, over="start", steps=1500, transient=500):
    return dynamics.attractors(
        system, grid, over=over, steps=steps, transient=transient, progress=False
    )


def same_groups(labels, truth):
    pairs = set(zip(np.ravel(labels).tolist(), np.ravel(truth).tolist(), strict=True))
    return len(pairs) == len(np.unique(labels)) == len(np.unique(truth))


def test_the_hilltop_of_a_tilted_double_well_parts_its_basins():
    system = sweeps.training(
        lambda w, tilt: w**4 / 4 - w**2 / 2 + tilt * w, lambda key, start: start, optax.sgd
    )
    starts = np.linspace(-2, 2, 40)
    grid = {"start": starts, "tilt": [-0.3, 0.2, 0.5], "learning_rate": [0.1]}
    found = attractors(system, grid)
    assert found["attractor"].dims == tuple(grid)
    assert found["share"].dims == ("tilt", "learning_rate", "rank")
    found = found.squeeze()
    for tilt in (-0.3, 0.2):
        hilltop = np.sort(np.roots([1, 0, -1, tilt]))[1]
        shallow = np.sign(tilt) * (starts - hilltop) > 0
        np.testing.assert_array_equal(found["attractor"].sel(tilt=tilt), shallow)
        np.testing.assert_allclose(found["share"].sel(tilt=tilt), np.bincount(shallow) / 40)
    # The shallow well vanishes at a tilt of 2 / sqrt(27).
    np.testing.assert_array_equal(found["share"].sel(tilt=0.5), [1, 0])


def test_mirrored_attractors_stay_apart_until_a_crisis_merges_them():
    # Points, 2-cycles, 4-cycles and chaos. They merge at sqrt(27) / 2, and are gone above 3.
    starts = np.random.RandomState(0).uniform(-1.2, 1.2, 24)
    grid = {"a": [0.5, 1.5, 2.1, 2.26, 2.59, 2.62, 3.05], "start": starts}
    labels = attractors(CUBIC, grid, steps=4000, transient=1000)["attractor"].values
    assert all(same_groups(row, starts > 0) and row.min() == 0 for row in labels[1:5])
    assert (labels[[0, 5]] == 0).all() and (labels[6] == -1).all()


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_the_logistic_map_has_one_attractor_at_any_phase(x64):
    generator = np.random.RandomState(1)
    grid = {"r": generator.uniform(2.5, 4, 100), "start": generator.uniform(0.05, 0.95, 12)}
    with jax.enable_x64(x64):
        labels = attractors(LOGISTIC, grid, steps=4000, transient=2000)["attractor"]
    assert (labels == 0).mean() > 0.97 and (labels > 0).mean() <= 0.005 * (not x64)


def test_runs_that_have_not_arrived_have_no_attractor():
    # Closing in on a point, and on it from both sides; held on a repeller; leaving for infinity.
    grid = {"r": [1.0, 3.0, 2.5, 4.5], "start": [0.0, 0.2, 0.4]}
    found = attractors(LOGISTIC, grid)
    assert found["attractor"].values[:, 1:].tolist() == [[-1, -1], [-1, -1], [0, 0], [-1, -1]]
    assert (found["attractor"][1:, 0] == -1).all()
    assert attractors(LOGISTIC, {**grid, "r": [4.5]})["share"].values.tolist() == [[0]]


def test_a_run_that_grows_fast_has_no_attractor_while_it_is_finite():
    doubling = sweeps.iterated_map(lambda x, k: k * x, lambda start: start)
    found = attractors(doubling, {"k": [-2, 1.5, 1.01], "start": [1.0, 3]}, steps=100, transient=20)
    assert (found["diverged_at"] == -1).all() and (found["attractor"] == -1).all()


def test_nearby_attractors_stay_apart_at_any_scale():
    def wells(x, centre, gap):
        return centre + gap * jnp.tanh(3 * (x - centre) / gap)

    system = sweeps.iterated_map(wells, lambda start, centre, gap: centre + start * gap)
    sizes = [{"centre": 1.0, "gap": 1e-3}, {"centre": 0.0, "gap": 1e-12}]
    found = attractors(system, {"size": sizes, "start": [-9.0, -0.1, 0.1, 1.0, 9.0]})
    assert found["attractor"].values.tolist() == [[1, 1, 0, 0, 0]] * 2


@pytest.mark.slow
def test_seeds_of_a_wide_model_in_minibatches():
    def loss(w, noise):
        return jnp.sum(w[1:] ** 2) + w[0] ** 4 / 4 - w[0] ** 2 / 2 + noise.mean(0) @ w

    noise = 0.1 * np.random.RandomState(0).randn(64, 30)
    system = sweeps.training(
        loss,
        lambda key: jax.random.normal(key, (30,)),
        lambda: optax.sgd(0.1),
        data=noise,
        batch_size=4,
        observe={"side": lambda w: w[0] > 0},
    )
    grid = {"seed": range(12)}
    labels = attractors(system, grid, over="seed")["attractor"]
    sides = quiet_sweep(system, grid, steps=1500, transient=1499)["side"]
    assert same_groups(labels, sides) and labels.max() == 1


@pytest.mark.slow
def test_amsgrad_has_coexisting_cycles_on_the_neuron():
    system = study.neuron(optax_ada.amsgrad)
    grid = {"learning_rate": [10.0, 20.0], "start": np.linspace(-3, 3, 40)}
    span = {"steps": 9000, "transient": 8000}
    with jax.enable_x64():
        labels = attractors(system, grid, **span)["attractor"].values
        weights = quiet_sweep(system, grid, **span)["weight"][1]
    assert (labels[0] == 0).all() and labels.min() == 0
    assert same_groups(labels[1], weights.max("step").round(2))
    assert {1, 5, 6} <= set(dynamics.period(weights, tolerance=1e-4).values.tolist())


def test_the_pictures_show_each_basin():
    system = sweeps.iterated_map(lambda x, k: k * jnp.round(x), lambda a, b: [a + b])
    grid = {"k": [1.0, 0.0], "a": [0, 1, 2, 3, 4, 5], "b": [0, 1, 2]}
    found = attractors(system, grid, over=["a", "b"], steps=100, transient=20)
    ax = plot.regime_map(found.sel(k=1), ax=Figure().subplots())
    keys = {key.get_label(): key.get_facecolor() for key in ax.get_legend().legend_handles}
    (mesh,) = ax.collections
    cells = mesh.to_rgba(mesh.get_array())
    # The sums 2 to 5 have three starts each, then come 1 and 6, and then 0 and 7.
    for (a, b), name in {(2, 0): "basin 0", (0, 1): "basin 4", (5, 2): "smaller basins"}.items():
        assert colors.same_color(cells[b, a], keys[name])
    layers = {each.get_label(): each for each in plot.basins(found, ax=Figure().subplots()).patches}
    np.testing.assert_allclose(layers["basin 1"].get_data().values, [1, 6 / 18])
    np.testing.assert_allclose(layers["smaller basins"].get_data().baseline, [1, 16 / 18])
    assert "no attractor" not in layers


def test_a_map_and_its_start_each_get_their_names():
    system = sweeps.iterated_map(lambda x, a, k=2: k * x + a, lambda a, b: (a, b))
    runs = quiet_sweep(system, {"a": [1], "b": [0.5]}, steps=2)
    np.testing.assert_array_equal(runs["x"].squeeze(), [[1, 0.5], [3, 2]])
    with pytest.raises(TypeError, match="'c', which no function takes"):
        quiet_sweep(system, {"a": [1], "b": [0.5], "c": [0]}, steps=2)


def test_wells_whose_squares_overflow_float32_are_told_apart():
    wells = sweeps.iterated_map(
        lambda x: x + 0.2 * (x - x * (x / 1e20) ** 2), lambda start: jnp.full(2, start)
    )
    found = attractors(wells, {"start": [-1.5e20, 0.5e20, 1.5e20]}, steps=300, transient=200)
    assert found["attractor"].values.tolist() == [1, 0, 0]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"over must name.*\('a', 'start'\); got 'seed'"):
        attractors(CUBIC, {"a": [1.5], "start": [0.1]}, over="seed")
    with pytest.raises(ValueError, match="'rank' is the name of an axis"):
        attractors(CUBIC, {"rank": [{"a": 1.5}], "start": [0.1]})


def test_an_iterator_serves_as_an_axis_of_calls_that_sweep_more_than_once():
    wells = sweeps.iterated_map(lambda x, r: x + r * (x - x**3), lambda start: start)
    options = {"steps": 300, "transient": 200, "progress": False}
    grid = {"r": [0.2], "start": iter([-1.5, 0.5, 1.5])}
    found = dynamics.attractors(wells, grid, over="start", **options)
    assert found["attractor"].values.tolist() == [[1, 0, 0]]
    edges = dynamics.boundaries(wells, {"r": [0.5, 1.1], "start": iter([0.5])}, **options)
    assert edges["value"].item() == pytest.approx(1, abs=0.03)
