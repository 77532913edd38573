"""Regimes in the user's own loop."""

import subprocess
import sys
import zipfile
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from optax_ada import dynamics, sweeps
from tests.dynamics.support import compensated_amsgrad, diagnose, least_squares, network


def train(gradient, params, tx, steps=1000, with_params=True, loss=None):
    """The last weights and state. `gradient` takes the weights and the step's number."""

    def step(carry, t):
        params, state = carry
        extra = {"value": loss(params, t)} if loss else {}
        updates, state = tx.update(
            gradient(params, t), state, params if with_params else None, **extra
        )
        return (optax.apply_updates(params, updates), state), None

    # A GPU's default products are coarser than those of a sweep.
    with jax.default_matmul_precision("highest"):
        return jax.lax.scan(step, (params, tx.init(params)), jnp.arange(steps))[0]


def monitored(tx, **arguments):
    return optax.chain(tx, dynamics.monitor(**arguments))


def regimes(run, values):
    states = jax.jit(jax.vmap(lambda value: run(value)[1]))(jnp.array(values))
    picked = (jax.tree.map(lambda leaf, i=i: leaf[i], states) for i in range(len(values)))
    return [dynamics.regime(state)[:2] for state in picked]


@pytest.mark.parametrize("with_params", [True, False])
def test_the_logistic_map_is_named_but_never_chaotic_or_noisy(with_params):
    def run(r):
        tx = monitored(optax.sgd(1.0))
        return train(lambda x, t: x - r * x * (1 - x), 0.3, tx, with_params=with_params)

    assert regimes(run, [2.8, 3.2, 3.5, 3.835, 4.5]) == [
        ("settled", 1), ("periodic", 2), ("periodic", 4), ("periodic", 3), ("diverged", 0),
    ]  # fmt: skip
    assert set(regimes(run, [3.6, 3.7, 3.8, 3.9, 3.99])) == {("oscillating", 0)}


@pytest.mark.slow
def test_a_sampled_network_gets_the_regimes_of_diagnose():
    loss, params, data = network((6, 40, 40, 1), rows=24)
    rates = [1e-3, 0.25, 5.0]
    found = regimes(
        lambda rate: train(
            lambda w, t: jax.grad(loss)(w, data), params, monitored(optax.sgd(rate)), 400
        ),
        rates,
    )
    system = sweeps.training(loss, params, optax.sgd, data=data)
    report = diagnose(system, {"learning_rate": rates}, 400, 144)
    assert [name for name, _ in found] == report["regime"].values.tolist()
    assert report["regime"].values.tolist() == ["drifting", "oscillating", "diverged"]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("size", [1, 2000])
def test_random_gradients_are_noisy_and_the_run_is_unchanged(size, dtype):
    def gradient(w, t):
        return w - jax.random.normal(jax.random.key(t), w.shape, dtype)

    start, tx = jnp.ones(size, dtype), compensated_amsgrad(0.1)
    weights, state = train(gradient, start, monitored(tx))
    assert dynamics.regime(state).regime == "noisy"
    np.testing.assert_allclose(
        *map(np.float32, (weights, train(gradient, start, tx)[0])), atol=1e-5
    )


def test_least_squares_above_its_edge_is_diverging():
    loss, data, edge = least_squares()

    def run(rate, size):
        def gradient(w, t):
            rows = jax.random.permutation(jax.random.key(t), 64)[:size]
            return jax.grad(loss)(w, [jnp.asarray(array)[rows] for array in data])

        return train(gradient, jnp.zeros(8), monitored(optax.sgd(rate)), 400)

    assert regimes(lambda rate: run(rate, 64), [1.025 * edge]) == [("diverging", 0)]
    assert regimes(lambda rate: run(rate, 4), [0.1, 0.78, 0.8, 0.82]) == [
        ("noisy", 0), *[("diverging", 0)] * 3
    ]  # fmt: skip


def test_bfloat16_gives_the_regime_of_float32_or_none():
    def labels(dtype):
        def gradient(w, t):
            return (jnp.sign(start) + 8 * jax.random.normal(jax.random.key(t), w.shape)).astype(
                dtype
            )

        def run(rate):
            return train(gradient, start.astype(dtype), monitored(compensated_amsgrad(rate)), 300)

        return np.array(regimes(run, np.geomspace(1e-5, 0.1, 13)))[:, 0]

    start = jax.random.normal(jax.random.key(0), (300,))
    wide, narrow = labels(jnp.float32), labels(jnp.bfloat16)
    assert narrow[0] == "undetermined"
    assert narrow[-1] != "undetermined"
    assert ((narrow == wide) | (narrow == "undetermined")).all()


@pytest.mark.parametrize(
    ("loss", "regime", "ending"),
    [
        (None, "drifting", "only a sample of the weights was seen, and no loss"),
        (lambda w, t: jnp.where(t < 80, 5, -2), "drifting", "the loss fell from 5 to -2"),
        (lambda w, t: jnp.where(t < 80, 1, 1370), "drifting", "the loss rose from 1 to 1370"),
        (
            lambda w, t: jnp.where(t == 70, -jnp.inf, 3),
            "drifting",
            "at 3, and at times was not finite",
        ),
        (lambda w, t: jnp.where(t < 99, 1, jnp.nan), "diverged", "the loss is not finite"),
    ],
)
def test_the_reason_says_what_the_loss_did(loss, regime, ending):
    tx = monitored(optax.sgd(0.1), window=64)
    found = dynamics.regime(train(lambda w, t: w / w, jnp.full(1000, 20.0), tx, 100, loss=loss)[1])
    assert found.regime == regime
    assert found.reason.endswith(ending)


def test_a_checkpoint_of_version_0_2_goes_on():
    serialization = pytest.importorskip("flax.serialization")
    stored = zipfile.ZipFile(Path(__file__).parents[1] / "stored/dynamics-v2.zip")
    tx = monitored(optax.sgd(3.0), window=64)
    fresh = jnp.ones(2), tx.init(jnp.ones(2))
    w, state = restored = serialization.from_bytes(fresh, stored.read("monitor.msgpack"))
    chex.assert_trees_all_equal_shapes_and_dtypes(restored, fresh)
    assert dynamics.regime(state)[:2] == ("periodic", 2)
    state = jax.jit(tx.update)(w / jnp.sqrt(1 + w * w), state, w, value=7.0)[1]
    assert dynamics.regime(state) == ("periodic", 2, "repeats; the loss stayed at 7")


def test_tree_map_params_leaves_the_monitor_alone():
    tx = monitored(optax.adam(1.0))
    state = tx.init(jnp.ones(3))
    mapped = optax.tree_map_params(tx, lambda leaf: leaf + 1, state)
    assert optax.tree.get(mapped, "mu").tolist() == [1, 1, 1]
    chex.assert_trees_all_equal(mapped[1], state[1])


def test_updates_that_bfloat16_rounds_away_are_no_motion():
    state = train(lambda w, t: w, jnp.ones(4, jnp.bfloat16), monitored(optax.sgd(1e-4)))[1]
    assert dynamics.regime(state).regime == "settled"


def test_one_moving_array_among_many_frozen_ones_is_seen():
    params = [jnp.ones(20, jnp.complex64), jnp.ones(0), *[jnp.ones((30, 30))] * 150]
    gradient = optax.tree.zeros_like(params)
    gradient[77] += 1
    state = train(lambda w, t: gradient, params, monitored(optax.sgd(0.1)), 40)[1]
    assert dynamics.regime(state).regime == "drifting"


@pytest.mark.parametrize("steps", [40, 64, 65, 128, 129, 300])
def test_the_record_is_read_in_order(steps):
    def gradient(w, t):
        return jnp.array([1.0, 1.0, -2.0])[t % 3]

    state = train(gradient, 0.0, monitored(optax.sgd(1.0), window=64), steps)[1]
    assert dynamics.regime(state)[:2] == ("periodic", 3)


def test_the_state_is_small_and_no_array_is_copied():
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    tx = monitored(optax_ada.amsgrad(1e-3), window=8192)
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(4000, 3000), (10**6,)]]
    state = jax.eval_shape(tx.init, params)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in state[1]) < 10**6 / 2
    program = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10**5


def test_under_nnx_jit():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(2, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, monitored(compensated_amsgrad(0.01)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(2)).sum())(model))

    for _ in range(40):
        step(model, optimizer)
    assert dynamics.regime(optimizer.opt_state) == dynamics.regime(optimizer)
    assert dynamics.regime(optimizer).regime == "drifting"


SHARDED = """
import jax, jax.numpy as jnp, optax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from optax_ada import dynamics

tx = optax.chain(optax.sgd(2.0), dynamics.monitor())

@jax.jit
def step(w, state):
    updates, state = tx.update(w, state, w)
    return optax.apply_updates(w, updates), state

for kind in AxisType.Auto, AxisType.Explicit:
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
    w = jax.device_put(jnp.ones((64, 64)), NamedSharding(mesh, PartitionSpec("a", "b")))
    state = tx.init(w)
    for _ in range(40):
        w, state = jax.block_until_ready(step(w, state))
    assert dynamics.regime(state).period == 2
    assert w.sharding.spec == PartitionSpec("a", "b")
    assert "all-gather" not in step.lower(w, state).compile().as_text()
"""


@pytest.mark.slow
def test_sharded_weights_stay_where_they_are():
    subprocess.run([sys.executable, "-c", SHARDED], check=True, cwd=Path(__file__).parents[2])


def test_bad_input_is_named():
    tx = dynamics.monitor()
    state = tx.init(jnp.ones(3))
    with pytest.raises(ValueError, match="window must be a whole number from 32"):
        dynamics.monitor(8)
    with pytest.raises(ValueError, match="other shapes"):
        tx.update(jnp.ones(4), state)
    with pytest.raises(ValueError, match="value must be the loss"):
        tx.update(jnp.ones(3), state, value=jnp.ones(3))
    with pytest.raises(ValueError, match="found 0"):
        dynamics.regime(optax.adam(1.0).init(1.0))
    with pytest.raises(ValueError, match="found 2"):
        dynamics.regime((state, state))
    with pytest.raises(ValueError, match="batch of runs"):
        dynamics.regime(jax.vmap(tx.init)(jnp.ones(3)))
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(dynamics.regime)(state)


def test_params_may_hold_functions_as_an_unfiltered_equinox_model_does():
    tx, weights = dynamics.monitor(), {"w": jnp.ones(2), "activation": None}
    state = tx.init(weights)
    _, found = tx.update(weights, state, weights | {"activation": jax.nn.relu})
    chex.assert_trees_all_equal(found, tx.update(weights, state, weights)[1])
