"""Three ways to train the paper's network. Each observes `error` and `output_weight`."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_ada import sweeps
from optax_ada._optimizers import hyperparameters, scale_by_amsgrad
from optax_ada.study._glyphs import PIXELS
from optax_ada.study._network import Network, observables
from optax_ada.sweeps._shared import name_of

_Scalar = float | jax.Array
_Arrays = list[jax.Array]
_Seen = Mapping[str, ArrayLike]
_WeightsAndMoments = tuple[_Arrays, optax.OptState]


def training(
    optimizer: Callable[..., optax.GradientTransformation],
    *,
    digit: int = 0,
    seed: int = 1,
    hidden_layers: int = 3,
    width: int = PIXELS,
) -> sweeps.System:
    """The network as the paper's text describes it, trained by any optimizer on `0.5 * sum(e^2)`.

    `error` is the mean absolute error before an update, and `output_weight` the mean of the last
    matrix after it. `loss` is observed too.

    Example:
        >>> import optax_ada
        >>> from optax_ada import study, sweeps
        >>> system = study.training(optax_ada.amsgrad)
        >>> runs = sweeps.sweep(system, {"learning_rate": [1e-3]}, steps=100, progress=False)
        >>> print(f"{runs['error'][0, -1]:.4f}")
        0.0503
    """
    network = Network(digit, seed, hidden_layers, width)

    # The loss returns its residuals as model state, so that `error` needs no second forward pass.
    def loss(weights: _Arrays, _: jax.Array) -> tuple[jax.Array, jax.Array]:
        residuals = network.forward(weights)[1]
        return 0.5 * jnp.sum(residuals**2), residuals

    plain = sweeps.training(loss, network.weights, optimizer, model_state=np.zeros((8, 1)))

    def step(
        state: sweeps.TrainingState, t: jax.Array, /, **point: object
    ) -> tuple[sweeps.TrainingState, _Seen]:
        new, seen = plain.step(state, t, **point)
        return new, {**observables(new.model_state, new.params), **seen}

    layers = f"{hidden_layers} hidden layers" + ("" if width == PIXELS else f" of {width}")
    description = f"digit {digit}, seed {seed}, {layers}, {name_of(optimizer)}"
    return dataclasses.replace(plain, step=step, description=description)


def as_printed(*, digit: int = 0, seed: int = 1) -> sweeps.System:
    """The paper's listing, as its comments describe it: AMSGrad on the back-propagated deltas.

    The grid takes `learning_rate`, and optionally `b1` and `b2`.

    Example:
        >>> from optax_ada import study, sweeps
        >>> grid = {"learning_rate": [1e-3]}
        >>> runs = sweeps.sweep(study.as_printed(), grid, steps=100, progress=False)
        >>> bool(runs["error"][0, -1] < runs["error"][0, 0])
        True
    """
    network = Network(digit, seed, hidden_layers=3)

    def rule(b1: _Scalar = 0.0, b2: _Scalar = 0.0) -> optax.GradientTransformation:
        return scale_by_amsgrad(b1, b2, eps=0.0, eps_root=1e-8, max_scope="leaf")

    def init(**point: object) -> _WeightsAndMoments:
        weights = network.initial_weights()
        return weights, rule().init(network.forward(weights)[0][1:-1])

    def step(
        state: _WeightsAndMoments,
        t: jax.Array,
        learning_rate: _Scalar,
        b1: _Scalar = 0.9,
        b2: _Scalar = 0.999,
    ) -> tuple[_WeightsAndMoments, _Seen]:
        weights, moments = state
        layers, residuals = network.forward(weights)
        deltas = [residuals * layers[-1] * (1 - layers[-1])]
        for layer, matrix in zip(layers[-2:0:-1], weights[:0:-1], strict=True):
            deltas.insert(0, deltas[0] @ matrix.T * layer * (1 - layer))
        hidden, moments = rule(b1 ** (t.astype(residuals.dtype) + 1), b2).update(
            deltas[:-1], moments
        )
        weights = _descend(weights, layers, [*hidden, deltas[-1]], learning_rate)
        return (weights, moments), observables(residuals, weights)

    return sweeps.System(
        init,
        step,
        position=lambda state: state[0],
        check=_check,
        description=f"digit {digit}, seed {seed}, as printed",
    )


def reconstructed(*, digit: int = 0, seed: int = 1) -> sweeps.System:
    """The rule that gives the paper's ranges. It is not AMSGrad, and it does not learn.

    Every matrix moves along the output's normalized delta, with no back-propagation. The grid
    takes `learning_rate`, and optionally `b1` and `b2`. See `paper_sweep` for the paper's use.

    Example:
        >>> from optax_ada import study, sweeps
        >>> grid = {"learning_rate": [1e-4]}
        >>> runs = sweeps.sweep(study.reconstructed(), grid, steps=100, progress=False)
        >>> print(f"{runs['error'][0, -1]:.4f}")
        0.3874
    """
    network = Network(digit, seed, hidden_layers=2)

    def step(
        weights: _Arrays,
        t: jax.Array,
        learning_rate: _Scalar,
        b1: _Scalar = 0.9,
        b2: _Scalar = 0.999,
    ) -> tuple[_Arrays, _Seen]:
        layers, residuals = network.forward(weights)
        delta = residuals * layers[-1] * (1 - layers[-1])
        gain = 1 - b1 / (t.astype(delta.dtype) + 3)
        direction = gain * delta / jnp.sqrt((1 - b2) * delta**2 + 1e-8)
        weights = _descend(weights, layers, [direction] * len(weights), learning_rate)
        return weights, observables(residuals, weights)

    return sweeps.System(
        lambda **point: network.initial_weights(),
        step,
        position=lambda weights: weights,
        check=_check,
        description=f"digit {digit}, seed {seed}, reconstructed",
    )


def _descend(
    weights: _Arrays, layers: _Arrays, directions: _Arrays, rate: _Scalar
) -> list[jax.Array]:
    return [
        matrix - rate * (layer.T @ direction)
        for matrix, layer, direction in zip(weights, layers[:-1], directions, strict=True)
    ]


def _check(learning_rate: _Scalar, b1: _Scalar = 0.9, b2: _Scalar = 0.999) -> None:
    hyperparameters.scalar("learning_rate", learning_rate, hyperparameters.NON_NEGATIVE)
    hyperparameters.scalar("b1", b1, hyperparameters.DECAY)
    hyperparameters.scalar("b2", b2, hyperparameters.DECAY)
