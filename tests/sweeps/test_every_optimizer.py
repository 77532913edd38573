"""Every optimizer of Optax in a sweep, against the loop that its manual asks for."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from optax_ada import sweeps
from tests.sweeps.support import as_a_sweep_multiplies, quiet_sweep

START = {"w": np.float32([[1, -2], [0.5, 3]])}


def loss(params):
    return jnp.sum(jnp.cosh(params["w"] / 2) * np.float32([1, 2]))


def sam(opaque_mode):
    def make(learning_rate):
        ascent = optax.chain(contrib.normalize(), optax.sgd(0.1))
        inner = contrib.sam(optax.sgd(learning_rate), ascent, opaque_mode=opaque_mode)
        return optax.chain(optax.clip(9), inner)

    return make


def takes_only_a_rate(make):
    parameters = inspect.signature(make).parameters
    required = {name for name, each in parameters.items() if each.default is each.empty}
    return "learning_rate" in parameters and required <= {"learning_rate"}


NAMED = {
    name: make
    for module in (optax, contrib)
    for name, make in vars(module).items()
    if inspect.isfunction(make) and takes_only_a_rate(make) and not name.startswith("scale_by")
    # Optax deprecates it.
    if name != "optimistic_adam"
}
BUILT = {
    "sam": sam(False),
    "opaque sam": sam(True),
    "polyak_sgd": lambda learning_rate: optax.polyak_sgd(learning_rate),
    "noisy_sgd": lambda learning_rate: optax.noisy_sgd(learning_rate, key=0),
    "mechanize": lambda learning_rate: contrib.mechanize(optax.sgd(learning_rate)),
    "plateau": lambda learning_rate: optax.chain(
        optax.sgd(learning_rate), contrib.reduce_on_plateau()
    ),
    "complex": lambda learning_rate: contrib.split_real_and_imaginary(optax.adam(learning_rate)),
    "MultiSteps": lambda learning_rate: optax.MultiSteps(optax.sgd(learning_rate), 2),
}


@as_a_sweep_multiplies()
def by_hand(name, tx, steps):
    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        extra = {}
        if "sam" in name:
            extra = {"grad_fn": lambda at, _: jax.grad(loss)(at)}
        elif name == "sophia":
            extra = {"obj_fn": loss}
        elif name == "lbfgs":
            extra = {"value": value, "grad": grads, "value_fn": loss}
        elif name in ("polyak_sgd", "momo", "momo_adam", "plateau"):
            extra = {"value": value}
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state, value

    params, state, values = START, tx.init(START), []
    for _ in range(steps):
        params, state, value = step(params, state)
        values.append(value)
    return values


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * ("sam" not in n)) for n in NAMED | BUILT],
)
def test_a_sweep_gives_the_hand_run_losses(name):
    make = (NAMED | BUILT)[name]
    runs = quiet_sweep(sweeps.training(loss, START, make), {"learning_rate": [0.01, 0.1]}, steps=6)
    np.testing.assert_allclose(runs["loss"][1], by_hand(name, make(0.1), 6), rtol=1e-4)


def test_private_gradients_are_refused():
    system = sweeps.training(loss, START, lambda rate: contrib.dpsgd(rate, 1.0, 0.0, 0))
    with pytest.raises(TypeError, match="a gradient for each example"):
        quiet_sweep(system, {"rate": [0.1]}, steps=1)
