"""The contract for arguments and trees."""

import chex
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
)


def first_update(tx, grads, params):
    return tx.update(grads, tx.init(params), params)[0]


def test_adadelta_descends_by_default():
    assert first_update(optax_ada.adadelta(), 1.0, 0.0) == pytest.approx(-4.47209123e-3, rel=1e-6)


@pytest.mark.parametrize(
    ("make", "name", "value", "message"),
    [
        (optax_ada.amsgrad, "b2", 1, r"in \[0, 1\); got 1"),
        (optax_ada.amsgrad, "b1", np.float32(-0.5), "got -0.5"),
        (optax_ada.amsgrad, "eps", -1e-8, ">= 0; got -1e-08"),
        (optax_ada.amsgrad, "eps_root", float("inf"), "finite"),
        (optax_ada.amsgrad, "convention", "adam", "'paper'.*got 'adam'"),
        (optax_ada.amsgrad, "max_scope", "tree", "'leaf'; got 'tree'"),
        (optax_ada.amsgrad, "state_dtype", jnp.float16, "exponent range"),
        (optax_ada.amsgrad, "state_dtype", jnp.int8, "cannot hold"),
        (optax_ada.amsgrad, "state_dtype", jnp.float64, "64-bit mode"),
        (optax_ada.adadelta, "rho", jnp.asarray(1.5), "got 1.5"),
        (optax_ada.adadelta, "eps", 0, "no weight ever moves"),
        (optax_ada.adadelta, "learning_rate", -1, "got -1"),
        (optax_ada.adadelta, "learning_rate", float("nan"), "got nan"),
        (optax_ada.adadelta, "learning_rate", "1e-3", "got '1e-3'"),
        (optax_ada.adadelta, "learning_rate", None, "got None"),
        (optax_ada.adadelta, "learning_rate", np.ones(3), "vmap"),
        (optax_ada.adadelta, "weight_decay", -0.1, "got -0.1"),
        (optax_ada.adadelta, "decoupled_weight_decay", "no", "got 'no'"),
        (optax_ada.amsgrad, "last", "no", "got 'no'"),
    ],
)
def test_bad_arguments_are_named(make, name, value, message):
    with pytest.raises((TypeError, ValueError), match=f"{name}.*{message}"):
        make(**{"learning_rate": 1.0, name: value})


@every_optimizer
@pytest.mark.parametrize("form", [int, np.float64, np.int64, np.array, jnp.asarray])
def test_numbers_in_any_form(make, form):
    update = first_update(make(form(2)), form(3), np.zeros(()))
    assert update == pytest.approx(2 * reference(make, [3])[0], rel=1e-6)


@every_optimizer
def test_a_wrong_shape_is_named(make):
    tx, params = make(1.0), {"layer": {"w": jnp.ones(3)}}
    with pytest.raises(ValueError, match=r"\['layer'\]\['w'\] has shape \(3, 1\).*\(3,\)"):
        first_update(tx, {"layer": {"w": jnp.ones((3, 1))}}, params)
    with pytest.raises(ValueError, match="another model"):
        tx.update(params, tx.init({"other": jnp.ones(3)}))
    with pytest.raises(TypeError, match="not this optimizer's"):
        tx.update(params, optax.amsgrad(1.0).init(params))


@pytest.mark.parametrize("make", first_fast([optax_ada.amsgrad, optax_ada.adadelta]))
@every_storage
def test_leaves_with_no_gradient_are_left_alone(make, state_dtype):
    tx = make(1.0, weight_decay=0.1, state_dtype=state_dtype, last=True)
    frozen = {
        "count": jnp.array(16777217),
        "flag": jnp.array([True]),
        "skipped": {"half": jnp.ones(2, jnp.bfloat16), "single": jnp.ones(2)},
    }
    params = {**frozen, "w": jnp.ones(2), "none": None, "empty": jnp.zeros((0, 3))}
    grads = {**params, "count": np.zeros((), jax.dtypes.float0), "skipped": None}
    before = tx.update(params, tx.init(params), params)[1]
    updates, after = tx.update(grads, before, params)
    new = optax.apply_updates(params, updates)
    chex.assert_trees_all_equal_dtypes(updates, params)
    chex.assert_trees_all_equal({name: new[name] for name in frozen}, frozen)
    moments = (optax_ada.unpacked(state).inner_state[1]["skipped"] for state in (before, after))
    chex.assert_trees_all_equal(*moments)
    assert (new["w"] < 1).all()


@every_optimizer
@pytest.mark.parametrize("tree", [{}, (), None, {"a": None}])
def test_empty_trees(make, tree):
    assert first_update(make(1.0), tree, tree) == tree


@every_optimizer
def test_a_key_leaf_is_refused(make):
    with pytest.raises(TypeError, match=r"\['rng'\] is a PRNG key.*filter"):
        make(1.0).init({"rng": jax.random.key(0)})


@pytest.mark.parametrize(("decoupled", "expected"), [(False, -0.1), (True, -0.001)])
@pytest.mark.parametrize(
    "mask", [{"w": True, "bias": False}, lambda params: {name: name == "w" for name in params}]
)
def test_weight_decay(decoupled, expected, mask):
    tx = MAKERS["torch"](
        0.1, weight_decay=0.01, decoupled_weight_decay=decoupled, weight_decay_mask=mask
    )
    updates = first_update(tx, {"w": [0.0], "bias": [0.0]}, {"w": [1.0], "bias": [1.0]})
    assert updates == {"w": [pytest.approx(expected, rel=1e-5)], "bias": [0]}


@pytest.mark.parametrize("decoupled", [False, True])
def test_scheduled_weight_decay_matches_optax(decoupled):
    decay, grads, params = optax.linear_schedule(0.5, 0.0, 20), noisy_gradients(30), jnp.ones(64)
    ours = optax_ada.adadelta(0.5, 0.9, weight_decay=decay, decoupled_weight_decay=decoupled)
    theirs = optax.adadelta(0.5, weight_decay=decay)
    if decoupled:
        links = optax.scale_by_adadelta(), optax.add_decayed_weights(decay), optax.scale(-0.5)
        theirs = optax.chain(*links)
    np.testing.assert_allclose(*(descend(tx, params, grads)[0] for tx in (ours, theirs)), atol=1e-6)
    with pytest.raises(ValueError, match="needs the weights"):
        ours.update(params, ours.init(params))


@pytest.mark.parametrize("form", ["state", "dict", "function"])
def test_a_mask_made_from_an_nnx_model(form):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(2, 3, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    kernel = model.kernel[...]
    flags = jax.tree.map(lambda x: x.ndim > 1, nnx.state(model, nnx.Param))
    mask = {"state": flags, "dict": nnx.to_pure_dict(flags), "function": lambda _: flags}[form]
    tx = optax_ada.amsgrad(
        1.0, weight_decay=0.5, decoupled_weight_decay=True, weight_decay_mask=mask
    )
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, nnx.grad(lambda model: 0.0)(model))
    np.testing.assert_array_equal(model.kernel[...], kernel / 2)
    np.testing.assert_array_equal(model.bias[...], 1)


@every_optimizer
def test_weight_decay_is_never_dropped_silently(make):
    def without_params(decay):
        tx = make(1.0, weight_decay=decay)
        return tx.update(1.0, tx.init(1.0))[0]

    with pytest.raises(ValueError, match="needs the weights"):
        without_params(0.1)
    assert np.isnan(jax.jit(without_params)(0.1))
    assert jax.jit(without_params)(0.0) == pytest.approx(without_params(0.0))


@pytest.mark.parametrize("make", [optax_ada.adadelta, optax_ada.amsgrad])
def test_inject_hyperparams_on_bfloat16_weights(make):
    weight = jnp.zeros((), jnp.bfloat16)
    with pytest.raises(TypeError, match=r"hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(make)(1.0, last=True).init(weight)
    tx = optax.inject_hyperparams(make, hyperparam_dtype=jnp.float32)(1.0, last=True)
    expected = first_update(make(1.0, last=True), weight + 1, weight)
    assert first_update(tx, weight + 1, weight) == expected


@pytest.mark.parametrize("make", [optax_ada.adadelta, optax_ada.amsgrad])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("state_dtype", jnp.bfloat16),
        ("weight_decay_mask", lambda params: jax.tree.map(lambda p: p.ndim > 1, params)),
    ],
)
def test_inject_hyperparams_with_a_callable(make, name, value):
    params, arguments = [jnp.ones((2, 2)), jnp.ones(2)], {"weight_decay": 0.1, name: value}
    with pytest.raises(TypeError, match=f"static_args=\\('{name}'"):
        optax.inject_hyperparams(make)(1.0, **arguments).init(params)
    tx = optax.inject_hyperparams(make, static_args=name)(1.0, **arguments)
    expected = first_update(make(1.0, **arguments), params, params)
    chex.assert_trees_all_close(first_update(tx, params, params), expected, rtol=1e-2)
