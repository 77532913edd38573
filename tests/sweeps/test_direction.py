"""Which way a metric points, judged on classifiers that are trained here in NumPy."""

import functools

import numpy as np
import pytest

from optax_ada.sweeps import higher_is_better


@functools.cache
def trained(seed, signal):
    """Metrics (rates, steps) of logistic regression on few rows, which soon overfits."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(440, 40))
    y = np.sign(signal * x[:, :4].sum(1) + random.normal(size=440))
    signed, rates = x * y[:, None], np.geomspace(1e-3, 30, 24)
    weights, margins = np.zeros((24, 40)) + 0.01 * random.normal(size=40), []
    for _ in range(200):
        margins.append(weights @ signed.T)
        pull = np.exp(-np.logaddexp(0, margins[-1][:, :40]))
        weights = weights + rates[:, None] * (pull @ signed[:40]) / 40
    margins = np.stack(margins, 1)
    each = np.logaddexp(0, -margins)
    loss, held_out = each[..., :40].mean(2), each[..., 40:].mean(2)
    hits = (margins[..., :40] > 0).mean(2)
    scores = {"top1": 100 * hits, "f1": hits, "reward": 3 - loss, "neg_loss": -loss}
    scores |= {"psnr": -10 * np.log10(loss), "loss_drop": loss[:, :1] - loss}
    return loss, held_out, scores


RECORDS = [slice(None), slice(100, None), [0, -1], [-1]]


@pytest.mark.parametrize("records", RECORDS, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_a_score_is_asked_about_and_a_loss_is_not(seed, records):
    for signal in (0.5, 3):
        loss, held_out, scores = trained(seed, signal)
        assert not higher_is_better("held_out", None, held_out[:, records], loss[:, records])
        assert not higher_is_better("objective", None, loss[:, records] - 5, loss[:, records] - 5)
        for name, values in scores.items():
            with pytest.raises(ValueError, match=f"higher '{name}'.*maximize=True"):
                higher_is_better(name, None, values[:, records], loss[:, records])


def test_overfitting_alone_is_settled_by_the_name():
    loss, held_out, _ = trained(0, 0.5)
    late = np.s_[16:20, 100:]
    assert not higher_is_better("val_loss", None, held_out[late], loss[late])
    with pytest.raises(ValueError, match="maximize"):
        higher_is_better("val", None, held_out[late], loss[late])


def test_without_a_training_loss():
    loss, _, scores = trained(0, 3)
    assert not higher_is_better("x", None, loss, None)
    with pytest.raises(ValueError, match="maximize"):
        higher_is_better("x", None, scores["reward"], None)


def test_what_the_user_says_and_values_that_cannot_rank():
    values = np.array([[1.0, np.nan], [1.0, np.inf]])
    assert higher_is_better("loss", True, values, values)
    assert not higher_is_better("x", None, values, values)
    assert not higher_is_better("x", None, values * np.nan, None)
    with pytest.raises(TypeError, match="maximize must be"):
        higher_is_better("x", "min", values, None)


def test_a_hard_batch_does_not_make_a_loss_look_like_a_score():
    gains = np.c_[np.zeros(20), np.geomspace(1e-4, 0.02, 20)]
    batch_losses = [0.4, 0.9] - gains
    assert not higher_is_better("held_out", None, 0.6 - gains, batch_losses)
    with pytest.raises(ValueError, match="maximize"):
        higher_is_better("hits", None, 0.1 + gains, batch_losses)
