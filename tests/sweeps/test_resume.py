"""Stopping and continuing.

Never rewrite the files in tests/stored: every release must keep opening them.
"""

import json
import shutil
import signal
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import optax_ada
from optax_ada import sweeps
from optax_ada.sweeps import engine, pace
from optax_ada.sweeps.program import Program
from tests import processes
from tests.sweeps.support import logistic, quiet_sweep, regression

STORED = Path(__file__).parents[1] / "stored"
GRID = {"r": np.linspace(2.5, 3.4, 1100)}


def long_sweep(folder, steps):
    loss, params, data = regression()
    system = sweeps.training(
        loss,
        params,
        lambda learning_rate: optax_ada.amsgrad(learning_rate, state_dtype=jnp.bfloat16),
        data=data,
        batch_size=4,
    )
    grid = {"learning_rate": np.geomspace(1e-3, 1, 200)}
    return sweeps.sweep(system, grid, steps=steps, every=steps // 20, resume_dir=folder)


def saving_often(folder, steps):
    engine._SAVE_SECONDS, pace._SEGMENT_SECONDS = 0.0, 0.005
    long_sweep(folder, steps)


def wait_for_files(process, folder, count):
    deadline = time.monotonic() + 120
    while len(list(folder.glob("task-*.npz"))) < count:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


def test_continues_after_sigkill(tmp_path):
    for files in (1, 3):
        with processes.start(saving_often, str(tmp_path), 20_000) as process:
            wait_for_files(process, tmp_path, files)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert long_sweep(tmp_path, 20_000).identical(long_sweep(None, 20_000))


def interruptible(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    long_sweep(folder, 10**9)


def test_ctrl_c_stops_an_endless_sweep_and_saves(tmp_path):
    with processes.start(interruptible, str(tmp_path)) as process:
        try:
            wait_for_files(process, tmp_path, 1)
            file = next(tmp_path.glob("task-*.npz"))
            before = file.read_bytes()
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert "KeyboardInterrupt" in output
    assert output.count("/200 runs") > 2
    assert file.read_bytes() != before


def stop_after(calls, monkeypatch):
    real, left = Program.__call__, iter(range(calls))

    def limited(*args):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(Program, "__call__", limited)


def test_finished_work_is_not_repeated(tmp_path, monkeypatch):
    first = quiet_sweep(logistic(), GRID, steps=9, resume_dir=tmp_path)
    stop_after(0, monkeypatch)
    assert quiet_sweep(logistic(), GRID, steps=9, resume_dir=str(tmp_path)).identical(first)


def half_done_chain(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine, "_SAVE_SECONDS", 0.0)
        patch.setattr(engine, "_SAVE_SHARE", np.inf)
        stop_after(6, patch)
        with pytest.raises(KeyboardInterrupt):
            chain(folder)


def chain(folder, x0=0.3):
    return quiet_sweep(logistic(x0), GRID, steps=3, warm_start=True, resume_dir=folder)


def test_a_warm_start_continues_from_the_middle(tmp_path, monkeypatch):
    half_done_chain(tmp_path, monkeypatch)
    with np.load(tmp_path / "task-0.npz") as saved:
        assert 0 < saved["clock"] < 3300
    assert chain(tmp_path).identical(chain(None))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 10}, "steps"),
        ({"grid": {"r": GRID["r"] + 1e-3}}, "grid values"),
        ({"system": logistic(0.31)}, "system"),
        ({"system": sweeps.iterated_map(lambda x, r: r * x * (1.001 - x), 0.3)}, "system"),
    ],
)
def test_another_sweeps_folder_is_refused(tmp_path, changes, message):
    usual = {"system": logistic(), "grid": GRID, "steps": 9, "resume_dir": tmp_path}
    quiet_sweep(**usual)
    with pytest.raises(ValueError, match=f"another sweep, which differs in: {message}"):
        quiet_sweep(**usual | changes)


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("task-1.npz", flip_a_byte),
        ("task-1.npz", lambda file: file.write_bytes(file.read_bytes()[:100])),
        ("task-1.npz", lambda file: file.write_bytes(b"")),
        ("task-1.npz", lambda file: shutil.copy(file.with_name("task-0.npz"), file)),
        ("sweep.json", lambda file: file.write_text("{")),
        ("sweep.json", Path.unlink),
    ],
)
def test_damage_is_named(tmp_path, name, damage, monkeypatch):
    monkeypatch.setattr(engine.planning, "chunk_size", lambda *_: 512)
    system = logistic()
    expected = quiet_sweep(system, GRID, steps=9, resume_dir=tmp_path)
    damage(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name} is (missing or )?damaged"):
        quiet_sweep(system, GRID, steps=9, resume_dir=tmp_path)
    if name.startswith("task"):
        (tmp_path / name).unlink()
        assert quiet_sweep(system, GRID, steps=9, resume_dir=tmp_path).identical(expected)


def test_the_folder_keeps_its_chunk(tmp_path, monkeypatch):
    chunk = quiet_sweep(logistic(), GRID, steps=9, resume_dir=tmp_path).attrs["chunk"]
    assert json.loads((tmp_path / "sweep.json").read_text())["chunk"] == chunk
    monkeypatch.setattr(engine.planning, "chunk_size", lambda *_: 2)
    assert quiet_sweep(logistic(), GRID, steps=9, resume_dir=tmp_path).attrs["chunk"] == chunk


def test_a_stored_folder_continues_under_other_versions(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "resume-v1.zip", tmp_path)
    monkeypatch.setattr("optax_ada.sweeps.identity._parts", lambda function: [np.zeros(1)])
    monkeypatch.setattr("optax_ada.sweeps.results.environment", lambda device: {"new": "version"})
    with pytest.raises(ValueError, match="another sweep"):
        chain(tmp_path, x0=0.6)
    with pytest.warns(UserWarning, match="replay"):
        continued = chain(tmp_path)
    xr.testing.assert_allclose(continued, xr.load_dataset(STORED / "sweep-v1.nc"), atol=1e-3)
