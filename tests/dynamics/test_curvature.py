"""Sharpness against dense Hessians, and thresholds against their closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import optax_ada
from optax_ada import dynamics, sweeps
from tests.sweeps.support import logistic, quiet_sweep, regression

LOSS, PARAMS, DATA = regression()


def top_eigenvalue(params, scale=1.0):
    flat, unravel = ravel_pytree(params)
    hessian = np.asarray(jax.hessian(lambda x: LOSS(unravel(x), DATA))(flat), float)
    return np.linalg.eigvals(np.asarray(scale)[..., None] * hessian).real.max()


def test_the_largest_eigenvalue_is_not_the_largest_in_size():
    assert dynamics.sharpness(lambda w: w[0] ** 2 - 9 * w[1] ** 2, [1, 1]) == pytest.approx(2, 1e-4)
    assert dynamics.sharpness(lambda w: -(w**2), 1.0) == pytest.approx(-2)


def test_amsgrad_on_a_network():
    system = dynamics.with_sharpness(sweeps.training(LOSS, PARAMS, optax_ada.amsgrad, data=DATA))
    run = quiet_sweep(system, {"learning_rate": [0.01]}, steps=21, every=20).isel(step=1).squeeze()
    state = sweeps.final_state(system, {"learning_rate": 0.01}, steps=20)
    following = sweeps.final_state(system, {"learning_rate": 0.01}, steps=21)
    scale = 1 / (jnp.sqrt(ravel_pytree(optax.tree.get(following.opt_state, "nu_max"))[0]) + 1e-8)
    assert run["sharpness"] == pytest.approx(top_eigenvalue(state.params), rel=1e-3)
    assert run["preconditioned_sharpness"] == pytest.approx(
        top_eigenvalue(state.params, scale), 1e-3
    )
    assert run["stability_threshold"] == pytest.approx(38 / 0.01, rel=1e-3)


@pytest.mark.parametrize(("nesterov", "critical"), [(False, 2 * 1.8), (True, 2 * 1.8 / 2.6)])
def test_momentum_diverges_where_the_threshold_says(nesterov, critical):
    system = dynamics.with_sharpness(
        sweeps.training(
            lambda w: w * w / 2, 1.0, lambda learning_rate: optax.sgd(learning_rate, 0.8, nesterov)
        )
    )
    runs = quiet_sweep(
        system, {"learning_rate": [0.98 * critical, 1.02 * critical]}, steps=3000, every=3000
    )
    ratio = (runs["preconditioned_sharpness"] / runs["stability_threshold"])[:, 0]
    np.testing.assert_allclose(ratio, [0.98, 1.02], rtol=1e-4)
    assert (runs["diverged_at"] >= 0).values.tolist() == [False, True]


def test_needs_a_loss():
    with pytest.raises(TypeError, match=r"sweeps\.training"):
        dynamics.with_sharpness(logistic())


def test_an_optimizer_with_a_line_search():
    system = dynamics.with_sharpness(sweeps.training(lambda w: 3 * w**2, 1.0, optax.lbfgs))
    assert quiet_sweep(system, {"learning_rate": [1.0]}, steps=1)["sharpness"] == pytest.approx(6)
