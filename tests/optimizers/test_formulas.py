"""The updates against float64 references, published values and the peers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ada
from tests.optimizers.support import (
    CONVENTIONS,
    MAKERS,
    descend,
    every_optimizer,
    noisy_gradients,
    reference,
    updates_for,
    worst_error,
)

GRADS = noisy_gradients()


@every_optimizer
def test_float32_agrees_with_float64(make):
    assert worst_error(updates_for(make(1.0), GRADS)[0], reference(make, GRADS)) < 1e-5


@every_optimizer
def test_float64_is_exact_to_rounding(make):
    with jax.enable_x64():
        updates, _ = updates_for(make(1.0), GRADS.astype(float))
    assert worst_error(updates, reference(make, GRADS)) < 1e-13


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"eps": 0.1, "eps_root": 0.05},
        {"max_scope": "leaf"},
        {"b1": 0.0, "b2": 0.0},
        {"b1": lambda t: 0.9 / (1 + t / 50), "b2": lambda t: 0.99 - 0.6 / (1 + t)},
    ],
    ids=["eps", "leaf", "no memory", "schedules"],
)
def test_amsgrad_arguments(convention, arguments):
    make = MAKERS[convention]
    updates, _ = updates_for(make(1.0, **arguments), GRADS)
    assert worst_error(updates, reference(make, GRADS, **arguments)) < 1e-5


@pytest.mark.parametrize("rho", [0.0, 0.3, 0.9999, lambda t: 0.95 - 0.9 / (1 + t)])
def test_adadelta_decays(rho):
    grads = GRADS * np.geomspace(1e-25, 1e3, GRADS.shape[1], dtype=np.float32)
    updates, _ = updates_for(optax_ada.adadelta(rho=rho), grads)
    np.testing.assert_allclose(updates, reference(optax_ada.adadelta, grads, rho=rho), rtol=2e-5)


@pytest.mark.parametrize(
    ("convention", "eps", "expected"),
    [
        ("paper", 1e-8, [-3.16227666, -3.14814176, -2.83332758]),
        ("torch", 1e-8, [-0.99999999, -0.74081063, -0.57236237]),
        ("keras", 1e-7, [-0.99999684, -0.74080831, -0.57236058]),
        ("optax", 1e-8, [-0.99999999, -0.52631578, -0.33210332]),
    ],
)
def test_published_values(convention, eps, expected):
    with jax.enable_x64():
        updates, _ = updates_for(MAKERS[convention](1.0, eps=eps), [1.0, 0.1, 0.0])
    np.testing.assert_allclose(updates, expected, atol=1e-8, rtol=0)


@every_optimizer
def test_rate_schedule_counts_from_zero(make):
    updates, _ = updates_for(make(lambda count: 1 / (count + 1)), GRADS[:20])
    expected = reference(make, GRADS[:20]) / np.arange(1, 21)[:, None]
    assert worst_error(updates, expected) < 1e-5


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optax_ada.adadelta(0.5, 0.9), optax.adadelta(0.5)),
        (optax_ada.amsgrad(0.1, convention="optax"), optax.amsgrad(0.1)),
        (optax_ada.scale_by_adadelta(0.9), optax.scale_by_adadelta()),
        (optax_ada.scale_by_amsgrad(convention="optax"), optax.scale_by_amsgrad()),
    ],
)
def test_agrees_with_optax(ours, theirs):
    ones = np.ones(GRADS.shape[1], np.float32)

    def updates(tx):
        return jax.lax.scan(lambda state, g: tx.update(g, state, ones)[::-1], tx.init(ones), GRADS)[
            1
        ]

    assert worst_error(updates(ours), updates(theirs)) < 3e-5


@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize("name", ["Adadelta", "Adam", "AdamW"])
def test_agrees_with_torch(name, decay):
    torch = pytest.importorskip("torch")
    weight = torch.ones(GRADS.shape[1], dtype=torch.float64)
    extra = {} if name == "Adadelta" else {"amsgrad": True}
    theirs = getattr(torch.optim, name)([weight], lr=0.01, weight_decay=decay, **extra)
    if name == "Adadelta":
        tx = optax_ada.adadelta(0.01, 0.9, weight_decay=decay)
    else:
        tx = MAKERS["torch"](0.01, weight_decay=decay, decoupled_weight_decay=name == "AdamW")
    state, ours, expected = tx.init(GRADS[0]), [], []
    for grad in GRADS:
        before = weight.numpy().copy()
        update, state = tx.update(grad, state, before.astype(np.float32))
        weight.grad = torch.tensor(grad, dtype=torch.float64)
        theirs.step()
        ours.append(update)
        expected.append(weight.numpy() - before)
    assert worst_error(np.array(ours), np.array(expected)) < 3e-5


@pytest.mark.parametrize("name", ["Adadelta", "Adam"])
# Keras's own conversions to NumPy use a deprecated protocol.
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_agrees_with_keras(name, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    decay = {"weight_decay": 0.1, "decoupled_weight_decay": True}
    if name == "Adam":
        theirs = keras.optimizers.Adam(amsgrad=True, weight_decay=0.1)
        tx = optax_ada.amsgrad(1e-3, eps=1e-7, convention="keras", **decay)
    else:
        theirs = keras.optimizers.Adadelta(weight_decay=0.1)
        tx = optax_ada.adadelta(1e-3, eps=1e-7, **decay)
    weight = keras.Variable(np.zeros(GRADS.shape[1], np.float32))
    for grad in GRADS[:100]:
        theirs.apply([jnp.asarray(grad)], [weight])
    ours, _ = descend(tx, jnp.zeros(GRADS.shape[1]), GRADS[:100])
    assert worst_error(ours[None], np.asarray(weight.value)[None]) < 3e-5


def test_reddi_counterexample():
    def final(tx):
        def step(carry, t):
            update, state = tx.update(jnp.where(t % 101 == 1, 1010.0, -10.0), carry[1])
            return (jnp.clip(carry[0] + update, -1, 1), state), None

        return float(jax.lax.scan(step, (0.0, tx.init(0.0)), jnp.arange(1, 101_001))[0][0])

    def rate(count):
        return 0.5 / jnp.sqrt(count.astype(float) + 1)

    with jax.enable_x64():
        assert final(optax.adam(rate, b2=0.99, eps=0.0)) == 1
        assert final(optax_ada.amsgrad(rate, b2=0.99, eps=0)) == pytest.approx(
            -0.97844817, abs=1e-7
        )
