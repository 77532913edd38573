"""Orbax checkpoints, new and stored.

Never rewrite the files in tests/stored: every release must keep opening them.
"""

import shutil
from pathlib import Path

import chex
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import optax_ada
from tests.optimizers.support import descend, first_fast

STORED = Path(__file__).parents[1] / "stored"
LAYOUTS = {
    "adadelta": (optax_ada.adadelta(), jnp.float32),
    "adadelta-half": (optax_ada.adadelta(state_dtype=jnp.bfloat16), jnp.bfloat16),
    "amsgrad": (optax_ada.amsgrad(0.01, convention="torch"), jnp.float32),
    "amsgrad-half": (optax_ada.amsgrad(0.01, state_dtype=jnp.bfloat16), jnp.bfloat16),
    "amsgrad-leaf": (optax_ada.amsgrad(0.01, max_scope="leaf"), jnp.float32),
    "scale-by-adadelta": (optax_ada.scale_by_adadelta(), jnp.float32),
    "scale-by-amsgrad": (optax_ada.scale_by_amsgrad(), jnp.float32),
    "compensated": (optax_ada.compensated(optax.sgd(1e-3)), jnp.bfloat16),
    "packed-adadelta": (optax_ada.adadelta(state_dtype="packed"), jnp.float32),
    "packed-amsgrad": (optax_ada.amsgrad(0.01, state_dtype="packed"), jnp.bfloat16),
    "packed-optax": (
        optax_ada.scale_by_amsgrad(convention="optax", state_dtype="packed"),
        jnp.float32,
    ),
}


def after(layout, start, stop, checkpoint=None):
    tx, dtype = LAYOUTS[layout]
    params = {"kernel": jnp.ones((2, 3), dtype), "bias": jnp.ones(3)}
    waves = jnp.sin(jnp.arange(start, stop)[:, None] + jnp.arange(6.0))
    grads = {"kernel": waves.reshape(-1, 2, 3), "bias": waves[:, :3]}
    params, state = (checkpoint["params"], checkpoint["state"]) if checkpoint else (params, None)
    return dict(zip(("params", "state"), descend(tx, params, grads, state), strict=True))


def save(layout, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / layout, after(layout, 0, 10))


def resumed(layout, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        return after(layout, 10, 20, checkpointer.restore(folder / layout, after(layout, 0, 0)))


@pytest.mark.parametrize("layout", first_fast(reversed(LAYOUTS), 2))
def test_resume_is_bitwise(layout, tmp_path):
    save(layout, tmp_path)
    chex.assert_trees_all_equal(resumed(layout, tmp_path), after(layout, 0, 20), strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stored_checkpoint_resumes(layout, tmp_path):
    is_packed = layout.startswith("packed")
    archive = "checkpoints-packed-v1.zip" if is_packed else "checkpoints-v1.zip"
    shutil.unpack_archive(STORED / archive, tmp_path)
    # Another processor may round a last bit differently, which short formats can magnify.
    slack = 7e-2 if is_packed else 1e-2 if LAYOUTS[layout][1] == jnp.bfloat16 else 1e-5
    trees = [optax_ada.unpacked(tree) for tree in (resumed(layout, tmp_path), after(layout, 0, 20))]
    if is_packed and LAYOUTS[layout][1] == jnp.bfloat16:
        # An int16 carry has its amount in the top 9 bits, in 256ths of the weight's spacing.
        carries = [tree["state"].carry.pop("kernel") >> 7 for tree in trees]
        chex.assert_trees_all_close(*carries, atol=16)
    ours, expected = (optax.tree.cast(tree, jnp.float32) for tree in trees)
    chex.assert_trees_all_close(ours, expected, rtol=slack, atol=slack / 10)


def test_a_stored_carry_with_no_history_passes_the_check_of_16_bit_weights(tmp_path):
    shutil.unpack_archive(STORED / "checkpoints-v1.zip", tmp_path)
    ours = after("amsgrad-half", 20, 100, resumed("amsgrad-half", tmp_path))["params"]
    expected = after("amsgrad-half", 0, 100)["params"]
    chex.assert_trees_all_close(*optax.tree.cast((ours, expected), jnp.float32), atol=0.02)
