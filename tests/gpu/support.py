"""Compiles programs for an H100 with XLA's GPU compiler, which needs no device, and reads them.

On a machine with no GPU, set JAX_PLATFORMS=cpu, or the CUDA plugin refuses to load.
"""

import functools
import importlib.util
import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

HAS_COMPILER = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))

# An H100 SXM, as XLA lists it.
_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  shared_memory_per_core: 233472 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 shared_memory_per_block_optin: 232448
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
# Every other operation that is left in an optimized program launches work on the device.
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_NO_KERNEL |= {"while", "conditional", "call", "after-all", "add-dependency"}


@functools.cache
def h100s(count=1):
    """Devices that programs can be compiled for, but not run on."""
    topology = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_H100, topology=topology
    ).devices


def on_h100(tree):
    """The shapes and types of a tree's arrays, placed on one H100."""
    sharding = jax.sharding.SingleDeviceSharding(h100s()[0])
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(lambda tree: tree, tree),
    )


def compile_for_h100(function, *args, **jit_options):
    """The `Report` of `jax.jit(function)` on arguments like these."""
    return report_of(jax.jit(function, **jit_options).lower(*on_h100(args)).compile())


class Kernel(NamedTuple):
    name: str
    operation: str  # Such as "fusion", "copy", "custom-call" or "all-reduce-start".
    bytes_moved: int  # Its operands and results, whole: too many if it only takes a slice.
    size: int  # The number of elements in the largest of them.


class Block(NamedTuple):
    """The entry of a program, or the body of a loop."""

    kernels: list[Kernel]  # Without those of its loops and branches.
    loops: list["Loop"]
    branches: int  # At each conditional the device waits for the host.

    @property
    def bytes_moved(self):
        return sum(kernel.bytes_moved for kernel in self.kernels)

    def all_loops(self):
        """The loops at any depth, each before those inside it."""
        return [each for loop in self.loops for each in (loop, *loop.body.all_loops())]


class Loop(NamedTuple):
    trips: int | None  # None if XLA does not know it, and so waits for the host at each turn.
    body: Block


class Report(NamedTuple):
    """What a compiled program does."""

    entry: Block
    temporary_bytes: int
    total_bytes: int  # Arguments, results and temporaries, with donated arrays counted once.
    text: str

    @property
    def waits_for_host(self):
        loops = self.entry.all_loops()
        return bool(self.entry.branches) or any(
            loop.trips is None or loop.body.branches for loop in loops
        )


def report_of(compiled):
    """Reads the result of `lower(...).compile()`."""
    text, memory = compiled.as_text(), compiled.memory_analysis()
    bodies = {entry.strip() or name: body for entry, name, body in _COMPUTATION.findall(text)}
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    temporary = memory.temp_size_in_bytes
    return Report(_block(bodies, "ENTRY"), temporary, kept + temporary, text)


def _block(bodies, name):
    kernels, loops, branches, arrays = [], [], 0, {}
    for result, shape, operation, operands, attributes in _INSTRUCTION.findall(bodies[name]):
        arrays[result] = _arrays_in(shape)
        if operation == "conditional":
            branches += 1
        elif operation == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            body = _block(bodies, re.search(r"body=%([\w.-]+)", attributes)[1])
            loops.append(Loop(trips and int(trips[1]), body))
        elif operation == "call":
            called = _block(bodies, re.search(r"to_apply=%([\w.-]+)", attributes)[1])
            kernels += called.kernels
            loops += called.loops
            branches += called.branches
        elif operation not in _NO_KERNEL and not operation.endswith("-done"):
            names = {result, *re.findall(r"%([\w.-]+)", operands)}
            touched = [array for each in names for array in arrays[each]]
            moved = sum(size * width for size, width in touched)
            kernels.append(Kernel(result, operation, moved, max(size for size, _ in touched)))
    return Block(kernels, loops, branches)


def _arrays_in(shape):
    """The number of elements, and the bytes in each, of the arrays in a shape's text."""
    return [
        (math.prod(map(int, re.findall(r"\d+", dimensions))), int(bits or 8) // 8)
        for _, bits, dimensions in _ARRAY.findall(shape)
    ]
