"""Sweeps of fine-tuning, of a user's own step, and of streamed data."""

import dataclasses
import functools
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

import optax_ada
from benchmarks import architectures, models
from benchmarks.architectures import rates_for
from benchmarks.timing import duration, race, row, speedup, table
from optax_ada import sweeps

WIDTH, RANK, ROWS, BATCH = 256, 8, 512, 16


class Encoder(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(500, WIDTH)(tokens)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return x.mean(1)


def fine_tuning(kind, layers):
    """A loss, the weights that it trains, and its data."""
    rng, encoder = np.random.default_rng(0), Encoder(layers)
    data = rng.integers(0, 500, (ROWS, 16), np.int32), rng.integers(0, 10, ROWS, np.int32)
    frozen = jax.jit(encoder.init)(jax.random.key(0), data[0][:1])
    adapted = {
        jax.tree_util.keystr(path): (
            rng.standard_normal((WIDTH, RANK), np.float32) / 16,
            np.zeros((RANK, WIDTH), np.float32),
        )
        for path, leaf in jax.tree.leaves_with_path(frozen)
        if leaf.ndim == 3 and path[-2].key in ("query", "value")
    }

    def adapt(own, path, leaf):
        pair = own.get(jax.tree_util.keystr(path))
        return leaf if pair is None else leaf + (pair[0] @ pair[1]).reshape(leaf.shape)

    def loss(params, batch):
        head, own = params
        body = (
            own if kind == "all" else jax.tree.map_with_path(functools.partial(adapt, own), frozen)
        )
        logits = encoder.apply(body, batch[0]) @ head
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    head = rng.standard_normal((WIDTH, 10), np.float32) / 16
    return loss, (head, {"a head": {}, "LoRA": adapted, "all": frozen}[kind]), data


def peers(loss, params, data, rates, seeds, steps):
    """The same runs by hand, with the batches of a sweep."""

    def step(rate, seed, state, t):
        rows = sweeps.batch_indices(ROWS, BATCH, t, seed)
        value, grads = jax.value_and_grad(loss)(state[0], [jnp.asarray(x)[rows] for x in data])
        updates, moments = optax.amsgrad(rate).update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    first = jax.device_put((params, optax.amsgrad(1.0).init(params)))

    def run(rate, seed):
        return jax.lax.scan(functools.partial(step, rate, seed), first, jnp.arange(steps))[1]

    def loop(jitted=jax.jit(step)):  # noqa: B008
        losses = []
        for rate in rates:
            for seed in seeds:
                state = first
                for t in range(steps):
                    state, value = jitted(rate, seed, state, t)
                losses.append(value)
        return losses

    over_rates = jax.jit(jax.vmap(run, (0, None)))
    pairs = np.repeat(rates, len(seeds)), np.tile(seeds, len(rates))
    rivals = {"vmap": lambda: [over_rates(rates, seed) for seed in seeds], "loop": loop}
    return rivals | (
        {"flat": functools.partial(jax.jit(jax.vmap(run)), *pairs)} if seeds[1:] else {}
    )


def transformers():
    columns = "Trained", "Rates", "Seeds", "Sweep", "vs vmap", "vs plain loop", "vs flat vmap"
    table(f"A transformer of width {WIDTH}, batches of {BATCH} x 16 tokens", *columns)
    cases = (
        ("a head", 3, 16, 1, 30, 1),
        ("a head", 3, 64, 1, 30, 1),
        ("a head", 3, 16, 3, 20, 1),
        ("LoRA", 2, 4, 1, 20, 1.2),
        ("all", 2, 4, 1, 20, 1.2),
    )
    for kind, layers, count, seeds, steps, target in cases:
        loss, params, data = fine_tuning(kind, layers)
        system = sweeps.training(loss, params, optax_ada.amsgrad, data=data, batch_size=BATCH)
        grid = {"learning_rate": rates_for(count), "seed": list(range(seeds))}
        rivals = peers(loss, params, data, *grid.values(), steps)
        if count * seeds > 16:
            del rivals["loop"]
        ours = functools.partial(sweeps.sweep, system, grid, steps=steps, progress=False)
        times = race({"ours": ours, **rivals}, rounds=3, settle=False)
        targets = {"vmap": target, "loop": target, "flat": 2}
        ratios = (speedup(times, "ours", *pair) for pair in targets.items())
        row(f"{kind}, {layers} layers", count, seeds, duration(times["ours"]), *ratios)


def own_step(model):
    def init(learning_rate):
        tx = optax_ada.amsgrad(learning_rate)
        return TrainState.create(apply_fn=None, params=model.params, tx=tx)

    @jax.jit
    def step(state, batch):
        loss, grads = jax.value_and_grad(model.loss)(state.params, batch)
        return state.apply_gradients(grads=grads), loss

    return sweeps.from_step(init, step, data=model.data)


def own_steps():
    table("`from_step`, with a `TrainState`", "Model", "Rates", "Sweep", "vs `training`")
    cases = (
        (models.dense((10, 33, 5), 17), 512, 100),
        (models.dense((64, 128, 10), 64), 32, 100),
        (models.transformer(), 8, 30),
    )
    for model, count, steps in cases:
        run = functools.partial(architectures.sweeping, model, rates=rates_for(count), steps=steps)
        systems = {"ours": own_step(model), "training": model.system()}
        times = race({name: functools.partial(run, each) for name, each in systems.items()}, 5)
        row(model.name, count, duration(times["ours"]), speedup(times, "ours", "training", 0.9))


def streams():
    columns = "Model", "Rates", "Source", "A step of all runs", "vs from memory", "vs plain loop"
    table("Streamed batches of 32, 1,000 steps", *columns)
    for widths, count in ((64, 128, 10), 16), ((784, 64, 10), 8):
        model, steps = models.dense(widths, 20_000), 1000
        with tempfile.TemporaryDirectory() as folder:
            files = [pathlib.Path(folder, f"{index}.npy") for index in range(2)]
            list(map(np.save, files, model.data))
            on_disk = tuple(np.load(file, mmap_mode="r") for file in files)
            streamed_row(model, on_disk, rates_for(count), steps)


def streamed_row(model, on_disk, rates, steps):
    rows = np.asarray(jax.vmap(lambda t: sweeps.batch_indices(20_000, 32, t))(np.arange(steps)))

    def loader(step):
        return tuple(np.asarray(array)[rows[step]] for array in on_disk)

    step = jax.jit(
        lambda rate, state, data: dataclasses.replace(model, data=data).step(rate, state)
    )

    def loop():
        for rate in rates:
            state = model.first_state()
            for t in range(steps):
                state, loss = step(rate, state, loader(t))
        return loss

    def sweeping(data, batch_size):
        system = sweeps.training(
            model.loss, model.params, model.ours, data=data, batch_size=batch_size
        )
        return functools.partial(architectures.sweeping, model, system, rates, steps)

    sources = {"memmap": sweeping(on_disk, 32), "function": sweeping(loader, None)}
    times = race(sources | {"memory": sweeping(model.data, 32), "loop": loop}, 5, settle=False)
    for name in sources:
        ratios = speedup(times, name, "memory", 0.8), speedup(times, name, "loop", 1)
        row(model.name.split(",")[0], len(rates), name, duration(times[name] / steps), *ratios)
