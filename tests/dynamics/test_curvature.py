"""Sharpness and eigenpairs, against dense Hessians."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from jax.flatten_util import ravel_pytree

from optax_ada import _jaxpr, dynamics
from tests.sweeps.support import regression

LOSS, PARAMS, DATA = regression()


def network_loss(params):
    return LOSS(params, DATA)


def dense_hessian(loss, params):
    flat, unravel = ravel_pytree(params)
    with jax.default_matmul_precision("float32"):
        return np.asarray(jax.jit(jax.jacrev(jax.grad(lambda x: loss(unravel(x)))))(flat), float)


def jitted(function, loss, *args, **options):
    return jax.jit(lambda *args: function(loss, *args, **options))(*args)


def test_the_largest_eigenvalue_is_not_the_largest_in_size():
    assert dynamics.sharpness(lambda w: w[0] ** 2 - 9 * w[1] ** 2, [1, 1]) == pytest.approx(2, 1e-4)
    assert jitted(dynamics.sharpness, lambda w: -(w**2), 1.0) == pytest.approx(-2)


@pytest.mark.slow
def test_through_an_ode_solver():
    def loss(w):
        path = odeint(lambda y, t, w: -w[0] * y + w[1], 1.0, jnp.array([0.0, 1.0]), w, rtol=1e-6)
        return (path[-1] - 0.2) ** 2

    def solved(w):
        return (w[1] / w[0] + (1 - w[1] / w[0]) * jnp.exp(-w[0]) - 0.2) ** 2

    w = jnp.array([0.7, 0.3])
    expected = np.linalg.eigvalsh(dense_hessian(solved, w))[-1]
    assert jitted(dynamics.sharpness, loss, w) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("loop", [False, True])
def test_through_a_custom_derivative_in_a_scan(loop):
    def cosine(x):
        once = jax.lax.while_loop(lambda s: s[1] < 1, lambda s: (jnp.cos(s[0]), s[1] + 1), (x, 0))
        return once[0] if loop else jnp.cos(x)

    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * cosine(x),))

    def loss(w, sine=sine):
        return jax.lax.scan(lambda x, _: (sine(w[0] * x + w[1]), None), 0.5, length=3)[0] ** 2

    w = jnp.array([0.7, 0.3])
    expected = np.linalg.eigvalsh(dense_hessian(lambda w: loss(w, jnp.sin), w))[-1]
    assert jitted(dynamics.sharpness, loss, w) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("preconditioned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_eigenpairs_of_a_network(preconditioned):
    flat, unravel = ravel_pytree(PARAMS)
    scale = np.random.default_rng(0).uniform(0.1, 9, flat.size) ** preconditioned
    matrix = scale[:, None] * dense_hessian(network_loss, PARAMS)
    factors = unravel(np.float32(scale)) if preconditioned else None
    values, vectors = jitted(dynamics.eigenpairs, network_loss, PARAMS, factors, count=3)
    np.testing.assert_allclose(values, np.sort(np.linalg.eigvals(matrix).real)[:-4:-1], rtol=1e-4)
    rows = np.asarray(jax.vmap(lambda tree: ravel_pytree(tree)[0])(vectors))
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(rows @ matrix.T, values[:, None] * rows, atol=1e-4 * values[0])


def test_eigenpairs_that_repeat_crowd_together_or_vanish():
    find = jax.jit(lambda d: dynamics.eigenpairs(lambda w: d @ w**2 / 2, jnp.ones(300), count=4))
    for diagonal in (
        np.r_[5, 5, 5, np.linspace(-9, 4, 297)],
        np.linspace(1, 2, 300),
        np.r_[3, np.zeros(299)],
        np.zeros(300),
    ):
        values, vectors = find(diagonal)
        np.testing.assert_allclose(values, np.sort(diagonal)[:-5:-1], atol=1e-4)
        np.testing.assert_allclose(np.inner(vectors, vectors), np.eye(4), atol=1e-4)
    assert np.isnan(find(np.full(300, np.nan))[0]).all()


@pytest.mark.parametrize("size", [1, 30, 60])
def test_all_the_eigenpairs(size):
    matrix = np.random.default_rng(size).normal(size=(size, size))
    values, _ = jitted(dynamics.eigenpairs, lambda w: w @ matrix @ w, jnp.ones(size), count=size)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrix + matrix.T)[::-1], atol=2e-4)


def test_a_complex_weight_has_two_directions():
    def loss(z):
        return z.real**2 + 3 * z.imag**2

    values, vectors = jitted(dynamics.eigenpairs, loss, 1 + 1j, count=2)
    np.testing.assert_allclose(values, [6, 2], rtol=1e-5)
    np.testing.assert_allclose(abs(vectors.imag), [1, 0], atol=1e-5)


@pytest.mark.slow
def test_a_scaled_loss_has_scaled_curvature():
    diagonal = np.linspace(-1, 2, 30, dtype=np.float32) ** 3

    @jax.jit
    def measure(scale):
        def loss(w):
            return scale * jnp.sum(diagonal * w**2) / 2

        w = jnp.ones(30)
        return jnp.r_[dynamics.sharpness(loss, w), dynamics.eigenpairs(loss, w, count=2)[0]]

    for scale in (1e-25, 1, 1e20):
        np.testing.assert_allclose(measure(scale), scale * diagonal[[-1, -1, -2]], rtol=1e-4)


@pytest.mark.parametrize(
    "measure",
    [
        dynamics.sharpness,
        lambda loss, w: dynamics.eigenpairs(loss, w, count=1),
        lambda loss, w: dynamics.stability(loss, w, optax.sgd(0.1), optax.sgd(0.1).init(w)),
    ],
)
def test_products_are_in_float32_unless_the_user_chose(measure):
    def precisions():
        # Only the loss has a product of 7 rows.
        program = jax.make_jaxpr(lambda w: measure(lambda w: jnp.sum((rows @ w) ** 2), w))
        return {
            str(equation.params["precision"])
            for equation in _jaxpr.equations(program(jnp.ones(3)))
            if equation.primitive.name == "dot_general"
            and any(7 in atom.aval.shape for atom in equation.invars)
        }

    rows = jnp.ones((7, 3))
    assert precisions() == {str((jax.lax.Precision.HIGHEST,) * 2)}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions() == {str((jax.lax.Precision.HIGH,) * 2)}


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="count must be a whole number from 1 to 2"):
        dynamics.eigenpairs(jnp.sum, jnp.ones(2), count=3)
    with pytest.raises(ValueError, match="preconditioner must be a tree like params"):
        dynamics.sharpness(jnp.sum, jnp.ones(2), jnp.ones(3))
    with pytest.raises(TypeError, match=r"params\['key'\].*no gradient"):
        dynamics.sharpness(jnp.sum, {"key": jax.random.key(0)})
