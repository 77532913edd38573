"""Sweeps with default settings, beside what a user would write by hand."""

import functools
import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import optax_ada
from benchmarks.architectures import rates_for
from benchmarks.optimizers import TORCH_DEVICE
from benchmarks.timing import duration, race, row, speedup, table
from optax_ada import study, sweeps

STEPS = 100


class Network:
    """A multilayer perceptron with its data, for JAX or torch. No widths: the digit network."""

    def __init__(self, widths=None, rows=8):
        rng = np.random.default_rng(0)
        self.name = "-".join(map(str, widths)) + f", batch {rows}" if widths else "digit network"
        self.sigmoid = widths is None
        widths = widths or (28, 28, 28, 28, 1)
        data = study.digits() if self.sigmoid else [rng.random((rows, widths[i])) for i in (0, -1)]
        self.data = tuple(np.float32(array) for array in data)
        self.params = [
            [
                rng.standard_normal(shape, np.float32) / a**0.5
                for shape in [(a, b), (b,)][: 2 - self.sigmoid]
            ]
            for a, b in itertools.pairwise(widths)
        ]

    def loss(self, params, batch, library=jnp):
        x = batch[0]
        for weights, *bias in params:
            sigmoid = jax.nn.sigmoid if library is jnp else torch.sigmoid
            x = sigmoid(x @ weights) if self.sigmoid else library.tanh(x @ weights + bias[0])
        return 0.5 * ((x - batch[1]) ** 2).sum()

    def system(self):
        return sweeps.training(self.loss, self.params, optax_ada.amsgrad, data=self.data)

    def optax_step(self, rate):
        """The first state, and the step, of a run written by hand."""
        tx = optax.amsgrad(rate)

        def step(state):
            loss, grads = jax.value_and_grad(self.loss)(state[0], self.data)
            updates, moments = tx.update(grads, state[1])
            return (optax.apply_updates(state[0], updates), moments), loss

        return (self.params, tx.init(self.params)), step

    def by_hand(self, rate, steps=STEPS):
        state, step = self.optax_step(rate)
        return jax.lax.scan(lambda state, _: step(state), state, length=steps)[1]

    def with_torch(self, rates):
        """`torch.func` gradients, and torch's fused AMSGrad at rate 1, scaled for each run."""
        tensor = functools.partial(torch.tensor, device=TORCH_DEVICE)
        params = jax.tree.map(lambda x: tensor(np.repeat(x[None], len(rates), 0)), self.params)
        batch, rates, weights = (
            jax.tree.map(tensor, self.data),
            tensor(rates),
            jax.tree.leaves(params),
        )
        moves = [torch.zeros_like(weight) for weight in weights]
        optimizer = torch.optim.Adam(moves, lr=1, amsgrad=True, fused=True)
        gradient = torch.vmap(torch.func.grad_and_value(lambda p: self.loss(p, batch, torch)))
        losses = []
        for _ in range(STEPS):
            grads, loss = gradient(params)
            losses.append(loss)
            for move, grad in zip(moves, jax.tree.leaves(grads), strict=True):
                move.zero_().grad = grad.contiguous()
            optimizer.step()
            for weight, move in zip(weights, moves, strict=True):
                weight.addcmul_(move, rates.view(-1, *[1] * (move.ndim - 1)))
        return torch.stack(losses).cpu()


def sweeping(system, rates, steps=STEPS):
    return sweeps.sweep(system, {"learning_rate": rates}, steps=steps, progress=False)


def networks():
    columns = "Network", "Rates", "Sweep", "vs vmap", "vs `lax.map`", "vs torch.func"
    table(f"Sweeps of {STEPS} steps", *columns)
    for network, count, targets in (
        (Network(), 4096, (2.5, None)),
        (Network((3, 11, 1), 21), 8192, (2, None)),
        (Network((10, 33, 5), 17), 2048, (2, None)),
        (Network((17, 23, 29, 7), 40), 1024, (2, None)),
        (Network((21, 75, 3), 100), 512, (2, None)),
        (Network((64, 128, 10), 64), 256, (1.5, 1)),
        (Network((784, 256, 10), 64), 24, (1.5, 1)),
    ):
        rates = rates_for(count)
        rivals = {
            "ours": functools.partial(sweeping, network.system(), rates),
            "vmap": functools.partial(jax.jit(jax.vmap(network.by_hand)), rates),
            "map": functools.partial(
                jax.jit(functools.partial(jax.lax.map, network.by_hand)), rates
            ),
            "torch": functools.partial(network.with_torch, rates),
        }
        times = race(rivals, rounds=3, settle=False)
        ratios = map(functools.partial(speedup, times, "ours"), list(rivals)[1:], (*targets, None))
        row(network.name, f"{count:,}", duration(times["ours"]), *ratios)


def a_million_runs():
    table(
        "The digit network, 10 steps",
        "Runs",
        "Time",
        "For each run",
        "Peak memory beyond the result",
    )
    for count in (100_000, 1_000_000):
        code = f"from benchmarks.million import measure; measure({count})"
        subprocess.run([sys.executable, "-c", code], check=True)
