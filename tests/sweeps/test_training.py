"""Sweeps of training against the same runs written by hand."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import optax_ada
from optax_ada import sweeps
from tests import digits
from tests.engine.support import traced, use_chunk
from tests.sweeps.support import (
    as_a_sweep_multiplies,
    by_hand,
    counted_compiles,
    quiet_sweep,
    regression,
)

RATES = [1e-3, 1e-2]
GRID = {"learning_rate": RATES}


def masked_chain(learning_rate):
    def matrices(params):
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    inner = optax_ada.amsgrad(learning_rate, weight_decay=0.5, weight_decay_mask=matrices)
    return optax.chain(optax.clip_by_global_norm(0.1), inner)


OPTIMIZERS = {
    "adadelta": optax_ada.adadelta,
    "masked chain": masked_chain,
    "half state": lambda learning_rate: optax_ada.amsgrad(learning_rate, state_dtype="bfloat16"),
    "momentum": lambda learning_rate: optax.sgd(learning_rate, 0.9),
    "adafactor": lambda learning_rate: optax.adafactor(learning_rate, min_dim_size_to_factor=2),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("widths", [(3, 7, 2), (3, 90, 2)], ids=["lanes last", "lanes first"])
def test_equals_the_run_by_hand(optimizer, widths, monkeypatch):
    use_chunk(monkeypatch, 16)
    loss, params, data = regression(widths)
    system = sweeps.training(loss, params, optimizer, data=data)
    assert traced(system, GRID).shared(False, False)[1].is_small == (widths[1] == 7)
    runs = quiet_sweep(system, GRID, steps=20)
    losses, weights = by_hand(loss, params, optimizer(RATES[1]), [data] * 20)
    slack = 1e-2 if optimizer is OPTIMIZERS["half state"] else 1e-4
    np.testing.assert_allclose(runs["loss"][1], losses, rtol=slack)
    final = sweeps.final_state(system, {"learning_rate": RATES[1]}, steps=20)
    chex.assert_trees_all_close(final.params, weights, atol=slack)


@pytest.mark.parametrize("batch_size", [16, 100])
def test_seeds_minibatches_and_held_out_loss(batch_size):
    train, held_out = digits.split()
    system = sweeps.training(
        digits.network_loss,
        digits.init_network,
        optax_ada.amsgrad,
        data=train,
        batch_size=batch_size,
        observe={"held_out": lambda params: digits.network_loss(params, held_out)},
    )
    grid = {"learning_rate": RATES, "seed": [0, 5], "b2": [0.9, 0.99, 0.999]}
    runs = quiet_sweep(system, grid, steps=21, every=10)
    assert runs["held_out"].dims == ("learning_rate", "seed", "b2", "step")
    rows = [np.asarray(sweeps.batch_indices(1400, batch_size, step, seed=5)) for step in range(20)]
    batches = [(train[0][batch], train[1][batch]) for batch in rows]
    start, tx = digits.init_network(jax.random.key(5)), optax_ada.amsgrad(1e-3, b2=0.99)
    losses, weights = by_hand(digits.network_loss, start, tx, batches)
    run = runs.sel(learning_rate=1e-3, seed=5, b2=0.99)
    np.testing.assert_allclose(run["loss"][:2], losses[::10], rtol=1e-4)
    with as_a_sweep_multiplies():
        np.testing.assert_allclose(run["held_out"][2], digits.network_loss(weights, held_out), 1e-4)


def test_epochs_are_fresh_shuffles():
    steps = jnp.arange(2000)
    epochs = jax.vmap(lambda step: sweeps.batch_indices(103, 10, step))(steps).reshape(200, 100)
    assert all(len(set(epoch)) == 100 for epoch in epochs.tolist())
    assert len(set(map(tuple, epochs.tolist()))) == 200
    assert np.bincount(epochs.ravel(), minlength=103).min() > 180
    assert (sweeps.batch_indices(103, 10, 0, seed=1) != epochs[0, :10]).any()


def test_observe_runs_only_on_recorded_steps():
    calls = []

    def observe(w):
        jax.debug.callback(lambda: calls.append(1))
        return {"w": w}

    system = sweeps.training(jnp.square, 1, optax.sgd, observe=observe)
    runs = quiet_sweep(system, {"learning_rate": [0.25]}, steps=30, transient=5, every=10)
    np.testing.assert_allclose(runs["w"][0], 0.5 ** np.array([5, 15, 25]))
    assert len(calls) == 3


def test_linen_model_with_a_convolution():
    model = linen.Sequential([linen.Conv(2, (3, 3)), linen.relu, lambda x: x.mean((1, 2))])
    images = digits.split()[0][0][:4].reshape(4, 8, 8, 1)
    params = model.init(jax.random.key(0), images)

    def loss(params, batch):
        return jnp.mean((model.apply(params, batch) - 1) ** 2)

    runs = quiet_sweep(sweeps.training(loss, params, optax.adam, data=images), GRID, steps=5)
    expected, _ = by_hand(loss, params, optax.adam(RATES[0]), [images] * 5)
    np.testing.assert_allclose(runs["loss"][0], expected, rtol=1e-5)


def test_nnx_model_with_batch_statistics_and_dropout():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def build():
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Linear(3, 5, rngs=rngs),
            nnx.BatchNorm(5, rngs=rngs),
            nnx.Dropout(0.3, rngs=rngs),
        )
        return nnx.Sequential(*layers)

    inputs = regression()[2][0]
    graph, params, rest = nnx.split(build(), nnx.Param, ...)

    def loss(params, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return jnp.mean(model(inputs) ** 2), nnx.state(model, nnx.Not(nnx.Param))

    runs = quiet_sweep(sweeps.training(loss, params, optax.sgd, model_state=rest), GRID, steps=4)
    model = build()
    optimizer = nnx.Optimizer(model, optax.sgd(RATES[1]), wrt=nnx.Param)
    for step in range(4):
        with as_a_sweep_multiplies():
            value, grads = nnx.value_and_grad(lambda model: jnp.mean(model(inputs) ** 2))(model)
        optimizer.update(model, grads)
        np.testing.assert_allclose(runs["loss"][1, step], value, rtol=1e-5)


def test_complex_weights_descend():
    system = sweeps.training(
        lambda z: abs(z - 1j) ** 2, 1 + 0j, optax.sgd, observe={"z": lambda z: z}
    )
    runs = quiet_sweep(system, {"learning_rate": [0.5]}, steps=2).isel(step=1)
    np.testing.assert_allclose([runs["z_real"], runs["z_imag"]], [[0], [1]], atol=1e-6)


def test_the_same_system_is_not_compiled_or_traced_again():
    traces = []
    loss, params, data = regression()
    system = sweeps.training(lambda *a: traces.append(1) or loss(*a), params, optax.adam, data=data)
    with counted_compiles() as first:
        quiet_sweep(system, GRID, steps=5)
    with counted_compiles() as later:
        quiet_sweep(system, {"learning_rate": [0.5, 0.7]}, steps=40, transient=2)
    quiet_sweep(system, {"learning_rate": np.geomspace(1e-4, 1, 4500)}, steps=2)
    with counted_compiles() as wide:
        quiet_sweep(system, {"learning_rate": np.geomspace(1e-4, 1, 7777)}, steps=9, every=3)
    assert (len(first), len(later), len(wide), len(traces)) == (1, 0, 0, 1)


def test_the_callers_arrays_are_left_alone():
    loss, params, data = regression()
    on_device = jax.tree.map(jnp.asarray, params)
    system = sweeps.training(loss, on_device, optax.sgd, data=data)
    expected = quiet_sweep(system, GRID, steps=3)
    chex.assert_trees_all_equal(on_device, params)
    data[0][:] = 0
    assert quiet_sweep(system, GRID, steps=3).identical(expected)


def test_lists_and_ints_give_the_tidy_result():
    def losses(params, data, rates):
        system = sweeps.training(
            lambda w, batch: jnp.mean((w * batch[0] - batch[1]) ** 2) / 50,
            params,
            optax.sgd,
            data=data,
            batch_size=2,
        )
        return quiet_sweep(system, {"learning_rate": rates}, steps=4.0)["loss"].values

    tidy = losses(jnp.ones(()), (jnp.arange(4.0), jnp.ones(4)), jnp.array([1.0, 2.0]))
    np.testing.assert_array_equal(losses(1, ([0, 1, 2, 3], [1] * 4), range(1, 3)), tidy)


@pytest.mark.parametrize(
    ("arguments", "grid", "message"),
    [
        ({}, {"lr": [0.1]}, "'lr', which no function takes. Did you mean 'learning_rate'"),
        ({}, GRID | {"b2": [0.9, 1, 0.99]}, r"b2 must be in \[0, 1\); got 1"),
        ({}, GRID | {"b2": [1 - 1e-9]}, "b2 must be"),
        ({}, {"learning_rate": [0.1, -1]}, "learning_rate must be"),
        ({"loss_fn": jnp.square}, GRID, r"scalar loss.*shape \(2,\)"),
        ({"optimizer": optax.sgd(0.1)}, GRID, "must be a function"),
        ({"params": {"n": np.ones(2, int)}}, GRID, r"params\['n'\] is int64"),
        ({"params": jax.random.normal}, GRID | {"seed": [0.5]}, "seed must hold integers"),
        ({}, GRID | {"seed": [0]}, "nothing to seed"),
        ({"data": [[1.0, "a"]]}, GRID, "must hold numbers"),
        ({"params": lambda key, width: jnp.ones(width)}, GRID | {"width": [2, 3]}, "sweeps.static"),
        ({}, GRID | {"dropout": [0.1]}, "optimizer takes learning_rate, b1.*loss_fn takes axis"),
        ({"batch_size": 2, "data": list(np.ones((5, 3)))}, GRID, "list of 5 items of one shape"),
        ({"batch_size": 8, "data": list(np.ones((8, 20)))}, GRID, "list of 8 items"),
        ({"batch_size": 2, "data": [(np.ones(3), 1)] * 4}, GRID, "examples or separate arrays"),
        ({"batch_size": 2, "data": (list(np.eye(3)), [0, 1, 2])}, GRID, r"data\[0\] is a list"),
        ({"loss_fn": lambda w: (w.sum(), {})}, GRID, "sweeps.from_step"),
        (
            {"loss_fn": jnp.dot, "data": np.array([1, 17 * 10**11])},
            GRID,
            "1700000000000, which int32",
        ),
        ({"loss_fn": jnp.dot, "data": np.array([1, 1e50])}, GRID, "1e.50, which float32"),
        ({"data": np.ma.masked_less([1.0, 2.0], 2)}, GRID, "masked values"),
        ({"data": iter([1.0])}, GRID, "iterator cannot.*function of the step"),
        ({"data": np.ones, "batch_size": 2}, GRID, "makes its own batches"),
        ({"batch_size": 2}, GRID, "needs data"),
        ({"batch_size": 9, "data": np.ones(4)}, GRID, "batch_size.*1 to 4"),
        ({"batch_size": 1, "data": (np.ones(4), np.ones(5))}, GRID, "equally many rows"),
        ({"observe": {"loss": jnp.sum}}, GRID, "'loss' is defined twice"),
    ],
)
def test_bad_input_is_named(arguments, grid, message):
    usual = {"loss_fn": jnp.sum, "params": np.ones(2), "optimizer": optax_ada.amsgrad}
    with pytest.raises((TypeError, ValueError), match=message):
        quiet_sweep(sweeps.training(**usual | arguments), grid, steps=10**9, every=10**9)


def test_a_warm_start_gives_injected_hyperparameters_their_new_values():
    def losses(optimizer):
        system = sweeps.training(jnp.square, 1.0, optimizer)
        return quiet_sweep(system, {"learning_rate": [0, 0.1, 0.2]}, steps=3, warm_start=True)[
            "loss"
        ]

    def injected(learning_rate):
        return optax.chain(optax.inject_hyperparams(optax.sgd)(learning_rate, momentum=0.5))

    expected = losses(lambda learning_rate: optax.sgd(learning_rate, 0.5))
    np.testing.assert_allclose(losses(injected), expected, rtol=1e-5)


def test_a_wrapper_may_change_injected_hyperparameters():
    def halving(learning_rate):
        inner = optax.inject_hyperparams(optax.sgd)(learning_rate)

        def update(grads, state, params):
            updates, state = inner.update(grads, state, params)
            halved = {"learning_rate": state.hyperparams["learning_rate"] / 2}
            return updates, state._replace(hyperparams=halved)

        return optax.GradientTransformation(inner.init, update)

    system = sweeps.training(lambda w: w, 0.0, halving)
    runs = quiet_sweep(system, {"learning_rate": [1.0, 2.0]}, steps=4, warm_start=True)
    assert runs["loss"][0].values.tolist() == [0, -1, -1.5, -1.75]
    assert np.diff(runs["loss"][1]).tolist() == [-2, -1, -0.5]


@pytest.mark.parametrize("paired", [False, True])
def test_lookahead_equals_the_loop_in_optaxs_manual(paired):
    def optimizer(learning_rate):
        return optax.lookahead(optax_ada.amsgrad(learning_rate), 3, 0.5)

    loss, params, data = regression()
    pair = optax.LookaheadParams.init_synced(params)
    if paired:
        system = sweeps.training(
            lambda both, batch: loss(both.fast, batch), pair, optimizer, data=data
        )
    else:
        system = sweeps.training(loss, params, optimizer, data=data)
    tx = optimizer(0.01)

    @jax.jit
    def step(pair, state):
        updates, state = tx.update(jax.grad(loss)(pair.fast, data), state, pair)
        return optax.apply_updates(pair, updates), state

    state = tx.init(pair)
    for _ in range(8):
        with as_a_sweep_multiplies():
            pair, state = step(pair, state)
    final = sweeps.final_state(system, {"learning_rate": 0.01}, steps=8).params
    chex.assert_trees_all_close(final, pair if paired else pair.fast, atol=1e-5)


def test_a_loss_gets_a_new_key_for_each_step_and_seed():
    def start(key):
        return 0.0 * jax.random.uniform(key)

    def loss(w, key):
        return w * 0 + jax.random.uniform(key)

    grid = GRID | {"seed": [0, 1]}
    draws = quiet_sweep(sweeps.training(loss, start, optax.sgd), grid, steps=200)["loss"].values
    np.testing.assert_array_equal(draws[0], draws[1])
    assert len(np.unique(draws[0])) == 400 and abs(draws.mean() - 0.5) < 0.05
    assert jax.random.uniform(jax.random.key(0)) not in draws


def test_an_observer_gets_the_optimizers_state():
    def evaluated(w, opt_state):
        return optax.contrib.schedule_free_eval_params(opt_state, w)

    make = optax.contrib.schedule_free_sgd
    system = sweeps.training(jnp.square, 1.0, make, observe={"x": evaluated})
    tx, w = make(0.1), jnp.ones(())
    state = tx.init(w)
    for _ in range(3):
        update, state = tx.update(2 * w, state, w)
        w += update
    seen = quiet_sweep(system, {"learning_rate": [0.1]}, steps=4)["x"][0, 3]
    assert abs(seen - w) > 0.01 and seen == pytest.approx(float(evaluated(w, state)), rel=1e-5)


def test_a_convolution_over_an_empty_batch():
    def loss(kernel, images):
        return jax.lax.conv(images, kernel, (1, 1), "SAME").sum() + kernel.sum()

    system = sweeps.training(loss, np.ones((1, 1, 3, 3)), optax.sgd, data=np.ones((0, 1, 4, 4)))
    assert quiet_sweep(system, {"learning_rate": [1]}, steps=2)["loss"].values.tolist() == [[9, 0]]
