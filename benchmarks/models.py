"""Models to sweep, each with the runs that a user would write by hand."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import optax_ada
from optax_ada import sweeps


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """`loss(params, data)` on one fixed batch. `observe(params)` is recorded `every` so often."""

    name: str
    loss: Callable
    params: object
    data: object
    ours: Callable = optax_ada.amsgrad
    theirs: Callable = optax.amsgrad
    observe: Callable | None = None
    every: int = 1

    def system(self):
        observe = self.observe and {"seen": self.observe}
        return sweeps.training(self.loss, self.params, self.ours, data=self.data, observe=observe)

    def first_state(self):
        return self.params, self.theirs(1.0).init(self.params)

    def step(self, rate, state):
        loss, grads = jax.value_and_grad(self.loss)(state[0], self.data)
        extra = {"value": loss, "grad": grads, "value_fn": lambda p: self.loss(p, self.data)}
        tx = optax.with_extra_args_support(self.theirs(rate))
        updates, moments = tx.update(grads, state[1], state[0], **extra)
        return (optax.apply_updates(state[0], updates), moments), loss

    def scanned(self, rate, steps):
        """One run as `lax.scan`: its last state and its records."""

        def stretch(state, _):
            seen = self.observe(state[0]) if self.observe else None
            state, losses = jax.lax.scan(lambda s, _: self.step(rate, s), state, length=self.every)
            return state, (losses[0], seen)

        if self.every == 1 and not self.observe:
            return jax.lax.scan(lambda s, _: self.step(rate, s), self.first_state(), length=steps)
        return jax.lax.scan(stretch, self.first_state(), length=steps // self.every)

    def vmapped(self, steps):
        return jax.jit(jax.vmap(lambda rate: self.scanned(rate, steps)[1]))

    def looped(self, steps):
        """A plain Python loop over one jitted step, for one rate after another."""
        step = jax.jit(lambda rate, state: self.step(rate, state))
        observe, first = (
            jax.jit(self.observe or (lambda _: None)),
            jax.device_put(self.first_state()),
        )

        def run(rates):
            records = []
            for rate in jax.device_put(list(rates)):
                state = first
                for t in range(steps):
                    if self.observe and t % self.every == 0:
                        records.append(observe(state[0]))
                    state, loss = step(rate, state)
                records.append(loss)
            return records

        return run


def dense(widths, rows, **options):
    rng = np.random.default_rng(0)
    params = [
        (rng.standard_normal((a, b), np.float32) / a**0.5, np.zeros(b, np.float32))
        for a, b in itertools.pairwise(widths)
    ]

    def loss(params, batch):
        x = batch[0]
        for weights, bias in params:
            x = jnp.tanh(x @ weights + bias)
        return jnp.mean((x - batch[1]) ** 2)

    data = tuple(rng.random((rows, widths[end]), np.float32) for end in (0, -1))
    return Model("-".join(map(str, widths)) + f", batch {rows}", loss, params, data, **options)


def classifier(name, module, inputs, classes=10):
    def loss(params, batch):
        logits = module.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    labels = np.random.default_rng(0).integers(0, classes, len(inputs), np.int32)
    return Model(name, loss, jax.jit(module.init)(jax.random.key(0), inputs), (inputs, labels))


class Convolutional(nn.Module):
    features: tuple[int, ...] = (8, 16)
    pool: Callable | None = nn.avg_pool

    @nn.compact
    def __call__(self, x):
        for features in self.features:
            x = nn.relu(nn.Conv(features, (3, 3), strides=1 if self.pool else 2)(x))
            x = self.pool(x, (2, 2), (2, 2)) if self.pool else x
        return nn.Dense(10)(x.reshape(len(x), -1))


def convolutional(side, rows=32, channels=1, **options):
    images = np.random.default_rng(0).random((rows, side, side, channels), np.float32)
    module = Convolutional(**options)
    pooling = module.pool.__name__.replace("_pool", " pooling") if module.pool else "stride 2"
    widths = "-".join(map(str, module.features))
    name = f"CNN {widths}, {pooling}, {side}x{side}x{channels}, batch {rows}"
    return classifier(name, module, images)


def recurrent(width=32, length=40, rows=16):
    module = nn.Sequential([nn.RNN(nn.GRUCell(width)), lambda x: x[:, -1], nn.Dense(10)])
    inputs = np.random.default_rng(0).random((rows, length, 8), np.float32)
    return classifier(f"GRU {width}, {length} times, batch {rows}", module, inputs)


class Transformer(nn.Module):
    width: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(50, self.width)(tokens)
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        x += nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(10)(x.mean(1))


def transformer(width=32, length=16, rows=16):
    tokens = np.random.default_rng(0).integers(0, 50, (rows, length), np.int32)
    return classifier(
        f"transformer {width}, {length} tokens, batch {rows}", Transformer(width), tokens
    )


def embedding(words=2000, width=16, rows=64):
    module = nn.Sequential([nn.Embed(words, width), lambda x: x.mean(1), nn.Dense(10)])
    tokens = np.random.default_rng(0).integers(0, words, (rows, 8), np.int32)
    return classifier(f"embedding {words:,} x {width}, batch {rows}", module, tokens)


def costly_observe():
    model = dense((10, 33, 5), 17)
    held_out = dense((10, 33, 5), 5000).data
    observe = functools.partial(model.loss, batch=held_out)
    return dataclasses.replace(
        model, name=f"{model.name}, 5,000 rows observed", observe=observe, every=2
    )


def lbfgs():
    def optimizer(learning_rate):
        # The rate scales the step that the line search chose.
        return optax.chain(optax.lbfgs(), optax.scale(1 - learning_rate))

    model = dense((10, 33, 5), 17, ours=optimizer, theirs=optimizer)
    return dataclasses.replace(model, name=f"{model.name}, `optax.lbfgs`")
