"""bfloat16 moments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.optimizers.support import every_optimizer, updates_for

STEPS, SIZE = 20_000, 128


def streams():
    rng = np.random.default_rng(0)
    scales, noise = 10 ** rng.uniform(-2, 1, SIZE), rng.standard_normal((STEPS, SIZE))
    kinds = {
        "constant": np.ones_like(noise),
        "noisy": noise,
        "decaying": (1 + 0.3 * noise) * np.geomspace(1, 0.01, STEPS)[:, None],
        "sparse": noise * (rng.random(noise.shape) < 0.05),
    }
    return list(kinds), (np.stack(list(kinds.values()), 1) * scales).astype(np.float32)


@every_optimizer
def test_the_median_step_is_within_three_percent(make):
    names, grads = streams()
    full, half = (
        abs(updates_for(make(1.0, state_dtype=dtype), grads)[0][-500:]).mean(0)
        for dtype in (None, jnp.bfloat16)
    )
    ratios = dict(zip(names, np.median(half / full, 1), strict=True))
    assert ratios == pytest.approx(dict.fromkeys(names, 1), abs=0.03)


@every_optimizer
def test_the_moments_take_half_the_bytes(make):
    full, half = (
        sum(
            x.nbytes
            for x in jax.tree.leaves(make(1.0, state_dtype=dtype).init(jnp.ones(9)))
            if x.ndim
        )
        for dtype in (None, jnp.bfloat16)
    )
    assert full == 2 * half
