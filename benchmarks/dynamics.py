"""`diagnose` beside a plain sweep, and beside a hand-written vmap of jvp."""

import functools

import jax
import jax.numpy as jnp
import optax

from benchmarks.sweeps import Network, rates_for, sweeping
from benchmarks.timing import duration, race, row, speedup, table
from optax_ada import dynamics
from optax_ada.dynamics._vectors import floats_of

STEPS = 800


def exponent_by_hand(network, rate):
    """Only the exponent: no period, spectrum or verdict."""
    state, step = network.optax_step(rate)

    def body(carry, _):
        floats, rebuild = floats_of(carry[0])

        def advance(floats):
            new = step(rebuild(floats))[0]
            return floats_of(new)[0], new

        _, tangent, new = jax.jvp(advance, (floats,), (carry[1],), has_aux=True)
        length = optax.tree.norm(tangent)
        return (new, optax.tree.scale(1 / length, tangent)), jnp.log(length)

    tangent = optax.tree.ones_like(floats_of(state)[0])
    return jax.lax.scan(body, (state, tangent), length=STEPS)[1][STEPS // 2 :].mean()


def diagnosis():
    columns = "Network", "Rates", "`diagnose`", "In plain sweeps", "vs vmap of jvp"
    table(f"Diagnosis over {STEPS} steps, half of them transient", *columns)
    for network, count in (
        (Network(), 128),
        (Network((10, 33, 5), 17), 256),
        (Network((64, 128, 10), 64), 16),
    ):
        system, rates = network.system(), rates_for(count)
        span = {"steps": STEPS, "transient": STEPS // 2, "progress": False}
        by_hand = jax.jit(jax.vmap(functools.partial(exponent_by_hand, network)))
        rivals = {
            "ours": functools.partial(dynamics.diagnose, system, {"learning_rate": rates}, **span),
            "sweep": functools.partial(sweeping, system, rates, STEPS),
            "jvp": functools.partial(by_hand, rates),
        }
        times = race(rivals, rounds=3, settle=False)
        cost = times["ours"] / times["sweep"]
        verdict = f"{cost:.2f} ({'meets' if cost <= 3.5 else 'MISSES'} 3.5)"
        row(network.name, count, duration(times["ours"]), verdict, speedup(times, "ours", "jvp", 2))
