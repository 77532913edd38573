"""Models, and the programs that a sweep or `jit(vmap(scan))` gets for them on an H100."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

from optax_ada import sweeps
from optax_ada._engine import program, runner, settings
from tests.gpu.support import compile_for_h100, h100s, report_of

RUNS, ROWS, BATCH, STEPS = 256, 512, 32, 96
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


@contextlib.contextmanager
def planned_for_h100():
    """The engine plans for an H100. Its programs are compiled into this list, and never run."""
    seen = {}

    def compile_only(goals, saver, progress):
        if progress:
            progress(1)
        for task in goals:
            task.group.results.diverged_at[...] = -1
        for group in {task.group for task in goals if task.group.program not in seen}:
            lowered = group.program.trace(h100s()[0]).lower()
            report = report_of(lowered.compile(group.program.options))
            _, cost = group.traced.shared(group.plan.by_seed, group.plan.chained)
            estimate = group.plan.chunk * cost.peak_bytes + cost.shared_bytes
            assert report.total_bytes <= estimate + 2 * program._GPU_BUFFER_BYTES
            seen[group.program] = report

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(settings, "local_devices", h100s)
        patch.setattr(settings, "memory_of", lambda _: 80 * 2**30)
        patch.setattr(runner, "run_tasks", compile_only)
        yield seen.values()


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
