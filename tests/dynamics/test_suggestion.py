"""The suggested learning rate."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import optax_ada
from optax_ada import dynamics, sweeps
from tests import digits
from tests.sweeps.support import quiet_sweep

QUADRATIC = sweeps.training(lambda w: w[0] ** 2 + 9 * w[1] ** 2, np.ones(2), optax.sgd)


def suggest(rates):
    return dynamics.suggest_learning_rate(
        quiet_sweep(QUADRATIC, {"learning_rate": rates}, steps=99)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "low", "high"), [(optax_ada.amsgrad, 1e-4, 0.3), (optax_ada.adadelta, 0.1, 300)]
)
def test_a_new_seed_trains_to_near_the_best_of_a_dense_sweep(optimizer, low, high):
    train, held_out = digits.split()
    system = sweeps.training(
        digits.network_loss,
        digits.init_network,
        optimizer,
        data=train,
        batch_size=64,
        observe={"held_out": lambda params: digits.network_loss(params, held_out)},
    )

    def run(rates, seeds):
        grid = {"learning_rate": rates, "seed": seeds}
        return quiet_sweep(system, grid, steps=501, transient=460, every=10)

    rate = dynamics.suggest_learning_rate(
        run(np.geomspace(low, high, 24), [0, 1, 2]), "held_out"
    ).rate
    losses = run([rate, *np.geomspace(low, high, 60)], [11, 12, 13])["held_out"].mean(
        ["seed", "step"]
    )
    assert losses[0] <= 1.1 * losses.min()


def test_stays_clear_of_the_edge_in_any_order():
    rates = np.geomspace(1e-3, 1, 200)
    found = suggest(rates)
    assert found.unstable_from == pytest.approx(1 / 9, rel=0.04)
    assert 0.45 < found.rate / found.unstable_from <= 0.5
    assert not found.at_grid_end
    assert suggest(np.random.default_rng(0).permutation(rates)) == found


@pytest.mark.parametrize(("rates", "end"), [([1e-4, 1e-3], "high"), ([0.11, 0.2, 0.5], "low")])
def test_says_when_the_grid_ends_too_soon(rates, end):
    with pytest.warns(UserWarning, match=f"{end} end of the grid"):
        found = suggest(rates)
    assert found.at_grid_end
    assert f"{end} end of the grid" in str(found)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="Every rate diverged"):
        suggest([10.0, 20.0])
    runs = quiet_sweep(QUADRATIC, {"learning_rate": [0.01, 0.1], "momentum": [0, 0.5]}, steps=5)
    with pytest.raises(ValueError, match=r"runs\.sel"):
        dynamics.suggest_learning_rate(runs)
    with pytest.raises(ValueError, match="metric must be one of"):
        dynamics.suggest_learning_rate(runs, "accuracy")


def test_an_accuracy_is_never_minimized_by_mistake():
    runs = quiet_sweep(QUADRATIC, {"learning_rate": np.geomspace(1e-3, 0.115, 50)}, steps=99)
    runs["hits"] = 1 / (1 + runs["loss"])
    with pytest.raises(ValueError, match="maximize=True"):
        dynamics.suggest_learning_rate(runs, "hits")
    found = dynamics.suggest_learning_rate(runs, "hits", maximize=True)
    assert found.score > 0.99
    with pytest.raises(ValueError, match="step 0, too early"):
        dynamics.suggest_learning_rate(runs.isel(step=[0]), "loss")


RATES = {"learning_rate": np.geomspace(1e-3, 3, 30)}
X = np.random.default_rng(0).normal(size=(64, 3))
Y = X @ [1.0, -2.0, 0.5]
NOISY_Y = Y + np.random.default_rng(1).normal(size=64)


def squared_error(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def fitting(w, x=X, y=Y, **options):
    return sweeps.training(squared_error, w, optax.sgd, data=(x, y), **options)


@pytest.mark.parametrize("transient", [0, 50])
def test_a_score_is_asked_about_whatever_its_name(transient):
    runs = quiet_sweep(fitting(np.zeros(3), y=NOISY_Y), RATES, steps=99, transient=transient)
    best = dynamics.suggest_learning_rate(runs).best_rate
    loss = runs["loss"].astype(float)
    for name, score in {"top1": 100 / (1 + loss), "f1": 1 / (1 + loss), "reward": -loss}.items():
        with pytest.raises(ValueError, match=f"higher '{name}'.*maximize=True"):
            dynamics.suggest_learning_rate(runs.assign({name: score}), name)
        found = dynamics.suggest_learning_rate(runs.assign({name: score}), name, maximize=True)
        assert found.best_rate == pytest.approx(best, rel=0.6)
    found = dynamics.suggest_learning_rate(runs.assign(val_loss=2 * loss), "val_loss")
    assert found.best_rate == best


def dead_network():
    def loss(w):
        return jnp.mean((jax.nn.relu(X @ w[0]) @ w[1] - Y) ** 2)

    return sweeps.training(loss, [np.zeros((3, 4)), np.zeros(4)], optax.sgd)


LEAST_SQUARES = np.linalg.lstsq(X, NOISY_Y)[0]
BEYOND_HELP = {
    "dead": dead_network,
    "exact": lambda: fitting(np.array([1.0, -2.0, 0.5])),
    "fitted": lambda: fitting(LEAST_SQUARES, y=NOISY_Y),
    "fitted, in batches": lambda: fitting(LEAST_SQUARES, y=NOISY_Y, batch_size=4),
}


@pytest.mark.parametrize("system", BEYOND_HELP.values(), ids=BEYOND_HELP)
def test_says_when_no_rate_helped(system):
    runs = quiet_sweep(system(), RATES, steps=200)
    for recorded in (runs, runs.isel(step=slice(100, None))):
        with pytest.raises(ValueError, match="No rate helped"):
            dynamics.suggest_learning_rate(recorded)


def test_noisy_batches_do_not_hide_a_gain():
    runs = quiet_sweep(fitting(np.zeros(3), y=NOISY_Y, batch_size=1), RATES, steps=600)
    assert 1e-3 < dynamics.suggest_learning_rate(runs).rate < 0.1


@pytest.mark.parametrize(
    ("options", "transient", "cause"),
    [
        ({}, 0, "loss was not finite before any update"),
        ({}, 20, "loss was not finite before any update"),
        ({"batch_size": 2}, 0, "same step.*NaN in that step's batch"),
    ],
)
def test_a_nan_in_the_data_is_not_blamed_on_the_rate(options, transient, cause):
    system = fitting(np.zeros(3), y=np.where(np.arange(64) == 7, np.nan, Y), **options)
    runs = quiet_sweep(system, {"learning_rate": [1e-3, 0.1]}, steps=40, transient=transient)
    with pytest.raises(ValueError, match=cause):
        dynamics.suggest_learning_rate(runs)


def test_tables_and_strings():
    runs = quiet_sweep(QUADRATIC, RATES, steps=99)
    expected = dynamics.suggest_learning_rate(runs)
    table = runs.swap_dims(learning_rate="trial").assign_coords(kind=("trial", ["a"] * 30))
    assert dynamics.suggest_learning_rate(table) == expected
    assert dynamics.suggest_learning_rate(runs.expand_dims(kind=["a"])) == expected
    with pytest.raises(ValueError, match=r"differ in \['kind'\].*sweeps\.tune"):
        dynamics.suggest_learning_rate(table.assign_coords(kind=("trial", ["a", "b"] * 15)))
    with pytest.raises(ValueError, match="axis must name the rates"):
        dynamics.suggest_learning_rate(table, axis="kind")


def recorded(**finals):
    """Runs at 8 rates, each 3 times the last. A curve starts at 1 and stays at its final value."""
    arrays = {}
    for name, final in finals.items():
        curves = np.repeat(np.reshape(final, (8, -1, 1)), 20, 2).astype(float)
        curves[..., 0] = 1
        arrays[name] = ("learning_rate", "seed", "step"), curves
    arrays["diverged_at"] = ("learning_rate", "seed"), np.full(curves.shape[:2], -1)
    return xr.Dataset(arrays, {"learning_rate": 3.0 ** np.arange(8), "step": np.arange(20)})


def test_one_bad_seed_makes_a_rate_fail():
    good = [0.9, 0.6, 0.3, 0.1, 0.2, 0.2, 0.2, 0.9]
    unlucky = [0.9, 0.6, 0.3, 0.1, 0.7, 0.7, 0.7, 0.9]
    found = dynamics.suggest_learning_rate(recorded(loss=np.c_[good, unlucky, good]))
    assert (found.rate, found.unstable_from) == (27, 81)
    assert repr(found) == str(found) and str(found).startswith("Suggested learning rate: 27. ")


def test_a_rate_that_overfits_does_not_fail():
    loss = [0.9, 0.6, 0.3, 0.1, 0.01, 0.001, 0.001, 2]
    held_out = [0.9, 0.6, 0.4, 0.5, 0.9, 1.5, 2, 3]
    found = dynamics.suggest_learning_rate(recorded(loss=loss, held_out=held_out))
    assert (found.rate, found.unstable_from) == (9, 3**7)


def test_a_fitted_model_that_hardly_moves_does_not_fail():
    values = 1 + 0.002 * np.array([-0.1, -0.3, -1, -0.2, 0.5, 1, 1, 1])
    found = dynamics.suggest_learning_rate(recorded(loss=values, held_out=values + 1e-6 * np.pi))
    assert found.unstable_from is None and "no higher rate fails" in found.reason
