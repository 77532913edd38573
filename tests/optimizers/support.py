"""Float64 references, written from the published formulas, and ways to run an optimizer."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada

COLLECTIVES = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")
CONVENTIONS = ("paper", "torch", "keras", "optax")
MAKERS = {
    "adadelta": optax_ada.adadelta,
    **{name: functools.partial(optax_ada.amsgrad, convention=name) for name in CONVENTIONS},
}
every_optimizer = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
both_rules = pytest.mark.parametrize("make", [optax_ada.adadelta, optax_ada.amsgrad])
STATE_DTYPES = (None, jnp.bfloat16, "packed")
every_storage = pytest.mark.parametrize("state_dtype", STATE_DTYPES, ids=["wide", "half", "packed"])


def first_fast(cases, count=1):
    """Test parameters of which all but the first few run only with `-m slow`."""
    return [
        pytest.param(case, marks=[pytest.mark.slow] * (n >= count)) for n, case in enumerate(cases)
    ]


def _at(value, t):
    return float(value(t)) if callable(value) else value


def adadelta_reference(grads, rho=0.95, eps=1e-6):
    e_g = e_x = 0.0
    for t, g in enumerate(grads):
        decay = _at(rho, t)
        e_g = decay * e_g + (1 - decay) * abs(g) ** 2
        u = g * np.sqrt(e_x + eps) / np.sqrt(e_g + eps)
        e_x = decay * e_x + (1 - decay) * abs(u) ** 2
        yield -u


def amsgrad_reference(
    grads, convention, b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0, max_scope="element"
):
    m = v = peak = 0.0
    p1 = p2 = 1.0
    for t, g in enumerate(grads):
        d1, d2 = _at(b1, t), _at(b2, t)
        m, v = d1 * m + (1 - d1) * g, d2 * v + (1 - d2) * abs(g) ** 2
        p1, p2 = p1 * d1, p2 * d2
        c1, c2 = 1 - p1, 1 - p2
        peak = np.maximum(peak, v / c2 if convention == "optax" else v)
        peak = peak.max() if max_scope == "leaf" else peak
        root = np.sqrt((peak / c2 if convention == "torch" else peak) + eps_root)
        gain = {"paper": 1, "torch": 1 / c1, "keras": np.sqrt(c2) / c1, "optax": 1 / c1}
        yield -gain[convention] * m / (root + eps)


def reference(make, grads, **arguments):
    """The updates at rate 1."""
    grads = np.asarray(grads, complex if np.iscomplexobj(grads) else float)
    if make is optax_ada.adadelta:
        return np.array(list(adadelta_reference(grads, **arguments)))
    return np.array(list(amsgrad_reference(grads, **make.keywords, **arguments)))


def updates_for(tx, grads, params=None):
    """Each step's update and the last state, with no weights given to `update`."""
    grads = jnp.asarray(grads)
    state = tx.init(grads[0] if params is None else params)
    state, updates = jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], state, grads)
    return np.asarray(updates), state


def descend(tx, params, grads, state=None):
    """The weights and state after applying a stack of gradients."""

    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params) if state is None else state), grads)[0]


def donated_step(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def noisy_gradients(steps=300, size=64, seed=0):
    """Noise around a mean, with bursts so that the running maximum matters."""
    rng = np.random.default_rng(seed)
    bursts = np.where(rng.random((steps, 1)) < 0.02, 20, 1)
    return ((rng.standard_normal((steps, size)) + 0.3) * bursts).astype(np.float32)


def worst_error(updates, expected):
    """The largest relative error, in norm, of any one step."""
    return np.max(np.linalg.norm(updates - expected, axis=1) / np.linalg.norm(expected, axis=1))
