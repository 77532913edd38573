"""What `dynamics.monitor` adds to one donated, jitted AMSGrad step, and what reading it costs."""

import functools
import math

import jax
import optax

import optax_ada
from benchmarks.optimizers import TREES, arrays, stepping
from benchmarks.timing import duration, race, row, table
from optax_ada import dynamics

SMALLER = {
    "784-1024-256-10": [(784, 1024), (1024,), (1024, 256), (256,), (256, 10), (10,)],
    "64-128-10": [(64, 128), (128,), (128, 10), (10,)],
}


def monitoring():
    columns = "Tree", "Parameters", "AMSGrad", "With `monitor`", "Added", "Its state", "`regime`"
    table("The monitor", *columns)
    for name, shapes in (TREES | SMALLER).items():
        grads, tx = arrays(shapes), optax_ada.amsgrad(1e-3)
        rivals = {
            "plain": stepping(tx, grads),
            "monitored": stepping(optax.chain(tx, dynamics.monitor()), grads),
        }
        times = race(rivals, rounds=31)
        state = rivals["monitored"]()[1][1]
        reading = race({"regime": functools.partial(dynamics.regime, state)})["regime"]
        row(
            *(name, f"{sum(map(math.prod, shapes)):,}"),
            *(duration(times["plain"]), duration(times["monitored"])),
            f"{times['monitored'] / times['plain'] - 1:+.1%}",
            f"{sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e3:.0f} kB",
            duration(reading),
        )
