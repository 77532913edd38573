"""The program and the plan that a GPU gets, checked on whatever device there is."""

import types

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optax_ada import _engine, _jaxpr, sweeps
from optax_ada._engine import pace, plan, program
from tests.engine.support import take_the_gpu_branches, traced
from tests.sweeps.support import by_hand, logistic, quiet_sweep, regression

COUNTER = sweeps.System(
    lambda a: a,
    lambda x, t, a: ((x * 3 + t + a) % 1009, {"x": x}),
    observe=lambda x, a: {"next": x + 1},
)


def card(memory=2**36):
    return types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": memory})


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    take_the_gpu_branches(monkeypatch)
    real = plan.chunk_size
    monkeypatch.setattr(plan, "chunk_size", lambda cost, _, *rest: real(cost, card(), *rest))
    monkeypatch.setattr("optax_ada._engine.settings.cores", lambda: 1)


@settings(max_examples=10)
@given(st.integers(1, 90), st.sampled_from([0, 3, 40]), st.sampled_from([1, 5, 35]), st.booleans())
def test_blocks_equal_single_steps(recorded, transient, every, warm_start):
    def runs():
        span = {"steps": transient + recorded, "transient": transient, "every": every}
        return quiet_sweep(COUNTER, {"a": range(3)}, warm_start=warm_start, **span)

    expected = runs()
    with pytest.MonkeyPatch.context() as patch:
        take_the_gpu_branches(patch)
        patch.setattr(program, "_QUICK_OPERATIONS", 100)
        assert runs().identical(expected)


def test_blocks_and_single_steps_give_the_same_bits(as_on_a_gpu, monkeypatch):
    # The clock decides where segments end, and so which steps go singly.
    loss, params, data = regression((9, 33, 5), rows=64)
    system = sweeps.training(loss, params, optax.adam, data=data, batch_size=16)
    grid = {"learning_rate": np.geomspace(1e-3, 1, 16)}
    runs = []
    for length in (64, 3):
        monkeypatch.setattr(
            pace.Pace, "next", lambda _, t, end, n=length: pace.Segment(0, 1, t, min(t + n, end))
        )
        runs.append(quiet_sweep(system, grid, steps=64))
    assert runs[0].identical(runs[1])


def test_training_equals_the_run_by_hand(as_on_a_gpu):
    loss, params, data = regression()
    system = sweeps.training(loss, params, optax.adam, data=data)
    runs = quiet_sweep(system, {"learning_rate": [1e-3, 1e-2]}, steps=45)
    expected, _ = by_hand(loss, params, optax.adam(1e-2), [data] * 45)
    np.testing.assert_allclose(runs["loss"][1], expected, rtol=1e-4)


@pytest.mark.parametrize("every", [1, 50])
def test_the_steps_run_in_a_loop_of_fixed_length_with_no_branch(every, as_on_a_gpu):
    schedule = _engine.Schedule(1000, 0, every)
    built = program.program_for(traced(COUNTER, {"a": [1]}), plan.Plan(4, 4, 1, False), schedule)
    body = built.trace(jax.local_devices()[0]).jaxpr
    (block,) = (each for each in _jaxpr.equations(body) if each.primitive.name == "scan")
    inside = {each.primitive.name for each in _jaxpr.with_inner(block)}
    assert block.params["length"] == 8 and "rem" in inside and not inside & {"cond", "while"}


def test_the_chunk_fits_the_work_and_the_memory():
    loss, params, data = regression()
    cost = traced(
        sweeps.training(loss, params, optax.adam, data=data), {"learning_rate": [1]}
    ).shared(False, False)[1]
    workers = plan.all_workers()
    assert plan.chunk_size(cost, card(), 500 * workers, 1) == 512
    assert plan.chunk_size(cost, card(), 1, 1) == 1
    assert plan.chunk_size(cost, card(), 10**7, 1) >= 2**16
    assert 2**24 < plan.chunk_size(cost, card(2**26), 10**7, 1) * cost.peak_bytes <= 2**25


@pytest.mark.parametrize(("count", "steps"), [(500, 300), (1, 100_000), (2000, 10_000)])
def test_little_more_than_the_result_is_moved(count, steps, as_on_a_gpu, monkeypatch):
    moved = []

    def counting(move):
        def counted(tree, *args, **options):
            moved.extend(leaf.nbytes for leaf in jax.tree.leaves(tree) if is_moved(leaf))
            return move(tree, *args, **options)

        def is_moved(leaf):
            return isinstance(leaf, np.ndarray) == (move is put)

        return counted

    put = jax.device_put
    monkeypatch.setattr(jax, "device_get", counting(jax.device_get))
    monkeypatch.setattr(jax, "device_put", counting(put))
    system = sweeps.System(
        lambda r: np.ones(1) * np.ones((9, 1)) * r, lambda x, t, r: (x, {"x": x[0, 0]})
    )
    runs = quiet_sweep(system, {"r": np.linspace(3, 4, count)}, steps=steps)
    assert runs["x"].nbytes <= sum(moved) < 1.2 * runs["x"].nbytes + program._GPU_BUFFER_BYTES


def segments(seconds_of, steps=10**6):
    own, clock, lengths = pace.Pace(_engine.Schedule(steps), pace.Capacity(1, 10**9), 1), 0, []
    while clock < steps and len(lengths) < 40:
        segment = own.next(clock, steps)
        lengths.append(segment.stop - segment.start)
        own.learn(segment, seconds_of(lengths[-1], len(lengths)))
        clock += lengths[-1]
    return lengths


@pytest.mark.parametrize("fixed", [0.14, 0.5])
def test_a_costly_call_does_not_shrink_the_segments(fixed):
    assert segments(lambda steps, _: fixed + 1e-4 * steps)[-2] * 1e-4 > 2 * fixed


def test_segments_recover_from_a_stall_and_stay_short_for_slow_steps():
    assert 1000 < segments(lambda steps, call: 1e-4 * steps + 9 * (call == 8))[-1] < 2000
    assert max(segments(lambda steps, _: 3.0 * steps)) <= 2


def test_a_gpu_is_asked_for_the_same_bits(as_on_a_gpu, monkeypatch):
    asked, real = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered,
        "compile",
        lambda self, options: asked.append(options) or real(self, options),
    )
    quiet_sweep(logistic(), {"r": [3.0]}, steps=2)
    assert asked == [{"xla_gpu_deterministic_ops": True}]
