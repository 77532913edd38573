"""Periods and spectra of recorded values."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from optax_ada import dynamics
from tests.sweeps.support import logistic, quiet_sweep


@given(st.integers(1, 40), st.integers(0, 99), st.sampled_from([np.float32, np.float64]))
def test_any_cycle_is_found_under_rounding(length, seed, dtype):
    rng = np.random.default_rng(seed)
    cycle = np.resize(rng.permutation(length) + 1.0, 100)
    jitter = 1 + 3 * np.finfo(dtype).eps * rng.uniform(-1, 1, 100)
    assert dynamics.period((cycle * jitter).astype(dtype)) == length


def test_no_period_in_noise_or_nan():
    rows = [np.random.default_rng(0).random(50), np.full(50, np.nan), np.full(50, np.inf)]
    assert dynamics.period(rows).values.tolist() == [0, 0, 0]


def test_a_stride_is_refused():
    runs = quiet_sweep(logistic(), {"r": [3.2]}, steps=99, every=2)
    with pytest.raises(ValueError, match="every=1"):
        dynamics.period(runs["x"])


def test_along_the_rates_of_a_warm_start():
    runs = quiet_sweep(logistic(), {"r": np.linspace(2.6, 3.52, 6000)}, steps=1, warm_start=True)
    periods = dynamics.period(runs["x"], "r", tolerance=1e-3, window=20).isel(step=0)
    assert periods.sel(r=[2.8, 3.3, 3.515], method="nearest").values.tolist() == [1, 2, 4]
    found = dynamics.spectrum(runs["x"], "r", window=64).isel(step=0).sel(r=3.51, method="nearest")
    assert found["harmonic_frequency"][:2].values.tolist() == [0.5, 0.25]


def test_lines_and_their_power():
    t = np.arange(0, 2048, 2)
    values = 7 + 2 * np.sin(2 * np.pi * t / 16) + np.cos(2 * np.pi * t / 8)
    found = dynamics.spectrum(xr.DataArray(values, {"step": t}))
    assert found["harmonics"] == 2
    assert found["harmonic_frequency"][:2].values.tolist() == [1 / 16, 1 / 8]
    assert found["harmonic_power"][0] / found["harmonic_power"][1] == pytest.approx(4)
    assert found["power"].sum() == pytest.approx(values.var())


@pytest.mark.parametrize("count", [4, 5, 64, 101])
def test_power_is_scipys_periodogram(count):
    values = np.random.default_rng(count).standard_normal(count) + 3
    exact = signal.periodogram(values, fs=count, window="hann")[1]
    np.testing.assert_allclose(dynamics.spectrum(values)["power"], exact, atol=1e-12)


def test_broadband_tells_chaos_from_cycles():
    runs = quiet_sweep(logistic(), {"r": [2.5, 3.5, 3.99, 5]}, steps=1524, transient=500)
    found = dynamics.spectrum(runs["x"])
    assert (found["broadband"][:2] < 1e-6).all()
    assert found["broadband"][2] > 0.7
    assert np.isnan(found["broadband"][3])
    assert found["harmonics"].values.tolist() == [0, 2, 0, 0]
