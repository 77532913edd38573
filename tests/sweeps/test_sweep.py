"""Grids, schedules, divergence and results, for any system."""

import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from optax_ada import sweeps
from optax_ada._engine import pace
from tests.sweeps.support import logistic, quiet_sweep


def count(x, t, a, b):
    return (x * 3 + t + a + 7 * b) % 1009, {"x": x, "pair": jnp.stack([t, b])}


COUNTER = sweeps.System(lambda a, b: a, count)


@given(
    st.integers(1, 3),
    st.sampled_from([1, 2, 7, 300]),
    st.integers(1, 40),
    st.integers(0, 9),
    st.integers(1, 12),
    st.booleans(),
)
def test_equals_a_python_loop(rows, columns, recorded, transient, every, warm_start):
    steps, grid = transient + recorded, {"a": range(rows), "b": range(columns)}
    runs = quiet_sweep(
        COUNTER, grid, steps=steps, transient=transient, every=every, warm_start=warm_start
    )
    expected = np.zeros((rows, columns, steps), int)
    for a, b in itertools.product(*grid.values()):
        if b == 0 or not warm_start:
            x = a
        for t in range(steps):
            expected[a, b, t], x = x, (x * 3 + t + a + 7 * b) % 1009
    np.testing.assert_array_equal(runs["x"], expected[..., transient::every])
    np.testing.assert_array_equal(runs["pair"][0, 0, :, 0], runs["step"])
    assert runs["pair"].dims == ("a", "b", "step", "pair_dim_0")


def test_the_same_call_gives_the_same_bits_at_any_pace(monkeypatch):
    system, grid = logistic(), {"r": np.linspace(3.6, 4.01, 1500)}
    first = quiet_sweep(system, grid, steps=300, every=7)
    monkeypatch.setattr(pace, "_SEGMENT_SECONDS", 1e-9)
    assert quiet_sweep(system, grid, steps=300, every=7).identical(first)


def test_divergence_is_data():
    growth = sweeps.iterated_map(lambda x, k: k * x, 1.0)
    runs = quiet_sweep(growth, {"k": [2.0**32, 0.5, 2.0**8, 2.0**13]}, steps=10, every=9)
    assert runs["diverged_at"].values.tolist() == [4, -1, -1, 10]
    np.testing.assert_array_equal(runs["x"][1], [1, 2.0**-9])


def test_divergence_that_no_observable_shows():
    hidden = sweeps.System(lambda k: 1.0, lambda x, t, k: (k * x, {}))
    assert quiet_sweep(hidden, {"k": [2.0**32]}, steps=50)["diverged_at"] == 4


def test_a_warm_start_begins_afresh_after_a_divergence():
    growth = sweeps.iterated_map(lambda x, k: k * x, 1.0)
    runs = quiet_sweep(growth, {"k": [2.0, 3.0, 1e30, 5.0]}, steps=2, warm_start=True)
    assert runs["x"][:, 0].values.tolist() == [1, 4, 36, 1]
    assert runs["diverged_at"].values.tolist() == [-1, -1, 2, -1]
    assert sweeps.final_state(growth, {"k": [2.0, 3.0]}, steps=2) == 36


def test_a_state_takes_its_type_and_shape_from_the_steps():
    system = sweeps.iterated_map(lambda x, k: x / 2 + k * jnp.arange(2), 1)
    runs = quiet_sweep(system, {"k": [1]}, steps=2)
    assert runs["x"].values.tolist() == [[[1, 1], [0.5, 1.5]]]


def test_a_first_value_is_neither_lost_nor_truncated():
    orbit = sweeps.iterated_map(lambda z, a, b: z * z + a + 1j * b, 0.0)
    runs = quiet_sweep(orbit, {"a": [0.0], "b": [1.0]}, steps=4).squeeze()
    assert (runs["x_real"] + 1j * runs["x_imag"]).values.tolist() == [0, 1j, -1 + 1j, -1j]
    rounding = sweeps.iterated_map(lambda x, k: jnp.ceil(k * x).astype(int), 0.7)
    np.testing.assert_allclose(quiet_sweep(rounding, {"k": [1]}, steps=3)["x"][0], [0.7, 1, 1])


def test_a_state_may_hold_a_key():
    def step(key, t, seed):
        return jax.random.split(key)[0], {"draw": jax.random.uniform(key)}

    runs = quiet_sweep(
        sweeps.System(lambda seed: jax.random.key(seed), step), {"seed": [3]}, steps=2
    )
    assert runs["draw"][0, 1] == jax.random.uniform(jax.random.split(jax.random.key(3))[0])


def test_both_precisions_in_one_process():
    third = np.array([1 / 3])
    systems = (
        sweeps.training(lambda w, batch: (w * batch).sum(), np.ones(1), optax.sgd, data=third),
        sweeps.training(lambda w: (w * third).sum(), np.ones(1), optax.sgd),
    )
    for system, x64 in itertools.product(systems, (False, True, False)):
        with jax.enable_x64(x64):
            loss = quiet_sweep(system, {"learning_rate": [0.1] * 40}, steps=1)["loss"].values
        assert loss[-1, 0] == (third if x64 else third.astype(np.float32))[0]
        assert not jax.enable_x64.value


@pytest.mark.parametrize("x64", [False, True])
def test_the_result_survives_netcdf(x64):
    def step(x, t, rate, seed, flag):
        seen = {
            "half": x.astype(jnp.bfloat16),
            "z": 1j * x,
            "sign": x > 0,
            "t": t,
            "v": jnp.ones(2),
        }
        return x * rate, seen

    grid = {"rate": [1e300 if x64 else 1e30, -0.1], "seed": [1, 2], "flag": [True]}
    with jax.enable_x64(x64):
        runs = quiet_sweep(sweeps.System(lambda **_: 1.0, step), grid, steps=5, transient=1)
    runs.to_netcdf("runs.nc", engine="scipy")
    xr.testing.assert_identical(xr.load_dataset("runs.nc", engine="scipy"), runs)
    assert (runs.attrs["steps"], runs.attrs["transient"], runs.attrs["x64"]) == (5, 1, x64)
    assert runs.attrs["jax_version"] == jax.__version__


def test_any_result_can_be_saved():
    def step(x, t, **point):
        return x, {"big": jnp.uint32(3e9), "empty": jnp.ones(0), "with space": x, "_mine": x}

    grid = {"η": [0.1], "betas": [(0.9, 0.99), None], "trial": [{"name": "é", "n": 2}]}
    runs = quiet_sweep(sweeps.System(lambda **_: 1.0, step), grid, steps=2)
    runs.to_netcdf("runs.nc")
    xr.testing.assert_identical(xr.load_dataset("runs.nc"), runs)


def test_a_million_runs_need_little_beyond_their_result():
    system, grid = logistic(), {"r": np.linspace(2, 4, 1_000_000)}
    tracemalloc.start()
    runs = quiet_sweep(system, grid, steps=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - runs.nbytes < 100 * 2**20
    np.testing.assert_allclose(runs["x"][:, 1], 0.21 * grid["r"], rtol=1e-6)


def test_the_progress_bar_is_optional(capsys):
    sweeps.sweep(COUNTER, {"a": [1], "b": [1, 2, 3]}, steps=2)
    assert "3/3 runs" in capsys.readouterr().err
    quiet_sweep(COUNTER, {"a": [1], "b": [1]}, steps=2)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("grid", "arguments", "message"),
    [
        ({}, {}, "grid is empty"),
        ([1, 2], {}, "must map names"),
        ({"r": []}, {}, "'r' is empty"),
        ({"r": 3.0}, {}, "'r' must be a 1-D"),
        ({"r": [1, np.nan]}, {}, "'r'.*finite.*nan at index 1"),
        ({"r": [1e39]}, {}, "finite in float32"),
        ({"r": [2**40]}, {}, "int32"),
        ({"r": ["1e-3"]}, {}, "Python values {'r': '1e-3'}"),
        (
            {"r": np.linspace(3.9, 3.9 + 1e-6, 500)},
            {},
            "500 different.*only 5 apart.*jax.enable_x64",
        ),
        ({"r": np.ones((3, 2))}, {}, r"shape \(3, 2\).*list of tuples.*table"),
        ({"r": [1j]}, {}, "real numbers"),
        ({"k": [1]}, {}, "'k', which no function takes"),
        ({"step": [1]}, {}, "cannot be named 'step'"),
        ({"r": [1]}, {"transient": 5}, r"transient \(5\) must be less than steps \(5\)"),
        ({"r": [1]}, {"steps": 2.5}, "steps must be a whole number"),
        ({"r": [1]}, {"every": 0}, "every must be"),
        ({"r": np.ones(10**6)}, {"steps": 10**9}, r"needs [\d,.]+ GiB.*`every`"),
    ],
)
def test_bad_input_is_named(grid, arguments, message):
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        quiet_sweep(logistic(), grid, **{"steps": 5} | arguments)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, t, k: x, r"must return \(state"),
        (lambda x, t, k: (x, x), "observables as"),
        (lambda x, t, k: ([x], {}), "init gave"),
        (lambda x, t, k: (x, {"k": x}), "name of an axis"),
        (lambda x, t, k: (x, {"v": jnp.ones(2), "v_dim_0": x}), "'v_dim_0' is the name"),
        (lambda x, t, k: (x, {"train/loss": x}), "cannot be saved to netCDF"),
        (lambda x, t, k: (x, {"z": 1j * x, "z_real": x}), "'z_real' is defined twice"),
        (lambda x, t, k: (jnp.ones(2 + jnp.size(x)), {}), r"shape \(3,\) into one of \(5,\)"),
    ],
)
def test_a_bad_system_is_named(step, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quiet_sweep(sweeps.System(lambda k: 0.0, step), {"k": [1]}, steps=2)
