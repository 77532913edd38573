"""Stopping and continuing."""

import errno
import json
import os
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_ada
from optax_ada import sweeps
from optax_ada._engine import pace, runner
from optax_ada._engine.program import Placed
from optax_ada._engine.store.journal import Journal
from tests import processes
from tests.engine.support import use_chunk
from tests.sweeps.support import logistic, quiet_sweep, regression, stopped_after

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
    runner._SAVE_SECONDS, pace._SEGMENT_SECONDS = 0.0, 0.005
    long_sweep(folder, steps)


def wait_for_files(process, folder, count):
    deadline = time.monotonic() + 120
    while len(list(folder.rglob("task-*.npz"))) < count:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.slow
@jax.default_device("cpu")  # As the other process has.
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


@pytest.mark.slow
@jax.default_device("cpu")
def test_ctrl_c_stops_an_endless_sweep_and_saves(tmp_path):
    with processes.start(interruptible, str(tmp_path)) as process:
        try:
            wait_for_files(process, tmp_path, 1)
            file = next(tmp_path.glob("task-*.npz"))
            before = file.read_bytes()
            with pytest.raises(RuntimeError, match="Another process is running a sweep"):
                long_sweep(tmp_path, 10**9)
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert "KeyboardInterrupt" in output
    assert output.count("/200 runs") > 2
    assert file.read_bytes() != before


def test_finished_work_is_not_repeated(tmp_path, monkeypatch):
    first = quiet_sweep(logistic(), GRID, steps=9, resume_dir=tmp_path)
    monkeypatch.delattr(Placed, "advance")
    assert quiet_sweep(logistic(), GRID, steps=9, resume_dir=str(tmp_path)).identical(first)


POWERS = sweeps.System(
    lambda a, name: 0.5,
    lambda x, t, a, name: ((x * len(name) + a + t) % 7, {"x": x, "pair": jnp.stack([x, t])}),
)


@settings(max_examples=15)
@given(
    st.sampled_from([3, 150]),
    st.integers(0, 9),
    st.integers(1, 4),
    st.booleans(),
    st.lists(st.integers(1, 12), min_size=1, max_size=3),
)
def test_any_stops_give_the_same_result(count, transient, every, warm_start, stops):
    def runs(folder):
        grid = {"name": ["ab", "abc"], "a": np.arange(count) / 8}
        span = {"steps": 14, "transient": transient, "every": every, "warm_start": warm_start}
        return quiet_sweep(POWERS, grid, resume_dir=folder, **span)

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        use_chunk(patch, 2)
        for saves in stops:
            with stopped_after(saves, steps_at_a_time=5):
                runs(folder)
        assert runs(folder).identical(runs(None))


def test_a_save_costs_what_is_new(tmp_path):
    system = sweeps.iterated_map(lambda x, k: k * x, np.ones(1000))
    with stopped_after(3, steps_at_a_time=10):
        quiet_sweep(system, {"k": [0.5]}, steps=10_000, resume_dir=tmp_path)
    assert 3 * 40_000 <= (tmp_path / "task-0.log").stat().st_size < 3 * 41_000
    assert (tmp_path / "task-0.npz").stat().st_size < 8_000


def test_a_call_right_after_ctrl_c_waits_for_the_last_save(tmp_path, monkeypatch):
    system, real, clocks = logistic(), Journal.save, []
    saving, returned, woke = (threading.Event() for _ in range(3))

    def slow_save(journal):
        is_first = not saving.is_set()
        if is_first:
            saving.set()
            returned.wait(60)
            time.sleep(0.5)
        clocks.append(journal._task.clock)
        if is_first:
            woke.set()
        return real(journal)

    def interrupt(goals):
        # The first report comes before the workers start.
        if any(task.clock for task in goals):
            assert saving.wait(60)
            raise KeyboardInterrupt
        return 0

    monkeypatch.setattr(Journal, "save", slow_save)
    monkeypatch.setattr(runner, "_STOP_SECONDS", 0)
    monkeypatch.setattr(runner, "_SAVE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "_share_done", interrupt)
        sweeps.sweep(system, {"r": [3.9]}, steps=20_000, resume_dir=tmp_path)
    returned.set()
    quiet_sweep(system, {"r": [3.9]}, steps=20_000, resume_dir=tmp_path)
    assert woke.wait(60)
    assert clocks == sorted(clocks) and clocks[0] < clocks[-1] == 20_000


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
    use_chunk(monkeypatch, 512)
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
    assert json.loads((tmp_path / "sweep.json").read_text())["plans"][0][0] == chunk
    use_chunk(monkeypatch, 2)
    assert quiet_sweep(logistic(), GRID, steps=9, resume_dir=tmp_path).attrs["chunk"] == chunk


def test_a_damaged_log_is_named_and_a_torn_one_is_not_damage(tmp_path):
    def runs(folder):
        return quiet_sweep(logistic(), {"r": [3.9]}, steps=50, resume_dir=folder)

    with stopped_after(2, steps_at_a_time=10):
        runs(tmp_path)
    log = tmp_path / "task-0.log"
    log.write_bytes(log.read_bytes() + b"torn")
    with stopped_after(1, steps_at_a_time=10):
        runs(tmp_path)
    assert runs(tmp_path).identical(runs(None))
    flip_a_byte(log)
    with pytest.raises(ValueError, match=r"task-0.log is damaged.*Delete task-0.npz"):
        runs(tmp_path)


def test_results_that_no_run_uses_are_damage(tmp_path):
    system = logistic()
    quiet_sweep(system, {"r": [3.0]}, steps=9, resume_dir=tmp_path)
    with np.load(tmp_path / "task-0.npz") as saved:
        arrays = dict(saved)
    np.savez(tmp_path / "task-0.npz", **arrays | {"last": np.tile(arrays["last"], 2)})
    with pytest.raises(ValueError, match=r"task-0.npz is damaged.*more results"):
        quiet_sweep(system, {"r": [3.0]}, steps=9, resume_dir=tmp_path)


def test_a_file_system_without_locks_gets_a_remedy(tmp_path, monkeypatch):
    def flock(*args):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with pytest.raises(RuntimeError, match="Put resume_dir on a local disk"):
        quiet_sweep(logistic(), {"r": [3.0]}, steps=9, resume_dir=tmp_path)
