"""16-bit weights move as float32 ones do."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ada
from optax_ada import amsgrad, compensated
from tests.optimizers.support import both_rules, descend, first_fast

RNG = np.random.default_rng(0)
WEIGHTS = {
    "kernel": RNG.standard_normal((16, 16)).astype(jnp.bfloat16),
    "scale": np.ones(16, jnp.bfloat16),
}
GRADS = {
    name: (RNG.standard_normal((1500, *x.shape)) + 0.3 * RNG.standard_normal(x.shape)).astype(
        x.dtype
    )
    for name, x in WEIGHTS.items()
}
FOLLOWERS = {
    "scale": optax.scale(0.5),
    "one layer scaled": optax.masked(optax.scale(0.1), {"kernel": False, "scale": True}),
    "a layer thawed": optax.masked(
        optax.scale_by_schedule(lambda t: 1.0 * (t > 700)), {"kernel": True, "scale": False}
    ),
    "ema": optax.ema(0.9),
    "schedule": optax.scale_by_schedule(optax.linear_schedule(0.0, 1.0, 100)),
    "decay": optax.add_decayed_weights(-1e-4),
    "plateau": optax.contrib.reduce_on_plateau(0.5, patience=5, min_scale=0.25),
}
narrow_types = pytest.mark.parametrize("dtype", first_fast([jnp.bfloat16, jnp.float16]))
both_carries = pytest.mark.parametrize("state_dtype", [None, "packed"])


def train(tx, steps, dtype=jnp.bfloat16, edit=None, start=WEIGHTS, unroll=1):
    def step(carried, inputs):
        (weights, state), (t, grads) = carried, inputs
        updates, state = optax.with_extra_args_support(tx).update(grads, state, weights, value=1.0)
        weights = optax.apply_updates(weights, updates)
        if edit:
            weights = jax.tree.map(lambda weight: edit(weight, t).astype(weight.dtype), weights)
        return (weights, state), None

    start, grads = jax.tree.map(lambda x: jnp.asarray(x, dtype), (start, GRADS))
    inputs = jnp.arange(steps), jax.tree.map(lambda g: g[:steps], grads)
    end, _ = jax.lax.scan(step, (start, tx.init(start)), inputs, unroll=unroll)[0]
    return end


def error_of_movement(tx, dtype=jnp.bfloat16, steps=1500, start=WEIGHTS, **arguments):
    narrow, wide, start = (
        np.concatenate([np.asarray(x, float).ravel() for x in jax.tree.leaves(tree)])
        for tree in (
            *(train(tx, steps, d, start=start, **arguments) for d in (dtype, jnp.float32)),
            start,
        )
    )
    return np.linalg.norm(narrow - wide) / np.linalg.norm(wide - start)


@both_rules
@narrow_types
def test_16_bit_weights_must_be_declared(make, dtype):
    weights, message = [jnp.ones(2), jnp.ones(2, dtype)], r"optax_ada\.compensated\(.*last=True"
    with pytest.raises(ValueError, match=message):
        optax.chain(make(0.1), optax.scale(0.5)).init(weights)
    with pytest.raises(ValueError, match=message):
        make(0.1).update(weights, make(0.1, last=True).init(weights), weights)


@narrow_types
@both_carries
def test_small_updates_follow_float32(dtype, state_dtype):
    small = jax.tree.map(lambda x: x / 64, WEIGHTS)
    tx = amsgrad(2e-5, state_dtype=state_dtype, last=True)
    assert error_of_movement(tx, dtype, start=small) < 0.01


@both_carries
def test_last_is_the_wrapper(state_dtype):
    arguments = {"weight_decay": 0.1, "state_dtype": state_dtype}
    ways = amsgrad(1e-3, last=True, **arguments), compensated(amsgrad(1e-3, **arguments))
    (ours, state), (wrapped, outer) = (descend(tx, WEIGHTS, GRADS) for tx in ways)
    chex.assert_trees_all_equal((ours, state.carry), (wrapped, outer.carry))


@pytest.mark.parametrize("follower", first_fast(FOLLOWERS, 3))
def test_a_wrapped_chain_follows_float32(follower):
    assert error_of_movement(compensated(optax.chain(amsgrad(1e-3), FOLLOWERS[follower]))) < 0.03


@narrow_types
def test_weights_decay_to_zero_as_in_float32(dtype):
    tx, zeros = amsgrad(1e-3, weight_decay=1e-2, last=True), jnp.zeros((3000, 16))
    start = (WEIGHTS["kernel"][0] / 8).astype(dtype)
    expected, _ = descend(tx, start.astype(jnp.float32), zeros)
    ours, _ = descend(tx, start, zeros.astype(dtype))
    assert abs(expected).max() < 1e-3
    np.testing.assert_allclose(ours.astype(float), expected, rtol=0.01, atol=1e-7)


@pytest.mark.slow
def test_lookahead():
    tx, start = optax.lookahead(amsgrad(1e-3), 5, 0.5), optax.LookaheadParams.init_synced(WEIGHTS)
    assert error_of_movement(compensated(tx), start=start) < 0.03


@pytest.mark.parametrize(
    "edit",
    first_fast(
        [
            lambda w, t: jnp.where(t % 500 == 20, 1.37 * w, w),
            lambda w, t: jnp.clip(w, -1.25, 1.25),
            lambda w, t: jnp.maximum(w, 0),
            lambda w, t: jnp.where(t == 20, 1.0, w),
            lambda w, t: w * (np.arange(16) % 4 == 0),
        ]
    ),
    ids=["now and then", "box", "non-negative", "reset", "pruning"],
)
def test_an_edit_of_the_weights_wins(edit):
    assert error_of_movement(amsgrad(1e-3, last=True), edit=edit) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(tx, optax.freeze({"kernel": False, "scale": True})),
        lambda tx: optax.selective_transform(tx, freeze_mask={"kernel": False, "scale": True}),
        lambda tx: optax.chain(tx, optax.zero_nans()),
        lambda tx: optax.MultiSteps(tx, 3).gradient_transformation(),
        lambda tx: optax.apply_if_finite(tx, 3),
    ],
    ids=["freeze", "selective", "zero_nans", "MultiSteps", "apply_if_finite"],
)
def test_wrappers_that_leave_updates_alone(wrap):
    assert error_of_movement(wrap(amsgrad(1e-3, last=True))) < 0.03


@pytest.mark.slow
@both_carries
def test_unrolled_steps_follow_float32(state_dtype):
    tx = amsgrad(1e-3, state_dtype=state_dtype, last=True)
    assert error_of_movement(tx, steps=500, unroll=4) < 0.03


ADDING = compensated(optax.identity())
add_up = jax.jit(lambda weights, updates: descend(ADDING, weights, updates))


@given(st.integers(0, 2**32 - 1), st.sampled_from([jnp.bfloat16, jnp.float16]))
def test_the_weight_is_the_rounded_sum_of_its_updates(seed, dtype):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-6, 3, 64)
    start = (scales * rng.standard_normal(64)).astype(dtype)
    updates = (scales * 10 ** rng.uniform(-4, 0, 64) * rng.standard_normal((50, 64))).astype(dtype)
    sums = start.astype(float) + updates.astype(float).cumsum(0)

    weights, _ = add_up(start, updates.astype(np.float32))
    half_step = np.spacing(abs(sums[-1]).astype(dtype)).astype(float) / 2
    noise = 1e-6 * abs(sums).max(0)
    assert (abs(np.asarray(weights, float) - sums[-1]) <= half_step + noise).all()

    # Near a change of sign a 16-bit update may not hold the whole move. That costs its rounding.
    weights, _ = add_up(start, updates)
    lost = float(jnp.finfo(dtype).eps) * abs(updates.astype(float)).sum(0)
    assert (abs(np.asarray(weights, float) - sums[-1]) <= 2 * half_step + noise + lost).all()


@pytest.mark.parametrize(
    "tx", [amsgrad(1e-3, last=True), optax_ada.adadelta(last=True), compensated(optax.sgd(1.0))]
)
def test_the_carry_is_never_skipped_silently(tx):
    weights = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(weights, tx.init(weights))
    with pytest.raises(TypeError, match="Call init after casting"):
        tx.update(weights, tx.init(jnp.ones(2)), weights)


def test_a_leaf_left_out_of_grads_and_params_keeps_its_carry():
    tx, part = amsgrad(1e-4, last=True), {**WEIGHTS, "scale": None}
    _, before = tx.update(WEIGHTS, tx.init(WEIGHTS), WEIGHTS)
    updates, after = tx.update(part, before, part)
    np.testing.assert_array_equal(updates["scale"], 0)
    np.testing.assert_array_equal(after.carry["scale"], before.carry["scale"])
    assert (after.carry["kernel"] != before.carry["kernel"]).all()


@narrow_types
@both_carries
def test_infinite_weights_stay_and_nan_shows(dtype, state_dtype):
    weights = jnp.array([-np.inf, 1, 1], dtype)
    grads = jnp.ones((100, 3), dtype).at[5, 1].set(np.nan)
    tx = amsgrad(1e-3, convention="optax", state_dtype=state_dtype, last=True)
    end, _ = descend(tx, weights, grads)
    np.testing.assert_allclose(np.asarray(end, float), [-np.inf, np.nan, 0.9], atol=0.01)


@narrow_types
@pytest.mark.parametrize("derivative", first_fast([jax.grad, jax.jacfwd]))
def test_derivatives_are_float32s(dtype, derivative):
    def end(start_and_rate, dtype):
        start, rate = start_and_rate
        tx = amsgrad(rate, weight_decay=10.0, decoupled_weight_decay=True, last=True)
        return descend(tx, start.astype(dtype), jnp.ones(10, dtype))[0].astype(float)

    ours, expected = (derivative(end)(jnp.array([1.0, 5e-3]), d) for d in (dtype, jnp.float32))
    np.testing.assert_allclose(ours, expected, rtol=0.02)
