"""The paper's route to chaos with the true optimizers, on one sigmoid neuron."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr

from optax_ada import dynamics, sweeps
from optax_ada._optimizers import adadelta, amsgrad, hyperparameters
from optax_ada.sweeps._shared import name_of, whole_number

# Each optimizer, and the rates that span its cascade. AMSGrad has the `b1` of the paper's listing.
_RECIPES = {
    "amsgrad": (functools.partial(amsgrad, b1=lambda t: 0.9 ** (t + 1)), 0.05, 4.6),
    "adadelta": (functools.partial(adadelta, eps=1e-3), 36.0, 108.0),
}
_STEPS, _TRANSIENT = 9000, 8000


def neuron(optimizer: str | Callable[..., optax.GradientTransformation]) -> sweeps.System:
    """One weight, trained from 0 on `(sigmoid(w) - 1)^2 + 0.005 w^2`. Observes `weight` and `loss`.

    A grid may have an axis `start`, for other first weights.

    Args:
        optimizer: As for `sweeps.training`. Or "amsgrad" for `b1=lambda t: 0.9 ** (t + 1)`, and
            "adadelta" for `eps=1e-3`: with these settings each doubles its way to chaos.

    Example:
        >>> from optax_ada import study, sweeps
        >>> grid = {"learning_rate": [50.0]}
        >>> runs = sweeps.sweep(study.neuron("adadelta"), grid, steps=900, progress=False)
        >>> sorted(round(weight, 1) for weight in runs["weight"].values[0, -4:].tolist())
        [1.7, 1.7, 2.8, 2.8]
    """
    make = _recipe(optimizer)[0] if isinstance(optimizer, str) else optimizer
    system = sweeps.training(_loss, _first_weight, make, observe={"weight": lambda weight: weight})
    name = optimizer if isinstance(optimizer, str) else name_of(optimizer)
    return dataclasses.replace(system, description=f"one neuron, {name}")


def cascade(optimizer: str, count: int = 1000, *, progress: bool = True) -> xr.Dataset:
    """Sweeps `neuron(optimizer)` in float64, over `count` rates that span its route to chaos.

    Args:
        optimizer: "amsgrad" (rates 0.05 to 4.6) or "adadelta" (36 to 108).
        count: The number of rates.
        progress: Shows a progress bar.

    Returns:
        The report of `dynamics.diagnose`, and `weight` over the last 1,000 of 9,000 steps.

    Example:
        >>> from optax_ada import study
        >>> study.cascade("adadelta", 7, progress=False)["period"].values[:4].tolist()
        [1, 2, 4, 0]
    """
    _, low, high = _recipe(optimizer)
    grid = {"learning_rate": np.linspace(low, high, whole_number("count", count, 2))}
    plain = neuron(optimizer)

    # `diagnose` records only what the step observes.
    def step(
        state: sweeps.TrainingState, t: jax.Array, /, **point: object
    ) -> tuple[sweeps.TrainingState, dict[str, jax.Array]]:
        new, seen = plain.step(state, t, **point)
        return new, {**seen, "weight": state.params}

    system = dataclasses.replace(plain, step=step, observe=None)
    with jax.enable_x64():
        return dynamics.diagnose(
            system, grid, steps=_STEPS, transient=_TRANSIENT, record=["weight"], progress=progress
        )


def _recipe(name: str) -> tuple[Callable[..., optax.GradientTransformation], float, float]:
    hyperparameters.choice("optimizer", name, _RECIPES)
    return _RECIPES[name]


def _first_weight(key: jax.Array, start: float = 0.0) -> jax.Array:
    return jnp.asarray(start, float)


def _loss(weight: jax.Array) -> jax.Array:
    return (jax.nn.sigmoid(weight) - 1) ** 2 + 0.005 * weight**2
