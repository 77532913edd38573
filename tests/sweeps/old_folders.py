"""The calls that wrote folders in tests/stored. They use only what those versions had."""

import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats

from optax_ada import sweeps

INPUTS = np.random.RandomState(0).standard_normal((40, 3)).astype(np.float32)
DATA = INPUTS, np.tanh(INPUTS @ np.float32([1, -2, 0.5]))


def squared_error(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def search_in_batches(folder, **options):
    system = sweeps.training(squared_error, np.zeros(3), optax.sgd, data=DATA, batch_size=8)
    space = {"learning_rate": stats.loguniform(1e-4, 10), "momentum": stats.uniform(0, 0.9)}
    usual = {"steps": 40, "trials": 35, "progress": False, "resume_dir": folder}
    return sweeps.tune(system, space, **usual | options)


def search_of_choices(folder, **options):
    def step(x, t, a, b):
        return x + 1, {"loss": (a - 3) ** 2 + (b - 1) ** 2 / 3 + 9 / (1 + x), "x": x}

    system, space = sweeps.System(lambda a, b: 0.0, step), {"a": range(5), "b": range(5)}
    usual = {"steps": 20, "trials": 25, "metric": "loss", "progress": False, "resume_dir": folder}
    return sweeps.tune(system, space, **usual | options)


def sweep_of_seeds(folder, inputs):
    data = inputs, DATA[1]
    system = sweeps.training(squared_error, np.zeros(3), optax.sgd, data=data, batch_size=8)
    grid = {"learning_rate": [1e-3, 1e-2, 1e-1], "seed": [5, 2]}
    return sweeps.sweep(system, grid, steps=100, progress=False, resume_dir=folder)


def on_disk(inputs=INPUTS):
    np.save("inputs.npy", inputs)
    return np.load("inputs.npy", mmap_mode="r")


def sweep_in(dtype, folder, optimizer, scale=1.0, **options):
    weights, data = jnp.ones(3, dtype), (DATA[0], np.float32(scale) * DATA[1])
    system = sweeps.training(squared_error, weights, optimizer, data=data)
    grid = {"learning_rate": [1e-4, 1e-3, 1e-2]}
    return sweeps.sweep(system, grid, steps=200, progress=False, resume_dir=folder, **options)
