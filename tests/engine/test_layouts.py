"""The CPU's layouts and rewrites against plain vmap, operation by operation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from optax_ada import _jaxpr, sweeps
from optax_ada._engine import layouts
from optax_ada._engine.layouts import rewrites
from tests.engine.support import lowered, traced, use_chunk
from tests.sweeps.support import as_a_sweep_multiplies, by_hand, quiet_sweep, regression

SHARED = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)
GRID = {"learning_rate": [1e-3, 1e-2]}


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


def image(x):
    return x.reshape(1, 4, 3, 2)


def convolution(x, k):
    kernel = x[:2].reshape(2, 2, 2, 1) * k
    return lax.conv_general_dilated(
        image(x), kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )


def key_of(k, impl):
    return jax.random.key((k * 100).astype(jnp.int32), impl=impl)


OPERATIONS = {
    "products": lambda x, k: jnp.tanh(SHARED.T @ x) @ x.T @ (k * SHARED),
    "batched product": lambda x, k: jnp.einsum("abi,abj->aij", *[x.reshape(2, 3, 4)] * 2),
    "reductions": lambda x, k: x.max(0) + x.min() + x.sum(1)[:4] + jnp.tile(x, 9).reshape(-1).sum(),
    "broadcasts": lambda x, k: jnp.where(x > k, x[:, :1], SHARED[:1]) + x.T.reshape(6, 4),
    "convolution": convolution,
    "max pooling": lambda x, k: lax.reduce_window(
        image(x), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 1, 1), "SAME"
    ),
    "tiled max pooling": lambda x, k: lax.reduce_window(
        image(x).round(), -jnp.inf, lax.max, *[(1, 2, 2, 1)] * 2, "VALID"
    ),
    "mean pooling": lambda x, k: lax.reduce_window(
        image(x), 0.0, lax.add, *[(1, 2, 2, 1)] * 2, "VALID"
    ),
    "gather": lambda x, k: x[jnp.argmax(x, 0)] + x[np.array([5, 0, 0, 2])],
    "scatter": lambda x, k: x.at[jnp.argmax(x, 0)].add(k * x[:4]).at[0].set(k),
    "sort": lambda x, k: jnp.sort(x, 0) * lax.top_k(x, 1)[0] + x.cumsum(1),
    "scan": lambda x, k: lax.scan(lambda h, row: (jnp.tanh(k * h + row), h), x[0], x)[1],
    "cond": lambda x, k: lax.cond(x[0, 0] > 0, jnp.sin, lambda x: k * x, x),
    "while": lambda x, k: (
        x * lax.while_loop(lambda v: v < 9, lambda v: v * 2, lax.stop_gradient(k))
    ),
    "remat": jax.checkpoint(lambda x, k: jnp.sin(k * x) @ x.T),
    "custom derivatives": lambda x, k: jax.nn.relu(x) + jax.nn.softplus(clipped_gradient(k * x)),
    "solve": lambda x, k: jnp.linalg.solve(x.T @ x + 5 * jnp.eye(4), x[0]),
    "solve in a scan": lambda x, k: lax.map(
        lambda row: jnp.linalg.cholesky(jnp.outer(row, row) + jnp.eye(4)), x
    ),
    "fft": lambda x, k: abs(jnp.fft.fft(x + 1j * k, axis=0)),
    "random keys": lambda x, k: (
        x * jax.random.normal(jax.random.split(key_of(k, None))[1], x.shape)
    ),
    "rbg keys": lambda x, k: (
        x * jax.random.uniform(jax.random.fold_in(key_of(k, "unsafe_rbg"), 1), x.shape)
    ),
}


def in_layout(layout, function, xs, ks):
    def call(state, ks):
        return list(
            map(
                layout.leave,
                layout.evaluate(function, function.consts, [state, ks], *[[True] * 2] * 2),
            )
        )

    return jax.jit(call)(layout.enter(xs), ks)


@pytest.mark.parametrize("name", OPERATIONS)
@as_a_sweep_multiplies()
def test_each_layout_equals_vmap_and_single_runs(name):
    def with_gradient(x, k):
        value, pull_back = jax.vjp(lambda x: OPERATIONS[name](x, k), x)
        return value, pull_back(jnp.cos(value))[0]

    xs = np.random.default_rng(1).standard_normal((3, 6, 4)).astype(np.float32)
    ks = np.float32([0.3, 1.1, 2.0])
    written = _jaxpr.trace(with_gradient, xs[0], ks[0])
    expected = in_layout(layouts.Vmap(3), rewrites.apply(written, "gpu"), xs, ks)
    for ours, alone in zip(expected, jax.jit(with_gradient)(xs[2], ks[2]), strict=True):
        np.testing.assert_allclose(ours[2], alone.ravel(), rtol=1e-4, atol=1e-4)
    for layout in (layouts.LanesFirst(3), layouts.LanesLast(3)):
        got = in_layout(layout, rewrites.apply(written, "cpu"), xs, ks)
        for ours, reference in zip(got, expected, strict=True):
            np.testing.assert_allclose(ours, reference, rtol=1e-4, atol=1e-4)


@settings(max_examples=12)
@given(st.data())
@as_a_sweep_multiplies()
def test_a_rewritten_convolution_and_its_gradients_equal_xlas(data):
    def draw(least, most):
        return tuple(data.draw(st.integers(least, most)) for _ in range(rank))

    rank, groups = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    orders = [data.draw(st.permutations(range(rank + 2))) for _ in range(3)]
    rng = np.random.default_rng(0)
    arrays = (3, 2 * groups, *draw(6, 8)), (3 * groups, 2, *draw(1, 3))
    arrays = [
        np.moveaxis(rng.standard_normal(s, np.float32), range(rank + 2), o)
        for s, o in zip(arrays, orders, strict=False)
    ]
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=draw(1, 2),
        padding=list(zip(draw(-1, 2), draw(0, 2), strict=True)),
        lhs_dilation=draw(1, 2),
        rhs_dilation=draw(1, 2),
        dimension_numbers=lax.ConvDimensionNumbers(*map(tuple, orders)),
        feature_group_count=groups,
        precision="float32",
    )

    def with_gradients(*arrays):
        value, pull_back = jax.vjp(convolve, *arrays)
        return value, *pull_back(jnp.cos(value))

    function = rewrites.apply(_jaxpr.trace(with_gradients, *arrays), "cpu")
    assert "conv_general_dilated" not in str(function.body)
    got = jax.jit(function.__call__)(function.consts, *arrays)
    for ours, reference in zip(got, jax.jit(with_gradients)(*arrays), strict=True):
        np.testing.assert_allclose(ours, reference, rtol=1e-4, atol=1e-4)


def test_a_step_with_a_reference_falls_back_to_vmap(monkeypatch):
    def step(x, t, k):
        total = jax.new_ref(x)
        total[...] += k
        return total[...], {"x": x}

    use_chunk(monkeypatch, 16)
    system = sweeps.System(lambda k: jnp.zeros((2, 2)), step)
    assert not traced(system, {"k": [1.0]}).functions.are_plain
    runs = quiet_sweep(system, {"k": [1.0, 2.0]}, steps=3)
    assert runs["x"][:, :, 1, 1].values.tolist() == [[0, 1, 2], [0, 2, 4]]


@pytest.mark.parametrize(("chunk", "threads"), [(1, 1), (4, 3), (64, 2)])
def test_chunks_and_threads_change_only_rounding(chunk, threads, monkeypatch):
    use_chunk(monkeypatch, chunk)
    monkeypatch.setattr("optax_ada._engine.settings.cores", lambda: threads)
    loss, params, data = regression()
    rates = np.geomspace(1e-4, 1e-2, 70)
    system = sweeps.training(loss, params, optax.adam, data=data)
    runs = quiet_sweep(system, {"learning_rate": rates}, steps=10)
    assert runs.attrs["chunk"] == chunk
    expected, _ = by_hand(loss, params, optax.adam(rates[69]), [data] * 10)
    np.testing.assert_allclose(runs["loss"][69], expected, rtol=1e-5)


def test_data_is_neither_baked_in_nor_copied_for_each_run():
    loss, params, data = regression(rows=200_000)
    held_out = regression(rows=100_000)[2]
    observe = {"mean": lambda params: params[0]["b"][0] + jnp.mean(held_out[0])}
    system = sweeps.training(loss, params, optax.sgd, data=data, batch_size=8, observe=observe)
    program = lowered(system, GRID, 16)
    assert len(program.as_text()) < held_out[0].nbytes / 2
    assert program.compile().memory_analysis().temp_size_in_bytes < data[0].nbytes


def test_written_out_products_are_computed_once():
    """If XLA fused each layer into the terms of the next, the cost would grow exponentially."""

    def flops(layers):
        loss, params, data = regression([6] * layers)
        system = sweeps.training(loss, params, optax.sgd, data=data)
        return lowered(system, GRID, 32).compile().cost_analysis()["flops"]

    assert flops(5) < 4 * flops(3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="LAPACK serves the CPU only")
class TestLapack:
    """Batched calls from several threads deadlock XLA's thread pool."""

    @pytest.mark.parametrize("size", [4, 70], ids=["lanes last", "lanes first"])
    def test_it_never_gets_a_batch_of_runs(self, size, monkeypatch):
        use_chunk(monkeypatch, 16)
        diagonal = np.diag(np.arange(1, size + 1, dtype=np.float32))
        system = sweeps.training(lambda w: jnp.linalg.eigvalsh(w * diagonal)[-1], 1.0, optax.sgd)
        lines = lowered(system, GRID, 16).as_text().splitlines()
        calls = [line for line in lines if "@lapack" in line]
        assert calls and all(f"(tensor<{size}x{size}xf32>)" in call for call in calls)
        expected = size * (1 - size * np.array(GRID["learning_rate"]))
        np.testing.assert_allclose(quiet_sweep(system, GRID, steps=2)["loss"][:, 1], expected, 1e-5)

    @pytest.mark.parametrize(("stack", "threads"), [((), 2), ((3,), 1)])
    def test_runs_that_stack_matrices_get_a_single_thread(self, stack, threads, monkeypatch):
        use_chunk(monkeypatch, 1)
        monkeypatch.setattr("optax_ada._engine.settings.cores", lambda: 2)
        started = []
        monkeypatch.setattr("optax_ada._engine.runner._Crew.work", lambda *_: started.append(1))
        matrices = np.broadcast_to(np.eye(2, dtype=np.float32), (*stack, 2, 2))
        system = sweeps.iterated_map(lambda x, k: jnp.linalg.cholesky(k * x * matrices).sum(), 1.0)
        quiet_sweep(system, {"k": [1.0, 2.0, 3.0]}, steps=2)
        assert len(started) == threads
