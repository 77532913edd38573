"""16-bit weights move as float32 ones do, or the step raises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from optax_ada import amsgrad, compensated
from tests.optimizers.support import RUNTIME_ERRORS, descend, first_fast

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
    "slight scale": optax.scale(0.9),
    "ema": optax.ema(0.9),
    "schedule": optax.scale_by_schedule(optax.linear_schedule(0.0, 1.0, 100)),
    "decay": optax.add_decayed_weights(-1e-4),
    "plateau": optax.contrib.reduce_on_plateau(0.5, patience=5, min_scale=0.25),
}
raises = pytest.raises(RUNTIME_ERRORS, match=r"optax_ada\.compensated")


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
    return jax.block_until_ready(end)


def error_of_movement(tx, dtype=jnp.bfloat16, steps=1500, start=WEIGHTS, **arguments):
    narrow, wide, start = (
        np.concatenate([np.asarray(x, float).ravel() for x in jax.tree.leaves(tree)])
        for tree in (
            *(train(tx, steps, d, start=start, **arguments) for d in (dtype, jnp.float32)),
            start,
        )
    )
    return np.linalg.norm(narrow - wide) / np.linalg.norm(wide - start)


@pytest.mark.parametrize("dtype", first_fast([jnp.bfloat16, jnp.float16]))
@pytest.mark.parametrize("state_dtype", [None, "packed"])
def test_updates_that_arrive_follow_float32(dtype, state_dtype):
    small = jax.tree.map(lambda x: x / 64, WEIGHTS)
    assert error_of_movement(amsgrad(2e-5, state_dtype=state_dtype), dtype, start=small) < 0.01


@pytest.mark.parametrize("follower", first_fast(FOLLOWERS))
def test_a_follower_raises_within_50_steps_and_compensated_cures_it(follower):
    tx = optax.chain(amsgrad(1e-3), FOLLOWERS[follower])
    with raises:
        train(tx, 50)
    assert error_of_movement(compensated(tx)) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "dtype"),
    [(optax_ada.adadelta(), jnp.float16), (amsgrad(1e-3, state_dtype="packed"), jnp.bfloat16)],
)
def test_other_rules_and_types_are_watched_too(tx, dtype):
    halved = optax.chain(tx, optax.scale(0.5))
    with raises:
        train(halved, 50, dtype)
    assert error_of_movement(compensated(halved), dtype) < 0.03


def test_a_single_stalled_weight_raises():
    tx, weight = optax.chain(amsgrad(1e-3), optax.scale(0.25)), jnp.ones((), jnp.bfloat16)
    state = tx.init(weight)
    with raises:
        for _ in range(50):
            update, state = tx.update(weight, state, weight)
            weight = optax.apply_updates(weight, update).block_until_ready()


@pytest.mark.slow
def test_lookahead():
    tx, start = optax.lookahead(amsgrad(1e-3), 5, 0.5), optax.LookaheadParams.init_synced(WEIGHTS)
    with raises:
        train(tx, 50, start=start)
    assert error_of_movement(compensated(tx), start=start) < 0.03


@pytest.mark.parametrize(
    "edit",
    first_fast(
        [
            lambda w, t: jnp.where(t % 500 == 20, 1.37 * w, w),
            lambda w, t: jnp.clip(w, -1.25, 1.25),
            lambda w, t: jnp.maximum(w, 0),
            lambda w, t: w * (np.arange(16) % 4 == 0),
        ]
    ),
    ids=["now and then", "box", "non-negative", "pruning"],
)
def test_editing_the_weights_is_no_alarm(edit):
    assert error_of_movement(amsgrad(1e-3), edit=edit) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(tx, optax.freeze({"kernel": False, "scale": True})),
        lambda tx: optax.selective_transform(tx, freeze_mask={"kernel": False, "scale": True}),
        lambda tx: optax.chain(tx, optax.stateless_with_tree_map(lambda u, _: u.at[4:].set(0))),
        lambda tx: optax.chain(tx, optax.zero_nans()),
        lambda tx: optax.MultiSteps(tx, 3).gradient_transformation(),
        lambda tx: optax.apply_if_finite(tx, 3),
    ],
    ids=["freeze", "selective", "frozen rows", "zero_nans", "MultiSteps", "apply_if_finite"],
)
def test_wrappers_that_leave_updates_alone_are_no_alarm(wrap):
    assert error_of_movement(wrap(amsgrad(1e-3))) < 0.03


@pytest.mark.slow
def test_a_frozen_16_bit_base_beside_float32_adapters_is_no_alarm():
    def run(follower):
        params = {"kernel": WEIGHTS["kernel"], "scale": jnp.ones(16)}
        return jax.block_until_ready(descend(optax.chain(amsgrad(1e-3), follower), params, GRADS))

    weights, _ = run(optax.freeze({"kernel": True, "scale": False}))
    np.testing.assert_array_equal(weights["kernel"], WEIGHTS["kernel"])
    with raises:
        run(optax.scale(0.1))


@pytest.mark.slow
def test_unrolled_steps_are_no_alarm():
    assert error_of_movement(amsgrad(1e-3), steps=500, unroll=4) < 0.03


@pytest.mark.slow
def test_one_run_of_a_vmap_can_raise_and_a_diverged_one_does_not():
    @jax.jit
    @jax.vmap
    def run(rate, factor):
        tx = optax.chain(amsgrad(rate), optax.stateless_with_tree_map(lambda u, _: u * factor))
        return train(tx, 100)["kernel"]

    rates, ones = jnp.array([0.0, 1e-3, 10.0, np.nan]), jnp.ones(4, jnp.bfloat16)
    with raises:
        jax.block_until_ready(run(rates, ones.at[1].set(0.5)))
    assert jnp.isfinite(run(rates, ones)).all((1, 2)).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("tx", "dtype", "checked"),
    [
        (amsgrad(1e-3), jnp.bfloat16, True),
        (amsgrad(1e-3), jnp.float32, False),
        (amsgrad(1e-3, state_dtype="packed"), jnp.float32, False),
        (compensated(amsgrad(1e-3)), jnp.bfloat16, False),
    ],
)
def test_only_bare_16_bit_weights_pay_for_the_check(tx, dtype, checked):
    weights = jnp.ones(8, dtype)
    text = jax.jit(tx.update).lower(weights, tx.init(weights), weights).compile().as_text()
    assert ('_callback"' in text, " conditional(" in text) == (checked, checked)


@pytest.mark.parametrize("tx", [amsgrad(1e-3), optax_ada.adadelta(), compensated(optax.sgd(1.0))])
def test_the_carry_is_never_skipped_silently(tx):
    weights = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(weights, tx.init(weights))
    with pytest.raises(TypeError, match="Call init after casting"):
        tx.update(weights, tx.init(jnp.ones(2)), weights)


@pytest.mark.slow
def test_infinite_weights_stay_and_nan_shows():
    weights = jnp.array([-np.inf, 1, 1], jnp.bfloat16)
    grads = jnp.ones((100, 3), jnp.bfloat16).at[5, 1].set(np.nan)
    for state_dtype in (None, "packed"):
        end, _ = descend(amsgrad(1e-3, convention="optax", state_dtype=state_dtype), weights, grads)
        np.testing.assert_allclose(np.asarray(end, float), [-np.inf, np.nan, 0.9], atol=0.01)


def test_the_rate_has_a_derivative_through_16_bit_weights():
    def end(rate, dtype):
        tx = amsgrad(rate, convention="optax")
        return descend(tx, jnp.ones((), dtype), jnp.ones(50, dtype))[0].astype(float)

    assert jax.grad(end)(1e-3, jnp.bfloat16) == pytest.approx(-50, rel=0.01)
