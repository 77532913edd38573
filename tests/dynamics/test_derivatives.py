"""The tangent is that of the step as it is computed, whatever the step tells JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.ode import odeint

import optax_ada
from optax_ada.dynamics._exponents.tangents import (
    linearized,
    orthogonalized,
    orthonormalized,
    tangent_step,
    unflattened,
)
from optax_ada.dynamics._vectors import flattened


def slope(function, x):
    step = jax.jit(lambda x, dx: tangent_step(lambda x: (function(x), None), x, [dx])[2][0])
    return float(step(jnp.asarray(x, float), jnp.ones(())))


def lying_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), 7 * tangents[0]))
    return wrapped


def lying_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (wrapped(x), None), lambda _, cotangent: (7 * cotangent,))
    return wrapped


LIES = {
    "stop_gradient": lambda: lambda x: lax.stop_gradient(jnp.sin(x)),
    "custom_jvp": lambda: lying_jvp(lambda x: jnp.sin(x)),
    "custom_jvp of a JAX function": lambda: lying_jvp(jnp.sin),
    "custom_vjp": lambda: lying_vjp(lambda x: jnp.sin(x)),
    "one inside another": lambda: lying_vjp(lying_jvp(lambda x: lax.stop_gradient(jnp.sin(x)))),
}
NESTS = {
    "bare": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda x, _: (f(x), None), x, length=1)[0],
    "cond": lambda f: lambda x: lax.cond(x > 0, f, jnp.cos, x),
    "while": lambda f: lambda x: lax.while_loop(lambda x: x >= 1, f, x),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_declared_derivative_is_ignored_at_any_depth(lie):
    def in_each_nest(x):
        return sum(nest(LIES[lie]())(x) for nest in NESTS.values())

    assert slope(in_each_nest, 1.0) == pytest.approx(len(NESTS) * np.cos(1), rel=1e-6)


@pytest.mark.parametrize("flag", ["jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3"])
def test_under_the_next_form_of_custom_derivatives(flag):
    if flag not in jax.config.values:
        pytest.skip(f"This JAX has no {flag}.")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        function = jax.checkpoint(LIES["one inside another"]())
        found = slope(lambda x: NESTS["scan"](function)(x + 1) + jax.nn.softplus(x), 0.0)
    finally:
        jax.config.update(flag, before)
    assert found == pytest.approx(np.cos(1) + 0.5, rel=1e-6)


@pytest.mark.parametrize(
    ("function", "x", "exact"),
    [
        (jax.nn.softplus, 0.0, 0.5),
        (jax.grad(jax.nn.softplus), 0.0, 0.25),
        (jax.nn.relu, 0.0, 0.0),
        (lambda x: jnp.linalg.solve(x * jnp.eye(2), jnp.ones(2))[0], 2.0, -0.25),
        (lambda x: jax.nn.log_softmax(jnp.stack([x, 0.0]))[0], 0.0, 0.5),
        (lambda k: odeint(lambda y, t, k: -k * y, 1.0, jnp.arange(2.0), k)[1], 1.0, -1 / np.e),
        (lambda x: x + jnp.sqrt(0 * x) + (0 * x) ** 0.5 + jnp.cbrt(0 * x), 1.0, 1.0),
        (lambda x: 2.0**x + x**1.5, 1.0, 2 * np.log(2) + 1.5),
    ],
)
def test_true_derivatives_are_kept(function, x, exact):
    assert slope(function, x) == pytest.approx(exact, abs=1e-4)


def test_a_rule_around_a_callback_is_kept():
    outside = lying_jvp(lambda x: jax.pure_callback(lambda x: 7 * x, x, x))
    assert slope(outside, 1.0) == 7


def test_rounding_to_16_bits_does_not_stop_the_tangent():
    def response(state_dtype):
        tx = optax_ada.amsgrad(1.0, eps=1.0, state_dtype=state_dtype)
        return slope(lambda g: optax.tree.get(tx.update(g, tx.init(g))[1], "mu").astype(float), 1)

    assert response(jnp.bfloat16) == pytest.approx(response(jnp.float32), rel=0.01)


def test_several_tangents_give_the_jacobian():
    def step(state):
        x, count, z = state
        return (x[::-1] * z.real, count + 1, z * z), None

    state = jnp.array([1.0, 2.0]), jnp.int32(0), jnp.complex64(3 + 1j)
    new, _, push = linearized(step, state)
    rows = np.array([flattened(push(unflattened(row, state[::2])), float) for row in jnp.eye(4)])
    assert new[1] == 1
    assert rows.T.tolist() == [[0, 3, 2, 0], [3, 0, 1, 0], [0, 0, 6, -2], [0, 0, 2, 6]]


@pytest.mark.parametrize("size", [12, 200])
def test_gram_schmidt_agrees_with_qr(size):
    rows = np.random.default_rng(0).standard_normal((4, size)).astype(np.float32)
    q, r = np.linalg.qr(rows.T.astype(float))
    # The engine asks for full products, which are not a GPU's default.
    with jax.default_matmul_precision("highest"):
        units, lengths = jax.jit(orthonormalized)(rows)
    np.testing.assert_allclose(lengths, abs(r.diagonal()), rtol=1e-4)
    np.testing.assert_allclose(units, (q * np.sign(r.diagonal())).T, atol=1e-4)
    # A multiple of the first has nothing new, and must not disturb those after it.
    split = [np.split(row, [5]) for row in np.insert(rows, 1, 0.3 * rows[0], 0)]
    parts, lengths = jax.jit(orthogonalized)(split)
    np.testing.assert_allclose(lengths, np.insert(abs(r.diagonal()), 1, 0), rtol=1e-4)
    np.testing.assert_allclose(np.concatenate(parts[-1]), q[:, -1] * r[-1, -1], atol=1e-4)
