"""Times every public feature beside its peers, on whatever device JAX has. Prints Markdown."""

import argparse
import importlib.metadata
import os
import platform

import jax

from benchmarks import dynamics, interfaces, optimizers, sweeps, timing, tools

SECTIONS = {
    "step": optimizers.large_trees,
    "half": optimizers.half_size_state,
    "leaves": optimizers.many_leaves,
    "interfaces": interfaces.every_interface,
    "sweeps": sweeps.networks,
    "few": sweeps.few_rates,
    "million": sweeps.a_million_runs,
    "dynamics": dynamics.diagnosis,
    "tools": tools.everything_else,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
chosen = parser.parse_args().sections or list(SECTIONS)
if unknown := set(chosen) - set(SECTIONS):
    parser.error(f"unknown sections: {', '.join(unknown)}")

versions = ", ".join(
    f"{name} {importlib.metadata.version(name)}" for name in ("jax", "optax", "torch")
)
machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
print(f"{machine}, Python {platform.python_version()}, {versions}.")
twins = timing.race({name: optimizers.copying(10**7) for name in "ab"}, rounds=15)
print(f"A rival raced against itself: {timing.speedup(twins, 'a', 'b')}.")
for section in chosen:
    SECTIONS[section]()
