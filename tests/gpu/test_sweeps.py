"""The programs of sweeps, searches and diagnoses, as XLA compiles them for an H100."""

import jax
import optax
import pytest
from scipy import stats

import optax_ada
from optax_ada import dynamics, study, sweeps
from tests.gpu.sweeping import (
    BATCH,
    GRID,
    MODELS,
    RUNS,
    STEPS,
    classifier,
    planned_for_h100,
    steps_of,
    traffic,
    vmap_of_scan,
)
from tests.sweeps.support import quiet_sweep

pytestmark = pytest.mark.slow


@pytest.fixture
def programs():
    with planned_for_h100() as reports:
        yield reports


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", ["dense", "embedding"])
def test_a_step_costs_what_it_does_in_vmap_of_scan(name, streamed, programs, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=false")
    loss, params, data = classifier(name)
    (theirs,) = steps_of(vmap_of_scan(loss, params, data))
    if streamed:
        options = {"data": lambda step: [x[:BATCH] for x in data]}
    else:
        options = {"data": data, "batch_size": BATCH}
    system = sweeps.training(loss, params, optax_ada.amsgrad, **options)
    assert quiet_sweep(system, GRID, steps=STEPS).attrs["chunk"] == RUNS
    (report,) = programs
    (ours,) = steps_of(report)
    # One more kernel, on a few bytes for each run, notes when a run diverges.
    assert len(ours.kernels) <= len(theirs.kernels) + 1
    assert traffic(ours) <= 1.01 * traffic(theirs)


def test_small_convolutions_become_products(programs):
    # That takes a few more kernels than cuDNN does under vmap, but less time.
    loss, params, data = classifier("convolutions")
    quiet_sweep(
        sweeps.training(loss, params, optax.sgd, data=data, batch_size=BATCH), GRID, steps=9
    )
    (report,) = programs
    assert "cudnn" in vmap_of_scan(loss, params, data).text and "cudnn$conv" not in report.text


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
