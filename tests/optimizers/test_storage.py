"""bfloat16 and packed moments."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from tests.optimizers.support import (
    MAKERS,
    both_rules,
    descend,
    every_optimizer,
    every_storage,
    first_fast,
    noisy_gradients,
    reference,
    updates_for,
)

STEPS, SIZE = 20_000, 128
KINDS = ("constant", "noisy", "decaying", "growing", "sparse", "heavy-tailed")
narrow_storages = pytest.mark.parametrize("state_dtype", [jnp.bfloat16, "packed"])


@functools.cache
def streams(least, most):
    """Gradients of shape (steps, kinds, weights), with scales from 10**least to 10**most."""
    rng = np.random.default_rng(0)
    scales, noise = 10 ** rng.uniform(least, most, SIZE), rng.standard_normal((STEPS, SIZE))
    fall = np.geomspace(1, 0.01, STEPS)[:, None]
    kinds = (
        np.ones_like(noise),
        noise,
        (1 + 0.3 * noise) * fall,
        (1 + 0.3 * noise) * fall[::-1],
        noise * (rng.random(noise.shape) < 0.05),
        rng.standard_t(2, noise.shape),
    )
    return jnp.asarray(np.stack(kinds, 1) * scales, jnp.float32)


def late_steps(tx, grads):
    """Each weight's total distance over the last 500 steps."""

    def step(carried, grad):
        update, state = tx.update(grad, carried[0])
        late = state.inner_state.count > len(grads) - 500
        return (state, carried[1] + late * abs(update)), None

    return jax.lax.scan(step, (tx.init(grads[0]), 0 * grads[0]), grads)[0][1]


def assert_median_step_within(slack, make, state_dtype, grads):
    full, narrow = (late_steps(make(1.0, state_dtype=d), grads) for d in (None, state_dtype))
    ratios = dict(zip(KINDS, np.median(narrow / full, 1), strict=True))
    assert ratios == pytest.approx(dict.fromkeys(KINDS, 1), abs=slack)


@pytest.mark.parametrize("name", first_fast(MAKERS, 2))
@pytest.mark.parametrize(("state_dtype", "slack"), [(jnp.bfloat16, 0.03), ("packed", 0.02)])
def test_the_median_step_is_float32s(name, state_dtype, slack):
    assert_median_step_within(slack, MAKERS[name], state_dtype, streams(-2, 1))


@pytest.mark.slow
@pytest.mark.parametrize("scales", [(-18, -12), (-9, -4), (4, 14)])
@pytest.mark.parametrize(
    ("name", "decays"),
    [
        ("adadelta", {"rho": 0.0}),
        ("adadelta", {"rho": 0.5}),
        ("adadelta", {"rho": 0.95}),
        ("adadelta", {"rho": 0.9999}),
        ("paper", {"b1": 0.0, "b2": 0.9999}),
        ("torch", {"b1": 0.98, "b2": 0.0}),
        ("optax", {"b1": 0.98, "b2": 0.9999}),
    ],
    ids=str,
)
def test_packed_steps_at_any_scale_and_the_extreme_decays(scales, name, decays):
    make = functools.partial(MAKERS[name], **decays)
    assert_median_step_within(0.02, make, "packed", streams(*scales))


@pytest.mark.parametrize("rho", first_fast([0.9, 0.5, 0.8, 0.99]))
def test_bfloat16_adadelta_does_not_drift_under_steady_gradients(rho):
    make = functools.partial(optax_ada.adadelta, rho=rho)
    assert_median_step_within(0.03, make, jnp.bfloat16, streams(-2, 1))


@both_rules
def test_bytes_for_each_weight(make):
    def size(state_dtype, dtype=jnp.float32):
        state = make(1.0, state_dtype=state_dtype, last=True).init(jnp.ones(9, dtype))
        return sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim) / 9

    assert size(None) == 2 * size(jnp.bfloat16)
    assert (size("packed"), size("packed", jnp.bfloat16)) == (4, 6)


@every_optimizer
def test_each_packed_step_is_near_the_formula(make):
    grads = noisy_gradients()
    updates, _ = updates_for(make(1.0, state_dtype="packed"), grads)
    expected = reference(make, grads)
    assert np.linalg.norm(updates - expected) < 0.06 * np.linalg.norm(expected)


def test_packed_with_one_maximum_for_each_leaf():
    grads, make = noisy_gradients(), MAKERS["torch"]
    updates, _ = updates_for(make(1.0, max_scope="leaf", state_dtype="packed"), grads)
    expected = reference(make, grads, max_scope="leaf")
    assert np.linalg.norm(updates - expected) < 0.06 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["adadelta", "optax"])
def test_unpacked_shows_the_moments_and_continues_in_float32(name):
    make = MAKERS[name]
    grads, packed = noisy_gradients(60), make(1.0, state_dtype="packed")
    tx, exact = (optax.chain(optax.identity(), each) for each in (packed, make(1.0)))
    read = optax_ada.unpacked(updates_for(tx, grads)[1])
    expected = updates_for(exact, grads)[1]
    chex.assert_trees_all_equal_shapes_and_dtypes(read, expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (read, expected)), strict=True):
        assert np.linalg.norm(ours - theirs) <= 0.06 * np.linalg.norm(theirs)
    chex.assert_trees_all_close(tx.update(grads[0], read), exact.update(grads[0], read), rtol=1e-6)


@both_rules
@every_storage
@pytest.mark.parametrize("dtype", first_fast([jnp.float32, jnp.bfloat16]))
def test_a_zero_gradient_moves_nothing(make, state_dtype, dtype):
    weights = jnp.asarray(noisy_gradients(1)[0], dtype)
    tx = make(1.0, state_dtype=state_dtype, last=True)
    np.testing.assert_array_equal(descend(tx, weights, jnp.zeros((100, 64), dtype))[0], weights)


@both_rules
def test_nan_stays_in_a_packed_word(make):
    grads = np.ones((50, 2), np.float32)
    grads[3, 0] = np.nan
    updates, state = updates_for(make(1.0, state_dtype="packed"), grads)
    assert np.isnan(updates[3:, 0]).all()
    assert np.isfinite(updates[:, 1]).all()
    assert np.isnan(
        optax_ada.unpacked(state).inner_state[1 if make is optax_ada.adadelta else 3][0]
    )


@narrow_storages
def test_rounding_noise_goes_on_at_the_largest_count(state_dtype):
    tx, ones = optax_ada.scale_by_amsgrad(state_dtype=state_dtype), jnp.ones((3000, 64))
    state = tx.init(ones[0])._replace(count=jnp.int32(2**31 - 1))
    _, state = descend(tx, ones[0], ones, state)
    nu = np.asarray(optax_ada.unpacked(state).nu, float)
    assert nu.mean() == pytest.approx(1 - 0.999**3000, abs=0.01)
    assert state.count > 2**30


@both_rules
def test_each_vmapped_packed_run_is_its_own(make):
    name, grads = "rho" if make is optax_ada.adadelta else "b2", noisy_gradients(30)

    @jax.jit
    def run(decay, scale):
        return descend(
            make(1.0, state_dtype="packed", **{name: decay}), 0 * grads[0], grads * scale
        )[0]

    decays, scales = jnp.array([0.5, 0.99, 0.9]), jnp.array([1.0, 8.0, np.nan])
    together = jax.vmap(run)(decays, scales)
    np.testing.assert_allclose(together, list(map(run, decays, scales)), rtol=1e-2, atol=1e-3)
    assert np.isnan(together).any(1).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("make", "name", "limit"),
    [
        (optax_ada.amsgrad, "b1", 0.98),
        (optax_ada.amsgrad, "b2", 0.9999),
        (optax_ada.adadelta, "rho", 0.9999),
    ],
)
def test_packed_refuses_slower_decays(make, name, limit):
    def step(decay):
        tx = make(1.0, state_dtype="packed", **{name: decay})
        return tx.update(1.0, tx.init(1.0))[0]

    beyond, traced = (1 + limit) / 2, jax.jit(jax.vmap(step))
    message = rf"{name} must be in \[0, {limit}\] with state_dtype"
    with pytest.raises(ValueError, match=message):
        step(beyond)
    assert np.isnan(traced(jnp.array([0.5, beyond, -0.1]))).tolist() == [False, True, True]
    assert traced(jnp.array([0.5, limit]))[1] == pytest.approx(float(step(limit)), rel=0.07)


@both_rules
def test_what_packed_state_cannot_do_is_an_error(make):
    tx, ones = make(1.0, state_dtype="packed"), jnp.ones(3)
    state = tx.init(ones)
    with pytest.raises(TypeError, match="complex"):
        tx.init(ones * 1j)
    with pytest.raises(TypeError, match="complex"):
        tx.update(ones * 1j, state)
    with pytest.raises(TypeError, match="no derivative"):
        jax.jacfwd(lambda grad: tx.update(grad, state)[0])(ones)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda decay: make(1.0, decay, state_dtype="packed").update(ones, state)[0][0])(
            0.9
        )
    with pytest.raises(TypeError, match="must stay uint32"):
        tx.update(ones, optax.tree.cast(state, jnp.float32))
    with pytest.raises(TypeError, match="not this optimizer's"):
        make(1.0).update(ones, state)
