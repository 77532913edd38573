"""Shrinks a vector of any length to a few numbers that keep its length and angles, roughly."""

import jax
import jax.numpy as jnp
import numpy as np

WIDTH = 8


def sketch(vector: jax.Array) -> jax.Array:
    """Sums of every 8th entry, under fixed random factors. A short vector is its own sketch.

    This is a count sketch: it does the work of 8 random projections in one pass.
    """
    if vector.size <= WIDTH:
        return vector
    generator = np.random.RandomState(0)
    # Unequal sizes keep equal entries from cancelling. The mean square is near 1.
    factors = generator.choice([-1, 1], vector.size) * generator.uniform(0.6, 1.35, vector.size)
    terms = vector * factors.astype(vector.dtype)
    return jnp.pad(terms, (0, -vector.size % WIDTH)).reshape(-1, WIDTH).sum(0)
