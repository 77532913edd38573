"""Data from the host, against the same data in memory."""

import collections

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from optax_ada import dynamics, sweeps
from optax_ada._engine import feeding
from optax_ada.sweeps import _arrays, _shuffling
from tests.engine.support import take_the_gpu_branches
from tests.sweeps.support import quiet_sweep, regression, stopped_after

LOSS, PARAMS, (INPUTS, TARGETS) = regression(rows=50)
GRID = {"seed": [3, 0], "learning_rate": [1e-3, 1e-2, 1e-1]}


def trained_on(data, **options):
    size = None if callable(data) else 8
    return sweeps.training(LOSS, PARAMS, optax.sgd, data=data, batch_size=size, **options)


IN_MEMORY = trained_on((INPUTS, TARGETS))


def loader(step, seed):
    (rows,) = _shuffling.host_indices(50, 8, range(step, step + 1), seed)
    return INPUTS[rows].astype(float), TARGETS[rows].tolist()


def memmap(array=INPUTS):
    np.save("inputs.npy", array)
    return np.load("inputs.npy", mmap_mode="r")


def in_hdf5():
    return h5py.File("inputs.h5", "w").create_dataset("x", data=INPUTS.astype(">f8"))


def assert_same(got, expected):
    xr.testing.assert_allclose(got, expected, rtol=1e-5)


@given(st.integers(1, 300), st.integers(0, 2**30), st.integers(-(2**31), 2**31 - 1))
@settings(max_examples=5)
def test_the_host_draws_the_rows_of_batch_indices(batch_size, step, seed):
    (rows,) = _shuffling.host_indices(300, batch_size, range(step, step + 1), seed)
    np.testing.assert_array_equal(rows, sweeps.batch_indices(300, batch_size, np.int32(step), seed))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (memmap(), TARGETS),
        lambda: (in_hdf5(), TARGETS),
        lambda: (zarr.create_array("inputs.zarr", data=INPUTS), jnp.asarray(TARGETS)),
        lambda: loader,
    ],
    ids=["memmap", "h5py", "zarr", "function"],
)
def test_results_equal_those_from_memory(make):
    got, expected = (
        quiet_sweep(system, GRID, steps=150, transient=3, every=7)
        for system in (trained_on(make()), IN_MEMORY)
    )
    assert_same(got, expected)


def test_a_large_memmap_is_read_in_pieces(monkeypatch):
    monkeypatch.setattr(_arrays, "_MOST_MAPPED_BYTES", 1)
    monkeypatch.setattr(_arrays, "_MAPPED_ROWS_AT_ONCE", 3)
    rows = np.random.default_rng(0).integers(0, 40, (5, 4))
    _arrays.read_rows(memmap()[10:], rows, got := np.zeros((5, 4, 3), np.float32))
    np.testing.assert_array_equal(got, INPUTS[10:][rows])


@pytest.mark.parametrize(("warm_start", "gpu"), [(True, False), (False, True)])
def test_warm_starts_and_a_gpus_blocks_get_the_same_batches(warm_start, gpu, monkeypatch):
    expected = quiet_sweep(IN_MEMORY, GRID, steps=70, warm_start=warm_start)
    if gpu:
        take_the_gpu_branches(monkeypatch)
    assert_same(quiet_sweep(trained_on(loader), GRID, steps=70, warm_start=warm_start), expected)


def test_each_batch_is_loaded_once_for_all_runs_and_none_beyond_the_last():
    calls = collections.Counter()

    def counted(step, seed):
        assert type(step) is type(seed) is int
        calls[step, seed] += 1
        return loader(step, seed)

    grid = {"learning_rate": np.linspace(0, 0.1, 100), "seed": [1, 2]}
    quiet_sweep(trained_on(counted), grid, steps=70)
    del calls[0, 0]  # It showed the shapes.
    assert calls == {(step, seed): 1 for step in range(70) for seed in (1, 2)}


@pytest.mark.slow
def test_tune_and_diagnose_equal_those_from_memory(tmp_path):
    space = {"learning_rate": np.geomspace(1e-3, 1, 9).tolist()}
    options = {"steps": 90, "seeds": 2, "progress": False}
    expected, streamed = sweeps.tune(IN_MEMORY, space, **options), trained_on((memmap(), TARGETS))
    for _ in range(2):
        got = sweeps.tune(streamed, space, resume_dir=tmp_path / "search", **options)
        assert_same(got.curves, expected.curves)
    got, expected = (
        dynamics.lyapunov(system, GRID, steps=100, transient=30, progress=False)
        for system in (streamed, IN_MEMORY)
    )
    xr.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_folder_continues_and_refuses_changed_data(tmp_path):
    changed = []

    def data(step, seed):
        inputs, targets = loader(step, seed)
        return inputs + (step in changed), targets

    system, call = trained_on(data), {"steps": 100, "resume_dir": tmp_path / "runs"}
    with stopped_after(3, 20):
        quiet_sweep(system, GRID, **call)
    changed.append(7)
    with pytest.raises(ValueError, match="differs in: data"):
        quiet_sweep(system, GRID, **call)
    changed.clear()
    assert_same(quiet_sweep(system, GRID, **call), quiet_sweep(IN_MEMORY, GRID, steps=100))


@pytest.mark.parametrize("fault", ["raises", "shape"])
def test_a_bad_batch_names_its_step_and_the_steps_before_are_kept(fault, tmp_path):
    broken = [70]

    def data(step, seed):
        if step in broken and fault == "raises":
            raise OSError("the disk is gone")
        return jax.tree.map(lambda x: x[step in broken :], tuple(map(np.array, loader(step, seed))))

    system, call = trained_on(data), {"steps": 100, "resume_dir": tmp_path}
    grid = {"seed": [3], "learning_rate": [0.1]}
    with pytest.raises((OSError, ValueError), match="step 70"):
        quiet_sweep(system, grid, **call)
    assert np.load(tmp_path / "task-0.npz")["clock"] == feeding._PAGE_STEPS
    broken.clear()
    assert_same(quiet_sweep(system, grid, **call), quiet_sweep(IN_MEMORY, grid, steps=100))


def test_the_step_can_be_called_by_hand():
    point = {"learning_rate": 0.1, "seed": 3}
    got, expected = (
        system.step(system.init(**point), 5, **point)[1]["loss"]
        for system in (trained_on(loader), IN_MEMORY)
    )
    assert got == pytest.approx(float(expected), rel=1e-6)


@pytest.mark.parametrize("size", [1, 7, 25, 99])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_mean_in_batches_is_that_of_all_rows(size, on_disk):
    def metrics(scale, batch):
        return {"square": jnp.mean(scale * batch[0] ** 2), "share": jnp.mean(batch[1] > 0)}

    got = sweeps.in_batches(metrics, (memmap() if on_disk else INPUTS, TARGETS), size)(2.0)
    expected = {"square": np.mean(2 * INPUTS.astype(float) ** 2), "share": np.mean(TARGETS > 0)}
    assert got == pytest.approx(expected, rel=1e-6)


def test_an_observer_in_batches_gets_its_names_and_its_data_is_checked(tmp_path):
    def sweep_with(inputs):
        scaled = sweeps.in_batches(lambda p, b, learning_rate: learning_rate * b.mean(), inputs, 8)
        system = trained_on((INPUTS, TARGETS), observe={"scaled": scaled})
        return quiet_sweep(system, {"learning_rate": [1, 2]}, steps=1, resume_dir=tmp_path / "a")

    for _ in range(2):
        got = sweep_with(memmap())["scaled"][:, 0]
        np.testing.assert_allclose(got, INPUTS.mean() * np.array([1, 2]), rtol=1e-5)
    with pytest.raises(ValueError, match="holds another sweep"):
        sweep_with(memmap(INPUTS + 1))


def test_a_value_for_each_row_is_no_mean():
    with pytest.raises(TypeError, match=r"a batch's mean.*shape \(5,\)"):
        sweeps.in_batches(lambda w, x: w * x, np.ones(10), 5)(1.0)


@pytest.mark.slow
def test_the_manuals_recipe_for_a_torch_data_set():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(*map(torch.tensor, (INPUTS, TARGETS)))

    def data(step):
        rows = sweeps.batch_indices(len(dataset), 8, step).tolist()
        return torch.utils.data.default_collate([dataset[i] for i in rows])

    grid = {"learning_rate": [0.1]}
    assert_same(*(quiet_sweep(each, grid, steps=9) for each in (trained_on(data), IN_MEMORY)))
    with pytest.raises(TypeError, match=r"DataLoader.*function of the step"):
        trained_on(torch.utils.data.DataLoader(dataset))
