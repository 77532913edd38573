"""What holds for any gradients, types and trees."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_ada
from tests.optimizers.support import CONVENTIONS, MAKERS, STATE_DTYPES, every_optimizer, reference

seeds = st.integers(0, 2**32 - 1)
decays = st.sampled_from([0.0, 0.3, 0.9, 0.999, 0.999999])
storages = st.sampled_from(STATE_DTYPES)


def within_limit(decay, state_dtype):
    return min(decay, 0.9999) if state_dtype == "packed" else decay


def history(tx, grads):
    state = tx.init(grads[0])
    for grad in grads:
        update, state = tx.update(grad, state)
        yield np.asarray(update), optax_ada.unpacked(state.inner_state)


def gradients(seed, least, most):
    """Each column has its own scale, from 10**least to 10**most, and some zeros."""
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(least, most, 32)
    return (rng.uniform(-1, 1, (20, 32)) * scales * (rng.random((20, 32)) > 0.1)).astype(np.float32)


@every_optimizer
@given(seeds, decays)
def test_no_guard_changes_an_ordinary_result(make, seed, decay):
    grads, arguments = (
        gradients(seed, -30, 18),
        {"rho" if make is optax_ada.adadelta else "b2": decay},
    )
    updates = np.array([update for update, _ in history(make(1.0, **arguments), grads)])
    expected = reference(make, grads, **arguments)
    assert (abs(updates - expected) <= 1e-5 * abs(expected).max(0) + 1e-36).all()


@every_optimizer
@given(seeds, decays, storages)
def test_any_finite_gradient_gives_a_finite_downhill_step(make, seed, decay, state_dtype):
    grads, decay = gradients(seed, -30, 38.5), within_limit(decay, state_dtype)
    arguments = {"rho": decay} if make is optax_ada.adadelta else {"b1": 0, "b2": decay, "eps": 0}
    steps = history(make(1.0, state_dtype=state_dtype, **arguments), grads)
    for grad, (update, state) in zip(grads, steps, strict=True):
        chex.assert_tree_all_finite((update, state))
        assert (np.sign(update) * np.sign(grad) <= 0).all()
        assert abs(update).max() < 1100


@given(seeds, decays, st.sampled_from(CONVENTIONS), storages)
def test_the_running_maximum_never_falls(seed, b2, convention, state_dtype):
    tx = MAKERS[convention](1.0, b2=within_limit(b2, state_dtype), state_dtype=state_dtype)
    peaks = np.array([state.nu_max for _, state in history(tx, gradients(seed, -30, 38))], float)
    assert (np.diff(peaks, axis=0) >= 0).all()


@given(seeds, decays)
def test_the_paper_rule_never_raises_a_step_size(seed, b2):
    grads = gradients(seed, -6, 6)
    grads[grads == 0] = 1e-7
    updates = np.array([update for update, _ in history(optax_ada.amsgrad(1.0, 0, b2), grads)])
    sizes = -updates / grads
    assert (sizes[1:] <= sizes[:-1] * (1 + 1e-6)).all()


leaves = st.builds(
    np.ones,
    st.sampled_from([(), (0,), (3,), (2, 1, 2)]),
    st.sampled_from([jnp.bfloat16, np.float16, np.float32, np.complex64, np.int32]),
)
trees = st.recursive(
    leaves | st.none(),
    lambda nodes: st.lists(nodes, max_size=3) | st.dictionaries(st.sampled_from("ab"), nodes),
    max_leaves=5,
)


@settings(max_examples=40)
@given(trees, st.sampled_from(list(MAKERS)), storages, st.booleans())
def test_types_and_shapes_are_kept(params, name, state_dtype, leaf_scope):
    scope = {"max_scope": "leaf"} if leaf_scope and name != "adadelta" else {}
    tx = MAKERS[name](0.1, weight_decay=0.1, state_dtype=state_dtype, last=True, **scope)
    if state_dtype == "packed":
        params = jax.tree.map(np.real, params)
    state = jax.eval_shape(tx.init, params)
    result = jax.eval_shape(tx.update, params, state, params)
    assert jax.tree.structure(result) == jax.tree.structure((params, state))
    for new, old in zip(jax.tree.leaves(result), jax.tree.leaves((params, state)), strict=True):
        assert (new.shape, new.dtype) == (old.shape, old.dtype)
