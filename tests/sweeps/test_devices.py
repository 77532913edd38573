"""Four devices, and two processes."""

import jax
import numpy as np
import optax
import pytest
import xarray as xr

from optax_ada import dynamics, sweeps
from optax_ada.sweeps.program import Program
from tests import processes
from tests.sweeps.support import logistic, quiet_sweep, regression


def results(folder=None):
    loss, params, data = regression()
    system = sweeps.training(loss, params, optax.adam, data=data)
    grid = {"learning_rate": np.geomspace(1e-4, 1e-2, 700)}
    runs = quiet_sweep(system, grid, steps=30, resume_dir=folder)
    with jax.enable_x64():
        rates = {"r": np.linspace(2, 2.9, 600)}
        report = dynamics.diagnose(logistic(), rates, steps=900, transient=600, progress=False)
    return runs.assign(period=report["period"], lyapunov=report["lyapunov"])


def watch_devices():
    used, real = set(), Program.__call__

    def watched(self, consts, lanes, *args):
        used.update(lanes.diverged_at.devices())
        return real(self, consts, lanes, *args)

    Program.__call__ = watched
    return used


def on_four_devices(folder):
    used = watch_devices()
    results().to_netcdf(f"{folder}/0.nc")
    assert len(used) == 4


def in_one_of_two(address, rank, folder):
    processes.join(address, rank)
    used = watch_devices()
    results(f"{folder}/resume").to_netcdf(f"{folder}/{rank}.nc")
    assert used == set(jax.local_devices())
    assert quiet_sweep(logistic(), {"r": [2.0]}, steps=2)["x"][0, 1] == pytest.approx(0.42)
    with pytest.raises(ValueError, match="different sweeps"):
        quiet_sweep(logistic(), {"r": [2.0 + rank]}, steps=2)


def test_devices_and_processes_give_the_same_result(tmp_path):
    expected = results()
    processes.finish(processes.start(on_four_devices, str(tmp_path), devices=4))
    xr.testing.assert_allclose(xr.load_dataset(tmp_path / "0.nc"), expected)
    processes.in_two_processes(in_one_of_two, str(tmp_path))
    for rank in range(2):
        xr.testing.assert_allclose(xr.load_dataset(tmp_path / f"{rank}.nc"), expected)
