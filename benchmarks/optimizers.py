"""One donated, jitted update with `apply_updates`, beside Optax and torch."""

import functools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import optax_ada
from benchmarks.timing import duration, race, race_cold, row, speedup, table

ON_GPU = jax.default_backend() == "gpu"
TORCH_DEVICE = "cuda" if ON_GPU else "cpu"
CONVENTIONS = ("paper", "torch", "keras", "optax")
BLOCK = [(512, 1536), (1536,), (512, 512), (512,), (512, 2048), (2048,), (2048, 512), (512,)]
TREES = {
    "one array": [(25_000_000,)],
    "transformer": BLOCK * 8,
    "convolutions": [(3, 3, 128, 256), (3, 3, 256, 512), (3, 3, 512, 512), (1, 1, 512, 2048)] * 5,
}
HALF_TREES = {
    "25M parameters": TREES["transformer"],
    "25M in one array": TREES["one array"],
    "3M parameters": BLOCK,
    "2,410 parameters": [(64, 32), (32,), (32, 10), (10,)],
}
# The fewest float32 words that a step reads and writes for each parameter.
FLOOR_WORDS = {"AdaDelta": 7, "AMSGrad": 9}


def arrays(shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32).astype(dtype)) for shape in shapes]


def step_of(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def donating(step):
    return jax.jit(step, donate_argnums=(0, 1))


def stepping(tx, grads, wrap=donating):
    """A call that does the next step of a run."""
    step, params = wrap(step_of(tx)), jax.tree.map(jnp.copy, grads)
    carry = [params, tx.init(params)]

    def call():
        carry[:] = step(*carry, grads)
        return carry

    return call


def torch_variants(name, grads, variants=("plain", "foreach", "fused")):
    """Calls for each of torch's implementations."""
    calls = {}
    for variant in variants:
        if (name, variant) == ("AdaDelta", "fused"):
            continue
        params = [torch.tensor(np.asarray(grad), device=TORCH_DEVICE) for grad in grads]
        for param in params:
            param.grad = param.clone()
        make = (
            functools.partial(torch.optim.Adam, amsgrad=True)
            if name == "AMSGrad"
            else torch.optim.Adadelta
        )
        optimizer = make(params, **({"foreach": False} if variant == "plain" else {variant: True}))

        def call(optimizer=optimizer):
            optimizer.step()
            return types.SimpleNamespace(block_until_ready=torch.cuda.synchronize) if ON_GPU else ()

        calls[f"torch {variant}"] = call
    return calls


def copying(size):
    """Reads and writes `size` words in place: the measure of bandwidth."""
    flip, box = jax.jit(jnp.negative, donate_argnums=0), [jnp.ones(size)]

    def call():
        box[0] = flip(box[0])
        return box

    return call


def large_trees():
    columns = "Optimizer", "Tree", "Step", "vs Optax", "vs fastest torch", "Of copy bandwidth"
    table("About 25M float32 parameters", *columns)
    for name in FLOOR_WORDS:
        for tree, shapes in TREES.items():
            grads, size = arrays(shapes), sum(map(math.prod, shapes))
            if name == "AdaDelta":
                ours, theirs = {name: optax_ada.adadelta()}, optax.adadelta(1.0)
            else:
                conventions = CONVENTIONS if tree == "one array" else CONVENTIONS[:1]
                ours = {f"{name} {c}": optax_ada.amsgrad(1e-3, convention=c) for c in conventions}
                theirs = optax.amsgrad(1e-3)
            rivals = {key: stepping(tx, grads) for key, tx in (ours | {"optax": theirs}).items()}
            rivals["floor"] = copying(size * FLOOR_WORDS[name] // 2)
            times = race(rivals | torch_variants(name, grads), rounds=9)
            best = min((key for key in times if key.startswith("torch")), key=times.get)
            for key in ours:
                row(
                    key,
                    tree,
                    duration(times[key]),
                    speedup(times, key, "optax", 3.5 if name == "AdaDelta" else 1),
                    f"{speedup(times, key, best)}, {best.split()[1]}",
                    speedup(times, key, "floor"),
                )


def half_size_state():
    table("bfloat16 state, float32 weights", "Optimizer", "Tree", "Step", "vs Optax")
    half = {"state_dtype": jnp.bfloat16}
    for tree, shapes in TREES.items():
        grads = arrays(shapes)
        for name, ours, theirs in (
            ("AMSGrad", optax_ada.amsgrad(1e-3, **half), optax.amsgrad(1e-3)),
            ("AdaDelta", optax_ada.adadelta(**half), optax.adadelta(1.0)),
        ):
            times = race({"ours": stepping(ours, grads), "optax": stepping(theirs, grads)}, 15)
            row(name, tree, duration(times["ours"]), speedup(times, "ours", "optax"))


def packed_state():
    columns = "Optimizer", "Tree", "Step", "vs Optax", "vs torch fused"
    table("Packed state, about 25M float32 parameters", *columns)
    for tree, shapes in TREES.items():
        grads = arrays(shapes)
        for name, makers in pairs().items():
            rivals = {
                "ours": stepping(makers["ours"](1e-3, state_dtype="packed"), grads),
                "optax": stepping(makers["optax"](1e-3), grads),
            }
            times = race(rivals | torch_variants(name, grads, ["fused"]), rounds=15)
            targets = {"optax": 5 if name == "AdaDelta" else 1.7, "torch fused": 1.1}
            ratios = (speedup(times, "ours", *pair) for pair in targets.items())
            row(name, tree, duration(times["ours"]), *ratios)


def half_precision_weights():
    columns = "Optimizer", "Tree", "State", "Step", "vs Optax"
    table("bfloat16 weights (Optax keeps bfloat16 moments and no carry)", *columns)
    for tree, shapes in HALF_TREES.items():
        grads = arrays(shapes, jnp.bfloat16)
        for name, makers in pairs().items():
            ours = {
                "float32": makers["ours"](1e-3),
                "packed": makers["ours"](1e-3, state_dtype="packed"),
                "float32, `compensated`": optax_ada.compensated(makers["ours"](1e-3)),
            }
            txs = ours | {"optax": makers["optax"](1e-3)}
            times = race({key: stepping(tx, grads) for key, tx in txs.items()}, rounds=21)
            for key in ours:
                row(name, tree, key, duration(times[key]), speedup(times, key, "optax", 1))


def pairs():
    """Each of our optimizers with Optax's, as functions of the rate."""
    return {
        name: {"ours": functools.partial(ours, last=True), "optax": theirs}
        for name, ours, theirs in (
            ("AdaDelta", optax_ada.adadelta, optax.adadelta),
            ("AMSGrad", optax_ada.amsgrad, optax.amsgrad),
        )
    }


def many_leaves():
    table("Many small leaves", "Optimizer", "Case", "Time", "vs Optax")
    grads = arrays([(9 + i % 5, 17) if i % 2 else (23 + i % 7,) for i in range(1000)])
    for name, makers in pairs().items():
        txs = {key: make(1e-3) for key, make in makers.items()}

        def compiling(tx):
            state = jax.eval_shape(tx.init, grads)
            return lambda: donating(step_of(tx)).lower(grads, state, grads).compile()

        def updating(tx, leaves=grads[:200]):
            return functools.partial(tx.update, leaves, tx.init(leaves), leaves)

        def eager(tx):
            return stepping(tx, grads[:200], wrap=lambda step: step)

        cases = {
            "1,000 leaves: compile": (functools.partial(race_cold, rounds=3), compiling),
            "1,000 leaves: step": (
                functools.partial(race, rounds=41),
                lambda tx: stepping(tx, grads),
            ),
            "200 leaves, no jit: `update`": (race, updating),
            "200 leaves, no jit: with `apply_updates`": (race, eager),
        }
        for case, (method, prepare) in cases.items():
            times = method({key: prepare(tx) for key, tx in txs.items()})
            row(name, case, duration(times["ours"]), speedup(times, "ours", "optax"))
