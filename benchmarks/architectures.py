"""Sweeps of many kinds of model, beside the faster of `jit(vmap(scan))` and a plain loop."""

import functools

import jax
import numpy as np
from flax import linen as nn

from benchmarks import models
from benchmarks.timing import duration, race, race_cold, row, speedup, table
from optax_ada import sweeps

LOGISTIC = sweeps.iterated_map(lambda x, r: r * x * (1 - x), 0.3)
# The model, the rates, the steps and the target.
CASES = (
    (functools.partial(models.convolutional, 10), 8, 50, 2),
    (functools.partial(models.convolutional, 10), 32, 50, 2),
    (
        functools.partial(models.convolutional, 12, 16, 3, features=(6, 12), pool=nn.max_pool),
        16,
        50,
        2,
    ),
    (functools.partial(models.convolutional, 28), 8, 20, 1.2),
    (functools.partial(models.convolutional, 16, 32, 3, features=(16, 32), pool=None), 8, 30, 2),
    (models.recurrent, 3, 100, 1),
    (models.recurrent, 32, 20, 1),
    (models.costly_observe, 3, 200, 1),
    (models.transformer, 8, 30, 1),
    (functools.partial(models.transformer, 96, 32), 8, 10, 1),
    (models.embedding, 16, 100, 1),
    (functools.partial(models.embedding, 20_000), 16, 20, 1),
    (models.lbfgs, 32, 30, 1),
)


def rates_for(count):
    return np.geomspace(1e-5, 1e-2, count, dtype=np.float32)


def sweeping(model, system, rates, steps):
    grid = {"learning_rate": rates}
    return sweeps.sweep(system, grid, steps=steps, every=model.every, progress=False)


def compared(model, count, steps, target):
    rates = rates_for(count)
    times = race(
        {
            "ours": functools.partial(sweeping, model, model.system(), rates, steps),
            "vmap": functools.partial(model.vmapped(steps), rates),
            "loop": functools.partial(model.looped(steps), rates),
        },
        rounds=3,
        settle=False,
    )
    ratios = (speedup(times, "ours", peer, target) for peer in ("vmap", "loop"))
    row(model.name, count, steps, duration(times["ours"]), *ratios)


def other_models():
    table("Other models", "Model", "Rates", "Steps", "Sweep", "vs vmap", "vs plain loop")
    for build, *case in CASES:
        compared(build(), *case)


def scalar_map():
    table("The logistic map", "Runs", "Steps", "Recorded", "Sweep", "vs vmap")
    for count, steps, transient in (1000, 1500, 500), (1000, 20_000, 19_900), (20_000, 1500, 500):

        @jax.jit
        @jax.vmap
        def by_hand(r, steps=steps, transient=transient):
            x = jax.lax.fori_loop(0, transient, lambda _, x: r * x * (1 - x), np.float32(0.3))
            return jax.lax.scan(lambda x, _: (r * x * (1 - x), x), x, length=steps - transient)[1]

        rates = np.linspace(2.7, 3.99, count, dtype=np.float32)
        span = {"steps": steps, "transient": transient, "progress": False}
        ours = functools.partial(sweeps.sweep, LOGISTIC, {"r": rates}, **span)
        times = race({"ours": ours, "vmap": lambda f=by_hand, rates=rates: np.asarray(f(rates))})
        cells = f"{count:,}", f"{steps:,}", f"{steps - transient:,}"
        row(*cells, duration(times["ours"]), speedup(times, "ours", "vmap", 1))


def single_runs():
    table("`final_state`", "Model", "Steps", "Time", "vs scan", "vs plain loop")
    cases = (models.dense((9, 13, 4), 19), 1000), (models.dense((9, 130, 4), 19), 1000)
    for model, steps in (*cases, (models.convolutional(10), 100)):
        point = {"learning_rate": 1e-3}
        scan = jax.jit(lambda rate, model=model, steps=steps: model.scanned(rate, steps)[0])
        times = race(
            {
                "ours": functools.partial(sweeps.final_state, model.system(), point, steps=steps),
                "scan": functools.partial(scan, 1e-3),
                "loop": functools.partial(model.looped(steps), rates_for(1)),
            }
        )
        ratios = (speedup(times, "ours", peer, 1) for peer in ("scan", "loop"))
        row(model.name, f"{steps:,}", duration(times["ours"]), *ratios)


def few_rates():
    columns = "First call", "vs vmap", "vs plain loop", "Later calls", "vs vmap"
    table("8 rates, 1,000 steps", "Model", *columns)
    rates, steps = rates_for(8), 1000
    for model in models.dense((28, 28, 28, 1), 8), models.dense((10, 33, 5), 17):
        first = race_cold(
            {
                "ours": lambda model=model: sweeping(model, model.system(), rates, steps),
                "vmap": lambda model=model: model.vmapped(steps)(rates),
                "loop": lambda model=model: model.looped(steps)(rates),
            },
            rounds=3,
        )
        ours = functools.partial(sweeping, model, model.system(), rates, steps)
        later = race({"ours": ours, "vmap": functools.partial(model.vmapped(steps), rates)}, 3)
        row(
            model.name,
            duration(first["ours"]),
            *(speedup(first, "ours", peer, 1) for peer in ("vmap", "loop")),
            duration(later["ours"]),
            speedup(later, "ours", "vmap", 1),
        )
