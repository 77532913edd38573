"""Regimes in the user's own loop."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from optax_ada import dynamics, sweeps
from tests.dynamics.support import diagnose, network


def train(gradient, params, tx, steps=1000, with_params=True):
    """The last weights and state. `gradient` takes the weights and the step's number."""

    def step(carry, t):
        params, state = carry
        updates, state = tx.update(gradient(params, t), state, params if with_params else None)
        return (optax.apply_updates(params, updates), state), None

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

    start, tx = jnp.ones(size, dtype), optax_ada.amsgrad(0.1, last=True)
    weights, state = train(gradient, start, monitored(tx))
    assert dynamics.regime(state).regime == "noisy"
    np.testing.assert_allclose(
        *map(np.float32, (weights, train(gradient, start, tx)[0])), atol=1e-5
    )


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
    optimizer = nnx.Optimizer(model, monitored(optax_ada.amsgrad(0.01, last=True)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(2)).sum())(model))

    for _ in range(40):
        step(model, optimizer)
    assert dynamics.regime(optimizer.opt_state) == dynamics.regime(optimizer)
    assert dynamics.regime(optimizer).regime == "drifting"


SHARDED = """
import jax, jax.numpy as jnp, optax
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
    with pytest.raises(ValueError, match="found 0"):
        dynamics.regime(optax.adam(1.0).init(1.0))
    with pytest.raises(ValueError, match="found 2"):
        dynamics.regime((state, state))
    with pytest.raises(ValueError, match="batch of runs"):
        dynamics.regime(jax.vmap(tx.init)(jnp.ones(3)))
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(dynamics.regime)(state)
