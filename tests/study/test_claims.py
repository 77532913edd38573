"""The measurements behind "The paper's other claims" in docs/paper.md."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from optax_ada import dynamics, study
from tests.sweeps.support import quiet_sweep

pytestmark = pytest.mark.slow
INPUTS, TARGETS = study.digits()


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64():
        yield


def outputs(weights, inputs, offsets=(0, 0, 0, 0, 0)):
    for matrix, offset in zip(weights, offsets, strict=False):
        inputs = jax.nn.sigmoid(inputs @ matrix + offset)
    return inputs


def with_held_out(system):
    """Observes the error on the 108 unseen one-pixel changes of the digit and the non-digits."""
    changed = abs(INPUTS[:4, None] - np.eye(28)).reshape(-1, 28)
    unseen = ~(changed[:, None] == INPUTS).all(-1).any(1)
    inputs, targets = changed[unseen], np.repeat(TARGETS[:4], 28, 0)[unseen]
    assert len(inputs) == 108

    def observe(state, **point):
        return {"held_out": jnp.mean(abs(outputs(state.params, inputs) - targets))}

    return dataclasses.replace(system, observe=observe)


def test_doubling_is_not_overfitting():
    tx = functools.partial(optax_ada.amsgrad, b1=lambda t: 0.9 ** (t + 1), weight_decay=1e-3)
    system, grid = with_held_out(study.training(tx)), {"learning_rate": [0.002, 0.005]}
    runs = quiet_sweep(system, grid, steps=6000, transient=5900)
    flips = (np.diff(np.sign(np.diff(runs["error"]))) != 0).mean(1)
    assert flips.tolist() == [0, 1]
    np.testing.assert_allclose(runs["error"].mean("step"), [0.0252, 0.0247], atol=1e-3)
    np.testing.assert_allclose(runs["held_out"].mean("step"), [0.0316, 0.0310], atol=1e-3)


def test_gradient_descent_cascades_into_chaos_and_out_of_it():
    grid = {"learning_rate": [40.0, 50.0, 62.0, 66.0, 78.0, 90.0, 100.0]}
    report = dynamics.diagnose(
        study.neuron(optax.sgd), grid, steps=6000, transient=3000, progress=False
    )
    assert report["period"].values.tolist() == [1, 2, 4, 8, 0, 4, 2]
    assert report["regime"][4] == "chaotic"


def test_the_lines_of_figure_4():
    x0 = study.paper_sweep(10, 24_500, progress=False)["x0"]

    def spectrum(low, high):
        found = dynamics.spectrum(
            x0.sel(learning_rate=slice(low / 1e3, high / 1e3)), "learning_rate"
        )
        frequencies = found["harmonic_frequency"].values
        return frequencies[frequencies > 0.05].round(2).tolist(), float(found["broadband"])

    for span, lines in {(0.2, 0.75): [], (1.75, 1.8): [0.5], (2.36, 2.41): []}.items():
        assert spectrum(*span) == (lines, pytest.approx(0, abs=1e-3))
    for span in [(1.825, 1.9), (2.1, 2.15), (2.42, 2.45)]:
        assert spectrum(*span)[1] > 0.3


def test_all_neurons_share_one_period():
    def observe(weights, **point):
        def loss(offsets):
            return jnp.sum((outputs(weights, INPUTS, [*offsets, 0]) - TARGETS) ** 2) / 2

        return {"errors": jnp.linalg.norm(jax.grad(loss)(jnp.zeros((2, 8, 28))), axis=1)}

    system = dataclasses.replace(study.reconstructed(), observe=observe)
    grid = {"learning_rate": [1e-3, 1.65e-3, 1.685e-3, 1.78e-3]}
    errors = quiet_sweep(system, grid, steps=4000, transient=3744)["errors"]
    first, second = (errors.isel(errors_dim_0=layer) for layer in range(2))
    periods = dynamics.period(second / second.mean("step"), tolerance=1e-4)
    assert (periods.values.T == [2, 4, 8, 0]).all() and (first < 1e-100).all()


def test_three_layers_of_28_do_not_learn_best():
    def errors(**shape):
        system = with_held_out(study.training(optax_ada.amsgrad, **shape))
        run = quiet_sweep(system, {"learning_rate": [0.008]}, steps=100, transient=99)
        return run["error"].item(), run["held_out"].item()

    for shape, expected in {(3, 28): [0.0036, 0.0145], (1, 56): [0.0018, 0.0057]}.items():
        found = [errors(hidden_layers=shape[0], width=shape[1], seed=seed) for seed in (1, 2, 3)]
        np.testing.assert_allclose(np.median(found, 0), expected, atol=1e-4)
