"""Four devices, and two processes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
import xarray as xr

from optax_ada import dynamics, sweeps
from optax_ada._engine import settings
from optax_ada._engine.program import Placed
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
    halving = sweeps.iterated_map(lambda x, k, name: x * k + len(name), 1.0)
    table = [
        {"k": k, "name": name} for k, name in zip([0.1, 0.2, 0.3], ["a", "bb", "a"], strict=True)
    ]
    space = {"k": scipy.stats.uniform(-1, 2), "name": ["a", "bb"]}
    found = sweeps.tune(
        halving, space, steps=9, trials=32, metric="x", maximize=True, progress=False
    )
    streamed = sweeps.training(
        lambda w, batch: (w - batch) ** 2, 0.0, optax.sgd, data=lambda step, seed: seed + step / 70
    )
    seeds = {"learning_rate": grid["learning_rate"], "seed": range(3)}
    fed = quiet_sweep(streamed, seeds, steps=70, resume_dir=folder and f"{folder}-streamed")
    return runs.assign(
        streamed=fed["loss"].isel(step=-1, drop=True),
        period=report["period"],
        lyapunov=report["lyapunov"],
        table=quiet_sweep(halving, table, steps=3)["x"].isel(step=2, drop=True),
        tuned=(
            "kind",
            [found.score, found.state, sweeps.final_state(halving, found.best, steps=9)],
        ),
    )


def watch_devices():
    used, real = set(), Placed.advance

    def watched(self, lanes, *args):
        advanced = real(self, lanes, *args)
        used.update(advanced.lanes.diverged_at.devices())
        return advanced

    Placed.advance = watched
    return used


def on_four_devices(folder):
    used = watch_devices()
    results().to_netcdf(f"{folder}/0.nc")
    assert len(used) == 4
    used.clear()
    with jax.default_device(jax.devices()[2]):
        quiet_sweep(logistic(), {"r": np.linspace(2, 3, 5000)}, steps=2)
    assert used == {jax.devices()[2]}
    on_a_mesh()


def on_a_mesh():
    loss, params, data = regression((4, 8, 2))
    grid, mesh = {"learning_rate": [0.01, 0.1]}, jax.make_mesh((4,), ("x",))

    def system(params, data):
        observe = {"held_out": lambda params: loss(params, data) + jnp.sum(data[0])}
        return sweeps.training(loss, params, optax.adam, data=data, batch_size=4, observe=observe)

    expected = quiet_sweep(system(params, data), grid, steps=5)
    reused = system(params, data)
    with jax.set_mesh(mesh):
        xr.testing.assert_allclose(quiet_sweep(reused, grid, steps=5), expected)
    xr.testing.assert_allclose(quiet_sweep(reused, grid, steps=5), expected)
    for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
        with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))):
            sharded = system(jax.device_put(params, jax.P()), jax.device_put(data, jax.P("x")))
            xr.testing.assert_allclose(quiet_sweep(sharded, grid, steps=5), expected)
            assert sweeps.final_state(sharded, {"learning_rate": 0.1}, steps=2).params


def in_one_of_two(address, rank, folder):
    processes.join(address, rank)
    used = watch_devices()
    # The hosts differ in their cores, and each has a folder of its own.
    settings.cores = lambda: 1 + 7 * rank
    for _ in range(2):
        own = quiet_sweep(
            logistic(), {"r": np.linspace(2, 3, 900)}, steps=2, resume_dir=f"{folder}/{rank}"
        )
        np.testing.assert_allclose(own["x"][:, 1], 0.21 * own["r"], rtol=1e-6)
    with pytest.raises(RuntimeError if rank else ValueError, match=r"another (process|sweep)"):
        quiet_sweep(logistic(), {"r": [2.0]}, steps=2, resume_dir=f"{folder}/{rank or ''}{rank}")
    results(f"{folder}/resume").to_netcdf(f"{folder}/{rank}.nc")
    assert used == set(jax.local_devices())
    assert quiet_sweep(logistic(), {"r": [2.0]}, steps=2)["x"][0, 1] == pytest.approx(0.42)
    with pytest.raises(ValueError, match="different sweeps"):
        quiet_sweep(logistic(), {"r": [2.0 + rank]}, steps=2)


@pytest.mark.slow
def test_devices_and_processes_give_the_same_result(tmp_path):
    expected = results()
    processes.finish(processes.start(on_four_devices, str(tmp_path), devices=4))
    xr.testing.assert_allclose(xr.load_dataset(tmp_path / "0.nc"), expected)
    processes.in_two_processes(in_one_of_two, str(tmp_path))
    for rank in range(2):
        xr.testing.assert_allclose(xr.load_dataset(tmp_path / f"{rank}.nc"), expected)
