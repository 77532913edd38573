"""The route to chaos on one neuron, against closed forms and NumPy loops."""

import jax
import numpy as np
import pytest
from scipy import optimize, special

from optax_ada import study
from tests.sweeps.support import quiet_sweep


def gradient(w):
    s = special.expit(w)
    return -2 * s * (1 - s) ** 2 + 0.01 * w


MINIMUM = optimize.brentq(gradient, 0, 9)
CURVATURE = (gradient(MINIMUM + 1e-6) - gradient(MINIMUM - 1e-6)) / 2e-6


def amsgrad_root(rate):
    """The root of the running maximum, once the weight has reached the minimum."""
    w = m = v = peak = 0.0
    for t in range(200):
        b1, g = 0.9 ** (t + 1), gradient(w)
        m, v = b1 * m + (1 - b1) * g, 0.999 * v + 0.001 * g * g
        peak = max(peak, v)
        w -= rate * m / (peak**0.5 + 1e-8)
    return peak**0.5


def first_edge(name):
    if name == "adadelta":
        return 2 / CURVATURE
    return optimize.brentq(lambda rate: rate - 2 * amsgrad_root(rate) / CURVATURE, 0.2, 0.5)


@pytest.mark.parametrize(
    ("name", "edges"),
    [("amsgrad", [0.3736, 2.0389, 2.6802, 2.8785]), ("adadelta", [44.217, 58.505, 64.978, 66.52])],
)
def test_the_period_doubles_at_each_edge(name, edges):
    assert first_edge(name) == pytest.approx(edges[0], rel=1e-3)
    # Just past the first edge, rounding can hold a run on the minimum, although it repels.
    rates = np.r_[
        first_edge(name) * np.array([0.995, 1.02]), np.outer(edges[1:], [0.995, 1.005]).ravel()
    ]
    with jax.enable_x64():
        runs = quiet_sweep(study.neuron(name), {"learning_rate": rates}, steps=9000, transient=8900)
    periods = [
        next(p for p in range(1, 33) if abs(w[p:] - w[:-p]).max() < 1e-4)
        for w in runs["weight"].values
    ]
    assert periods == [1, 2, 2, 4, 4, 8, 8, 16]
    assert runs["weight"][0, -1] == pytest.approx(MINIMUM, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "chaos", "window", "period"),
    [("amsgrad", 2.945, 3.805, 6), ("adadelta", 67.06, 91, 5)],
)
def test_the_cascade_ends_in_chaos_with_windows(name, chaos, window, period):
    found = study.cascade(name, progress=False)
    assert found["weight"].dtype == np.float64 and found["weight"].shape == (1000, 1000)
    chaotic = found["learning_rate"][found["regime"] == "chaotic"]
    assert chaotic[0] == pytest.approx(chaos, rel=0.005)
    assert found["period"].sel(learning_rate=window, method="nearest") == period


def test_an_unknown_recipe_is_named():
    with pytest.raises(ValueError, match="one of 'amsgrad', 'adadelta'; got 'adam'"):
        study.cascade("adam")
