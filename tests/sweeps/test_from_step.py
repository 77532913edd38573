"""Sweeps of a user's own step, against that step in the user's own loop."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, struct
from flax.training.train_state import TrainState

import optax_ada
from optax_ada import dynamics, sweeps
from tests.engine.support import traced
from tests.sweeps.support import as_a_sweep_multiplies, quiet_sweep, regression

DATA = regression(rows=24)[2]
GRID = {"learning_rate": [1e-3, 3e-2], "seed": [0, 4]}
POINT = {"learning_rate": 3e-2, "seed": 4}


def batch_at(t):
    return jax.tree.map(lambda x: x[np.asarray(sweeps.batch_indices(24, 8, t, 4))], DATA)


def with_linen(jit):
    class Network(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(use_running_average=False)(linen.Dense(5, use_bias=False)(x))
            return linen.Dense(2)(linen.Dropout(0.3, deterministic=False)(x))

    class State(TrainState):
        stats: dict
        key: jax.Array

    def init(learning_rate, seed=0):
        first = Network().init(jax.random.key(seed), DATA[0])
        return State.create(
            apply_fn=Network().apply,
            params=first["params"],
            tx=optax_ada.amsgrad(learning_rate),
            stats=first["batch_stats"],
            key=jax.random.key(seed + 1),
        )

    def step(state, batch):
        def loss(params):
            variables = {"params": params, "batch_stats": state.stats}
            key = jax.random.fold_in(state.key, state.step)
            y, new = state.apply_fn(variables, batch[0], rngs=key, mutable="batch_stats")
            return jnp.mean((y - batch[1]) ** 2), new["batch_stats"]

        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
        metrics = {"loss": value, "grad": {"norm": optax.tree.norm(grads)}}
        return state.apply_gradients(grads=grads, stats=stats), metrics

    return init, jax.jit(step, donate_argnums=0) if jit else step


def with_nnx(jit):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def init(learning_rate, seed=0):
        rngs = nnx.Rngs(jax.random.key(seed))
        tied = nnx.Linear(3, 3, use_bias=False, rngs=rngs)
        rest = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
        model = nnx.Sequential(tied, jnp.tanh, tied, *rest)
        return model, nnx.Optimizer(model, optax.adam(learning_rate), wrt=nnx.Param)

    def step(state, batch):
        model, optimizer = state
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(batch[0]) - batch[1]) ** 2))(model)
        optimizer.update(model, grads)
        return state, {"loss": loss}

    return init, nnx.jit(step) if jit else step


def with_equinox(jit):
    def init(learning_rate, seed=0):
        key = jax.random.key(seed)
        model = eqx.nn.Sequential([eqx.nn.MLP(3, 2, 5, 1, key=key), eqx.nn.Dropout(0.2)])
        tx = optax.adam(optax.cosine_decay_schedule(learning_rate, 20))
        return model, tx, tx.init(eqx.filter(model, eqx.is_array)), key

    def step(state, batch):
        model, tx, opt_state, key = state
        key, draw = jax.random.split(key)

        def loss(model):
            return jnp.mean((jax.vmap(lambda x: model(x, key=draw))(batch[0]) - batch[1]) ** 2)

        value, grads = eqx.filter_value_and_grad(loss)(model)
        updates, opt_state = tx.update(grads, opt_state)
        return (eqx.apply_updates(model, updates), tx, opt_state, key), {"loss": value}

    return init, eqx.filter_jit(step) if jit else step


@pytest.mark.parametrize("jit", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "make", [with_linen, with_nnx, pytest.param(with_equinox, marks=pytest.mark.slow)]
)
def test_a_sweep_and_its_final_state_continue_as_the_users_loop(make, jit):
    init, step = make(jit)
    state, expected = init(**POINT), []
    for t in range(8):
        with as_a_sweep_multiplies():
            state, metrics = step(state, batch_at(t))
        expected.append(metrics["loss"])
    system = sweeps.from_step(init, step, data=DATA, batch_size=8)
    runs = quiet_sweep(system, GRID, steps=8)
    np.testing.assert_allclose(runs["loss"].sel(POINT), expected, rtol=1e-4)
    assert make is not with_linen or runs["grad_norm"].shape == (2, 2, 8)
    own = sweeps.final_state(system, POINT, steps=5)
    assert type(own) is type(state)
    for t in range(5, 8):
        with as_a_sweep_multiplies():
            own, metrics = step(own, batch_at(t))
        assert metrics["loss"] == pytest.approx(float(expected[t]), rel=1e-4)


def with_modes(starts_training):
    """A step that leaves its model ready for evaluation."""
    init, train = with_nnx(jit=True)

    def step(state, batch):
        if starts_training:
            state[0].train()
        state, metrics = train(state, batch)
        state[0].eval()
        return state, metrics

    return init, step


def nnx_error(state, batch):
    return jnp.mean((state[0](batch[0]) - batch[1]) ** 2)


@pytest.mark.slow
def test_observers_and_the_final_state_get_the_mode_that_the_step_leaves():
    init, step = with_modes(starts_training=True)
    state = init(**POINT)
    with as_a_sweep_multiplies():
        for t in range(3):
            state, _ = step(state, batch_at(t))
        expected = pytest.approx(float(nnx_error(state, DATA)), rel=1e-4)
    observe = {"error": lambda state: nnx_error(state, DATA)}
    system = sweeps.from_step(init, step, data=DATA, batch_size=8, observe=observe)
    assert quiet_sweep(system, GRID, steps=4)["error"].sel(POINT)[3].item() == expected
    final = sweeps.final_state(system, POINT, steps=3)
    with as_a_sweep_multiplies():
        assert nnx_error(final, DATA) == expected


@pytest.mark.slow
def test_an_observer_in_batches_may_set_a_models_mode():
    def evaluated(state, batch):
        state[0].eval()
        return nnx_error(state, batch)

    observe = {
        "parts": sweeps.in_batches(evaluated, DATA, 10),
        "whole": lambda s: evaluated(s, DATA),
    }
    system = sweeps.from_step(*with_nnx(jit=True), data=DATA, batch_size=8, observe=observe)
    runs = quiet_sweep(system, GRID, steps=3)
    np.testing.assert_allclose(runs["parts"], runs["whole"], rtol=1e-5)


def with_a_static_count():
    class State(struct.PyTreeNode):
        w: float
        epoch: int = struct.field(pytree_node=False, default=0)

    return lambda learning_rate, seed: State(1.0), lambda s, _: (State(s.w, s.epoch + 1), s.w)


@pytest.mark.parametrize("make", [with_a_static_count, lambda: with_modes(starts_training=False)])
def test_a_static_part_that_changes_later_steps_is_refused(make):
    with pytest.raises(TypeError, match="step changes a static part"):
        quiet_sweep(sweeps.from_step(*make(), data=DATA), GRID, steps=2)


def bowl(make=optax.sgd, start=1.0):
    def init(learning_rate):
        return TrainState.create(apply_fn=None, params={"w": start}, tx=make(learning_rate))

    def step(state):
        loss, grads = jax.value_and_grad(lambda p: jnp.sqrt(1 + p["w"] ** 2))(state.params)
        return state.apply_gradients(grads=grads), loss

    return init, step


def test_tune_gives_the_users_state_with_the_best_optimizer():
    init, step = bowl()
    system = sweeps.from_step(init, step, observe={"held_out": lambda s: s.params["w"] ** 2})
    found = sweeps.tune(system, {"learning_rate": [0.01, 0.3, 9.0]}, steps=3, progress=False)
    expected = init(0.3)
    for _ in range(4):
        expected, _ = step(expected)
    chex.assert_trees_all_close(step(found.state)[0].params, expected.params, rtol=1e-5)
    assert found.state.step == 3


def test_tune_ranks_a_step_in_batches_by_its_loss_on_all_rows():
    def step(w, batch, rate):
        return w - rate * (w - batch.mean()), jnp.mean((w - batch) ** 2)

    rows = np.arange(7.0)
    system = sweeps.from_step(lambda: 20.0, step, data=rows, batch_size=3)
    found = sweeps.tune(system, {"rate": [0.01, 0.3]}, steps=20, progress=False)
    assert (found.metric, found.best) == ("full_loss", {"rate": 0.3})
    assert found.score == pytest.approx(np.mean((float(found.state) - rows) ** 2), rel=1e-5)


def test_diagnose_judges_the_weights_as_training_does():
    def momentum(learning_rate):
        return optax.sgd(learning_rate, 0.5)

    own = sweeps.from_step(*bowl(momentum))
    ours = sweeps.training(lambda w: jnp.sqrt(1 + w**2), 1.0, momentum)
    got, expected = (
        dynamics.diagnose(each, {"learning_rate": [1, 4]}, steps=400, transient=200, progress=False)
        for each in (own, ours)
    )
    assert got["regime"].values.tolist() == ["settled", "periodic"]
    np.testing.assert_allclose(got["amplitude"][1], expected["amplitude"][1], rtol=1e-4)
    assert traced(own, {"learning_rate": [1.0]}).moving.count(True) == 1


@pytest.mark.parametrize("make", [optax.sgd, optax.inject_hyperparams(optax.sgd)])
def test_a_warm_start_takes_each_runs_own_rate(make):
    grid = {"learning_rate": [0.0, 0.1, 0.5]}
    ours = sweeps.training(lambda w: jnp.sqrt(1 + w**2), 1.0, optax.sgd)
    got, expected = (
        quiet_sweep(each, grid, steps=3, warm_start=True)["loss"]
        for each in (sweeps.from_step(*bowl(make)), ours)
    )
    np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_a_warm_start_keeps_a_schedules_count_and_the_users_own_hyperparams():
    def init(rate):
        tx = optax.inject_hyperparams(optax.sgd)(lambda t: rate * t)
        return TrainState.create(apply_fn=None, params={"hyperparams": 0.0}, tx=tx)

    def step(state):
        return state.apply_gradients(grads={"hyperparams": -1.0}), state.params["hyperparams"]

    runs = quiet_sweep(sweeps.from_step(init, step), {"rate": [1.0, 10]}, steps=2, warm_start=True)
    assert runs["loss"].values.tolist() == [[0, 0], [1, 21]]


def test_a_frozen_part_of_the_state_is_not_carried_by_each_run():
    frozen = np.ones((300, 300), np.float32)

    @jax.jit
    def step(state):
        w, rate, backbone = state
        return (w - rate * backbone.mean(), rate, backbone), w

    system = sweeps.from_step(lambda rate: (0.0, rate, frozen), step)
    assert traced(system, {"rate": [1.0]}).lane_bytes == 8
    w, rate, backbone = sweeps.final_state(system, {"rate": 0.5}, steps=4)
    assert (w, rate) == (-2, 0.5) and np.array_equal(backbone, frozen)


@pytest.mark.parametrize(
    ("draw", "read"),
    [
        (lambda rng: rng.standard_normal(3), jnp.sum),
        (lambda rng: rng.standard_normal(), jnp.sum),
        (lambda rng: jax.random.key(rng.integers(999)), jax.random.uniform),
    ],
)
def test_a_frozen_leaf_from_numpys_generator_is_drawn_once(draw, read):
    rng = np.random.default_rng(0)
    system = sweeps.from_step(lambda rate: draw(rng), lambda x: (x, read(x)), observe={"x": read})
    runs = quiet_sweep(system, {"rate": [0.1, 0.2]}, steps=1)
    final = read(sweeps.final_state(system, {"rate": 0.1}, steps=1))
    np.testing.assert_allclose([runs["loss"][0, 0], runs["x"][0, 0]], final, rtol=1e-6)


def test_a_plain_system_with_such_a_state_points_here():
    init, step = bowl()
    system = sweeps.System(init, lambda state, t, **_: (step(state)[0], {}))
    with pytest.raises(Exception, match=r"sweeps\.from_step"):
        quiet_sweep(system, {"learning_rate": [0.1, 0.2]}, steps=2)


@pytest.mark.parametrize(
    ("init", "step", "message"),
    [
        (lambda rate: rate, lambda x: x, r"must return \(state, metrics\)"),
        (lambda rate: {"a": rate}, lambda x: ({"b": x["a"]}, 0.0), r"differ in .*'a'.*'b'"),
        ({"w": 1.0}, lambda x: (x, x), "init must be a function"),
        (lambda rate: optax_ada.amsgrad(-rate), lambda x: (x, 0.0), "learning_rate must be"),
    ],
)
def test_a_mistake_is_named(init, step, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quiet_sweep(sweeps.from_step(init, step), {"rate": [0.1, 0.2]}, steps=1)
