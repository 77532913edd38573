"""Checks the labels of `diagnose` against twin runs, which use no tangent and none of its rules."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import optax_ada
from benchmarks.timing import row, table
from optax_ada import dynamics, sweeps

TRANSIENT, WINDOW, LONG = 1000, 1000, 5000
GAP = 1e-9
OPTIMIZERS = {
    "SGD": (optax.sgd, 1e-3, 3),
    "Adam": (optax.adam, 1e-4, 0.5),
    "AMSGrad": (optax_ada.amsgrad, 1e-4, 0.5),
    "AdaDelta": (optax_ada.adadelta, 0.03, 100),
}


def network(widths, activation, seed, optimizer, batch_size):
    rng = np.random.RandomState(seed)
    params = [(rng.randn(a, b) / a**0.5, np.zeros(b)) for a, b in itertools.pairwise(widths)]
    x = rng.randn(40, widths[0])
    y = np.sin(x @ rng.randn(widths[0], widths[-1])) + 0.1 * rng.randn(40, widths[-1])

    def loss(params, batch):
        out = batch[0] @ params[0][0] + params[0][1]
        for matrix, bias in params[1:]:
            out = activation(out) @ matrix + bias
        return jnp.mean((out - batch[1]) ** 2)

    return sweeps.training(loss, params, optimizer, data=(x, y), batch_size=batch_size)


def trainings(widths, activation, seed):
    for name, (optimizer, least, most) in OPTIMIZERS.items():
        for batch_size in (None, 8):
            system = network(widths, activation, seed, optimizer, batch_size)
            batch = "full batch" if batch_size is None else f"batches of {batch_size}"
            title = f"{'-'.join(map(str, widths))}, {name}, {batch}"
            yield title, system, "learning_rate", np.geomspace(least, most, 24)


def maps():
    def ikeda(z, u):
        return 1 + u * z * jnp.exp(1j * (0.4 - 6 / (1 + abs(z) ** 2)))

    def delayed(x, r):
        return jnp.stack([r * x[0] * (1 - x[1]), x[0]])

    def sine(x, r):
        return r * jnp.sin(jnp.pi * x)

    yield "Ikeda map", sweeps.iterated_map(ikeda, 0.1j), "u", np.linspace(0.3, 0.9, 100)
    yield (
        "Delayed logistic",
        sweeps.iterated_map(delayed, [0.3, 0.3]),
        "r",
        np.linspace(1.8, 2.27, 100),
    )
    yield "Sine map", sweeps.iterated_map(sine, 0.3), "r", np.linspace(0.6, 0.999, 100)


def twin_runs(system, axis, values):
    """Each step's position, and the log of the factor by which it parts the run from a twin.

    The twin starts a little aside after the transient, and is drawn back to that distance.
    """
    position = system.position or (lambda state: state)

    def run(value):
        def step(state, t):
            return system.step(state, t, **{axis: value})[0]

        def flat(state):
            return ravel_pytree(position(state))[0]

        def towards(state, twin, share):
            def between(own, other):
                return (
                    own + share * (other - own) if jnp.issubdtype(own.dtype, jnp.inexact) else own
                )

            return jax.tree.map(between, state, twin)

        def both(pair, t):
            state, twin = step(pair[0], t), step(pair[1], t)
            factor = jnp.linalg.norm(flat(twin) - flat(state)) / gap
            # Twins that rounding has merged are parted again.
            twin = optax.tree.where(factor > 0, towards(state, twin, 1 / factor), aside(state))
            return (state, twin), (flat(state), jnp.log(jnp.maximum(factor, 1e-6)))

        def aside(state):
            moved, rebuild = ravel_pytree(position(state))
            shift = np.random.RandomState(0).randn(moved.size)
            moved = rebuild(moved + gap * shift / np.linalg.norm(shift))
            return state._replace(params=moved) if system.position else moved

        state = system.init(**{axis: value})
        state = jax.lax.scan(lambda s, t: (step(s, t), None), state, jnp.arange(TRANSIENT))[0]
        gap = GAP * (1 + jnp.linalg.norm(flat(state)))
        return jax.lax.scan(both, (state, aside(state)), TRANSIENT + jnp.arange(LONG))[1]

    return map(np.asarray, jax.jit(jax.vmap(run))(values))


@np.errstate(all="ignore")
def is_contradicted(regime, period, positions, growth):
    """Whether the twins, or all the weights at every step, rule out the label."""
    parted, parted_later = growth[:WINDOW].sum(), growth.sum()
    tail = positions[WINDOW // 2 : WINDOW]
    moves, sizes = np.diff(tail, axis=0), np.linalg.norm(positions, axis=1)
    lengths = np.linalg.norm(moves, axis=1)
    straightness = np.linalg.norm(moves.sum(0)) / lengths.sum()
    cosine = np.mean((moves[1:] * moves[:-1].conj()).real.sum(1) / (lengths[1:] * lengths[:-1]))
    explodes = not sizes[-1] < 1e3 * (1 + sizes[0])
    # A run that is chaotic in the window parts its twins there, and still has after five windows.
    is_chaotic = parted > 20 and parted_later > 50 and straightness < 0.3
    if regime in ("diverged", "diverging"):
        return not explodes and not sizes[0] > 1e3
    if not sizes[WINDOW] < 1e6 * (1 + sizes[0]):
        return regime != "undetermined"
    mismatch = abs(moves[period:] - moves[: len(moves) - period]).max()
    return {
        "chaotic": parted < 1 or parted_later < 3,
        "settled": is_chaotic or lengths[len(lengths) // 2 :].max() > 1e-3 * (1 + sizes[WINDOW]),
        "periodic": is_chaotic or mismatch > 0.05 * abs(moves).max(),
        "quasiperiodic": abs(parted_later) > 20 or straightness > 0.5,
        "oscillating": is_chaotic or straightness > 0.7,
        "noisy": is_chaotic or straightness > 0.7 or cosine < -0.9,
        "drifting": is_chaotic or cosine < -0.8,
        "undetermined": False,
    }[regime]


def labels():
    table(
        "Labels against twin runs, in float64",
        *("Systems", "Runs", "Contradicted", "`undetermined`", "Regimes"),
    )
    families = {
        "5-10-2 GELU networks": trainings((5, 10, 2), jax.nn.gelu, 101),
        "2-8-6-1 ReLU networks": trainings((2, 8, 6, 1), jax.nn.relu, 102),
        "Three maps": maps(),
    }
    for family, cases in families.items():
        counts, wrong = collections.Counter(), 0
        for _, system, axis, values in cases:
            with jax.enable_x64():
                report = dynamics.diagnose(
                    system,
                    {axis: values},
                    steps=TRANSIENT + WINDOW,
                    transient=TRANSIENT,
                    progress=False,
                )
                twins = twin_runs(system, axis, values)
            counts.update(report["regime"].values)
            wrong += sum(
                map(is_contradicted, report["regime"].values, report["period"].values, *twins)
            )
        runs = counts.total()
        regimes = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        row(family, runs, f"{wrong / runs:.1%}", f"{counts['undetermined'] / runs:.1%}", regimes)
