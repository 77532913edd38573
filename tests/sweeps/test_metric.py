"""One rule says which observable ranks the runs, for `tune` and `suggest_learning_rate`."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_ada import _engine, dynamics, sweeps
from optax_ada.sweeps._metric import refuse_an_accuracy
from tests.sweeps.support import quiet_sweep

RATES = np.geomspace(1e-3, 0.9, 12)


def tuned(system, name, **options):
    space = {"learning_rate": 0.1} | {name: RATES}
    return sweeps.tune(system, space, steps=20, progress=False, **options).best[name]


def suggested(system, name, **options):
    runs = quiet_sweep(system, {"learning_rate": [0.1]} | {name: RATES}, steps=21)
    return dynamics.suggest_learning_rate(runs, axis=name, **options).best_rate


def observing(**observe):
    return sweeps.training(jnp.square, 1.0, optax.sgd, observe=observe)


def overfitting(w):
    return (w - 0.5) ** 2


@pytest.mark.parametrize("best", [tuned, suggested])
def test_the_metric_and_its_direction_are_declared(best):
    # Twenty steps at this rate take the weight from 1 to 0.5.
    rate = pytest.approx((1 - 0.5 ** (1 / 20)) / 2, rel=0.4)
    assert best(observing(held_out=overfitting, w=abs), "learning_rate") == rate
    system = observing(val_loss=overfitting, recall=lambda w: -overfitting(w))
    with pytest.raises(ValueError, match=r"Pass metric=.*'val_loss'"):
        best(system, "learning_rate")
    with pytest.raises(ValueError, match=r"higher 'recall' better.*maximize=True"):
        best(system, "learning_rate", metric="recall")
    with pytest.raises(TypeError, match="maximize must be"):
        best(system, "learning_rate", metric="recall", maximize="min")
    assert best(system, "learning_rate", metric="val_loss") == rate
    assert best(system, "learning_rate", metric="recall", maximize=True) == rate


@pytest.mark.parametrize("best", [tuned, suggested])
def test_the_loss_does_not_judge_a_name_that_is_part_of_it(best):
    system = sweeps.training(lambda w, smoothing: w**2 + smoothing, 1.0, optax.sgd)
    with pytest.raises(ValueError, match="training loss depends on smoothing"):
        best(system, "smoothing")


def test_tune_asks_before_any_run(monkeypatch):
    monkeypatch.delattr(_engine, "run")
    for options in {}, {"metric": "recall"}:
        with pytest.raises(ValueError, match="Pass m"):
            tuned(observing(recall=abs), "learning_rate", **options)


@pytest.mark.parametrize("best", [tuned, suggested])
def test_an_accuracy_named_held_out_is_asked_about(best):
    system = observing(held_out=lambda w: jnp.mean(abs(w) < np.linspace(0, 0.99, 37)))
    with pytest.raises(ValueError, match="looks like an accuracy"):
        best(system, "learning_rate")
    assert best(system, "learning_rate", maximize=True) > 0.1


@pytest.mark.parametrize("best", [tuned, suggested])
def test_a_perfect_score_of_infinity_wins(best):
    def step(x, t, learning_rate):
        error = jnp.where(t < 9, 9, abs(learning_rate - np.float32(RATES[5])))
        return x, {"psnr": -jnp.log(error)}

    system = sweeps.System(
        lambda **_: 0.0, lambda x, t, **_: (x + 1, {}), observe=lambda x, **p: step(x, x, **p)[1]
    )
    systems = [system, *[sweeps.System(lambda **_: 0.0, step)] * (best is tuned)]
    for each in systems:
        assert best(each, "learning_rate", metric="psnr", maximize=True) == RATES[5]


@functools.cache
def classifiers(seed, signal):
    """The training loss and held-out margins of logistic regression that soon overfits."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(440, 40))
    signed = x * np.sign(signal * x[:, :4].sum(1) + random.normal(size=440))[:, None]
    rates, weights, margins = np.geomspace(1e-3, 30, 24), np.zeros((24, 40)), []
    for _ in range(100):
        margins.append(weights @ signed.T)
        pull = np.exp(-np.logaddexp(0, margins[-1][:, :40]))
        weights = weights + rates[:, None] * (pull @ signed[:40]) / 40
    margins = np.stack(margins, 1)
    return np.logaddexp(0, -margins[..., :40]).mean(2), margins[..., 40:]


@pytest.mark.parametrize("signal", [0, 0.5, 3])
@pytest.mark.parametrize("seed", range(3))
def test_a_held_out_loss_is_never_taken_for_an_accuracy(seed, signal):
    loss, margins = classifiers(seed, signal)
    held_out = np.logaddexp(0, -margins).mean(2).astype(np.float32)
    for part in np.s_[:, :], np.s_[:8], np.s_[:2, :2], np.s_[:, 50:], np.s_[16:20, -1:]:
        refuse_an_accuracy(held_out[part], loss[part])
        refuse_an_accuracy(held_out[part], None)
    accuracy = (margins[:, [0, 10]] > 0).mean(2).astype(np.float32)
    for scale in 1, 100:
        refuse_an_accuracy(scale * (1 - accuracy), loss[:, [0, 10]])
        with pytest.raises(ValueError, match="looks like an accuracy"):
            refuse_an_accuracy(scale * accuracy, loss[:, [0, 10]])
