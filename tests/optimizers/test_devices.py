"""Sharded state, on four devices and in two processes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ada
from tests import processes
from tests.optimizers.support import COLLECTIVES, STATE_DTYPES


def optimizers():
    for state_dtype in STATE_DTYPES:
        yield optax_ada.adadelta(weight_decay=0.1, state_dtype=state_dtype, last=True)
        yield optax_ada.amsgrad(0.1, convention="torch", state_dtype=state_dtype, last=True)


def assert_no_communication(tx, params):
    compiled = jax.jit(tx.update).lower(params, tx.init(params), params).compile()
    assert not COLLECTIVES.search(compiled.as_text())


def check_sharding(kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType[kind],) * 2)
    sharding = NamedSharding(mesh, P("x", "y"))
    matrix = np.random.default_rng(0).standard_normal((8, 6)).astype(np.float32)
    whole = [matrix, matrix.astype(jnp.bfloat16)]
    params = jax.device_put(whole, sharding)

    def assert_sharded(tree):
        leaves = [leaf for leaf in jax.tree.leaves(tree) if leaf.ndim]
        assert len(leaves) >= 3
        assert all(leaf.sharding.is_equivalent_to(sharding, 2) for leaf in leaves)

    assert_no_communication(optax_ada.compensated(next(optimizers())), params)
    for tx in optimizers():
        expected, _ = tx.update(whole, tx.init(whole), whole)
        assert_sharded(tx.init(params))
        assert_sharded(jax.jit(tx.init)(params))
        with jax.set_mesh(mesh):
            state = jax.jit(tx.init)(params)
            compiled = jax.jit(tx.update).lower(params, state, params).compile()
            assert not COLLECTIVES.search(compiled.as_text())
            for result in (
                compiled(params, state, params),
                tx.update(params, tx.init(params), params),
            ):
                assert_sharded((state, result))
                np.testing.assert_allclose(result[0][0], expected[0], rtol=1e-6)
                np.testing.assert_array_equal(result[0][1], expected[1])

            def local(params, tx=tx):
                def step(carried, _):
                    return tx.update(params, carried, params)[::-1]

                return jax.lax.scan(step, tx.init(params), length=2)[1][0][0]

            mapped = jax.jit(jax.shard_map(local, in_specs=P("x", "y"), out_specs=P("x", "y")))
            np.testing.assert_allclose(mapped(params), expected[0], rtol=7e-2)


@pytest.mark.slow
def test_state_follows_the_weights_and_needs_no_communication():
    processes.finish(
        *(processes.start(check_sharding, kind, devices=4) for kind in ("Auto", "Explicit"))
    )


def data_parallel_weights():
    rng = np.random.default_rng(0)
    inputs, targets = rng.standard_normal((2, 32, 4)).astype(np.float32)
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (AxisType.Auto,))
    rows = jax.device_put((inputs, targets), NamedSharding(mesh, P("batch")))
    # A GPU would multiply in TF32 by default.
    product, results = functools.partial(jnp.matmul, precision="highest"), []
    for tx in (optax_ada.adadelta(), optax_ada.amsgrad(0.01)):

        def step(weights, state, rows, tx=tx):
            grads = jax.grad(lambda w: jnp.mean((jnp.tanh(product(rows[0], w)) - rows[1]) ** 2))(
                weights
            )
            updates, state = tx.update(grads, state, weights)
            return optax.apply_updates(weights, updates), state

        weights = jax.device_put(np.eye(4, dtype=np.float32), NamedSharding(mesh, P()))
        state, step = jax.jit(tx.init)(weights), jax.jit(step)
        for _ in range(50):
            weights, state = jax.block_until_ready(step(weights, state, rows))
        results.append(np.asarray(weights))
    return np.array(results)


def train_in_one_of_two(address, rank, folder):
    processes.join(address, rank)
    assert jax.device_count() == 2
    np.save(f"{folder}/{rank}.npy", data_parallel_weights())


def test_two_processes_train_as_one(tmp_path):
    processes.in_two_processes(train_in_one_of_two, str(tmp_path))
    expected = data_parallel_weights()
    for rank in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"{rank}.npy"), expected, atol=1e-5)
