"""How sharp is the loss?"""

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import eigh_tridiagonal

from optax_ada.dynamics._curvature import hessian
from optax_ada.dynamics._curvature.hessian import Loss, Operator, Vector
from optax_ada.dynamics._vectors import inner_product
from optax_ada.sweeps._shared import matmul_precision, whole_number

# The previous direction, the current one, and the length that the current one had.
_Lanczos = tuple[Vector, Vector, jax.Array]


def sharpness(
    loss_fn: Loss,
    params: optax.Params,
    preconditioner: optax.Params | None = None,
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
    params = hessian.as_weights(params)
    roots = hessian.preconditioner_roots(preconditioner, params)
    with jax.default_matmul_precision(matmul_precision()):
        operator = hessian.scaled(hessian.hessian(loss_fn, params), roots)
        return top_eigenvalue(operator, jax.tree.leaves(params), iterations)


def top_eigenvalue(operator: Operator, weights: Vector, iterations: int) -> jax.Array:
    """The largest eigenvalue of a symmetric operator on vectors like `weights`."""
    real = hessian.real_type(weights)

    def minus(vector: Vector, factor: jax.Array, other: Vector) -> Vector:
        return [(v - factor * o).astype(v.dtype) for v, o in zip(vector, other, strict=True)]

    def iterate(carry: _Lanczos, _: None) -> tuple[_Lanczos, tuple[jax.Array, jax.Array]]:
        previous, vector, beta = carry
        image = operator(vector)
        alpha = inner_product(image, vector, real)
        rest = minus(minus(image, alpha, vector), beta, previous)
        following, next_beta = hessian.normalized(rest)
        return (vector, following, next_beta), (alpha, beta)

    start, _ = hessian.normalized(hessian.scattered_like(weights))
    count = min(whole_number("iterations", iterations, 1), 2 * optax.tree.size(weights))
    _, (alphas, betas) = jax.lax.scan(iterate, (start, start, jnp.zeros((), real)), length=count)
    # With few weights, the iteration ends early. The zeros that follow are not eigenvalues.
    alphas = jnp.where(betas == 0, alphas[0], alphas)
    # The solver squares the entries, so it gets them at a size of 1.
    scale, top = hessian.peak([alphas, betas]), (count - 1, count - 1)
    entries = alphas / scale, betas[1:] / scale
    return scale * eigh_tridiagonal(*entries, eigvals_only=True, select="i", select_range=top)[0]
