"""The timing method, and the tables that every benchmark prints."""

import gc
import statistics
import time

import jax

show_targets = False


def race(rivals, rounds=7, settle=True):
    """Median seconds of each rival's call. They take turns, so all meet the same machine noise.

    Each turn starts with an untimed call, which pays for the memory that the last rival freed.
    Calls of a second or so need not `settle`, and only their first turn has one, to compile.
    """
    seconds = {name: [] for name in rivals}
    for turn in range(rounds):
        for name, call in rivals.items():
            if settle or turn == 0:
                jax.block_until_ready(call())
            seconds[name].append(once(call))
    return {name: statistics.median(times) for name, times in seconds.items()}


def race_cold(rivals, rounds=5):
    """The same for first calls: JAX's caches are emptied before each, so compiling counts."""
    seconds = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            jax.clear_caches()
            gc.collect()
            seconds[name].append(once(call))
    return {name: statistics.median(times) for name, times in seconds.items()}


def once(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def duration(seconds):
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"


def table(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def speedup(times, ours, peer, target=None):
    """How many times faster than `peer`, and with `--targets` whether that is enough."""
    if peer not in times:
        return "-"
    ratio = times[peer] / times[ours]
    if target is None or not show_targets:
        return f"{ratio:.2f}x"
    return f"{ratio:.2f}x ({'meets' if round(ratio, 2) >= target else 'MISSES'} {target:g})"
