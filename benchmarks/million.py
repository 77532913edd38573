"""One large sweep in a process of its own, so that the peak memory is the sweep's."""

import threading

import numpy as np
import psutil

import optax_ada
from benchmarks.timing import duration, once, row
from optax_ada import study, sweeps


def measure(count):
    system, results, resident, done = study.training(optax_ada.amsgrad), [], [], threading.Event()

    def sweep(runs):
        grid = {"learning_rate": np.geomspace(1e-5, 1e-2, runs)}
        results.append(sweeps.sweep(system, grid, steps=10, progress=False))

    def watch():
        while not done.wait(0.01):
            resident.append(psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    sweep(64)
    seconds = once(lambda: sweep(count))
    done.set()
    beyond = (max(resident) - results[-1].nbytes) / 2**20
    row(f"{count:,}", duration(seconds), duration(seconds / count), f"{beyond:.0f} MiB")
