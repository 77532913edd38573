"""The programs of sweeps, searches and diagnoses, as XLA compiles them for an H100."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from scipy import stats

import optax_ada
from optax_ada import dynamics, study, sweeps
from optax_ada._engine import program, runner, settings
from tests.gpu.support import compile_for_h100, h100s, report_of
from tests.sweeps.support import quiet_sweep

pytestmark = pytest.mark.slow

RUNS, ROWS, BATCH, STEPS = 4096, 512, 32, 96
GRID = {"learning_rate": np.geomspace(1e-4, 1, RUNS)}
RANDOM = np.random.default_rng(0)
MODELS = {
    "dense": (
        linen.Sequential([linen.Dense(32), linen.relu, linen.Dense(10)]),
        RANDOM.random((ROWS, 64), np.float32),
    ),
    "convolutions": (
        linen.Sequential(
            [
                linen.Conv(8, (3, 3)),
                lambda x: linen.max_pool(linen.relu(x), (2, 2), (2, 2)).reshape(len(x), -1),
                linen.Dense(10),
            ]
        ),
        RANDOM.random((ROWS, 8, 8, 1), np.float32),
    ),
    "embedding": (
        linen.Sequential([linen.Embed(500, 16), lambda x: x.mean(1), linen.Dense(10)]),
        RANDOM.integers(0, 500, (ROWS, 8), np.int32),
    ),
}
LABELS = RANDOM.integers(0, 10, ROWS, np.int32)


@pytest.fixture
def programs(monkeypatch):
    """The engine plans for an H100. Its programs are compiled into this list, and never run."""
    seen = {}

    def compile_only(goals, *_):
        for task in goals:
            task.group.results.diverged_at[...] = -1
        for group in {task.group for task in goals if task.group.program not in seen}:
            lowered = group.program.trace(h100s()[0]).lower()
            report = report_of(lowered.compile(group.program.options))
            _, cost = group.traced.shared(group.plan.by_seed, group.plan.chained)
            estimate = group.plan.chunk * cost.peak_bytes + cost.shared_bytes
            assert report.total_bytes <= estimate + 2 * program._GPU_BUFFER_BYTES
            seen[group.program] = report

    monkeypatch.setattr(settings, "local_devices", h100s)
    monkeypatch.setattr(settings, "memory_of", lambda _: 80 * 2**30)
    monkeypatch.setattr(runner, "run_tasks", compile_only)
    return seen.values()


def steps_of(report):
    """The bodies of the loops that take steps. Each has a known length and never waits."""
    known = [loop for loop in report.entry.all_loops() if loop.trips and loop.trips > 1]
    inner = [each for loop in known for each in loop.body.all_loops()]
    outer = [loop.body for loop in known if not any(loop is each for each in inner)]
    assert outer
    for body in outer:
        assert not body.branches
        assert all(loop.trips and not loop.body.branches for loop in body.all_loops())
    return outer


def classifier(name):
    model, inputs = MODELS[name]

    def loss(params, batch):
        logits = model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return loss, model.init(jax.random.key(0), inputs), (inputs, LABELS)


def vmap_of_scan(loss, params, data):
    def run(rate, params, data):
        tx = optax.amsgrad(rate)

        def step(carried, t):
            rows = sweeps.batch_indices(ROWS, BATCH, t)
            value, grads = jax.value_and_grad(loss)(carried[0], [x[rows] for x in data])
            updates, state = tx.update(grads, carried[1])
            return (optax.apply_updates(carried[0], updates), state), value

        return jax.lax.scan(step, (params, tx.init(params)), jnp.arange(STEPS))[1]

    with jax.default_matmul_precision("float32"):
        rates = np.float32(GRID["learning_rate"])
        return compile_for_h100(jax.vmap(run, (0, None, None)), rates, params, data)


def traffic(body):
    """The bytes that a step moves. Filing a record touches one row of its buffer, not all."""
    return sum(each.bytes_moved for each in body.kernels if "update_slice" not in each.name)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_costs_what_it_does_in_vmap_of_scan(name, streamed, programs, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=false")
    loss, params, data = classifier(name)
    (theirs,) = steps_of(vmap_of_scan(loss, params, data))
    if streamed:
        options = {"data": lambda step: [x[:BATCH] for x in data]}
    else:
        options = {"data": data, "batch_size": BATCH}
    quiet_sweep(sweeps.training(loss, params, optax_ada.amsgrad, **options), GRID, steps=STEPS)
    (report,) = programs
    ours = min(steps_of(report), key=lambda body: len(body.kernels))
    # One more kernel, on a few bytes for each run, notes when a run diverges.
    assert len(ours.kernels) <= len(theirs.kernels) + 1
    assert traffic(ours) <= 1.01 * traffic(theirs)


def test_the_same_bits_cost_a_sort_unless_the_user_declines(programs, monkeypatch):
    loss, params, data = classifier("embedding")
    for flags in ("", "--xla_gpu_deterministic_ops=false"):
        monkeypatch.setenv("XLA_FLAGS", flags)
        quiet_sweep(sweeps.training(loss, params, optax.sgd, data=data), GRID, steps=STEPS)
    assert [" sort(" in report.text for report in programs] == [True, False]


@pytest.mark.parametrize("name", MODELS)
def test_no_step_of_a_search_or_a_diagnosis_waits(name, programs):
    loss, params, data = classifier(name)

    def with_dropout(params, batch, key, dropout=0.0):
        mask = jax.random.bernoulli(key, 1 - dropout, (len(batch[1]),))
        return loss(params, batch) * mask.mean()

    held_out = sweeps.in_batches(loss, data, 100)
    system = sweeps.training(
        with_dropout,
        params,
        optax_ada.amsgrad,
        data=data,
        batch_size=BATCH,
        observe={"held_out": held_out},
    )
    space = {"learning_rate": stats.loguniform(1e-4, 1), "dropout": stats.uniform(0, 0.5)}
    sweeps.tune(system, space, steps=900, trials=16, progress=False)
    dynamics.diagnose(system, GRID, steps=400, transient=200, progress=False)
    assert len(list(map(steps_of, programs))) >= 2


def test_no_step_of_the_main_job_waits(programs):
    for optimizer in ("amsgrad", "adadelta"):
        study.cascade(optimizer, progress=False)
    system = study.training(optax_ada.amsgrad)
    quiet_sweep(system, GRID, steps=1000)
    dynamics.diagnose(system, GRID, steps=1000, transient=500, progress=False)
    assert len(list(map(steps_of, programs))) >= 4
