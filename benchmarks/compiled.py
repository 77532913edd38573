"""What a step moves on an H100, as XLA's GPU compiler plans it. Nothing is run or timed."""

import jax
import jax.numpy as jnp

from benchmarks.optimizers import pairs, step_of
from benchmarks.timing import row, table
from tests.gpu.support import HAS_COMPILER, compile_for_h100

SIZE = 2**22
STATES = {"float32": None, "bfloat16": jnp.bfloat16, "packed": "packed"}


def traffic(tx, dtype):
    """Bytes for each weight, and full-size kernels, in a donated step with `apply_updates`."""
    params = jax.ShapeDtypeStruct((SIZE,), dtype)
    arguments = params, jax.eval_shape(tx.init, params), params
    entry = compile_for_h100(step_of(tx), *arguments, donate_argnums=(0, 1)).entry
    return round(entry.bytes_moved / SIZE), sum(kernel.size >= SIZE for kernel in entry.kernels)


def gpu_bytes():
    if not HAS_COMPILER:
        print("\nThe bytes of a step on an H100 need JAX's CUDA plugin, which is not installed.")
        return
    table(
        "Bytes moved for each weight, compiled for an H100 (with bfloat16, Optax loses updates)",
        *("Optimizer", "Weights", "State", "Kernels", "Bytes", "Optax's bytes"),
    )
    for name, makers in pairs().items():
        for dtype in ("float32", "bfloat16"):
            theirs, _ = traffic(makers["optax"](1e-3), dtype)
            for state, state_dtype in STATES.items():
                ours, kernels = traffic(makers["ours"](1e-3, state_dtype=state_dtype), dtype)
                row(name, dtype, state, kernels, ours, theirs)
