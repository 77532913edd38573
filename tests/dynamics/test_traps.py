"""What misleads a classifier of regimes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from optax_ada import dynamics, study, sweeps
from tests import digits
from tests.dynamics.support import compensated_amsgrad, diagnose, verdicts
from tests.sweeps.support import logistic


@pytest.fixture(autouse=True, params=[False, True], ids=["float32", "float64"])
def _precision(request):
    with jax.enable_x64(request.param):
        yield


def test_a_neutral_direction_holds_the_exponent_at_zero():
    system = sweeps.iterated_map(lambda x, r: [r * x[0] * (1 - x[0]), x[1]], [0.3, 1])
    report = diagnose(system, {"r": [2.5, 3.2, 3.9]})
    assert verdicts(report) == [("settled", 1), ("periodic", 2), ("chaotic", 0)]
    np.testing.assert_allclose(report["lyapunov"][:2], 0, atol=1e-5)


@pytest.mark.parametrize("warm_start", [False, True])
def test_chaos_is_seen_after_a_long_stable_stretch(warm_start):
    def step(x, t, r):
        return x.at[0].set(jnp.where(t < 5000, 2.5, r) * x[0] * (1 - x[0])), {}

    system = sweeps.System(lambda r: jnp.array([0.3, 1]), step)
    report = diagnose(system, {"r": [2.5, 3.9]}, steps=6000, transient=5500, warm_start=warm_start)
    assert verdicts(report) == [("settled", 1), ("chaotic", 0)]
    assert report["lyapunov"][1] == pytest.approx(0.495, abs=0.05)


def test_a_chaotic_transient_is_not_chaos():
    def step(x, t, until):
        return jnp.where(t < until, 3.9, 2.5) * x * (1 - x), {}

    report = diagnose(sweeps.System(lambda until: 0.3, step), {"until": [1300, 1700]})
    assert (report["lyapunov"][1] > 0.1).all()
    assert verdicts(report) == [("settled", 1), ("undetermined", 0)]


def test_converging_is_not_chaos_and_a_dead_network_fits_badly():
    report = diagnose(
        study.training(optax_ada.amsgrad), {"learning_rate": np.geomspace(1e-6, 1, 16)}, 600, 100
    )
    assert set(report["regime"].values) == {"drifting", "settled"}
    assert report["lyapunov"].max() > 1e-4
    assert report["fit"].sel(learning_rate=1e-2, method="nearest") > 0.99
    assert (report["regime"][-1], report["fit"][-1] < 0.4) == ("settled", True)


def test_exponential_growth_is_diverging():
    report = diagnose(sweeps.iterated_map(lambda x, k: k * x, 1e-9), {"k": [1.01, -1.01]})
    assert verdicts(report) == [("diverging", 0)] * 2


def test_growth_that_is_slower_or_only_leaves_a_point_is_not_diverging():
    ramp = sweeps.System(lambda power: 0.0, lambda x, t, power: (x + (t / 1e3) ** power, {}))
    assert set(verdicts(diagnose(ramp, {"power": [0, 1, 2, 3]}, 1000, 0))) == {("drifting", 0)}
    away = sweeps.iterated_map(lambda x, k: [x[0], k * x[1]], [1, 1e-6])
    assert verdicts(diagnose(away, {"k": [1.01]}, 1000, 0)) == [("drifting", 0)]


def test_a_run_that_left_a_plateau_and_slows_again_is_not_diverging():
    growth = sweeps.iterated_map(lambda x, k: x + k * x**2 * (1 - x), 0.01)
    assert verdicts(diagnose(growth, {"k": [0.115]}, 1000, 0)) == [("drifting", 0)]


def test_chaos_that_starts_near_zero_is_not_diverging():
    def lorenz(v, rho):
        x, y, z = v
        return v + 0.01 * jnp.stack([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])

    system = sweeps.iterated_map(lorenz, [1e-5, 0, 0])
    assert "diverging" not in diagnose(system, {"rho": np.linspace(26, 32, 32)})["regime"]
    report = diagnose(logistic(1e-9), {"r": np.linspace(3.6, 3.99, 64)}, 400, 144)
    assert "diverging" not in report["regime"]


def test_chaos_must_part_runs_by_six_e_folds():
    tent = sweeps.iterated_map(lambda x, k: k * jnp.minimum(x, 1 - x), 0.3)
    # Over these 64 steps, the slopes part runs by 64 * log(k): 5.5 and 6.7 e-folds.
    assert diagnose(tent, {"k": [1.09, 1.11]}, 164, 100)["regime"].isin(
        "chaotic"
    ).values.tolist() == [False, True]


def test_bursts_that_do_not_clear_their_error_are_not_chaos():
    system = sweeps.training(
        lambda w: w * w / 2, lambda key, start: start, lambda: optax.adam(0.39, eps=0.01)
    )
    report = diagnose(system, {"start": np.linspace(0.1, 3, 24)}, 20_000, 10_000)
    assert (report["lyapunov"] > 6 / 10_000).any()
    assert "chaotic" not in report["regime"]


def test_regular_bursts_are_not_chaos_though_each_stretch_of_the_window_holds_one():
    system = sweeps.training(
        lambda w: w * w / 2, lambda key, start: start, lambda: optax.adam(0.39, eps=0.01)
    )
    with jax.enable_x64():
        report = diagnose(system, {"start": np.linspace(0.1, 3, 96)}, 40_000, 20_000)
    assert (report["lyapunov"] > np.maximum(6 / 20_000, 2 * report["lyapunov_error"])).any()
    assert "chaotic" not in report["regime"]


def test_a_cycle_that_the_loss_cannot_see():
    system = sweeps.training(lambda w: jnp.sqrt(1 + w * w), 0.5, optax.sgd)
    runs = sweeps.sweep(system, {"learning_rate": [3.0]}, steps=300, transient=200, progress=False)
    assert dynamics.period(runs["loss"]) == 1
    assert verdicts(diagnose(system, {"learning_rate": [3.0]})) == [("periodic", 2)]


def test_the_tolerance_follows_the_type():
    system = sweeps.System(lambda a: 1.0, lambda x, t, a: (0.5 + x / 2 + a * (t % 2), {}))
    small = ("periodic", 2) if jax.enable_x64.value else ("settled", 1)
    assert verdicts(diagnose(system, {"a": [4e-7, 1e-3]})) == [small, ("periodic", 2)]


def test_an_orbit_held_on_a_repelling_point_is_not_called_settled():
    assert verdicts(diagnose(logistic(0.0), {"r": [3.0]})) == [("undetermined", 0)]


def test_minibatch_noise_is_not_chaos():
    """The digits' blank pixels also give Adam NaN derivatives, and its state has a counter."""
    system = sweeps.training(
        digits.network_loss, digits.init_network, optax.adam, data=digits.split()[0], batch_size=32
    )
    report = diagnose(system, {"learning_rate": [1e-4, 1e-3, 1e-2, 3e-2]}, 600, 300)
    assert report["regime"][0] == "drifting"
    assert report["regime"].isin(["drifting", "noisy"])[report["lyapunov"] < 6 / 300].all()
    assert (report["lyapunov"][:2] < 6 / 300).all()


def test_slow_training_in_bfloat16_has_not_settled():
    weights = jnp.linspace(1, 3, 50, dtype=jnp.bfloat16)
    system = sweeps.training(lambda w: jnp.sum(w.astype(float) ** 2), weights, compensated_amsgrad)
    assert verdicts(diagnose(system, {"learning_rate": [3e-5]})) == [("undetermined", 0)]


def test_a_custom_vjp_does_not_stop_the_tangent():
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (same(x), None), lambda _, cotangent: (cotangent,))
    system = sweeps.training(lambda w: same(w) ** 2 / 2, 1.0, optax.sgd)
    report = diagnose(system, {"learning_rate": [0.01]})
    assert report["lyapunov"].item() == pytest.approx(np.log(0.99), rel=1e-3)
    assert dynamics.sharpness(lambda w: same(w) ** 2, 1.0) == pytest.approx(2)
