"""The contract for narrow types, extreme gradients and derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from tests.optimizers.support import (
    MAKERS,
    descend,
    every_optimizer,
    every_storage,
    first_fast,
    noisy_gradients,
    reference,
    updates_for,
)

narrow_types = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


@every_optimizer
def test_moments_do_not_stall(make):
    updates, _ = updates_for(make(1.0), jnp.ones(3000, jnp.bfloat16), params=jnp.zeros(()))
    assert updates.dtype == jnp.bfloat16
    np.testing.assert_allclose(updates.astype(float), reference(make, np.ones(3000)), rtol=2**-8)


@pytest.mark.parametrize(
    "tx",
    [
        optax_ada.adadelta(1e-3, eps=1e-7, last=True),
        optax.apply_if_finite(optax_ada.amsgrad(1e-3, last=True), 3),
        optax_ada.scale_by_adadelta(),
        optax_ada.compensated(optax_ada.amsgrad(1e-3)),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_float16_gradients_for_other_weights_are_refused(tx, dtype):
    weights, grads = jnp.zeros(2, dtype), jnp.full(2, 2e-5, jnp.float16)
    for params in [weights, None] if dtype == jnp.float32 else [weights]:
        with pytest.raises(TypeError, match="widen the gradients"):
            jax.eval_shape(tx.update, grads, tx.init(weights), params)


def test_widened_float16_gradients_move_the_weight():
    grads = optax.tree.cast(jnp.full(1000, 2e-5, jnp.float16), jnp.float32)
    tx = optax.apply_if_finite(optax_ada.adadelta(1e-3, eps=1e-7), 3)
    assert descend(tx, jnp.zeros(()), grads)[0] == pytest.approx(-2e-5, rel=0.01)


@pytest.mark.parametrize("make", [MAKERS["adadelta"], MAKERS["torch"]], ids=["adadelta", "torch"])
@narrow_types
@pytest.mark.parametrize("wide_gradients", first_fast([False, True]))
def test_narrow_weights_keep_small_updates(make, dtype, wide_gradients):
    # The last weight stays among float16's subnormals.
    start = jnp.array([1.0, -3.0, 0.01, 2e-5], dtype)
    rate = 0.03 if make is optax_ada.adadelta else 2e-4
    grads = jnp.ones((500, 4), jnp.float32 if wide_gradients else dtype)
    grads = grads.at[:, -1].set(0)
    weights, state = descend(optax.apply_if_finite(make(rate, last=True), 3), start, grads)
    expected = np.asarray(start, float) + rate * reference(make, grads).sum(0)
    assert weights.dtype == dtype
    np.testing.assert_allclose(np.asarray(weights, float), expected, rtol=jnp.finfo(dtype).eps)
    np.testing.assert_allclose(state.inner_state.carry, expected, 1e-4)


def test_float16_subnormal_weights_move():
    weights, _ = descend(
        optax_ada.compensated(optax.sgd(1e-8)),
        jnp.zeros((), jnp.float16),
        jnp.ones(500, jnp.float16),
    )
    assert float(weights) == pytest.approx(-5e-6, abs=2**-25)


@every_optimizer
def test_wrapping_a_chain_makes_the_inner_optimizer_stand_down(make):
    tx = optax_ada.compensated(optax.chain(make(2e-3), optax.scale(0.5)))
    _, state = descend(tx, jnp.ones((), jnp.bfloat16), jnp.ones(500, jnp.bfloat16))
    assert state.inner_state[0].carry is None
    expected = 1 + 1e-3 * reference(make, np.ones(500)).sum()
    assert state.carry == pytest.approx(expected, abs=3e-5)


def test_compensated_leaves_wide_weights_alone():
    inner, weights, grads = optax.adam(0.1), jnp.ones(64), noisy_gradients(9)
    (ours, state), (theirs, plain) = (
        descend(tx, weights, grads) for tx in (optax_ada.compensated(inner), inner)
    )
    np.testing.assert_array_equal(ours, theirs)
    assert len(jax.tree.leaves(state)) == len(jax.tree.leaves(plain))


@every_optimizer
@every_storage
def test_a_finite_spike_leaves_the_state_finite(make, state_dtype):
    spikes = np.array([1e10, 1e20, -1e30, 1e38, -3.4e38], np.float32)
    grads = np.concatenate([spikes[None], np.ones((3000, 5), np.float32)])
    updates, state = updates_for(make(1.0, state_dtype=state_dtype), grads)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(optax_ada.unpacked(state)))
    slack = {None: 1e-5, jnp.bfloat16: 0.02, "packed": 0.1}[state_dtype]
    np.testing.assert_allclose(updates[0], np.sign(spikes) * updates[0, 0], rtol=slack)
    assert updates[0, 0] < 0
    if make is optax_ada.adadelta:
        assert (updates[-1] < -1e-3).all()


@every_optimizer
@every_storage
def test_non_finite_gradients_show(make, state_dtype):
    grads = np.array([[np.nan, np.inf, -np.inf, 1]], np.float32)
    updates, _ = updates_for(make(1.0, state_dtype=state_dtype), grads)
    assert np.isfinite(updates[0]).tolist() == [False, False, False, True]


@pytest.mark.parametrize("convention", ["paper", "torch", "keras", "optax"])
def test_b2_near_one(convention):
    make, grads = MAKERS[convention], np.ones(1000, np.float32)
    updates, _ = updates_for(make(1.0, b2=0.999999), grads)
    np.testing.assert_allclose(updates, reference(make, grads, b2=0.999999), rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, optax.inject_hyperparams], ids=["direct", "inject"])
def test_rising_b2_is_corrected_by_its_product(wrap):
    tx = wrap(optax_ada.amsgrad)(1.0, b2=optax.linear_schedule(0.9, 0.999, 100), convention="torch")
    np.testing.assert_allclose(updates_for(tx, jnp.ones(150))[0], -1, rtol=1e-5)


@pytest.mark.parametrize("convention", ["paper", "torch", "keras", "optax"])
def test_no_eps_is_safe(convention):
    updates, _ = updates_for(MAKERS[convention](1.0, eps=0), np.array([[0, 1e-30, 1]], np.float32))
    assert updates[0, 0] == 0
    assert updates[0, 2] <= updates[0, 1] < 0


@every_optimizer
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_derivative_at_a_zero_gradient(make, jacobian):
    tx, grad = make(1.0), jnp.array([0.0, 1e-4])
    slopes = np.diag(jacobian(lambda g: tx.update(g, tx.init(g))[0])(grad))
    h = np.array([1e-16, 1e-9])
    up, down = (reference(make, [np.asarray(grad, float) + sign * h])[0] for sign in (1, -1))
    np.testing.assert_allclose(slopes, (up - down) / (2 * h), rtol=2e-2)
    assert slopes[0] == pytest.approx((up - down)[0] / 2e-16, rel=1e-5)


@every_optimizer
@pytest.mark.parametrize("state_dtype", first_fast([None, jnp.bfloat16]))
def test_gradient_of_a_hyperparameter(make, state_dtype):
    name, grads = "rho" if make is optax_ada.adadelta else "b1", noisy_gradients(5)
    grads[:, 0] = 0

    def total(decay):
        return descend(make(1.0, state_dtype=state_dtype, **{name: decay}), grads[0] * 0, grads)[
            0
        ].sum()

    up, down = (reference(make, grads, **{name: 0.8 + h}).sum() for h in (1e-6, -1e-6))
    assert jax.grad(total)(0.8) == pytest.approx(
        (up - down) / 2e-6, rel=0.1 if state_dtype else 1e-3
    )


@every_optimizer
def test_complex_gradients(make):
    grads = (noisy_gradients(20) + 1j * noisy_gradients(20, seed=1)).astype(np.complex64)
    updates, state = updates_for(make(1.0), grads)
    np.testing.assert_allclose(updates, reference(make, grads), rtol=1e-4)
    assert state.inner_state[1 if make is optax_ada.adadelta else 2].dtype == jnp.float32
    with pytest.raises(TypeError, match="both must be real, or both complex"):
        descend(make(1.0), grads[0].real, grads)


@pytest.mark.parametrize("make", first_fast(MAKERS.values(), 2), ids=MAKERS)
@pytest.mark.parametrize("x64", first_fast([True, False]))
def test_strict_promotion(make, x64):
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        params = [jnp.ones(2, dtype) for dtype in (jnp.bfloat16, jnp.float32, float, complex)]

        def step(rate):
            stored = functools.partial(make, rate, weight_decay=rate, last=True)
            tx = stored(state_dtype=None if x64 else jnp.bfloat16)
            packed, real = stored(state_dtype="packed"), params[:3]
            return [
                *tx.update(params, tx.init(params), params)[0],
                *packed.update(real, packed.init(real), real)[0],
            ]

        for updates in (step(0.5), jax.jit(step)(0.5)):
            assert [update.dtype for update in updates] == [
                param.dtype for param in params + params[:3]
            ]
