"""Can the optimizer bear the sharpness of the loss?"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ada.dynamics._curvature import hessian
from optax_ada.dynamics._curvature.hessian import Loss, Vector
from optax_ada.dynamics._curvature.response import measure
from optax_ada.dynamics._curvature.sharpness import top_eigenvalue
from optax_ada.sweeps import System, TrainingState
from optax_ada.sweeps._shared import matmul_precision, whole_number

_NO_EDGE = "; no stability threshold or ratio, since they hold only for the full batch"


class Stability(NamedTuple):
    """What `stability` returns. Each field is a scalar array.

    Attributes:
        sharpness: The Hessian's top eigenvalue.
        preconditioned_sharpness: The same with the optimizer's weight decay added, scaled as the
            optimizer now scales a steady gradient, apart from the learning rate. For AMSGrad the
            scale is `1 / (sqrt(V) + eps)`.
        threshold: The preconditioned sharpness above which a minimum repels. It is `2 / rate`
            without momentum, and `2 * (1 + b1) / (1 - b1) / rate` with it.
        ratio: `preconditioned_sharpness / threshold`. Above 1, an oscillation grows.

    Example:
        >>> from optax_ada import dynamics
        >>> dynamics.Stability._fields
        ('sharpness', 'preconditioned_sharpness', 'threshold', 'ratio')
    """

    sharpness: jax.Array
    preconditioned_sharpness: jax.Array
    threshold: jax.Array
    ratio: jax.Array


def stability(
    loss_fn: Loss,
    params: optax.Params,
    tx: optax.GradientTransformation,
    opt_state: optax.OptState,
    *,
    iterations: int = 24,
) -> Stability:
    """How close the next update is to the edge of stability. Call it under `jax.jit`.

    The ratio describes the present weights, with the second moments held still. Near 1, the
    learning rate limits the sharpness that training can reach. A low ratio does not mean that
    training is healthy: a network that has collapsed has a flat loss, and a ratio near 0.

    The edge is that of full-batch training. With minibatches a run can blow up at a ratio far
    below 1, whether `loss_fn` is the loss on one batch or on all the data.

    The ratio is measured from `tx` itself. That is right for any optimizer that scales each weight
    on its own and has at most one momentum. For others, such as LAMB, Muon and L-BFGS, and at a
    rate of 0, every field but `sharpness` is NaN. Splitting the ratio into a threshold and a
    preconditioned sharpness needs the rate. So those two are NaN unless the moments are in the
    states of this package, or of Optax's SGD, Adam, AMSGrad, RMSProp, AdaGrad or AdaDelta.

    Args:
        loss_fn: A scalar function of `params`.
        params: The weights: a pytree of arrays.
        tx: The Optax transformation that trains them.
        opt_state: Its present state.
        iterations: Hessian-vector products for each of the two eigenvalues.

    Example:
        >>> import optax
        >>> from optax_ada import dynamics
        >>> tx = optax.sgd(0.4)
        >>> found = dynamics.stability(lambda w: 3 * w**2, 1.0, tx, tx.init(1.0))
        >>> print(f"{found.sharpness:.1f} / {found.threshold:.1f} = {found.ratio:.1f}")
        6.0 / 5.0 = 1.2
    """
    params = hessian.as_weights(params)
    weights = jax.tree.leaves(params)
    with jax.default_matmul_precision(matmul_precision()):
        response = measure(loss_fn, params, tx, opt_state)
        operator = hessian.hessian(loss_fn, params)
        sharpness = top_eigenvalue(operator, weights, iterations)
        if response is None:
            return Stability(sharpness, *jnp.full(3, jnp.nan, sharpness.dtype))
        through_gradient = hessian.scaled(operator, list(map(jnp.sqrt, response.alternating)))

        def pull_back(swing: Vector) -> Vector:
            """How far the optimizer moves the weights against a swing that flips at each step."""
            through_decay = jax.tree.map(jnp.multiply, response.decay, swing)
            return optax.tree.add(through_gradient(swing), through_decay)

        # A swing from +1 to -1 is a move of 2. A stronger pull makes it grow.
        ratio = top_eigenvalue(pull_back, weights, iterations) / 2
    damping = optax.tree.sum(response.steady) / optax.tree.sum(response.alternating)
    ratio, threshold = jnp.where(
        response.valid, jnp.stack([ratio, 2 * damping / response.rate]), jnp.nan
    )
    return Stability(sharpness, ratio * threshold, threshold, ratio)


def with_sharpness(system: System, *, iterations: int = 24) -> System:
    """Adds the fields of `stability`, for the loss on all the data, to a `sweeps.training` system.

    They are observed as `sharpness`, `preconditioned_sharpness`, `stability_threshold` and
    `stability_ratio`. Each record costs many steps, so sweep with `every`. A run in minibatches
    has NaN for the last two: they describe full-batch training, and such a run can blow up far
    below that edge.

    Example:
        >>> import optax
        >>> from optax_ada import dynamics, sweeps
        >>> system = dynamics.with_sharpness(sweeps.training(lambda w: 3 * w**2, 1.0, optax.sgd))
        >>> run = sweeps.sweep(system, {"learning_rate": [0.1]}, steps=1, progress=False).squeeze()
        >>> print(f"{run['sharpness']:.1f} < {run['stability_threshold']:.1f}")
        6.0 < 20.0
    """
    training = system.training
    if not (training and training.full_loss and training.optimizer):
        raise TypeError("with_sharpness needs a system from sweeps.training or study.training.")
    full_loss, optimizer = training.full_loss, training.optimizer
    iterations = whole_number("iterations", iterations, 1)

    def observe(state: TrainingState, /, **point: object) -> dict[str, ArrayLike]:
        def loss(params: optax.Params) -> jax.Array:
            return full_loss(state._replace(params=params), **point)

        tx = optimizer(**point)
        found = stability(loss, state.params, tx, state.opt_state, iterations=iterations)
        if training.draws_batches(point):
            unknown = jnp.full_like(found.ratio, jnp.nan)
            found = found._replace(threshold=unknown, ratio=unknown)
        added = {
            "sharpness": found.sharpness,
            "preconditioned_sharpness": found.preconditioned_sharpness,
            "stability_threshold": found.threshold,
            "stability_ratio": found.ratio,
        }
        own = system.observe(state, **point) if system.observe else {}
        if taken := sorted(own.keys() & added.keys()):
            raise ValueError(
                f"The system already observes {taken[0]!r}, which with_sharpness adds."
            )
        return {**own, **added}

    note = _NO_EDGE if training.draws_batches({}) else ""
    return dataclasses.replace(system, observe=observe, description=system.description + note)
