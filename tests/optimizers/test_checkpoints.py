"""Orbax checkpoints, new and stored.

Never rewrite the files in tests/stored: every release must keep opening them.
"""

import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_ada
from optax_ada._optimizers import carry
from tests.optimizers.support import descend, first_fast

STORED = Path(__file__).parents[1] / "stored"
LAYOUTS = {
    "adadelta": (optax_ada.adadelta(), jnp.float32),
    "adadelta-half": (optax_ada.adadelta(state_dtype=jnp.bfloat16, last=True), jnp.bfloat16),
    "amsgrad": (optax_ada.amsgrad(0.01, convention="torch"), jnp.float32),
    "amsgrad-half": (optax_ada.amsgrad(0.01, state_dtype=jnp.bfloat16, last=True), jnp.bfloat16),
    "amsgrad-leaf": (optax_ada.amsgrad(0.01, max_scope="leaf"), jnp.float32),
    "scale-by-adadelta": (optax_ada.scale_by_adadelta(), jnp.float32),
    "scale-by-amsgrad": (optax_ada.scale_by_amsgrad(), jnp.float32),
    "compensated": (optax_ada.compensated(optax.sgd(1e-3)), jnp.bfloat16),
    "packed-adadelta": (optax_ada.adadelta(state_dtype="packed"), jnp.float32),
    "packed-amsgrad": (optax_ada.amsgrad(0.01, state_dtype="packed", last=True), jnp.bfloat16),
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
    for tree in trees if LAYOUTS[layout][1] == jnp.bfloat16 else ():
        stored = tree["state"].carry
        stored["kernel"] = carry.exact_weight(tree["params"]["kernel"], stored["kernel"])
    ours, expected = (optax.tree.cast(tree, jnp.float32) for tree in trees)
    chex.assert_trees_all_close(ours, expected, rtol=slack, atol=slack / 10)


CARRIED = {
    "amsgrad-bfloat16": (optax_ada.amsgrad(1e-4, last=True), jnp.bfloat16),
    "adadelta-float16": (optax_ada.adadelta(0.01, last=True), jnp.float16),
    "packed-amsgrad-bfloat16": (
        optax_ada.amsgrad(1e-4, state_dtype="packed", last=True),
        jnp.bfloat16,
    ),
    "packed-adadelta-float16": (
        optax_ada.adadelta(0.01, state_dtype="packed", last=True),
        jnp.float16,
    ),
    "compensated-chain": (
        optax_ada.compensated(optax.chain(optax_ada.amsgrad(2e-4), optax.scale(0.5))),
        jnp.bfloat16,
    ),
}


def carried_run(layout):
    """An optimizer, its first weights, and 60 gradients. The checkpoints are from after 30."""
    tx, dtype = CARRIED[layout]
    params = {"kernel": jnp.linspace(-2, 2, 64).astype(dtype), "bias": jnp.ones(3)}
    waves = jnp.sin(jnp.arange(60)[:, None] + jnp.arange(64.0)) + 0.5
    return tx, params, {"kernel": waves.astype(dtype), "bias": waves[:, :3]}


# Version 0.2.0 wrote the first, whose carries have a history of the weight in their low 7 bits.
@pytest.mark.parametrize("archive", ["checkpoints-carry-v2.zip", "checkpoints-carry-v3.zip"])
@pytest.mark.parametrize("layout", first_fast(CARRIED, 3))
def test_a_stored_run_continues_with_its_carry(archive, layout, tmp_path):
    shutil.unpack_archive(STORED / archive, tmp_path)
    tx, params, grads = carried_run(layout)
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(
            tmp_path / layout, {"params": params, "state": tx.init(params)}
        )
    ours, state = descend(
        tx, saved["params"], jax.tree.map(lambda g: g[30:], grads), saved["state"]
    )
    expected, _ = descend(tx, *optax.tree.cast((params, grads), jnp.float32))
    exact = carry.exact_weight(ours["kernel"], state.carry["kernel"])
    # A lost carry would leave errors of up to half of eps.
    assert np.abs(exact - expected["kernel"]).max() < 0.05 * float(
        jnp.finfo(CARRIED[layout][1]).eps
    )
