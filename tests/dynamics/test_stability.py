"""The edge of stability, against closed forms and against runs on either side of it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType
from matplotlib.figure import Figure

import optax_ada
from optax_ada import dynamics, plot, sweeps
from tests import processes
from tests.sweeps.support import logistic, quiet_sweep, regression

CURVATURES = np.array([3.0, 1.0, 0.5])
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def bowl(w):
    return jnp.sum(CURVATURES * w.astype(jnp.float32) ** 2) / 2


def stability(tx, w, state, loss=bowl):
    return jax.jit(lambda w, state: dynamics.stability(loss, w, tx, state))(w, state)


def trained(tx, w, steps, loss=bowl):
    def step(carry, _):
        updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.jit(lambda w: jax.lax.scan(step, (w, tx.init(w)), length=steps)[0])(w)


def with_decay(rate, decoupled):
    parts = [optax.add_decayed_weights(1.0), optax.trace(0.8)]
    return optax.chain(*parts[:: -1 if decoupled else 1], optax.scale_by_learning_rate(rate))


@pytest.mark.parametrize(
    ("optimizer", "edge"),
    [
        (lambda lr: optax.chain(optax.add_decayed_weights(1.0), optax.sgd(lr)), 0.5),
        (lambda lr: optax.sgd(lr, 0.8, nesterov=True), 2 * 1.8 / 2.6 / 3),
        (lambda lr: with_decay(lr, decoupled=True), 2 / (3 / 1.8 + 1)),
        slow(lambda lr: with_decay(lr, decoupled=False), 2 * 1.8 / 4),
        slow(lambda lr: optax.sgd(lr, 0.8), 2 * 1.8 / 3),
    ],
)
def test_runs_diverge_where_the_ratio_passes_1(optimizer, edge):
    system = dynamics.with_sharpness(sweeps.training(lambda w: 1.5 * w * w, 1.0, optimizer))
    rates = np.array([0.98, 1.02]) * edge
    runs = quiet_sweep(system, {"lr": rates}, steps=5000, every=5000).isel(step=0)
    assert (runs["diverged_at"] >= 0).values.tolist() == [False, True]
    np.testing.assert_allclose(runs["stability_ratio"], [0.98, 1.02], rtol=1e-4)
    np.testing.assert_allclose(runs["sharpness"], 3, rtol=1e-5)
    quotient = runs["preconditioned_sharpness"] / runs["stability_threshold"]
    np.testing.assert_allclose(quotient, [0.98, 1.02], rtol=1e-4)


def amsgrad_scale(convention, steps, b1=0.9, b2=0.999):
    """The closed form of the scale at the update after `steps`, from the moments after it."""
    c1, c2 = 1 - b1 ** (steps + 1), 1 - b2 ** (steps + 1)
    gain = {"paper": 1, "optax": 1 / c1}.get(convention, c2**0.5 / c1)
    return lambda state: gain / np.sqrt(np.float64(optax.tree.get(state, "nu_max")))


def adam_scale(state):
    nu = np.float64(optax.tree.get(state, "nu")) / (1 - 0.95**21)
    return 1 / (1 - 0.9**21) / (np.sqrt(nu) + 0.1)


AMSGRAD = functools.partial(optax_ada.amsgrad, 0.01)
HALVED = optax.piecewise_constant_schedule(0.02, {20: 0.5, 21: 0.1})
CASES = {
    "torch": (AMSGRAD(convention="torch"), amsgrad_scale("torch", 20), 38),
    "adam": (optax.adam(HALVED, b2=0.95, eps=0.1), adam_scale, 38),
    "paper": slow(optax_ada.amsgrad(HALVED), amsgrad_scale("paper", 20), 38),
    "keras": slow(AMSGRAD(convention="keras"), amsgrad_scale("keras", 20), 38),
    "optax": slow(AMSGRAD(b1=0.5, convention="optax"), amsgrad_scale("optax", 20, 0.5), 6),
    "leaf": slow(AMSGRAD(max_scope="leaf"), amsgrad_scale("paper", 20), 38),
    "rmsprop": slow(optax.rmsprop(0.01, 0.5), lambda state: (state[0].nu + 1e-8) ** -0.5, 2),
    "adagrad": slow(optax.adagrad(0.01), lambda state: state[0].sum_of_squares ** -0.5, 2),
    "optax's amsgrad": slow(optax.amsgrad(0.01), amsgrad_scale("optax", 20), 38),
    "guarded": slow(optax.apply_if_finite(AMSGRAD(), 3), amsgrad_scale("paper", 20), 38),
    "monitored": slow(optax.chain(AMSGRAD(), dynamics.monitor()), amsgrad_scale("paper", 20), 38),
    "sgd": slow(optax.sgd(0.01), lambda state: 1, 2),
    "momentum": slow(optax.sgd(0.01, 0.9), lambda state: 10, 38),
    "wrapped": slow(
        optax.chain(
            optax.clip_by_global_norm(0.1), optax.inject_hyperparams(optax_ada.amsgrad)(0.01)
        ),
        amsgrad_scale("paper", 20),
        38,
    ),
}


@pytest.mark.parametrize(("tx", "scale", "limit"), CASES.values(), ids=CASES)
def test_the_documented_values(tx, scale, limit):
    w, state = trained(tx, jnp.ones(3), 20)
    following = tx.update(jax.grad(bowl)(w), state, w)[1]
    found = stability(tx, w, state)
    assert found.threshold == pytest.approx(limit / 0.01, rel=1e-3)
    expected = float(np.max(scale(following) * CURVATURES))
    assert found.preconditioned_sharpness == pytest.approx(expected, rel=2e-3)


def test_adadelta_near_a_minimum_is_gradient_descent():
    tx, w = optax_ada.adadelta(0.4, weight_decay=1.0), jnp.full(3, 1e-7)
    np.testing.assert_allclose(stability(tx, w, tx.init(w)), [3, 4, 5, 0.8], rtol=1e-4)


@pytest.mark.parametrize("adadelta", [optax_ada.adadelta, slow(optax.adadelta)])
def test_adadelta_on_its_2_cycle_has_a_ratio_of_1(adadelta):
    def loss(w):
        return 5 * w**2

    tx = adadelta(1.0, rho=0.5)
    w, state = trained(tx, jnp.float32(1), 20_000, loss)
    assert w + tx.update(10 * w, state, w)[0] == pytest.approx(-float(w), rel=1e-3)
    np.testing.assert_allclose(stability(tx, w, state, loss), [10, 2, 2, 1], rtol=1e-3)


def test_a_first_step_is_scaled_by_its_own_gradient():
    tx, w = optax.adam(0.01, b1=0.0, b2=0.5), jnp.full(3, 0.25)
    assert stability(tx, w, tx.init(w)).ratio == pytest.approx(0.01 / 0.25 / 2, rel=1e-4)


def test_a_state_of_an_unknown_type_has_a_ratio_and_no_threshold():
    class Renamed(NamedTuple):
        count: jax.Array
        mu: jax.Array
        second: jax.Array

    def update(grads, state, params=None):
        updates, new = adam.update(grads, (optax.ScaleByAdamState(*state), optax.EmptyState()))
        return updates, Renamed(*new[0])

    adam = optax.adam(0.01)
    tx = optax.GradientTransformation(lambda w: Renamed(*adam.init(w)[0]), update)
    w, state = trained(tx, jnp.ones(3), 20)
    root = np.sqrt(update(jax.grad(bowl)(w), state)[1].second / (1 - 0.999**21))
    ratio = np.max(CURVATURES / root) / (1 - 0.9**21) / 3800
    np.testing.assert_allclose(stability(tx, w, state), [3, np.nan, np.nan, ratio], rtol=1e-3)


@pytest.mark.slow
def test_a_scaled_loss_with_a_rate_to_match():
    @jax.jit
    def measure(scale):
        tx, w = optax.sgd(0.1 / scale), jnp.ones(3)
        return dynamics.stability(lambda w: scale * bowl(w), w, tx, tx.init(w))

    for scale in (1e-25, 1e20):
        np.testing.assert_allclose(measure(scale), [3 * scale, 3 * scale, 20 * scale, 0.15], 1e-4)


@pytest.mark.slow
def test_minibatches_have_no_edge():
    rows = np.random.RandomState(0).randn(16, 3)
    system = dynamics.with_sharpness(
        sweeps.training(
            lambda w, x: jnp.mean((x @ w) ** 2), np.ones(3), optax.sgd, data=rows, batch_size=4
        )
    )
    runs = quiet_sweep(system, {"batch_size": [4, 16], "learning_rate": [0.1]}, steps=2)
    top = np.linalg.eigvalsh(rows.T @ rows / 8)[-1]
    np.testing.assert_allclose(runs["preconditioned_sharpness"], top, rtol=1e-4)
    np.testing.assert_allclose(runs["stability_threshold"][:, 0, 0], [np.nan, 20], rtol=1e-4)
    np.testing.assert_allclose(runs["stability_ratio"][:, 0, 0], [np.nan, top / 20], rtol=1e-4)
    assert "only for the full batch" in runs.attrs["system"] and (runs["diverged_at"] < 0).all()
    ax = plot.sharpness(runs.sel(batch_size=4), ax=Figure().subplots())
    assert ax.get_legend().get_texts()[-1].get_text() == "no threshold with minibatches"


@pytest.mark.slow
@pytest.mark.parametrize("decoupled", [False, True])
def test_amsgrad_with_weight_decay_changes_course_at_a_ratio_of_1(decoupled):
    # A large maximum stays frozen, unless an oscillation grows until it raises it.
    edge = 2 / (3 / 100 / 19 + 0.002) if decoupled else 38 * 100 / 3.002
    for factor in (0.98, 1.02):
        tx = optax_ada.amsgrad(factor * edge, weight_decay=0.002, decoupled_weight_decay=decoupled)
        w = jnp.full(3, 1e-3)
        state = optax.tree.set(tx.init(w), nu_max=jnp.full(3, 1e4))
        assert stability(tx, w, state).ratio == pytest.approx(factor, rel=1e-3)
        frozen = optax.GradientTransformation(lambda _, state=state: state, tx.update)
        assert (optax.tree.get(trained(frozen, w, 1000)[1], "nu_max")[0] > 1e4) == (factor > 1)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax_ada.amsgrad, optax_ada.adadelta, optax.adam])
@pytest.mark.parametrize("storage", ["bfloat16 weights", jnp.bfloat16, "packed"], ids=str)
def test_narrow_weights_and_state(optimizer, storage):
    options, dtype = {"state_dtype": storage}, jnp.float32
    if storage == "bfloat16 weights":
        options, dtype = {} if optimizer is optax.adam else {"last": True}, jnp.bfloat16
    elif optimizer is optax.adam:
        options = {"mu_dtype": jnp.bfloat16}
    wide, narrow = optimizer(0.01), optimizer(0.01, **options)
    expected = stability(wide, *trained(wide, jnp.ones(3), 5))
    found = stability(narrow, *trained(narrow, jnp.ones(3, dtype), 5))
    np.testing.assert_allclose(found, expected, rtol=0.05)
    # Optax rounds its own momentum inside the update, where we cannot prevent it.
    error = 0.01 if "mu_dtype" in options else 1e-3
    assert found.threshold == pytest.approx(float(expected.threshold), rel=error)


@pytest.mark.slow
def test_amsgrad_on_a_network():
    loss, params, data = regression()
    system = dynamics.with_sharpness(sweeps.training(loss, params, optax_ada.amsgrad, data=data))
    run = quiet_sweep(system, {"learning_rate": [0.01]}, steps=21, every=20).isel(step=1).squeeze()
    state = sweeps.final_state(system, {"learning_rate": 0.01}, steps=20)
    following = sweeps.final_state(system, {"learning_rate": 0.01}, steps=21)
    scale = ravel_pytree(optax.tree.get(following.opt_state, "nu_max"))[0] ** -0.5
    flat, unravel = ravel_pytree(state.params)
    with jax.default_matmul_precision("float32"):
        hessian = np.asarray(jax.hessian(lambda x: loss(unravel(x), data))(flat), float)
    tops = [np.linalg.eigvals(matrix).real.max() for matrix in (hessian, scale[:, None] * hessian)]
    np.testing.assert_allclose([run["sharpness"], run["preconditioned_sharpness"]], tops, rtol=1e-3)
    assert run["stability_threshold"] == pytest.approx(38 / 0.01, rel=1e-3)


UNMODELLED = {
    "lamb": optax.lamb(0.01),
    "lars": slow(optax.lars(0.01)),
    "lion": slow(optax.lion(0.01)),
    "adafactor": slow(optax.adafactor(0.01)),
    "two momenta": slow(optax.chain(optax.sgd(0.01, 0.9), optax.ema(0.9, debias=False))),
    "accumulation": slow(optax.MultiSteps(optax.sgd(0.01), 3)),
    "schedule-free": slow(optax.contrib.schedule_free_sgd(0.1)),
    "rate 0": slow(optax.sgd(0.0)),
}


@pytest.mark.parametrize("tx", UNMODELLED.values(), ids=UNMODELLED)
def test_no_ratio_is_given_where_it_would_be_wrong(tx):
    found = stability(tx, *trained(tx, jnp.ones(3), 2))
    np.testing.assert_allclose(found, [3, np.nan, np.nan, np.nan], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer", [optax.lbfgs, lambda learning_rate: optax.lookahead(optax.sgd(0.1), 2, 0.5)]
)
def test_a_sweep_without_a_ratio_has_not_diverged(optimizer):
    system = dynamics.with_sharpness(sweeps.training(bowl, np.ones(3), optimizer))
    run = quiet_sweep(system, {"learning_rate": [1.0]}, steps=3, transient=2)
    assert run["sharpness"] == pytest.approx(3)
    assert np.isnan(run["stability_ratio"]) and run["diverged_at"] == -1


def test_an_axis_of_the_loss_and_a_rate_that_is_no_axis():
    system = sweeps.training(
        lambda w, stiffness: stiffness * w * w / 2, 1.0, lambda: optax.sgd(0.1)
    )
    runs = quiet_sweep(dynamics.with_sharpness(system), {"stiffness": [2.0, 5.0]}, steps=1)
    np.testing.assert_allclose(runs["preconditioned_sharpness"][:, 0], [2, 5], rtol=1e-5)
    np.testing.assert_allclose(runs["stability_threshold"], 20, rtol=1e-5)


@pytest.mark.slow
def test_under_nnx_jit():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model, x = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0)), np.diag(CURVATURES**0.5)
    optimizer = nnx.Optimizer(model, optax_ada.amsgrad(0.01), wrt=nnx.Param)

    @nnx.jit
    def measure(model, optimizer):
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        def loss(params):
            return jnp.sum(nnx.merge(graph, params, rest)(x) ** 2) / 2

        return dynamics.stability(loss, params, optimizer.tx, optimizer.opt_state)

    w = model.kernel[...][:, 0]
    expected = stability(optimizer.tx, w, optimizer.tx.init(w))
    np.testing.assert_allclose(measure(model, optimizer), expected, rtol=1e-4)
    with pytest.raises(TypeError, match=r"NNX model.*nnx\.split"):
        dynamics.stability(bowl, model, optimizer.tx, optimizer.opt_state)
    with pytest.raises(TypeError, match=r"optimizer\.tx"):
        dynamics.stability(bowl, w, optimizer, optimizer.opt_state)


def check_sharded(kind):
    def loss(w):
        return jnp.sum(jnp.tanh(w) ** 2 * jnp.arange(6))

    def measure(w, state):
        return dynamics.stability(loss, w, tx, state), dynamics.eigenpairs(loss, w, count=2)[0]

    tx, whole = optax_ada.amsgrad(0.01), np.linspace(0.1, 1, 48, dtype=np.float32).reshape(8, 6)
    expected = jax.tree.leaves(jax.jit(measure)(whole, tx.init(whole)))
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType[kind],) * 2)):
        w = jax.device_put(whole, jax.P("x", "y"))
        found = jax.tree.leaves(jax.jit(measure)(w, tx.init(w)))
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_weights(kind):
    processes.finish(processes.start(check_sharded, kind, devices=4))


def test_bad_input_is_named():
    with pytest.raises(TypeError, match=r"sweeps\.training"):
        dynamics.with_sharpness(logistic())
    with pytest.raises(ValueError, match="opt_state does not fit"):
        dynamics.stability(bowl, jnp.ones(3), optax.adam(0.1), optax.adam(0.1).init(jnp.ones(4)))
    system = sweeps.training(jnp.square, 1.0, optax.sgd, observe={"sharpness": jnp.abs})
    with pytest.raises(ValueError, match="already observes 'sharpness'"):
        quiet_sweep(dynamics.with_sharpness(system), {"learning_rate": [0.1]}, steps=1)
