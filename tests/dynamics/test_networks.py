"""Regimes of ordinary training, against the raw steps. The rules were not tuned to these nets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from optax_ada import sweeps
from tests.dynamics.support import diagnose, flat, least_squares, network

OPTIMIZERS = {
    "sgd": (optax.sgd, 1e-4, 5),
    "adam": (optax.adam, 1e-5, 1),
    "amsgrad": (optax_ada.amsgrad, 1e-5, 1),
    "adadelta": (optax_ada.adadelta, 1e-2, 300),
}
NETWORKS = {
    "tanh": network((3, 9, 7, 2), jnp.tanh, rows=36, seed=11),
    "relu": network((7, 20, 4), jax.nn.relu, rows=60, seed=12, classes=True),
}


def training(net, optimizer, batch_size=None):
    loss, params, data = net
    return sweeps.training(
        loss, params, optimizer, data=data, batch_size=batch_size, observe={"weights": flat}
    )


def contradicted(regime, weights, has_batches):
    """Whether all the weights, at every step of the window's second half, rule out `regime`."""
    moves = np.diff(weights.astype(float), axis=0)
    lengths = np.linalg.norm(moves, axis=1)
    cosine = np.mean((moves[1:] * moves[:-1]).sum(1) / (lengths[1:] * lengths[:-1] + 1e-300))
    straightness = np.linalg.norm(moves.sum(0)) / (lengths.sum() + 1e-300)
    still = np.ptp(weights[len(weights) // 2 :], axis=0).max() < 1e-4 * np.linalg.norm(weights[-1])
    return {
        "settled": not still,
        "drifting": cosine < -0.8 or not lengths.any(),
        "noisy": not has_batches or cosine < -0.9 or straightness > 0.7,
        "quasiperiodic": cosine < -0.95 or straightness > 0.5,
        "undetermined": False,
    }.get(regime, straightness > 0.7 or not lengths.any())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "x64", "name"),
    [
        ("tanh", False, "sgd"),
        ("relu", True, "adam"),
        ("relu", False, "amsgrad"),
        ("tanh", True, "adadelta"),
    ],
)
def test_few_runs_are_undetermined_and_none_is_contradicted(net, x64, name):
    optimizer, least, most = OPTIMIZERS[name]
    grid, regimes = {"learning_rate": np.geomspace(least, most, 20)}, []
    for batch_size in (None, 6):
        system = training(NETWORKS[net], optimizer, batch_size)
        with jax.enable_x64(x64):
            report = diagnose(system, grid)
            runs = sweeps.sweep(system, grid, steps=2000, transient=1500, progress=False)
        regimes += report["regime"].values.tolist()
        for regime, weights in zip(report["regime"].values, runs["weights"].values, strict=True):
            # Two programs round differently, so they may disagree on when a wild run overflows.
            if regime != "diverged" and np.isfinite(weights).all():
                assert not contradicted(regime, weights, batch_size), regime
    assert regimes.count("undetermined") <= 0.1 * len(regimes)


def test_gradient_descent_at_the_edge_of_stability_oscillates():
    system = training(network((4, 12, 12, 1), seed=5), optax.sgd)
    report = diagnose(system, {"learning_rate": [0.01, 0.25, 0.3, 0.35, 0.4]})
    assert report["regime"][0] == "drifting"
    assert set(report["regime"].values[1:]) <= {"oscillating", "periodic"}
    assert (report["fit"] > 0.9).all()


@pytest.mark.slow
def test_adam_in_bursts_is_chaotic_from_rate_to_rate():
    system = training(network((4, 12, 12, 1), seed=5), optax.adam)
    report = diagnose(system, {"learning_rate": np.geomspace(0.02, 0.3, 20)}, 5000, 2000)
    assert (report["regime"] == "chaotic").sum() >= 18


def test_batches_keep_least_squares_wandering():
    loss, params, data = network((3, 1), rows=64)
    system = sweeps.training(loss, params, optax.sgd, data=data, batch_size=4)
    grid = {"batch_size": sweeps.static([4, 64]), "learning_rate": [1e-4, 0.02, 0.1]}
    assert diagnose(system, grid)["regime"].values.tolist() == [
        ["drifting", "noisy", "noisy"],
        ["drifting", "settled", "settled"],
    ]


def test_least_squares_above_its_edge_is_diverging():
    loss, data, edge = least_squares()
    system = sweeps.training(loss, np.zeros(8), optax.sgd, data=data, batch_size=4)
    full = diagnose(system, {"batch_size": [64], "learning_rate": [1.025 * edge]}, 400, 200)
    assert full["regime"].item() == "diverging"
    report = diagnose(
        system, {"learning_rate": np.linspace(0.6, 0.9, 16), "seed": range(4)}, 400, 200
    )
    regime, level = report["regime"].values, report["loss"].values
    assert set(regime[level < 10]) == {"noisy"}
    assert set(regime[(level > 1e9) & (report["diverged_at"].values < 0)]) == {"diverging"}


@pytest.mark.parametrize("draws", [False, True])
def test_neither_a_key_nor_noise_hides_weak_chaos(draws):
    def step(state, t, k):
        x, (key, draw) = state[0], jax.random.split(state[1])
        noise = 1e-4 * jax.random.normal(draw) if draws else 0
        return (k * jnp.minimum(x, 1 - x) + noise, key), {}

    system = sweeps.System(lambda k: (0.3, jax.random.key(0)), step)
    report = diagnose(system, {"k": [1.08]})
    assert report["lyapunov"].item() == pytest.approx(np.log(1.08), rel=1e-3)
    assert report["regime"].item() == "chaotic"


def test_a_key_that_nothing_reads_is_no_noise():
    # A jump has no slope, so this chaos shows no growth, and would pass for noise.
    def step(state, t, k):
        return (k * jnp.round(state[0], 6) * (1 - jnp.round(state[0], 6)), state[1]), {}

    system = sweeps.System(lambda k: (0.3, jax.random.key(0)), step)
    assert diagnose(system, {"k": [3.99]}, 400, 100)["regime"].item() != "noisy"


def test_fit_ignores_the_luck_of_the_first_batch():
    loss, params, data = network((3, 1), rows=64)
    system = sweeps.training(loss, params, optax.sgd, data=data, batch_size=4)
    fit = diagnose(system, {"learning_rate": [1e-12, 0.01], "seed": range(8)})["fit"]
    design = np.c_[data[0], np.ones(64)]
    least = np.linalg.lstsq(design, data[1])[1].item() / 64
    np.testing.assert_allclose(fit[0], 0, atol=1e-5)
    np.testing.assert_allclose(fit[1], 1 - least / loss(params, data), atol=0.03)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_steps_own_random_draws_are_noise_too(make_key):
    def loss(w, key):
        key, draw = jax.random.split(key)
        return (w - jax.random.normal(draw)) ** 2, key

    system = sweeps.training(loss, 1.0, optax.sgd, model_state=make_key(0))
    report = diagnose(system, {"learning_rate": [1e-12, 0.1]})
    assert report["regime"].values.tolist() == ["settled", "noisy"]
    assert report["fit"][0] == pytest.approx(0, abs=1e-5)


def test_scoring_the_first_weights_calls_no_callback():
    calls = []

    def loss(w, batch):
        jax.debug.callback(calls.append, batch[0])
        return jnp.mean((w - batch) ** 2)

    system = sweeps.training(loss, 1.0, optax.sgd, data=np.arange(8.0), batch_size=2)
    diagnose(system, {"learning_rate": [0.1]}, 64, 0)
    jax.effects_barrier()
    assert len(calls) == 64
