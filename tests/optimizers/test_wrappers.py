"""The contract for Optax's wrappers and JAX's transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from tests.optimizers.support import (
    both_rules,
    descend,
    donated_step,
    every_optimizer,
    every_storage,
    first_fast,
    noisy_gradients,
)

GRADS = {"a": noisy_gradients(12, 6).reshape(12, 2, 3), "b": noisy_gradients(12, 4, seed=1)}
PARAMS = {"a": np.ones((2, 3), np.float32), "b": np.ones(4, np.float32)}


@every_optimizer
@pytest.mark.parametrize(
    "wrap",
    [
        optax.flatten,
        lambda tx: optax.chain(optax.identity(), tx),
        lambda tx: optax.apply_if_finite(tx, 1),
        lambda tx: optax.partition({"x": tx, "y": tx}, {"a": "x", "b": "y"}),
        lambda tx: optax.chain(
            *(optax.masked(tx, {"a": a, "b": b}) for a, b in [(1, 0), (0, 1), (0, 0)])
        ),
    ],
    ids=["flatten", "chain", "apply_if_finite", "partition", "masked"],
)
def test_a_neutral_wrapper_changes_nothing(make, wrap):
    tx = make(0.1, weight_decay=0.1)
    expected, _ = descend(tx, PARAMS, GRADS)
    chex.assert_trees_all_close(descend(wrap(tx), PARAMS, GRADS)[0], expected, atol=1e-5)


@both_rules
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_multi_steps(make, dtype):
    params, grads = optax.tree.cast(PARAMS, dtype), optax.tree.cast(GRADS, dtype)
    repeated = jax.tree.map(lambda g: np.repeat(g, 3, 0), grads)
    weights, _ = descend(optax.MultiSteps(make(0.01, last=True), 3), params, repeated)
    chex.assert_trees_all_close(
        weights, descend(make(0.01, last=True), params, grads)[0], atol=1e-5
    )


@every_optimizer
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_tree_map_params(make, dtype):
    tx = make(0.1, last=True)
    state = tx.init({**PARAMS, "a": PARAMS["a"].astype(dtype)})
    labels = {"a": "rows", "b": "whole"}
    mapped = optax.tree_map_params(
        tx, lambda _, label: label, state, labels, transform_non_params=lambda _: None
    )
    assert mapped.inner_state[1] == labels
    assert mapped.inner_state.count is None


@pytest.mark.parametrize("arguments", [{"max_scope": "leaf"}, {"state_dtype": "packed"}])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_tree_map_params_gives_out_shardings(arguments, dtype):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P()))
    tx, params = optax_ada.amsgrad(0.1, last=True, **arguments), optax.tree.cast(PARAMS, dtype)
    shardings = optax.tree_map_params(
        tx,
        lambda _, sharding: sharding,
        jax.eval_shape(tx.init, params),
        dict.fromkeys(params, split),
        transform_non_params=lambda _: whole,
    )
    state = jax.jit(tx.init, out_shardings=shardings)(params).inner_state
    assert all(x.sharding == (split if x.ndim else whole) for x in jax.tree.leaves(state))


@every_optimizer
def test_extra_arguments_and_a_saturated_count(make):
    tx, most = make(0.1), jnp.int32(2**31 - 1)
    state = optax.tree.set(tx.init(PARAMS), count=most)
    updates, state = tx.update(PARAMS, state, PARAMS, value=1.0, anything="else")
    assert state.inner_state.count == most
    assert ((updates["b"] < 0) & (updates["b"] > -1)).all()


@every_optimizer
def test_each_vmapped_lane_is_its_own_run(make):
    if make is optax_ada.adadelta:
        lanes = {"rho": [0.0, 0.9, 0.9]}
    else:
        lanes = {"b1": [0.0, 0.9, 0.9], "b2": [0.25, 0.99, 0.9], "eps_root": [0.0, 0.1, 0.0]}
    lanes |= {
        "learning_rate": [0.1, 0.01, np.nan],
        "eps": [1e-3, 1e-6, 1],
        "weight_decay": [0, 0.1, 0],
    }

    def run(arguments):
        return descend(make(**arguments), PARAMS, GRADS)[0]["a"]

    together = jax.vmap(run)({name: jnp.array(values) for name, values in lanes.items()})
    for lane in range(2):
        alone = run({name: values[lane] for name, values in lanes.items()})
        np.testing.assert_allclose(together[lane], alone, atol=1e-5)
    assert np.isnan(together[2]).all()


@every_optimizer
@pytest.mark.parametrize(
    "arguments",
    [{}, {"weight_decay": 0.1}, {"state_dtype": jnp.bfloat16}, {"state_dtype": "packed"}],
    ids=["default", "decay", "half", "packed"],
)
@pytest.mark.parametrize("dtype", first_fast([jnp.float32, jnp.bfloat16, jnp.float16]))
def test_a_donated_step_needs_no_temporaries(make, arguments, dtype):
    tx = make(optax.cosine_decay_schedule(1.0, 100), last=True, **arguments)
    params = [jnp.ones(100_000, dtype), jnp.ones((3, 3, 100, 100), dtype)]
    arguments = params, tx.init(params), jax.tree.map(jnp.copy, params)
    compiled = donated_step(tx).lower(*arguments).compile()
    # A few scalars, against 180,000 bytes or more in each array. But an int16 carry cannot hand the
    # new weight to the next loop, so that takes one float32 temporary.
    handed_over = 4 * 190_000 * any(x.dtype == jnp.int16 for x in jax.tree.leaves(arguments))
    assert compiled.memory_analysis().temp_size_in_bytes < 4000 + handed_over
    assert (compiled(*arguments)[0][0] < 1).all()


@both_rules
@every_storage
def test_lowers_for_cuda(make, state_dtype):
    tx, params = (
        make(0.1, state_dtype=state_dtype, last=True),
        [jnp.ones(8), jnp.ones(8, jnp.bfloat16)],
    )
    exported = jax.export.export(donated_step(tx), platforms=["cuda"])(
        params, jax.eval_shape(tx.init, params), params
    )
    assert exported.platforms == ("cuda",)
    # A barrier would split the one kernel.
    assert "optimization_barrier" not in exported.mlir_module()


@both_rules
@every_storage
def test_exports_with_symbolic_shapes(make, state_dtype):
    tx = make(0.1, state_dtype=state_dtype, last=True)

    def run(grads):
        return descend(tx, grads[0], grads)[0]

    abstract = jax.ShapeDtypeStruct(jax.export.symbolic_shape("12, a, b"), jnp.bfloat16)
    exported, grads = jax.export.export(jax.jit(run))(abstract), GRADS["a"].astype(jnp.bfloat16)
    np.testing.assert_array_equal(exported.call(grads), run(grads))


@both_rules
@every_storage
def test_no_program_holds_a_callback_or_a_branch(make, state_dtype):
    tx = optax.inject_hyperparams(make, "state_dtype", jnp.float32)(
        0.1, weight_decay=0.1, state_dtype=state_dtype, last=True
    )
    params = [jnp.ones(8), jnp.ones(8, jnp.bfloat16)]
    text = donated_step(tx).lower(params, tx.init(params), params).compile().as_text()
    assert "custom-call(" not in text
    assert "conditional(" not in text
