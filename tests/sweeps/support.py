"""Small systems, and runs written by hand."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_ada import sweeps
from optax_ada._engine import pace, runner
from optax_ada._engine.store.journal import Journal


def quiet_sweep(system, grid, **arguments):
    return sweeps.sweep(system, grid, progress=False, **arguments)


def logistic(x0=0.3):
    return sweeps.iterated_map(lambda x, r: r * x * (1 - x), x0)


def regression(widths=(3, 7, 2), rows=12):
    """A loss, its weights and its data."""
    rng = np.random.default_rng(0)
    params = [
        {"w": rng.standard_normal((a, b)) / a**0.5, "b": np.zeros(b)}
        for a, b in itertools.pairwise(widths)
    ]
    data = rng.standard_normal((rows, widths[0])), rng.standard_normal((rows, widths[-1]))

    def loss(params, batch):
        x = batch[0]
        for layer in params:
            x = jnp.tanh(x @ layer["w"] + layer["b"])
        return jnp.mean((x - batch[1]) ** 2)

    return loss, *jax.tree.map(np.float32, (params, data))


def as_a_sweep_multiplies():
    """For references: a sweep's products are full float32, and a GPU's default is TF32."""
    return jax.default_matmul_precision("float32")


@as_a_sweep_multiplies()
def by_hand(loss, params, tx, batches):
    """Each step's loss, and the last weights."""

    @jax.jit
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state, losses = tx.init(params), []
    for batch in batches:
        params, state, value = step(params, state, batch)
        losses.append(value)
    return np.array(losses), params


@contextlib.contextmanager
def counted_compiles():
    events = []

    def listen(event, duration, **details):
        # A GPU also compiles its blank lanes, once for each set of shapes.
        if event.endswith("backend_compile_duration") and details["fun_name"] != "jit(_zeros)":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def stopped_after(saves, steps_at_a_time):
    """Sweeps save after each short segment, and are interrupted after so many saves."""
    save, choose, done = Journal.save, pace.Pace.next, itertools.count(1)

    def limited_save(journal):
        save(journal)
        if next(done) >= saves:
            raise KeyboardInterrupt
        return 0

    def short(self, clock, until):
        return choose(self, clock, min(until, clock + steps_at_a_time))

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(runner, "_SAVE_SECONDS", 0.0)
        patch.setattr(runner, "_SAVE_SHARE", np.inf)
        patch.setattr(Journal, "save", limited_save)
        patch.setattr(pace.Pace, "next", short)
        yield
