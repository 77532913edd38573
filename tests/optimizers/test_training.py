"""Real models."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState

import optax_ada
from tests import digits

STEPS = 600
both = pytest.mark.parametrize(
    ("make", "rate"),
    [(optax_ada.adadelta, 2.0), (optax_ada.amsgrad, 3e-3)],
    ids=["adadelta", "amsgrad"],
)


def chained(make, rate, **arguments):
    schedule = optax.cosine_decay_schedule(rate, STEPS)
    return optax.chain(optax.clip_by_global_norm(1.0), make(schedule, **arguments))


def batches(seed=0):
    rows = np.random.default_rng(seed).integers(1400, size=(STEPS, 64))
    return tuple(array[rows] for array in digits.split()[0])


def accuracy(apply):
    images, labels = digits.split()[1]
    return np.mean(apply(images).argmax(1) == labels)


LINEN_MODEL = linen.Sequential([linen.Dense(64), linen.relu, linen.Dense(10)])


def train_linen(tx, key, data):
    def step(state, batch):
        grads = jax.grad(lambda p: digits.cross_entropy(state.apply_fn(p, batch[0]), batch[1]))
        return state.apply_gradients(grads=grads(state.params)), None

    params = LINEN_MODEL.init(key, data[0][0])
    state = TrainState.create(apply_fn=LINEN_MODEL.apply, params=params, tx=tx)
    return jax.lax.scan(step, state, data)[0].params


@both
def test_linen_train_state(make, rate):
    params = train_linen(chained(make, rate), jax.random.key(0), batches())
    assert accuracy(lambda images: LINEN_MODEL.apply(params, images)) >= 0.95


@both
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_nnx_optimizer(make, rate, dtype):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(64, 64, param_dtype=dtype, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs)
    )
    optimizer = nnx.Optimizer(model, chained(make, rate), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, images, labels):
        optimizer.update(model, nnx.grad(lambda m: digits.cross_entropy(m(images), labels))(model))

    for batch in zip(*batches(), strict=True):
        step(model, optimizer, *batch)
    assert accuracy(model) >= 0.95


@both
def test_equinox_model_with_a_mask(make, rate):
    params, static = eqx.partition(eqx.nn.MLP(64, 10, 64, 1, key=jax.random.key(0)), eqx.is_array)
    mask = jax.tree.map(lambda leaf: leaf.ndim > 1, params)
    tx = chained(make, rate, weight_decay=1e-4, weight_decay_mask=mask)

    def loss(params, batch):
        return digits.cross_entropy(jax.vmap(eqx.combine(params, static))(batch[0]), batch[1])

    def step(carry, batch):
        updates, state = tx.update(jax.grad(loss)(carry[0], batch), carry[1], carry[0])
        return (eqx.apply_updates(carry[0], updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), batches())
    assert accuracy(jax.vmap(eqx.combine(params, static))) >= 0.95


@both
def test_half_size_state_trains_as_well(make, rate):
    images, labels = digits.split()[1]

    def losses(state_dtype):
        def final(key):
            params = train_linen(chained(make, rate, state_dtype=state_dtype), key, batches())
            return digits.cross_entropy(LINEN_MODEL.apply(params, images), labels)

        return jax.vmap(final)(jax.random.split(jax.random.key(0), 5))

    full, half = losses(None), losses(jnp.bfloat16)
    assert abs(full.mean() - half.mean()) < full.std()


def test_puzzlelib_example_with_the_defaults():
    rng = np.random.default_rng(0)
    data, target = rng.standard_normal((16, 128)), rng.standard_normal((16, 1))
    loss = jax.jit(jax.value_and_grad(lambda w: jnp.mean((data @ w - target) ** 2)))
    tx, weights = optax_ada.adadelta(), jnp.zeros((128, 1))
    state, first = tx.init(weights), loss(weights)[0]
    for _ in range(100):
        updates, state = tx.update(loss(weights)[1], state)
        weights = optax.apply_updates(weights, updates)
    assert loss(weights)[0] < first / 10
