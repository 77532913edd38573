"""Small networks, and a quiet `diagnose`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ada
from optax_ada import dynamics


def diagnose(system, grid, steps=2000, transient=1000, **arguments):
    return dynamics.diagnose(
        system, grid, steps=steps, transient=transient, progress=False, **arguments
    )


def verdicts(report):
    columns = (report[name].values.ravel().tolist() for name in ("regime", "period"))
    return list(zip(*columns, strict=True))


def compensated_amsgrad(learning_rate):
    return optax_ada.compensated(optax_ada.amsgrad(learning_rate))


def least_squares():
    """A loss, its data, and the rate above which full-batch gradient descent diverges."""
    rng = np.random.RandomState(0)
    x = rng.randn(64, 8).astype(np.float32)
    y = (x @ rng.randn(8) + 0.1 * rng.randn(64)).astype(np.float32)

    def loss(w, batch):
        return jnp.mean((batch[0] @ w - batch[1]) ** 2) / 2

    return loss, (x, y), 2 / np.linalg.eigvalsh(x.T @ x / 64)[-1]


def network(widths, activation=jnp.tanh, rows=32, seed=0, classes=False):
    """A loss, its weights and its data."""
    rng = np.random.RandomState(seed)
    params = [(rng.randn(a, b) / a**0.5, np.zeros(b)) for a, b in itertools.pairwise(widths)]
    x = rng.randn(rows, widths[0])
    y = np.sin(x @ rng.randn(widths[0], widths[-1])) + 0.1 * rng.randn(rows, widths[-1])

    def loss(params, batch):
        out = batch[0] @ params[0][0] + params[0][1]
        for matrix, bias in params[1:]:
            out = activation(out) @ matrix + bias
        if classes:
            return optax.softmax_cross_entropy_with_integer_labels(out, batch[1].argmax(1)).mean()
        return jnp.mean((out - batch[1]) ** 2)

    return loss, params, (x, y)


def flat(params):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])
