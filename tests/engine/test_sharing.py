"""What a chunk's runs have in common is computed once, and held once."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_ada import _constants, _jaxpr, sweeps
from optax_ada._engine.layouts import rewrites
from tests.engine.support import lowered, traced, use_chunk
from tests.sweeps.support import by_hand, quiet_sweep, regression

RATES = np.geomspace(1e-3, 1e-1, 16)


def head_over(backbone):
    inputs = np.random.default_rng(0).standard_normal((64, len(backbone)), np.float32)

    @jax.jit
    def features(x):
        return jnp.tanh(jnp.tanh(x @ backbone) @ backbone)

    def loss(head, batch, unused=None):
        return jnp.mean((features(batch) @ head - 1) ** 2)

    head = np.zeros(len(backbone), np.float32)
    return loss, head, inputs, sweeps.training(loss, head, optax.sgd, data=inputs, batch_size=32)


def backbone(width=256):
    return np.random.default_rng(1).standard_normal((width, width), np.float32) / width**0.5


def test_a_frozen_backbone_is_computed_once_for_each_seed():
    loss, head, inputs, system = head_over(backbone())
    runs = quiet_sweep(system, {"learning_rate": RATES, "seed": [4, 2, 9]}, steps=5)
    assert runs.attrs["chunk"] >= 8
    batches = [inputs[np.asarray(sweeps.batch_indices(64, 32, t, 2))] for t in range(5)]
    expected, _ = by_hand(loss, head, optax.sgd(RATES[5]), batches)
    np.testing.assert_allclose(runs["loss"][5, 1], expected, rtol=1e-4)
    programs = [lowered(system, {"learning_rate": RATES}, chunk) for chunk in (1, 16)]
    one, many = (each.compile().cost_analysis()["flops"] for each in programs)
    assert many < 1.5 * one and len(programs[1].as_text()) < backbone().nbytes


def test_many_seeds_of_a_small_model_stay_side_by_side():
    loss, params, data = regression()
    system = sweeps.training(loss, params, optax.sgd, data=data, batch_size=4)
    runs = quiet_sweep(system, {"learning_rate": [0.1], "seed": range(999)}, steps=1)
    assert runs.attrs["chunk"] >= 16


@pytest.mark.parametrize("warm_start", [False, True])
def test_an_array_that_a_name_reaches_only_later_is_not_shared(warm_start, monkeypatch):
    use_chunk(monkeypatch, 4)
    system = sweeps.System(
        lambda k, j: (0, 0, 0, 0),
        lambda s, t, k, j: ((k, s[0], s[1], s[3] + 1), {"x": s[2] + s[3]}),
    )
    grid = {"k": [10, 20, 30], "j": [0]}
    sharing, _ = traced(system, grid).shared(False, False)
    assert sharing.state == (True, True, True, False)
    runs = quiet_sweep(system, grid, steps=4, warm_start=warm_start)
    assert runs["x"][:, 0, 3].values.tolist() == [13, 23, 33]


def test_all_traces_hold_one_copy_of_the_data_and_the_backbone():
    weights = backbone()
    system = head_over(weights)[3]
    traces = [traced(system, {"learning_rate": [0.1], "unused": [name]}) for name in "ab"]
    placed = [each.functions.consts_on(jax.local_devices()[0]) for each in traces]
    large = [x for x in jax.tree.leaves(placed) if x.nbytes >= _constants.LARGE_BYTES]
    assert len(large) == 4 and len({x.unsafe_buffer_pointer() for x in large}) == 2
    before = quiet_sweep(system, {"learning_rate": [0.1], "unused": ["a"]}, steps=2)
    weights[...] = 0
    assert quiet_sweep(system, {"learning_rate": [0.1], "unused": ["a"]}, steps=2).equals(before)


def test_a_large_convolution_is_left_to_xla():
    def rewritten(images):
        shapes = (images, 1, 28, 28), (8, 1, 5, 5)
        specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        written = _jaxpr.trace(lambda *pair: jax.lax.conv(*pair, (1, 1), "SAME"), *specs)
        return rewrites.apply(written, "cpu") is not written

    assert rewritten(32) and not rewritten(1000)
