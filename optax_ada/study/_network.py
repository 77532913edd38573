"""The paper's network: sigmoid layers of 28, one output, no biases."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from optax_ada.study._glyphs import PIXELS, digits
from optax_ada.sweeps._shared import as_jax, whole_number


class Network:
    """One digit's data, and the initial weights."""

    def __init__(self, digit: int, seed: int, hidden_layers: int, width: int = PIXELS):
        self._data = digits(digit)
        generator = np.random.RandomState(seed)
        hidden = [whole_number("width", width, 1)] * whole_number("hidden_layers", hidden_layers, 0)
        shapes = itertools.pairwise([PIXELS, *hidden, 1])
        self.weights = [2 * generator.random_sample(shape) - 1 for shape in shapes]

    def initial_weights(self) -> list[jax.Array]:
        return list(map(jnp.asarray, as_jax(self.weights)))

    def forward(self, weights: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        """Every layer's activations, from the inputs on, and the outputs' residuals."""
        inputs, targets = map(jnp.asarray, as_jax(self._data))
        layers = [inputs]
        for matrix in weights:
            layers.append(jax.nn.sigmoid(layers[-1] @ matrix))
        return layers, layers[-1] - targets


def observables(residuals: jax.Array, new_weights: list[jax.Array]) -> dict[str, jax.Array]:
    return {"error": jnp.mean(abs(residuals)), "output_weight": jnp.mean(new_weights[-1])}
