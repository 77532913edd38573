"""In which directions is the loss sharpest?"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ada.dynamics._curvature import hessian
from optax_ada.dynamics._curvature.hessian import Loss, Operator, Vector
from optax_ada.dynamics._vectors import dimension
from optax_ada.sweeps._shared import matmul_precision, whole_number

# The basis has this many vectors more than twice `count`.
_SPARE = 10
_MOST_RESTARTS = 200


class _Search(NamedTuple):
    """Thick-restart Lanczos iteration.

    Attributes:
        basis: Orthonormal vectors along each leaf's first axis. Those not yet made are zero.
        projected: The operator within the basis.
        known: How many vectors the last restart kept. The next in the basis is the one to apply.
        errors: The relative residual of each pair that was asked for.
        checked: The values when they last converged. A fresh vector then searched for more.
    """

    basis: Vector
    projected: jax.Array
    known: jax.Array
    errors: jax.Array
    checked: jax.Array
    restarts: jax.Array
    is_done: jax.Array


def eigenpairs(
    loss_fn: Loss,
    params: optax.Params,
    preconditioner: optax.Params | None = None,
    *,
    count: int,
) -> tuple[jax.Array, optax.Params]:
    """The Hessian's `count` largest eigenvalues, and their eigenvectors.

    It runs Lanczos iteration with restarts until the pairs converge, and then again from a fresh
    vector, so it finds repeated eigenvalues too. It holds about `4 * count + 22` copies of the
    weights, and works under `jax.jit`.

    Args:
        loss_fn: A scalar function of `params`.
        params: A pytree of arrays.
        preconditioner: A tree like `params` of factors >= 0, for the pairs of `P @ Hessian`.
        count: How many pairs.

    Returns:
        The values in descending order, and vectors of length 1: a tree like `params` whose leaves
        have a leading axis of `count`. A value that did not converge is NaN.

    Example:
        >>> import jax.numpy as jnp
        >>> from optax_ada import dynamics
        >>> loss = lambda w: w[0] ** 2 + 3 * w[1] ** 2 - 9 * w[2] ** 2
        >>> values, vectors = dynamics.eigenpairs(loss, jnp.ones(3), count=2)
        >>> [round(value, 3) for value in values.tolist()], abs(vectors).argmax(1).tolist()
        ([6.0, 2.0], [1, 0])
    """
    params = hessian.as_weights(params)
    weights, structure = jax.tree.flatten(params)
    size = dimension(weights)
    count = whole_number("count", count, 1, size)
    roots = hessian.preconditioner_roots(preconditioner, params)
    with jax.default_matmul_precision(matmul_precision()):
        operator = hessian.scaled(hessian.hessian(loss_fn, params), roots)
        values, symmetric = _largest_pairs(operator, weights, size, count)
    vectors = jax.tree.map(jnp.multiply, roots, symmetric)
    return values, jax.tree.unflatten(structure, jax.vmap(_unit)(vectors))


def _largest_pairs(
    operator: Operator, weights: Vector, size: int, count: int
) -> tuple[jax.Array, Vector]:
    rows = min(2 * count + _SPARE, size)
    real = hessian.real_type(weights)
    tolerance = max(float(jnp.finfo(leaf).eps) for leaf in weights) ** 0.75

    def fresh(basis: Vector, seed: jax.Array) -> Vector:
        return _unit(_outside(hessian.scattered_like(weights, seed), basis)[0])

    def extend(
        seed: jax.Array, index: jax.Array, carry: tuple[Vector, jax.Array, jax.Array]
    ) -> tuple[Vector, jax.Array, jax.Array]:
        basis, projected, _ = carry
        rest, parts, length = _outside(operator([leaf[index] for leaf in basis]), basis)
        projected = projected.at[index].set(parts[:rows]).at[:, index].set(parts[:rows])
        # If the product lies within the basis, continue from a new random vector.
        following = jax.lax.cond(
            length > 0, lambda: _unit(rest), lambda: fresh(basis, seed + index)
        )
        return _with_row(basis, index + 1, following), projected, length

    def restart(search: _Search) -> _Search:
        seed = (rows + 1) * (search.restarts + 1)
        start = search.basis, search.projected, jnp.zeros((), real)
        extended = functools.partial(extend, seed)
        basis, projected, length = jax.lax.fori_loop(search.known, rows, extended, start)
        values, rotation = jnp.linalg.eigh(projected)
        values, rotation = values[::-1], rotation.T[::-1]
        scale = jnp.maximum(abs(values).max(), jnp.finfo(real).tiny)
        errors = abs(length * rotation[:, -1]) / scale
        # One start vector finds only one of several equal eigenvalues. So the search ends only when
        # a fresh vector has found the next value down, and has changed none above it.
        converged = (errors[:count] <= tolerance).all()
        unchanged = (abs(values[:count] - search.checked) <= 10 * tolerance * scale).all()
        next_is_known = (errors[count : count + 1] <= tolerance**0.5).all()
        is_done = (rows == size) | (converged & unchanged & next_is_known) | jnp.isnan(scale)
        begins_anew = converged & ~unchanged
        known = jnp.where(begins_anew, count, (count + rows) // 2)
        is_kept = jnp.arange(rows) < known
        kept = _combined(jnp.pad(rotation * is_kept[:, None], (0, 1)), basis)
        last = [leaf[rows] for leaf in basis]
        following = jax.lax.cond(begins_anew, lambda: fresh(kept, seed + rows), lambda: last)
        return _Search(
            _with_row(kept, known, following),
            jnp.diag(values * is_kept),
            known.astype(jnp.int32),
            errors[:count],
            jnp.where(begins_anew, values[:count], search.checked),
            search.restarts + 1,
            is_done,
        )

    zeros = jax.vmap(lambda _: [jnp.zeros_like(hessian.widened(leaf)) for leaf in weights])
    zero, unknown = jnp.int32(0), jnp.full(count, jnp.inf, real)
    basis = _with_row(
        zeros(jnp.arange(rows + 1)), zero, _unit(hessian.scattered_like(weights, zero))
    )
    first = _Search(
        basis, jnp.zeros((rows, rows), real), zero, unknown, unknown, zero, jnp.bool(False)
    )
    found = jax.lax.while_loop(lambda s: ~s.is_done & (s.restarts < _MOST_RESTARTS), restart, first)
    values = jnp.where(found.errors <= tolerance**0.5, found.projected.diagonal()[:count], jnp.nan)
    return values, [leaf[:count] for leaf in found.basis]


def _with_row(stack: Vector, index: jax.Array, vector: Vector) -> Vector:
    return [
        jax.lax.dynamic_update_index_in_dim(leaf, row.astype(leaf.dtype), index, 0)
        for leaf, row in zip(stack, vector, strict=True)
    ]


def _outside(vector: Vector, basis: Vector) -> tuple[Vector, jax.Array, jax.Array]:
    """What `vector` adds to the basis, its parts along the basis, and the length of the former.

    The length is 0 if what is left is only rounding.
    """
    parts = _overlaps(basis, vector)
    once = optax.tree.sub(vector, _combined(parts, basis))
    # One pass leaves rounding errors along the basis. A second removes them.
    errors = _overlaps(basis, once)
    twice = optax.tree.sub(once, _combined(errors, basis))
    length = _length(twice)
    return twice, parts + errors, jnp.where(2 * length < _length(once), 0, length)


def _overlaps(stack: Vector, vector: Vector) -> jax.Array:
    """The inner product of each row of `stack` with `vector`."""
    products = [
        jnp.einsum("i...,...->i", a.conj(), b, precision="highest", out_sharding=_whole(a)).real
        for a, b in zip(stack, vector, strict=True)
    ]
    return sum(products[1:], products[0])


def _whole(array: jax.Array) -> jax.NamedSharding | None:
    """Where a sum over explicitly sharded axes goes: to every device."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None


def _combined(factors: jax.Array, stack: Vector) -> Vector:
    return [
        jnp.tensordot(factors.astype(leaf.dtype), leaf, 1, precision="highest") for leaf in stack
    ]


def _length(vector: Vector) -> jax.Array:
    return hessian.normalized(vector)[1]


def _unit(vector: Vector) -> Vector:
    return hessian.normalized(vector)[0]
