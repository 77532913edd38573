"""Exponents against closed forms, and against the same step written in another way."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from optax_ada import dynamics, study, sweeps
from tests.dynamics.support import compensated_amsgrad, diagnose

SPAN = {"steps": 6000, "transient": 1000, "progress": False}


def test_training_through_stop_gradient_is_the_map_that_it_computes():
    def loss(w):
        return 0.5 * (w - jax.lax.stop_gradient(3.9 * w * (1 - w))) ** 2

    report = dynamics.diagnose(
        sweeps.training(loss, 0.3, optax.sgd), {"learning_rate": [0.99]}, **SPAN
    )
    x, logs = 0.3, []
    for _ in range(50_000):
        logs.append(np.log(abs(0.01 + 0.99 * 3.9 * (1 - 2 * x))))
        x = 0.01 * x + 0.99 * 3.9 * x * (1 - x)
    assert report["regime"] == "chaotic"
    assert report["lyapunov"].item() == pytest.approx(np.mean(logs), abs=0.02)


def test_a_custom_vjp_inside_a_scan():
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (same(x), None), lambda _, cotangent: (cotangent,))

    def loss(w):
        return jax.lax.scan(lambda x, _: (same(x) / 2, None), w, length=2)[0] ** 2

    found = dynamics.lyapunov(
        sweeps.training(loss, 1.0, optax.sgd), {"learning_rate": [0.01]}, **SPAN
    )
    assert found["lyapunov"].item() == pytest.approx(np.log(1 - 0.01 / 8), rel=1e-3)


def test_a_weight_with_no_gradient_does_not_spoil_lamb():
    def exponent(eps_root):
        system = sweeps.training(
            lambda w: jnp.sum(jnp.sin(3 * w[:2]) + w[:2] ** 2),
            np.array([1.0, -0.7, 0.5]),
            functools.partial(optax.lamb, eps_root=eps_root),
        )
        return dynamics.lyapunov(system, {"learning_rate": [0.3]}, **SPAN).squeeze()

    plain, guarded = exponent(0.0), exponent(1e-30)
    assert guarded["lyapunov"] > 0.02
    assert abs(plain["lyapunov"] - guarded["lyapunov"]) < 5 * guarded["lyapunov_error"]


def test_a_derivative_that_is_not_finite_gives_nan_and_the_reason():
    def step(x, r):
        return r * x * (1 - x) + 0 * jnp.minimum(jnp.exp(x + 1000), 1)

    system = sweeps.iterated_map(step, 0.3)
    with pytest.warns(RuntimeWarning, match="derivative of the step is not finite"):
        assert dynamics.lyapunov(system, {"r": [3.9]}, **SPAN)["lyapunov"].isnull()
    report = diagnose(system, {"r": [2.5, 3.9]})
    assert report["regime"].values.tolist() == ["settled", "undetermined"]
    assert "derivative is not finite" in report["reason"].values[1]


def test_henons_spectrum():
    henon = sweeps.iterated_map(lambda x, a: [1 - a * x[0] ** 2 + x[1], 0.3 * x[0]], [0, 0])
    found = dynamics.lyapunov_spectrum(henon, {"a": [1.4, 0.2, 3.0]}, **SPAN | {"steps": 100_000})
    np.testing.assert_allclose(found["exponents"][0], [0.419, -1.623], atol=0.005)
    np.testing.assert_allclose(found["exponents"][:2].sum("index"), np.log(0.3), rtol=1e-4)
    np.testing.assert_allclose(found["kaplan_yorke"], [1.26, 0, np.nan], atol=0.005)


@pytest.mark.parametrize(("size", "count"), [(3, None), (9, None), (9, 2), (130, 2)])
def test_a_linear_maps_spectrum_is_that_of_its_matrix(size, count):
    factors = np.maximum(1.1 - 0.1 * np.arange(size), 0.1) * (-1) ** np.arange(size)
    basis = np.random.default_rng(size).standard_normal((size, size)) + size**0.5 * np.eye(size)
    matrix = np.float32(basis * factors @ np.linalg.inv(basis))
    system = sweeps.iterated_map(lambda x, k: k * matrix @ x, np.zeros(size))
    found = dynamics.lyapunov_spectrum(system, {"k": [1.0]}, count=count, **SPAN).squeeze()
    np.testing.assert_allclose(found["exponents"], np.log(abs(factors))[:count], atol=1e-3)
    assert found["kaplan_yorke"].isnull() == (count == 2)


def test_a_direction_that_the_step_erases_leaves_the_others_alone():
    system = sweeps.iterated_map(lambda x, k: [0 * x[0], k * x[1] + x[0], x[2]], [1.0, 1.0, 1.0])
    found = dynamics.lyapunov_spectrum(system, {"k": [0.5]}, **SPAN).squeeze()
    np.testing.assert_allclose(found["exponents"][:2], [0, np.log(0.5)], atol=1e-5)
    assert found["exponents"][2] < -16
    assert found["kaplan_yorke"] == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_amsgrads_spectrum_shows_what_its_second_moment_hides(x64):
    system, span = study.neuron("amsgrad"), {"steps": 12_000, "transient": 8000, "progress": False}
    grid = {"learning_rate": [0.2, *np.linspace(3.2, 3.4, 7)]}
    with jax.enable_x64(x64):
        exponents = dynamics.lyapunov_spectrum(system, grid, **span)["exponents"].values
        top = dynamics.lyapunov(system, grid, **span)["lyapunov"].values
        end = sweeps.final_state(system, {"learning_rate": 0.2}, steps=12_000)
        curvature = jax.hessian(lambda w: (jax.nn.sigmoid(w) - 1) ** 2 + 0.005 * w**2)(end.params)
        multiplier = float(1 - 0.2 * curvature / optax.tree.get(end.opt_state, "nu_max") ** 0.5)
    for exact in (0, np.log(0.999), np.log(abs(multiplier))):
        assert abs(exponents[0] - exact).min() < 2e-4 + 0.01 * abs(exact)
    assert np.median(exponents[1:, 0]) == pytest.approx(np.median(top[1:]), abs=0.02)


def test_a_count_is_checked():
    large = sweeps.iterated_map(lambda x, k: k * x, np.ones(200))
    with pytest.raises(ValueError, match="such as count=4"):
        dynamics.lyapunov_spectrum(large, {"k": [0.5]}, **SPAN)
    with pytest.raises(ValueError, match="count must be a whole number from 1 to 200"):
        dynamics.lyapunov_spectrum(large, {"k": [0.5]}, count=201, **SPAN)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_weights_with_batches(dtype):
    data = np.random.default_rng(0).standard_normal((32, 3)).astype(np.float32)
    system = sweeps.training(
        lambda w, x: jnp.mean((w - x) ** 2), jnp.full(3, 2, dtype), compensated_amsgrad,
        data=data, batch_size=4,
    )  # fmt: skip
    report = diagnose(system, {"learning_rate": [0.1]}).squeeze()
    assert report["regime"] == "noisy"
    assert report["lyapunov"] < 0.01
    assert report["fit"] == pytest.approx(
        1 - data.var(0).mean() / ((2 - data) ** 2).mean(), abs=0.02
    )


def test_packed_moments_which_take_no_tangent_are_refused():
    optimizer = functools.partial(optax_ada.amsgrad, state_dtype="packed")
    with pytest.raises(TypeError, match=r"(?i)packed"):
        diagnose(sweeps.training(lambda w: w**2, 1.0, optimizer), {"learning_rate": [0.1]})
