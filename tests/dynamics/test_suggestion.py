"""The suggested learning rate."""

import numpy as np
import optax
import pytest

import optax_ada
from optax_ada import dynamics, sweeps
from tests import digits
from tests.sweeps.support import quiet_sweep

QUADRATIC = sweeps.training(lambda w: w[0] ** 2 + 9 * w[1] ** 2, np.ones(2), optax.sgd)


def suggest(rates):
    return dynamics.suggest_learning_rate(
        quiet_sweep(QUADRATIC, {"learning_rate": rates}, steps=99)
    )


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
        dynamics.suggest_learning_rate(runs.isel(step=[0]))
