"""How sharp is the loss, and how much sharpness can the optimizer bear?"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import eigh_tridiagonal

from optax_ada.dynamics._vectors import (
    finite_or_zero,
    floats_of,
    forward_differentiable,
    inner_product,
    random_like,
)
from optax_ada.sweeps import System, TrainingState, TrainingSystem, whole_number


def sharpness(
    loss_fn: Callable[[Any], jax.Array],
    params: Any,
    preconditioner: Any = None,
    *,
    iterations: int = 24,
) -> jax.Array:
    """The Hessian's largest eigenvalue, by Lanczos iteration on Hessian-vector products.

    It comes out low if the top eigenvalues crowd together and `iterations` are few. It works
    under `jax.jit` and `jax.vmap`.

    Args:
        loss_fn: A scalar function of `params`.
        params: A pytree of arrays.
        preconditioner: A tree like `params` of factors >= 0, for the eigenvalue of `P @ Hessian`.
        iterations: The number of products.

    Example:
        >>> import jax.numpy as jnp
        >>> from optax_ada import dynamics
        >>> print(f"{dynamics.sharpness(lambda w: w[0] ** 2 + 3 * w[1] ** 2, jnp.ones(2)):.3f}")
        6.000
    """
    leaves, structure = jax.tree.flatten(params)
    weights = [jnp.asarray(leaf, jnp.result_type(leaf, 1.0)) for leaf in leaves]
    real = jnp.result_type(float)
    factors = [1.0] * len(leaves) if preconditioner is None else jax.tree.leaves(preconditioner)
    roots = list(map(jnp.sqrt, factors))
    gradient = jax.grad(lambda leaves: loss_fn(jax.tree.unflatten(structure, leaves)))
    _, product = jax.linearize(forward_differentiable(gradient), weights)

    def unit(vector: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        length = jnp.sqrt(inner_product(vector, vector, real))
        return [leaf / jnp.where(length > 0, length, 1) for leaf in vector], length

    def iterate(carry: Any, _: None) -> Any:
        previous, vector, beta = carry
        scaled = [(r * v).astype(w.dtype) for r, v, w in zip(roots, vector, weights, strict=True)]
        image = [root * leaf.conj() for root, leaf in zip(roots, product(scaled), strict=True)]
        alpha = inner_product(image, vector, real)
        rest = jax.tree.map(lambda i, v, p: i - alpha * v - beta * p, image, vector, previous)
        following, next_beta = unit(rest)
        return (vector, following, next_beta), (alpha, beta)

    start, _ = unit([leaf.astype(jnp.result_type(leaf, real)) for leaf in random_like(weights, 0)])
    count = min(whole_number("iterations", iterations, 1), 2 * sum(leaf.size for leaf in weights))
    _, (alphas, betas) = jax.lax.scan(iterate, (start, start, jnp.zeros((), real)), length=count)
    # Once the directions run out, the zeros that follow are no eigenvalues.
    alphas = jnp.where(betas == 0, alphas[0], alphas)
    top = count - 1, count - 1
    return eigh_tridiagonal(alphas, betas[1:], eigvals_only=True, select="i", select_range=top)[0]


def with_sharpness(system: System, *, iterations: int = 24) -> System:
    """Adds observables of curvature to a `sweeps.training` system. Each costs many steps.

    - `sharpness`: the top eigenvalue of the Hessian of the loss on all the data.
    - `preconditioned_sharpness`: the same, scaled as the optimizer now scales a steady gradient,
      apart from the learning rate. For AMSGrad the scale is `1 / (sqrt(V) + eps)`.
    - `stability_threshold`: the preconditioned sharpness above which a minimum repels. It is
      `2 / rate` without momentum, and `2 * (1 + b1) / (1 - b1) / rate` with it.

    The scale and the momentum are measured from the optimizer's response to a small gradient. That
    is right for any optimizer that scales each weight apart and has at most one momentum, but not
    for matrix preconditioners. On a real network the threshold is a guide only.

    Example:
        >>> import optax
        >>> from optax_ada import dynamics, sweeps
        >>> system = dynamics.with_sharpness(sweeps.training(lambda w: 3 * w**2, 1.0, optax.sgd))
        >>> run = sweeps.sweep(system, {"learning_rate": [0.1]}, steps=1, progress=False).squeeze()
        >>> print(f"{run['sharpness']:.1f} < {run['stability_threshold']:.1f}")
        6.0 < 20.0
    """
    if not isinstance(system, TrainingSystem):
        raise TypeError("with_sharpness needs a system from sweeps.training or study.training.")
    training = system

    def observe(state: TrainingState, /, **point: Any) -> dict[str, Any]:
        def loss(params: Any) -> jax.Array:
            return training.full_loss(params, state.model_state)

        steady, alternating = _gains(training.optimizer(**point), state, loss)
        rate = point.get("learning_rate", 1.0)
        scale = jax.tree.unflatten(jax.tree.structure(state.params), [g / rate for g in steady])
        # An optimizer that is between updates, as MultiSteps is, does not respond at all.
        unknown = jnp.where(optax.tree.sum(steady) > 0, 0, jnp.nan)
        preconditioned = sharpness(loss, state.params, scale, iterations=iterations) + unknown
        return {
            **(training.observe(state, **point) if training.observe else {}),
            "sharpness": sharpness(loss, state.params, iterations=iterations),
            "preconditioned_sharpness": preconditioned,
            "stability_threshold": 2 / rate * optax.tree.sum(steady) / optax.tree.sum(alternating),
        }

    return dataclasses.replace(system, observe=observe)


def _gains(tx: optax.GradientTransformation, state: TrainingState, loss: Any) -> tuple[Any, Any]:
    """How far each weight moves for a small steady gradient, and for an alternating one."""
    value, grad = jax.value_and_grad(loss)(state.params)
    extras = {"params": state.params, "value": value, "grad": grad, "value_fn": loss}
    step = functools.partial(optax.with_extra_args_support(tx).update, **extras)
    # The scale that counts includes this step's gradient. At step 0 there is no other.
    moments, rebuild = floats_of(step(grad, state.opt_state)[1])
    zeros = optax.tree.zeros_like(state.params)

    def update(grads: Any, moments: list[jax.Array]) -> Any:
        updates, new = step(grads, rebuild(moments))
        return jax.tree.leaves(updates), floats_of(new)[0]

    carried, responses = optax.tree.zeros_like(moments), []
    for impulse in (optax.tree.ones_like(zeros), zeros, zeros):
        response, carried = jax.jvp(update, (zeros, moments), (impulse, carried))[1]
        responses.append([-finite_or_zero(leaf).real.astype(float) for leaf in response])

    def total(sign: int) -> Any:
        # After its first term, the response to an impulse falls off geometrically.
        return jax.tree.map(
            lambda now, then, later: now + sign * then / (1 - sign * finite_or_zero(later / then)),
            *responses,
        )

    return total(1), total(-1)
