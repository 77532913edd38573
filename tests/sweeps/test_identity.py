"""A changed sweep is never served old runs, and the same sweep continues.

Never rewrite the files in tests/stored: every release must keep opening them.
"""

import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import optax_ada
from optax_ada import sweeps
from optax_ada._engine.program import Placed
from optax_ada._engine.store.identity import Identity
from tests.sweeps import old_folders
from tests.sweeps.support import logistic, quiet_sweep, regression, stopped_after

STORED = Path(__file__).parents[1] / "stored"
GRID = {"r": np.linspace(2.5, 3.4, 1100)}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def refused(folder, call, message):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        call()
    assert contents(folder) == before


def as_if_from_other_versions(folder, **environment):
    manifest = json.loads((folder / "sweep.json").read_text())
    manifest["environment"] |= environment or {"jax_version": "0.0"}
    (folder / "sweep.json").write_text(json.dumps(manifest | {"system": "another text"}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 10}, "steps"),
        ({"grid": {"r": GRID["r"] + 1e-3}}, "grid values"),
        ({"system": logistic(0.31)}, "system"),
        ({"system": sweeps.iterated_map(lambda x, r: r * x * (1.001 - x), 0.3)}, "system"),
    ],
)
def test_another_sweeps_folder_is_refused_even_if_trusted(tmp_path, changes, message):
    usual = {"system": logistic(), "grid": GRID, "steps": 9, "resume_dir": tmp_path}
    quiet_sweep(**usual)
    again = usual | changes | {"trust_resume_dir": True}
    refused(tmp_path, lambda: quiet_sweep(**again), f"another sweep, which differs in: {message}")


@pytest.mark.parametrize("inside", ["loss", "observe"])
def test_data_that_a_jitted_function_closes_over_counts(tmp_path, inside):
    def runs(scale):
        data = jnp.arange(1000.0) * scale
        closed = jax.jit(lambda w: jnp.mean((w - data) ** 2))
        loss, observed = (closed, jnp.square) if inside == "loss" else (jnp.square, closed)
        system = sweeps.training(loss, 1.0, optax.sgd, observe={"seen": observed})
        return quiet_sweep(system, {"learning_rate": [0.1]}, steps=2, resume_dir=tmp_path)

    assert runs(1).identical(runs(1))
    refused(tmp_path, lambda: runs(10), "another sweep")


def fitting(folder, clip=1.0, targets=1.0, scale=1.0, late=100, activation=jnp.tanh, **options):
    """Some of its runs converge, some are chaotic and some diverge."""
    _, params, (inputs, wanted) = regression((3, 2))

    def loss(params, batch):
        guess = batch[0] @ params[0]["w"]
        return scale * jnp.mean((guess + activation(guess) - batch[1]) ** 2) / 20

    def optimizer(learning_rate):
        clipping = optax.clip_by_global_norm(clip) if clip else optax.identity()
        schedule = optax.piecewise_constant_schedule(1.0, {late: 0.5, 280: 1.5})
        return optax.chain(clipping, optax.sgd(lambda t: learning_rate * schedule(t)))

    system = sweeps.training(loss, params, optimizer, data=(inputs, wanted * np.float32(targets)))
    grid = {"learning_rate": np.geomspace(1, 1e3, 6)}
    return quiet_sweep(system, grid, steps=300, transient=290, resume_dir=folder, **options)


@pytest.fixture(scope="module")
def old_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    runs = fitting(folder)
    as_if_from_other_versions(folder)
    return folder, runs


@pytest.mark.parametrize(
    "change",
    [{"clip": None}, {"targets": 10}, {"scale": 1.01}, {"late": 250}, {"activation": jnp.sin}],
    ids=lambda change: next(iter(change)),
)
def test_a_change_is_seen_under_other_versions(old_folder, change):
    folder, _ = old_folder
    refused(folder, lambda: fitting(folder, **change), "another sweep")


@pytest.mark.parametrize("change", [{"clip": None}, {"late": 250}, {"late": 150}], ids=str)
def test_single_steps_alone_show_a_change_that_the_first_does_not(old_folder, change, monkeypatch):
    folder, _ = old_folder
    stored = json.loads((folder / "sweep.json").read_text())
    monkeypatch.setattr(Identity, "numbers", stored["numbers"])
    refused(folder, lambda: fitting(folder, **change), "single steps.*trust_resume_dir=True")


def test_a_tiny_loss_hides_no_change(tmp_path):
    fitting(tmp_path, scale=1e-7)
    as_if_from_other_versions(tmp_path)
    refused(tmp_path, lambda: fitting(tmp_path, scale=1e-7, activation=jnp.sin), "another sweep")


def test_the_same_chaotic_sweep_continues_under_other_versions(old_folder):
    folder, runs = old_folder
    with pytest.warns(UserWarning, match="jax_version.*rounding"):
        assert fitting(folder).identical(runs)


def test_another_device_or_precision_is_not_mixed_in_silently(tmp_path):
    def runs(x0=0.3):
        system = sweeps.iterated_map(lambda x, r: r * x @ (np.eye(1) - x), [[x0]])
        return quiet_sweep(system, {"r": [3.9]}, steps=99, resume_dir=tmp_path)

    runs()
    with jax.default_matmul_precision("highest"), pytest.warns(match="matmul_precision"):
        runs()
    as_if_from_other_versions(tmp_path, device="another card")
    with pytest.warns(match="another card"):
        runs()
    refused(tmp_path, lambda: runs(0.31), "another sweep")


def test_a_callback_needs_the_users_word(tmp_path):
    def runs(factor, **options):
        def step(x, k):
            return jax.pure_callback(lambda x: factor * x, x, k * x, vmap_method="broadcast_all")

        system = sweeps.iterated_map(step, 1.0)
        return quiet_sweep(system, {"k": [1.0]}, steps=3, resume_dir=tmp_path, **options)

    first = runs(2)
    refused(tmp_path, lambda: runs(3), "calls back into Python.*trust_resume_dir=True")
    assert runs(2, trust_resume_dir=True).identical(first)


def chain(folder, system=None, **options):
    system = system or logistic()
    return quiet_sweep(system, GRID, steps=3, warm_start=True, resume_dir=folder, **options)


@pytest.mark.filterwarnings("ignore:.*may differ in rounding")
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_folder_continues(tmp_path, version, monkeypatch):
    monkeypatch.setattr("optax_ada.sweeps._results.VERSION", "a later one")
    shutil.unpack_archive(STORED / f"resume-v{version}.zip", tmp_path)
    refused(tmp_path, lambda: chain(tmp_path, logistic(0.6)), "another sweep")
    with stopped_after(2, steps_at_a_time=7):
        chain(tmp_path)
    continued = chain(tmp_path)
    xr.testing.assert_allclose(continued, xr.load_dataset(STORED / "sweep-v1.nc"), atol=1e-3)
    monkeypatch.delattr(Placed, "advance")
    assert chain(tmp_path).identical(continued)


@pytest.mark.filterwarnings("ignore:.*may differ in rounding")
def test_one_differing_run_of_format_1_is_not_outvoted(tmp_path):
    shutil.unpack_archive(STORED / "resume-v1.zip", tmp_path)
    with np.load(tmp_path / "task-0.npz") as saved:
        arrays = dict(saved)
    arrays["rows-1"][1, 2] *= 1.01
    np.savez(tmp_path / "task-0.npz", **arrays)
    refused(tmp_path, lambda: chain(tmp_path), "a replay of its runs differs.*trust_resume_dir")
    assert chain(tmp_path, trust_resume_dir=True)["x"][1, 2] == arrays["rows-1"][1, 2]


@pytest.mark.filterwarnings("ignore:.*may differ in rounding")
@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_an_old_folder_of_bfloat16_weights_names_the_real_cause(tmp_path, version):
    shutil.unpack_archive(STORED / "resume-16-bit.zip", tmp_path)
    optimizer = functools.partial(optax_ada.amsgrad, last=True)
    runs = functools.partial(old_folders.sweep_in, jnp.bfloat16, tmp_path / version, optimizer)
    refused(tmp_path / version, runs, "rounded updates of bfloat16 weights.*trust_resume_dir=True")
    expected = xr.load_dataset(tmp_path / f"{version}.nc")
    xr.testing.assert_allclose(runs(trust_resume_dir=True), expected, rtol=0.01)


@pytest.mark.filterwarnings("ignore:.*may differ in rounding")
@pytest.mark.parametrize(("name", "dtype"), [("bfloat16", jnp.bfloat16), ("packed", "packed")])
def test_an_old_folder_of_small_optimizer_state_continues(tmp_path, name, dtype):
    shutil.unpack_archive(STORED / "resume-16-bit.zip", tmp_path)
    optimizer = functools.partial(optax_ada.amsgrad, state_dtype=dtype)
    runs = old_folders.sweep_in(jnp.float32, tmp_path / f"{name}-state", optimizer)
    xr.testing.assert_allclose(runs, xr.load_dataset(tmp_path / f"{name}-state.nc"), rtol=0.01)


@pytest.mark.filterwarnings("ignore:.*may differ in rounding")
def test_a_stored_folder_of_streamed_seeds_continues(tmp_path, monkeypatch):
    monkeypatch.setattr("optax_ada.sweeps._results.VERSION", "a later one")
    shutil.unpack_archive(STORED / "resume-v3.zip", folder := tmp_path / "runs")
    runs = functools.partial(old_folders.sweep_of_seeds, folder)
    refused(folder, lambda: runs(old_folders.on_disk(old_folders.INPUTS + 1)), "another sweep")
    expected = old_folders.sweep_of_seeds(None, old_folders.INPUTS)
    xr.testing.assert_allclose(runs(old_folders.on_disk()), expected, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*may differ in rounding")
def test_an_old_folder_of_a_memmap_names_the_cause_and_its_remedy_works(tmp_path):
    shutil.unpack_archive(STORED / "resume-memmap-v2.zip", folder := tmp_path / "runs")
    runs, inputs = functools.partial(old_folders.sweep_of_seeds, folder), old_folders.on_disk()
    refused(folder, lambda: runs(inputs), r"data in memory.*np\.asarray")
    expected = old_folders.sweep_of_seeds(None, inputs)
    xr.testing.assert_allclose(runs(np.asarray(inputs)), expected, rtol=1e-4)
