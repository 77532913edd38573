"""A step, as XLA compiles it for an H100: one pass over each array, at the fewest bytes."""

import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import optax_ada
from optax_ada import dynamics
from tests.gpu.support import h100s, on_h100, report_of
from tests.optimizers.support import COLLECTIVES, MAKERS, both_rules, donated_step, every_storage

SHAPE = (1024, 1024)
SIZE = math.prod(SHAPE)
DTYPES = ("float32", "bfloat16", "float16")
# Room for scalars and for each kernel's table of results, which XLA aligns to 256 bytes.
FEW_BYTES = 2**14
float32_and_bfloat16 = pytest.mark.parametrize("dtype", DTYPES[:2])


def compiled(tx, params):
    arguments = params, jax.eval_shape(tx.init, params), params
    return report_of(donated_step(tx).lower(*on_h100(arguments)).compile())


def least_bytes(make, state_dtype, dtype):
    """For each weight: its gradient is read, and it and its state are read and written."""
    moments = 2 if make is optax_ada.adadelta else 3
    state = {None: 4 * moments, jnp.bfloat16: 2 * moments, "packed": 4}[state_dtype]
    if dtype == "float32":
        return 4 + 2 * (4 + state)
    return 2 + 2 * (2 + state + (2 if state_dtype == "packed" else 4))


def full_size(report, size=SIZE):
    return [kernel for kernel in report.entry.kernels if kernel.size >= size]


def assert_one_pass(report, bytes_each, size=SIZE):
    assert len(full_size(report, size)) == 1
    assert report.entry.bytes_moved / size == pytest.approx(bytes_each, abs=0.01)
    assert report.temporary_bytes < FEW_BYTES
    assert (report.entry.branches, report.entry.loops) == (0, [])


def test_the_least_bytes_are_the_documented_ones():
    cases = itertools.product(DTYPES[:2], (None, "packed"), (optax_ada.amsgrad, optax_ada.adadelta))
    found = [least_bytes(make, state_dtype, dtype) for dtype, state_dtype, make in cases]
    assert found == [36, 28, 20, 20, 38, 30, 18, 18]


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@every_storage
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_rule_and_type(make, state_dtype, dtype):
    tx = make(1e-3, state_dtype=state_dtype, last=True)
    report = compiled(tx, jax.ShapeDtypeStruct(SHAPE, dtype))
    assert_one_pass(report, least_bytes(make, state_dtype, dtype))


@both_rules
@every_storage
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_no_float_register_is_stored_in_part(make, state_dtype, dtype, tmp_path):
    # ptxas 12.9 and 13.0 convert such a float to an integer, where they should store its low bits.
    # An odd size is needed, since other arrays are stored as vectors.
    tx, params = make(1e-3, state_dtype=state_dtype, last=True), jax.ShapeDtypeStruct((3,), dtype)
    lowered = donated_step(tx).lower(*on_h100((params, jax.eval_shape(tx.init, params), params)))
    lowered.compile({"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": ".*"})
    kernels = [file.read_text() for file in tmp_path.glob("*.ptx")]
    assert any("st.global.b16" in text for text in kernels)
    for text in kernels:
        floats = re.findall(r"\.f32\s+(%r\d+),", text)
        assert not set(floats) & set(re.findall(r"st\.global\.b16\s+\[.*\], (%r\d+)", text))


def scheduled(make, **arguments):
    decays = ["rho"] if make is optax_ada.adadelta else ["b1", "b2"]
    schedules = dict.fromkeys([*decays, "weight_decay"], optax.linear_schedule(0.5, 0.9, 100))
    return make(optax.cosine_decay_schedule(1e-3, 100), last=True, **schedules, **arguments)


def injected(make, **arguments):
    inject = optax.inject_hyperparams(make, "state_dtype", hyperparam_dtype=jnp.float32)
    return inject(1e-3, weight_decay=0.1, last=True, **arguments)


def decoupled(make, **arguments):
    return make(1e-3, weight_decay=0.1, decoupled_weight_decay=True, last=True, **arguments)


def wrapped(make, **arguments):
    return optax_ada.compensated(optax.chain(make(1e-3, **arguments), optax.scale(0.5)))


@both_rules
@every_storage
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("build", [scheduled, injected, decoupled, wrapped])
def test_options_cost_no_bytes(make, state_dtype, dtype, build):
    report = compiled(build(make, state_dtype=state_dtype), jax.ShapeDtypeStruct(SHAPE, dtype))
    assert_one_pass(report, least_bytes(make, state_dtype, dtype))


@every_storage
@float32_and_bfloat16
def test_one_maximum_for_each_leaf_takes_two_passes(state_dtype, dtype):
    tx = optax_ada.amsgrad(1e-3, max_scope="leaf", state_dtype=state_dtype, last=True)
    report = compiled(tx, jax.ShapeDtypeStruct(SHAPE, dtype))
    assert 1 <= len(full_size(report)) <= 2
    assert report.temporary_bytes < SIZE / 16
    assert not report.waits_for_host


class Transformer(linen.Module):
    dtype: str

    @linen.compact
    def __call__(self, tokens):
        typed = {"param_dtype": self.dtype}
        x = linen.Embed(5000, 512, **typed)(tokens)
        for _ in range(2):
            x += linen.MultiHeadDotProductAttention(8, **typed)(linen.LayerNorm(**typed)(x))
            hidden = linen.Dense(2048, **typed)(linen.LayerNorm(**typed)(x))
            x += linen.Dense(512, **typed)(linen.gelu(hidden))
        return x


def transformer(dtype):
    return jax.eval_shape(Transformer(dtype).init, jax.random.key(0), jnp.zeros((1, 4), int))


@pytest.mark.slow
@both_rules
@pytest.mark.parametrize("state_dtype", [None, "packed"])
@float32_and_bfloat16
def test_a_transformers_tree(make, state_dtype, dtype):
    params = transformer(dtype)
    sizes = [leaf.size for leaf in jax.tree.leaves(params)]
    report = compiled(decoupled(make, state_dtype=state_dtype), params)
    assert len(full_size(report, min(sizes))) <= len(sizes)
    # The work on scalars is done once, and not for each array.
    assert len(report.entry.kernels) <= len(sizes) + 8
    expected = least_bytes(make, state_dtype, dtype)
    assert report.entry.bytes_moved / sum(sizes) == pytest.approx(expected, abs=0.01)
    assert report.temporary_bytes < FEW_BYTES
    assert not report.waits_for_host


@pytest.mark.parametrize("state_dtype", [None, "packed"])
@float32_and_bfloat16
def test_the_monitor_leaves_the_step_whole_and_copies_nothing(state_dtype, dtype):
    tx = optax_ada.amsgrad(1e-3, state_dtype=state_dtype, last=True)
    report = compiled(optax.chain(tx, dynamics.monitor()), jax.ShapeDtypeStruct(SHAPE, dtype))
    *samplers, step = sorted(kernel.bytes_moved / SIZE for kernel in full_size(report))
    assert step == pytest.approx(least_bytes(optax_ada.amsgrad, state_dtype, dtype), abs=0.01)
    # The others have the weights as an operand, to gather from, and write nothing of that size.
    assert max(samplers) < jnp.dtype(dtype).itemsize + 0.1
    assert report.temporary_bytes < FEW_BYTES
    assert not report.waits_for_host


@both_rules
@every_storage
@float32_and_bfloat16
def test_two_devices_each_step_their_own_half(make, state_dtype, dtype):
    mesh = jax.sharding.Mesh(np.array(h100s(2)), "rows")

    def sharded(leaf):
        spec = jax.P("rows") if leaf.ndim else jax.P()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh, spec))

    tx, params = decoupled(make, state_dtype=state_dtype), jax.ShapeDtypeStruct(SHAPE, dtype)
    arguments = jax.tree.map(sharded, (params, jax.eval_shape(tx.init, params), params))
    report = report_of(donated_step(tx).lower(*arguments).compile())
    assert_one_pass(report, least_bytes(make, state_dtype, dtype), SIZE // 2)
    assert not COLLECTIVES.search(report.text)
