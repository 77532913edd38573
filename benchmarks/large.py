"""Steps and sweeps at sizes that suit a GPU. On a CPU they would take hours."""

import functools
import math
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import linen as nn

from benchmarks import architectures, models
from benchmarks.architectures import rates_for
from benchmarks.optimizers import (
    BLOCK,
    FLOOR_WORDS,
    arrays,
    copying,
    pairs,
    stepping,
    torch_variants,
)
from benchmarks.timing import duration, race, row, speedup, table

# Two blocks of a transformer of width 2,048.
SHAPES = [tuple(4 * size for size in shape) for shape in BLOCK] * 2
# A training loop does not wait for each step, so only the last of so many is waited for.
STEPS_IN_A_ROW = 20
# The model, the rates and the steps.
CASES = (
    (functools.partial(models.dense, (10, 33, 5), 17), 8, 2000),
    (functools.partial(models.dense, (28, 28, 28, 1), 8), 4096, 500),
    (functools.partial(models.dense, (784, 256, 10), 64), 256, 100),
    (functools.partial(models.convolutional, 28), 64, 100),
    (
        functools.partial(models.convolutional, 12, 16, 3, features=(6, 12), pool=nn.max_pool),
        64,
        200,
    ),
    (models.recurrent, 32, 50),
    (models.transformer, 64, 200),
    (functools.partial(models.embedding, 20_000), 64, 200),
)


def in_a_row(call):
    def calls():
        for _ in range(STEPS_IN_A_ROW):
            result = call()
        return result

    return calls


def steps():
    size = sum(map(math.prod, SHAPES))
    columns = "Optimizer", "Weights", "State", "Step", "vs Optax", "vs torch", "Of copy bandwidth"
    table(f"{size:,} parameters in {len(SHAPES)} arrays", *columns)
    for dtype in ("float32", "bfloat16"):
        grads = arrays(SHAPES, jnp.dtype(dtype))
        for name, makers in pairs().items():
            ours = {"float32": None, "packed": "packed"}
            txs = {key: makers["ours"](1e-3, state_dtype=kind) for key, kind in ours.items()}
            rivals = {key: stepping(tx, grads) for key, tx in txs.items()}
            rivals["optax"] = stepping(makers["optax"](1e-3), grads)
            if dtype == "float32":
                variant = "fused" if name == "AMSGrad" else "foreach"
                (rivals["torch"],) = torch_variants(name, grads, [variant]).values()
                rivals["floor"] = copying(size * FLOOR_WORDS[name] // 2)
            times = race({key: in_a_row(call) for key, call in rivals.items()})
            for key in ours:
                ratios = [speedup(times, key, peer) for peer in ("optax", "torch")]
                share = speedup(times, key, "floor", 0.95) if key == "float32" else "-"
                row(name, dtype, key, duration(times[key] / STEPS_IN_A_ROW), *ratios, share)
            del rivals
            torch.cuda.empty_cache()


def sweeps():
    columns = "Model", "Rates", "Steps", "Sweep", "vs vmap", "vs vmap with float32 products"
    table("Sweeps, with their results on the host", *columns, "That, without deterministic ops")
    for build, count, length in CASES:
        model, rates = build(), rates_for(count)
        by_hand = model.vmapped(length)

        def vmap(precision, by_hand=by_hand, rates=rates):
            with jax.default_matmul_precision(precision):
                return np.asarray(by_hand(rates))

        ours, free = (
            functools.partial(architectures.sweeping, model, model.system(), rates, length)
            for _ in range(2)
        )
        with mock.patch.dict(os.environ, XLA_FLAGS="--xla_gpu_deterministic_ops=false"):
            free()
        rivals = {
            "ours": ours,
            "free": free,
            "vmap": functools.partial(vmap, None),
            "float32": functools.partial(vmap, "float32"),
        }
        times = race(rivals, rounds=5)
        ratios = [speedup(times, "ours", peer, 1) for peer in ("vmap", "float32")]
        ratios.append(speedup(times, "free", "float32", 1))
        row(model.name, f"{count:,}", f"{length:,}", duration(times["ours"]), *ratios)
