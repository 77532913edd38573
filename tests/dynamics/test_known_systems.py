"""Systems whose regimes and exponents are known exactly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import optax_ada
from optax_ada import dynamics, study, sweeps
from tests.dynamics import support
from tests.sweeps.support import counted_compiles, logistic

both_precisions = pytest.mark.parametrize("x64", [False, True], ids=["float32", "float64"])
LOGISTIC = logistic()
LONG = {"steps": 22_000, "transient": 20_000, "progress": False}
diagnose = functools.partial(support.diagnose, steps=4000, transient=2000)


@both_precisions
@pytest.mark.parametrize(
    ("system", "axis", "values"),
    [
        (LOGISTIC, "r", [2.8, 3.2, 3.5, 3.56, 3.835, 3.7, 4.1]),
        (study.error_map(), "learning_rate", [-0.1, 0.3, 0.55, 0.635, 1.01, 0.8, 1.3]),
    ],
)
def test_doublings_windows_and_chaos(system, axis, values, x64):
    with jax.enable_x64(x64):
        report = diagnose(system, {axis: values})
    assert report["period"].values.tolist() == [1, 2, 4, 8, 3, 0, 0]
    assert report["regime"].values.tolist() == ["settled", *["periodic"] * 4, "chaotic", "diverged"]
    assert np.isnan(report["lyapunov"][-1])


def test_exponents_within_one_percent():
    span = {"steps": 20_000, "transient": 1000, "progress": False}
    henon = sweeps.iterated_map(lambda x, a: [1 - a * x[0] ** 2 + x[1], 0.3 * x[0]], [0, 0])
    with jax.enable_x64():
        found = dynamics.lyapunov(LOGISTIC, {"r": [2.8, 3.2, 4.0]}, **span)
        paper = dynamics.lyapunov(study.error_map(), {"learning_rate": [0.1, 1.25]}, **span)
        plane = dynamics.lyapunov(henon, {"a": [1.4]}, **span).squeeze()
    np.testing.assert_allclose(found["lyapunov"], np.log([0.8, 0.4, 2]), rtol=0.01)
    np.testing.assert_allclose(paper["lyapunov"], np.log([0.6**0.5, 2]), rtol=0.01)
    assert abs(plane["lyapunov"] - 0.4192) < 3 * plane["lyapunov_error"] < 0.015


@both_precisions
def test_a_dense_grid_is_classified_as_its_exact_exponent_says(x64):
    rates = np.linspace(2.8, 4, 2000, endpoint=False)
    x, exact = np.full_like(rates, 0.3), 0
    for t in range(25_000):
        x = rates * x * (1 - x)
        exact += np.log(abs(rates * (1 - 2 * x))) * (t >= 5000)
    with jax.enable_x64(x64):
        regime = diagnose(LOGISTIC, {"r": rates})["regime"].values
    right = np.where(exact > 0, regime == "chaotic", np.isin(regime, ["settled", "periodic"]))
    assert right.mean() >= 0.99


def test_feigenbaums_constant_from_few_runs():
    with jax.enable_x64():
        found = dynamics.boundaries(LOGISTIC, {"r": [3.5, 3.5693]}, rtol=1e-6, **LONG)
    assert found["above"].tolist() == ["periodic 8", "periodic 16", "periodic 32"]
    exact = np.array([3.544090, 3.564407, 3.568759])
    assert ((found["lower"] < exact) & (exact < found["upper"])).all()
    gaps = np.diff(found["value"])
    assert gaps[0] / gaps[1] == pytest.approx(4.669, rel=0.01)
    assert found.attrs["runs"] * 20 < np.log(3.5693 / 3.5) / 1e-6


def quadratic(optimizer, top=4.0):
    return sweeps.training(lambda w: (top * w[0] ** 2 + w[1] ** 2) / 2, np.ones(2), optimizer)


def with_frozen_maximum(learning_rate):
    tx = optax_ada.amsgrad(learning_rate)
    return tx._replace(init=lambda w: optax.tree.set(tx.init(w), nu_max=jnp.full_like(w, 1e200)))


def test_gradient_descent_is_stable_below_two_over_l():
    grid = {"learning_rate": [0.1, 1.0]}
    found = dynamics.boundaries(quadratic(optax.sgd), grid, **LONG)
    assert (found["below"].item(), found["above"].item()) == ("settled", "diverged")
    assert found["value"].item() == pytest.approx(2 / 4, rel=2e-3)


def test_amsgrad_is_stable_below_38():
    with jax.enable_x64():
        found = dynamics.boundaries(
            quadratic(with_frozen_maximum),
            {"learning_rate": [1e100, 1e101]},
            steps=200,
            transient=100,
            rtol=1e-5,
            label=lambda report: report["lyapunov"] > 1e-4,
            progress=False,
        )
    assert found["value"].item() * 4 / 1e100 == pytest.approx(38, rel=1e-3)


def test_float32_rounding_is_not_a_doubling():
    report = diagnose(LOGISTIC, {"r": np.linspace(3.43, 3.448, 50)})
    assert set(report["period"].values) == {2}


def test_float32_rounding_is_not_motion():
    rates = np.linspace(2.5, 2.99, 50)
    # One run at a time is compiled with other fused operations than many are.
    for grid in (rates, [2.588283], [2.7]):
        assert set(diagnose(LOGISTIC, {"r": grid})["regime"].values) == {"settled"}


def test_a_run_that_still_swings_has_not_settled():
    assert diagnose(LOGISTIC, {"r": [2.999]}, steps=2000, transient=1000)["regime"] == "oscillating"


def test_boundaries_stop_where_float32_does():
    found = dynamics.boundaries(
        LOGISTIC, {"r": [2.0, 2.5]}, steps=64, transient=32, rtol=1e-12,
        label=lambda report: report["r"] > 2.2, progress=False,
    )  # fmt: skip
    assert 0 < (found["upper"] - found["lower"]).item() < 3 * np.spacing(np.float32(2.2))


@both_precisions
def test_adadelta_held_on_a_repelling_point_is_past_the_boundary(x64):
    span = {"steps": 9000, "transient": 8000, "progress": False}
    system = study.neuron("adadelta")
    with jax.enable_x64(x64):
        held = diagnose(system, {"learning_rate": [44.28]}, steps=9000, transient=8000)
        found = dynamics.boundaries(system, {"learning_rate": [40, 55]}, rtol=1e-4, **span)
    assert "only rounding" in held["reason"].item()
    assert (found["below"].item(), found["above"].item()) == ("settled", "periodic 2")
    assert found["value"].item() == pytest.approx(44.217, rel=1e-4)


@both_precisions
def test_a_slow_schedule_hides_no_cycle(x64):
    system = study.neuron(functools.partial(optax_ada.amsgrad, b1=lambda t: 0.9 / (t + 1)))
    with jax.enable_x64(x64):
        report = diagnose(system, {"learning_rate": [1.0]}, steps=9000, transient=8000)
    assert support.verdicts(report) == [("periodic", 2)]


@both_precisions
def test_a_rotation_is_quasiperiodic(x64):
    circle = sweeps.iterated_map(lambda z, turn: z * jnp.exp(2j * jnp.pi * turn), 1 + 0j)
    with jax.enable_x64(x64):
        report = diagnose(circle, {"turn": [(5**0.5 - 1) / 2, 2**0.5 - 1]})
    assert set(report["regime"].values) == {"quasiperiodic"}


@pytest.mark.parametrize(
    ("step", "start", "least"),
    [
        (lambda z, turn: z * jnp.exp(2j * jnp.pi * turn * jnp.array([1, 0.618])), [1j, 0.6], 0.9),
        (lambda x, turn: (x + turn) % 1, 0.1, 0),
    ],
    ids=["torus", "wrapped angle"],
)
def test_no_rotation_is_called_oscillating(step, start, least):
    turns = np.random.default_rng(0).uniform(0.01, 0.5, 60)
    regime = diagnose(sweeps.iterated_map(step, start), {"turn": turns})["regime"]
    assert not regime.isin(["oscillating", "noisy", "chaotic", "drifting"]).any()
    assert (regime == "quasiperiodic").mean() >= least


def test_a_report_survives_netcdf_and_needs_no_new_compile():
    diagnose(LOGISTIC, {"r": [2.0, 2.1, 2.2, 2.3]}, steps=700, transient=300)
    with counted_compiles() as compiles:
        report = diagnose(LOGISTIC, {"r": [2.5, 3.2, 3.9, 5.0]}, steps=700, transient=300)
    assert not compiles
    report.to_netcdf("report.nc")
    xr.testing.assert_identical(xr.load_dataset("report.nc"), report)


def test_blocks_sorts_and_merges():
    report = diagnose(LOGISTIC, {"r": [3.9, 2.5, 3.7, 2.6, 3.5, 3.2, 3.95, 2.7]})
    table = dynamics.blocks(report, min_runs=2)
    assert table[["start", "stop", "regime", "runs"]].values.tolist() == [
        [2.5, 2.7, "settled", 3],
        [3.2, 3.5, "mixed", 2],
        [3.7, 3.95, "chaotic", 3],
    ]
    assert dynamics.blocks(report)["period"].tolist() == [1, 2, 4, 0]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="exceed transient by at least 32"):
        diagnose(LOGISTIC, {"r": [3.0]}, steps=20, transient=10)
    with pytest.raises(ValueError, match="exactly one axis"):
        dynamics.boundaries(LOGISTIC, {"r": [3.0]}, **LONG)
    with pytest.raises(TypeError, match="no floating-point"):
        diagnose(sweeps.iterated_map(lambda x, k: x + k, 0), {"k": [1]})


def test_divergence_is_dated_as_in_a_plain_sweep():
    system = sweeps.System(lambda k: 1.0, lambda x, t, k: (k * x, {}))
    report = diagnose(system, {"k": [2.0**32, 2.0**4, 0.5]}, steps=200, transient=100)
    assert report["diverged_at"].values.tolist() == [4, 32, -1]
