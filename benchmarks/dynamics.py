"""`diagnose`, `lyapunov` and `lyapunov_spectrum`, each beside a hand-written vmap of jvp."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from benchmarks.architectures import rates_for
from benchmarks.sweeps import Network
from benchmarks.timing import duration, race, row, speedup, table
from optax_ada import dynamics, sweeps
from optax_ada.dynamics._vectors import floats_of

STEPS, TRANSIENT = 800, 400
SPAN = {"steps": STEPS, "transient": TRANSIENT, "progress": False}


def pushed(step, state, tangent):
    floats, rebuild = floats_of(state)

    def advance(floats):
        new = step(rebuild(floats))[0]
        return floats_of(new)[0], new

    _, tangent, new = jax.jvp(advance, (floats,), (tangent,), has_aux=True)
    return new, tangent


def exponent_by_hand(start, value):
    """Only the exponent: no period, spectrum or verdict. The transient carries no tangent."""
    state, step = start(value)

    def body(carry, _):
        new, tangent = pushed(step, *carry)
        length = optax.tree.norm(tangent)
        return (new, optax.tree.scale(1 / length, tangent)), jnp.log(length)

    state = jax.lax.fori_loop(0, TRANSIENT, lambda _, state: step(state)[0], state)
    tangent = optax.tree.ones_like(floats_of(state)[0])
    return jax.lax.scan(body, (state, tangent), length=STEPS - TRANSIENT)[1].mean()


def spectrum_by_hand(start, count, value):
    """Benettin's method with `jnp.linalg.qr`. The tangents align during the transient."""
    state, step = start(value)
    flat, unravel = ravel_pytree(floats_of(state)[0])

    def body(carry, _):
        def push(column):
            new, tangent = pushed(step, carry[0], unravel(column))
            return new, ravel_pytree(tangent)[0]

        new, columns = jax.vmap(push, 1, (None, 1))(carry[1])
        q, r = jnp.linalg.qr(columns)
        return (new, q), jnp.log(abs(r.diagonal()))

    growth = jax.lax.scan(body, (state, jnp.eye(flat.size, count)), length=STEPS)[1]
    return growth[TRANSIENT:].mean(0)


def henon(x, a):
    return jnp.stack([1 - a * x[0] ** 2 + x[1], 0.3 * x[0]])


def cases():
    """A name, a system, its grid, the same run by hand, and a count of exponents."""
    start = jnp.zeros(2)
    yield (
        "Henon map",
        sweeps.iterated_map(henon, start),
        {"a": np.linspace(1, 1.4, 4096, dtype=np.float32)},
        lambda a: (start, lambda x: (henon(x, a), None)),
        2,
    )
    for network, count in (
        (Network(), 128),
        (Network((10, 33, 5), 17), 256),
        (Network((64, 128, 10), 64), 16),
    ):
        grid = {"learning_rate": rates_for(count)}
        yield network.name, network.system(), grid, network.optax_step, 3


def diagnosis():
    table(
        f"Diagnostics over {STEPS} steps, half of them transient",
        *("System", "Runs", "`diagnose`", "In plain sweeps", "vs vmap of jvp"),
        *("`lyapunov`", "vs vmap of jvp", "`lyapunov_spectrum`", "vs vmap of jvp and QR"),
    )
    for name, system, grid, start, count in cases():
        (values,) = grid.values()
        by_hand = {
            "jvp": functools.partial(exponent_by_hand, start),
            "qr": functools.partial(spectrum_by_hand, start, count),
        }
        rivals = {
            "diagnose": functools.partial(dynamics.diagnose, system, grid, **SPAN),
            "lyapunov": functools.partial(dynamics.lyapunov, system, grid, **SPAN),
            "spectrum": functools.partial(
                dynamics.lyapunov_spectrum, system, grid, count=count, **SPAN
            ),
            "sweep": functools.partial(sweeps.sweep, system, grid, steps=STEPS, progress=False),
            **{key: functools.partial(jax.jit(jax.vmap(f)), values) for key, f in by_hand.items()},
        }
        times = race(rivals, rounds=3, settle=False)
        row(
            *(name, len(values), duration(times["diagnose"])),
            *(f"{times['diagnose'] / times['sweep']:.2f}", speedup(times, "diagnose", "jvp")),
            *(duration(times["lyapunov"]), speedup(times, "lyapunov", "jvp")),
            *(f"{duration(times['spectrum'])} for {count}", speedup(times, "spectrum", "qr")),
        )
