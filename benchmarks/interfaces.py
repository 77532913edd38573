"""The optimizers through each interface, at sizes that nothing was tuned to."""

import functools

import jax
import jax.numpy as jnp
import optax

from benchmarks.optimizers import arrays, donating, pairs, step_of, stepping
from benchmarks.timing import duration, race, race_cold, row, speedup, table

# About 1,000, 300,000 and 3,000,000 parameters.
WIDTHS = (23, 389, 1223)


def leaves(width, dtype=jnp.float32):
    return arrays([(width, width), (width,)] * 2, dtype)


def scanned(make, grads, rate):
    tx = make(rate)

    def body(carry, scale):
        return step_of(tx)(*carry, optax.tree.scale(scale, grads)), None

    return jax.lax.scan(body, (grads, tx.init(grads)), jnp.linspace(1, 2, 10))[0][0]


def in_scan(make, width):
    return functools.partial(jax.jit(functools.partial(scanned, make)), leaves(width), 1e-3)


def in_vmap(make, width):
    run = jax.jit(jax.vmap(functools.partial(scanned, make), (None, 0)))
    return functools.partial(run, leaves(width), jnp.linspace(1e-4, 1e-3, 3))


def in_flax(make, width):
    from flax import nnx  # Here, so that the other sections run where NNX lags behind JAX.

    rngs, inputs = nnx.Rngs(0), jnp.ones((11, width))
    model = nnx.Sequential(*(nnx.Linear(width, width, rngs=rngs) for _ in range(2)))
    optimizer = nnx.Optimizer(model, make(1e-3), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(inputs) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    return functools.partial(step, model, optimizer)


def first_call(make, width):
    grads = leaves(width)
    return lambda: stepping(make(1e-3), grads, donating)()


INTERFACES = {
    "jit": lambda make, width: stepping(make(1e-3), leaves(width)),
    "no jit": lambda make, width: stepping(make(1e-3), leaves(width), lambda step: step),
    "scan": in_scan,
    "vmap of scan": in_vmap,
    "Flax NNX step": in_flax,
    "bfloat16 weights": lambda make, width: stepping(make(1e-3), leaves(width, jnp.bfloat16)),
    "`init` and first call": first_call,
}


def every_interface():
    sizes = [f"{2 * width * (width + 1):,} parameters" for width in WIDTHS]
    table("Each interface: time, and speed against Optax", "Optimizer", "Interface", *sizes)
    for name, makers in pairs().items():
        for interface, prepare in INTERFACES.items():
            cells = []
            for width in WIDTHS:
                rivals = {key: prepare(make, width) for key, make in makers.items()}
                times = race_cold(rivals, 3) if prepare is first_call else race(rivals, 11)
                cells.append(f"{duration(times['ours'])}, {speedup(times, 'ours', 'optax')}")
            row(name, interface, *cells)
