"""Times every public feature beside its peers, on whatever device JAX has. Prints Markdown."""

import argparse
import importlib.metadata
import os
import platform

import jax

from benchmarks import (
    architectures,
    audit,
    compiled,
    curvature,
    dynamics,
    interfaces,
    large,
    monitoring,
    optimizers,
    own_loops,
    sweeps,
    timing,
    tools,
    tuning,
)

SECTIONS = {
    "step": optimizers.large_trees,
    "packed": optimizers.packed_state,
    "half": optimizers.half_size_state,
    "bfloat16": optimizers.half_precision_weights,
    "compiled": compiled.gpu_bytes,
    "leaves": optimizers.many_leaves,
    "interfaces": interfaces.every_interface,
    "sweeps": sweeps.networks,
    "models": architectures.other_models,
    "transformers": own_loops.transformers,
    "own": own_loops.own_steps,
    "streams": own_loops.streams,
    "map": architectures.scalar_map,
    "single": architectures.single_runs,
    "few": architectures.few_rates,
    "million": sweeps.a_million_runs,
    "tuning": tuning.against_optuna,
    "dynamics": dynamics.diagnosis,
    "audit": audit.labels,
    "monitor": monitoring.monitoring,
    "curvature": curvature.curvature_and_zoom,
    "tools": tools.everything_else,
}
# These run only when they are named.
GPU_SECTIONS = {"large-steps": large.steps, "large-sweeps": large.sweeps}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
names = f"{', '.join(SECTIONS)} (default: all); for a GPU also {', '.join(GPU_SECTIONS)}"
parser.add_argument("sections", nargs="*", help=f"any of {names}")
parser.add_argument("--targets", action="store_true", help="say which speed targets are met")
flags = parser.parse_args()
chosen, timing.show_targets = flags.sections or list(SECTIONS), flags.targets
if unknown := set(chosen) - {*SECTIONS, *GPU_SECTIONS}:
    parser.error(f"unknown sections: {', '.join(unknown)}")

versions = ", ".join(
    f"{name} {importlib.metadata.version(name)}" for name in ("jax", "optax", "torch")
)
machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
print(f"{machine}, Python {platform.python_version()}, {versions}.")
twins = timing.race({name: optimizers.copying(10**7) for name in "ab"}, rounds=15)
print(f"A rival raced against itself: {timing.speedup(twins, 'a', 'b')}.")
for section in chosen:
    (SECTIONS | GPU_SECTIONS)[section]()
