"""Packed state and 16-bit weights inside the sweep engine."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from optax_ada import dynamics, sweeps
from tests.optimizers.support import first_fast

TARGET = np.linspace(-2, 2, 12, dtype=np.float32)
GRID = {"learning_rate": [1e-3, 1e-2], "b2": [0.9, 0.999]}


def loss(weights):
    return jnp.mean((weights.astype(jnp.float32) - TARGET) ** 2)


def packed(learning_rate, b2=0.999):
    return optax_ada.amsgrad(learning_rate, b2=b2, state_dtype="packed", last=True)


def losses_by_hand(tx, weights, steps):
    def step(carried, _):
        value, grads = jax.value_and_grad(loss)(carried[0])
        updates, state = tx.update(grads, carried[1], carried[0])
        return (optax.apply_updates(carried[0], updates), state), value

    return jax.lax.scan(step, (weights, tx.init(weights)), length=steps)[1]


@pytest.mark.parametrize("dtype", first_fast([jnp.float32, jnp.bfloat16]))
def test_a_packed_sweep_gives_the_hand_written_run(dtype):
    start = jnp.ones(12, dtype)
    runs = sweeps.sweep(sweeps.training(loss, start, packed), GRID, steps=100, progress=False)
    expected = losses_by_hand(packed(1e-2, 0.9), start, 100)
    np.testing.assert_allclose(runs["loss"].sel(learning_rate=1e-2, b2=0.9), expected, rtol=1e-2)


@pytest.mark.parametrize(
    ("optimizer", "b2", "message"),
    [(optax_ada.amsgrad, 0.99, "last=True"), (packed, 0.99999, "b2 must be in")],
)
def test_a_sweep_that_would_be_wrong_is_refused_before_any_run(optimizer, b2, message):
    ran = []

    def watched(weights):
        jax.debug.callback(lambda: ran.append(True))
        return loss(weights)

    system = sweeps.training(watched, jnp.ones(12, jnp.bfloat16), optimizer)
    with pytest.raises(ValueError, match=message):
        sweeps.sweep(system, {**GRID, "b2": [0.9, b2, 0.5]}, steps=5, progress=False)
    assert not ran


def test_packed_state_has_no_exponent():
    system = sweeps.training(loss, jnp.ones(12), packed)
    with pytest.raises(TypeError, match="no derivative"):
        dynamics.lyapunov(system, {"learning_rate": [0.1]}, steps=50, transient=10, progress=False)
