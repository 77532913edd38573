"""A sweep under JAX's settings, and within the machine's memory."""

import contextlib
import gc
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_ada import sweeps
from optax_ada._engine import limits
from tests.engine.support import lowered, traced
from tests.sweeps.support import counted_compiles, logistic, quiet_sweep


def draw(seed):
    return jax.random.normal(jax.random.split(jax.random.key(seed))[1], (3,))


def test_a_system_follows_the_settings_of_each_call():
    system = sweeps.System(draw, lambda x, t, seed: (x, {"x": x}))
    for setting in (
        contextlib.nullcontext,
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.threefry_partitionable(False),
    ):
        with setting():
            runs = quiet_sweep(system, {"seed": range(40)}, steps=1)
            np.testing.assert_allclose(runs["x"][[0, 39], 0], [draw(0), draw(39)], rtol=1e-5)


def test_a_setting_that_changes_no_trace_costs_no_compile():
    system = logistic()
    quiet_sweep(system, {"r": [3.0]}, steps=2)
    with counted_compiles() as compiles, jax.explain_cache_misses(False), jax.debug_nans(True):
        quiet_sweep(system, {"r": [3.0]}, steps=2)
    assert not compiles


@pytest.mark.parametrize(
    ("name", "value"),
    [("jax_debug_nans", True), ("jax_transfer_guard", "disallow"), ("jax_disable_jit", True)],
)
def test_global_debugging_settings_leave_a_sweep_alone(name, value):
    system = sweeps.training(lambda w: jnp.sqrt(w), np.float32(1), optax.sgd)
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        runs = quiet_sweep(system, {"learning_rate": [9.0]}, steps=3)
        state = sweeps.final_state(system, {"learning_rate": 9.0}, steps=3)
    finally:
        jax.config.update(name, before)
    assert runs["diverged_at"] == 1 and np.isnan(state.params)


def test_products_are_full_float32_unless_the_user_chose():
    system = sweeps.iterated_map(lambda x, k: x @ x * k, np.eye(70))
    assert quiet_sweep(system, {"k": [1.0]}, steps=1).attrs["matmul_precision"] == "float32"
    assert "HIGHEST" in lowered(system, {"k": [1.0]}, 1).as_text()
    with jax.default_matmul_precision("bfloat16"):
        assert quiet_sweep(system, {"k": [1.0]}, steps=1).attrs["matmul_precision"] == "bfloat16"
        assert "HIGHEST" not in lowered(system, {"k": [1.0]}, 1).as_text()


def test_traces_and_programs_go_with_their_system():
    system = sweeps.training(jnp.square, 1.0, optax.sgd)
    quiet_sweep(system, {"learning_rate": [0.1]}, steps=2)
    trace = weakref.ref(traced(system, {"learning_rate": [0.1]}))
    del system
    for _ in range(3):
        gc.collect()
    assert trace() is None


@pytest.mark.parametrize(
    ("own", "folder", "names"),
    [
        ("0::/a/b", "a", limits._VERSION_2),
        ("0::/", "", limits._VERSION_2),
        ("5:cpu:/x\n4:memory:/hidden/on/the/host", "memory", limits._VERSION_1),
    ],
)
def test_a_containers_limit_is_seen(own, folder, names, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(own)
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "a" / "b" / "memory.max").write_text("max\n")
    group = tmp_path / folder
    group.mkdir(exist_ok=True)
    (group / names[0]).write_text(f"{400 * 2**20}\n")
    (group / names[1]).write_text(f"{350 * 2**20}\n")
    (group / "memory.stat").write_text(f"anon 7\n{names[2]} {50 * 2**20}\n")
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    assert limits.available_bytes() == 100 * 2**20
    with pytest.raises(MemoryError, match=r"0\.1 GiB of memory is free"):
        quiet_sweep(logistic(), {"r": [3.0]}, steps=10**7)


@jax.default_device("cpu")  # A GPU would need a minute for these steps.
def test_a_long_run_takes_no_more_than_the_guard_allowed(monkeypatch):
    system, steps = logistic(), 3 * 10**6
    quiet_sweep(system, {"r": [3.0]}, steps=1)
    tracemalloc.start()
    quiet_sweep(system, {"r": [3.0]}, steps=steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    monkeypatch.setattr(limits, "available_bytes", lambda: peak)
    with pytest.raises(MemoryError):
        quiet_sweep(system, {"r": [3.0]}, steps=steps)


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/a", {"a/cpu.max": "max 100000", "cpu.max": "250000 100000"}, 3),
        ("0::/a", {"a/cpu.max": "max 100000"}, 64),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_a_containers_cpu_quota_is_seen(own, files, cores, tmp_path, monkeypatch):
    for name, text in (files | {"own": own, "cpu,cpuacct/cpu.cfs_period_us": "100000"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    monkeypatch.setattr(limits, "_cpu_quotas", limits._cpu_quotas.__wrapped__)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert limits.cores() == cores
