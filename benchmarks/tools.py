"""Everything else, at a usual size and ten times that, beside a peer where there is one."""

import contextlib
import functools
import io
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.flatten_util import ravel_pytree
from matplotlib.figure import Figure
from scipy import signal, stats

import optax_ada
from benchmarks import models
from benchmarks.architectures import LOGISTIC, rates_for
from benchmarks.optimizers import arrays
from benchmarks.sweeps import Network
from benchmarks.timing import duration, once, race, row, speedup, table
from optax_ada import dynamics, plot, study, sweeps

QUIET = {"progress": False}


def drawn(draw):
    def call():
        figure = Figure(figsize=(8, 4.5))
        draw(ax=figure.subplots())
        figure.savefig(io.BytesIO(), format="png")

    return call


def map_cases(scale, fresh_path):
    grid = {"r": np.linspace(2.7, 3.99, 1000 * scale)}
    span = {"steps": 1500, "transient": 500, **QUIET}
    sweep = functools.partial(sweeps.sweep, LOGISTIC, grid, **span)
    diagnose = functools.partial(dynamics.diagnose, LOGISTIC, grid, **span)
    runs, report = sweep(), diagnose()
    x, found = runs["x"], dynamics.spectrum(runs["x"])
    plane = report.coarsen(r=100).construct(r=("a", "b")).drop_vars("r")
    yield "`sweep` of a map, 1,000 runs", sweep
    yield "the same with `resume_dir`", lambda: sweep(resume_dir=fresh_path()), "none", sweep
    yield (
        "`to_netcdf` of it",
        lambda: runs.to_netcdf(fresh_path()),
        "`np.save`",
        lambda: np.save(fresh_path(), x),
    )
    yield "`lyapunov` of it", lambda: dynamics.lyapunov(LOGISTIC, grid, **span)
    yield "`diagnose` of it", diagnose
    yield "`blocks`", lambda: dynamics.blocks(report)
    yield "`period`", lambda: dynamics.period(x)
    yield (
        "`spectrum`, with lines",
        lambda: dynamics.spectrum(x),
        "SciPy, power only",
        lambda: signal.periodogram(x.values.astype(float), window="hann"),
    )
    points = drawn(
        lambda ax: ax.plot(np.repeat(grid["r"], 1000), x.values.ravel(), ",k", alpha=0.1)
    )
    yield (
        "`plot.bifurcation`, 1M points",
        drawn(functools.partial(plot.bifurcation, runs)),
        "`ax.plot`",
        points,
    )
    yield "`plot.spectrogram`", drawn(functools.partial(plot.spectrogram, found))
    yield "`plot.spectrum`", drawn(functools.partial(plot.spectrum, found.isel(r=-1)))
    yield "`plot.lyapunov`", drawn(functools.partial(plot.lyapunov, report))
    yield "`plot.loss`", drawn(functools.partial(plot.loss, runs, "x"))
    yield "`plot.regime_map`", drawn(functools.partial(plot.regime_map, plane))
    window = {"steps": 2000 * scale, "transient": 1000 * scale, **QUIET}
    yield (
        "`boundaries`, 2,000 steps",
        lambda: dynamics.boundaries(LOGISTIC, {"r": [2.5, 3.56]}, **window),
    )


def training_cases(scale, fresh_path):
    network = Network((9, 13 * scale, 4), 19)
    system, grid = network.system(), {"learning_rate": 1000 * rates_for(300 * scale)}
    runs = sweeps.sweep(Network((2, 3, 1)).system(), grid, steps=99, **QUIET)
    yield "`suggest_learning_rate`, 300 rates", lambda: dynamics.suggest_learning_rate(runs)
    flat, unravel = ravel_pytree(network.params)

    def loss(flat):
        return network.loss(unravel(flat), network.data)

    dense = jax.jit(lambda flat: jax.numpy.linalg.eigvalsh(jax.hessian(loss)(flat))[-1])
    sharpness = jax.jit(functools.partial(dynamics.sharpness, loss))
    yield "`sharpness`, 186 weights", lambda: sharpness(flat), "dense Hessian", lambda: dense(flat)
    sharp, few = dynamics.with_sharpness(system), {"learning_rate": rates_for(32)}
    yield (
        "`with_sharpness`, 10 records of 32 runs",
        lambda: sweeps.sweep(sharp, few, steps=1000, every=100, **QUIET),
    )
    yield (
        "`paper_sweep`, 4,000 rates, compile included",
        lambda: study.paper_sweep(10, 4000 * scale, **QUIET),
    )
    chain = functools.partial(
        dynamics.diagnose_chain, study.reconstructed(), steps=9, tolerance=1e-4, **QUIET
    )
    yield (
        "`diagnose_chain` of it",
        lambda: chain(
            {"learning_rate": study.paper_rates(4000 * scale)}, observable="output_weight"
        ),
    )


def basin_cases(scale, fresh_path):
    cubic = sweeps.iterated_map(lambda x, a: a * x - x**3, lambda start: start)
    grid = {"a": np.linspace(1.5, 2.9, 20), "start": np.linspace(-1.1, 1.1, 50 * scale)}
    span = {"steps": 1500, "transient": 500, **QUIET}
    attractors = functools.partial(dynamics.attractors, cubic, grid, over="start", **span)
    diagnose = functools.partial(dynamics.diagnose, cubic, grid, **span)
    yield "`attractors`, 20 values x 50 starts", attractors, "`diagnose`", diagnose
    yield "`plot.basins`", drawn(functools.partial(plot.basins, attractors()))


def search_cases(scale, fresh_path):
    model = models.dense((20, 40, 5), 2000 * scale)

    def system(held_out):
        options = {"data": model.data, "batch_size": 32, "observe": {"held_out": held_out}}
        return sweeps.training(model.loss, model.params, optax_ada.amsgrad, **options)

    batched = system(sweeps.in_batches(model.loss, model.data, 256))
    whole = system(lambda params: model.loss(params, model.data))
    grid, span = {"learning_rate": rates_for(32)}, {"steps": 270, **QUIET}
    sweep = functools.partial(sweeps.sweep, grid=grid, every=30, **span)
    yield "`in_batches`, 2,000 rows", lambda: sweep(batched), "all at once", lambda: sweep(whole)

    def tune(**options):
        with contextlib.redirect_stdout(None):
            space = {"learning_rate": stats.loguniform(1e-4, 1)}
            return sweeps.tune(whole, space, trials=32, every=30, **span, **options)

    yield '`tune`, `keep="best"`', lambda: tune(keep="best").state, '`"last"`', lambda: tune().state
    yield "`plot.tuning`, curves", drawn(functools.partial(plot.tuning, tune(), curves=True))


def state_cases(scale, fresh_path):
    params = arrays([(317, 311)] * 10 * scale)
    ours, theirs = optax_ada.amsgrad(0.1).init(params), optax.amsgrad(0.1).init(params)

    def save(state):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(fresh_path(), state)

    yield "Orbax save, 1M weights", lambda: save(ours), "Optax's state", lambda: save(theirs)
    yield "`from_optax`", lambda: optax_ada.from_optax(theirs, params, 0.1)[1]
    group = {"params": range(len(params)), "lr": 1, "rho": 0.9, "eps": 1e-6, "weight_decay": 0}
    entries = {
        i: {"step": 1, "square_avg": p * p, "acc_delta": p * p} for i, p in enumerate(params)
    }
    saved = {"state": entries, "param_groups": [group]}
    yield "`from_torch`", lambda: optax_ada.from_torch(saved, params, lambda w: list(w.values()))[1]


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def everything_else():
    table("Everything else", "Call", "Peer", "Time", "vs peer", "Ten times the size", "vs peer")
    with tempfile.TemporaryDirectory() as folder:
        paths = (Path(folder, str(number)) for number in itertools.count())
        for cases in (map_cases, training_cases, basin_cases, search_cases, state_cases):
            sizes = (cases(scale, paths.__next__) for scale in (1, 10))
            for small, large in zip(*sizes, strict=True):
                row(
                    small[0],
                    small[2] if len(small) > 2 else "-",
                    *timed(*small[1:]),
                    *timed(*large[1:]),
                )
        importing = timed(python("-c", "import optax_ada"), "", python("-c", "import optax"))
        row("`import optax_ada`", "`import optax`", *importing, "-", "-")
        job = python("-m", "optax_ada", "--output", f"{folder}/picture.png")
        row("`python -m optax_ada`", "-", duration(once(job)), "-", "-", "-")


def timed(ours, name=None, peer=None):
    times = race({"ours": ours} | ({"peer": peer} if peer else {}), rounds=3, settle=False)
    return duration(times["ours"]), speedup(times, "ours", "peer")
