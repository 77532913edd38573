"""Real models."""

import chex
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


def train_linen(tx, key, data, model=LINEN_MODEL):
    def step(state, batch):
        grads = jax.grad(lambda p: digits.cross_entropy(state.apply_fn(p, batch[0]), batch[1]))
        return state.apply_gradients(grads=grads(state.params)), None

    params = model.init(key, data[0][0])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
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
    optimizer = nnx.Optimizer(model, chained(make, rate, last=True), wrt=nnx.Param)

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


@pytest.mark.parametrize(
    "tx",
    [
        optax_ada.amsgrad(0.1, weight_decay=0.1, last=True),
        optax_ada.scale_by_adadelta(),
        optax_ada.compensated(optax.sgd(0.1)),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_update_takes_an_unfiltered_equinox_model(tx, dtype):
    layers = eqx.nn.MLP(3, 2, 4, 1, dtype=dtype, key=jax.random.key(0))
    model = {"layers": layers, "steps": jnp.int32(3), "frozen": jnp.ones(2, jnp.bfloat16)}
    params = {**eqx.filter(model, eqx.is_inexact_array), "frozen": None}
    state = tx.init(params)
    chex.assert_trees_all_equal(*(tx.update(params, state, each) for each in (model, params)))


@both
@pytest.mark.slow
def test_half_size_state_trains_as_well(make, rate):
    images, labels = digits.split()[1]

    def losses(state_dtype):
        def final(key):
            params = train_linen(chained(make, rate, state_dtype=state_dtype), key, batches())
            return digits.cross_entropy(LINEN_MODEL.apply(params, images), labels)

        return jax.vmap(final)(jax.random.split(jax.random.key(0), 5))

    full, half = losses(None), losses(jnp.bfloat16)
    assert abs(full.mean() - half.mean()) < full.std()


class Convolutional(linen.Module):
    @linen.compact
    def __call__(self, images):
        x = images.reshape(-1, 8, 8, 1)
        for features in (8, 16):
            # A product with shifted images, since XLA's own CPU convolution is slow inside a loop.
            size = x.shape[1] - 2
            patches = [x[:, i : i + size, j : j + size] for i in range(3) for j in range(3)]
            x = linen.relu(linen.Dense(features)(jnp.concatenate(patches, -1)))
        return linen.Dense(10)(x.reshape(len(x), -1))


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, images):
        x = linen.Dense(16)(images.reshape(-1, 8, 8))
        x += self.param("positions", linen.initializers.normal(0.5), (8, 16))
        x += linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x))
        x += linen.Dense(16)(linen.gelu(linen.Dense(32)(linen.LayerNorm()(x))))
        return linen.Dense(10)(linen.LayerNorm()(x).mean(1))


@both
@pytest.mark.slow
@pytest.mark.parametrize("model", [Convolutional(), Transformer()], ids=["cnn", "transformer"])
def test_packed_state_trains_as_well(make, rate, model):
    images, labels = digits.split()[1]

    def losses(state_dtype):
        @jax.jit
        def final(seed):
            tx = chained(make, rate, state_dtype=state_dtype)
            params = train_linen(tx, jax.random.key(seed), batches(), model)
            return digits.cross_entropy(model.apply(params, images), labels)

        return np.array([final(seed) for seed in range(5)])

    full, packed = losses(None), losses("packed")
    assert full.mean() < 0.4
    assert abs(full.mean() - packed.mean()) < full.std()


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
