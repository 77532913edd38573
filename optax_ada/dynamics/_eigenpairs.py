"""In which directions is the loss sharpest?"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ada.dynamics import _hessian
from optax_ada.dynamics._hessian import Loss, Operator, Vector
from optax_ada.dynamics._vectors import inner_product
from optax_ada.sweeps import whole_number

# The basis grows by blocks of `count` vectors and a few spare ones, which speed up the last pairs.
_SPARE = 2
# How many blocks the basis holds, and how many of them a restart keeps.
_BLOCKS, _KEPT_BLOCKS = 6, 2
_MOST_RESTARTS = 100


class _Search(NamedTuple):
    """Orthonormal vectors along each leaf's first axis, best first, and the operator's images."""

    basis: Vector
    images: Vector
    values: jax.Array
    errors: jax.Array
    restarts: jax.Array


def eigenpairs(
    loss_fn: Loss,
    params: optax.Params,
    preconditioner: optax.Params | None = None,
    *,
    count: int,
) -> tuple[jax.Array, optax.Params]:
    """The Hessian's `count` largest eigenvalues, and their eigenvectors.

    It runs block Lanczos iteration with restarts until the pairs converge, so it finds repeated
    eigenvalues too. It holds `12 * (count + 2)` copies of the weights, and works under `jax.jit`.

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
    params = _hessian.as_weights(params)
    weights, structure = jax.tree.flatten(params)
    size = sum(leaf.size * (1 + jnp.iscomplexobj(leaf)) for leaf in weights)
    count = whole_number("count", count, 1, size)
    roots = _hessian.preconditioner_roots(preconditioner, params)
    operator = _hessian.scaled(_hessian.hessian(loss_fn, params), roots)
    values, symmetric = _largest_pairs(operator, weights, size, count)
    vectors = jax.tree.map(jnp.multiply, roots, symmetric)
    return values, jax.tree.unflatten(structure, jax.vmap(_unit)(vectors))


def _largest_pairs(
    operator: Operator, weights: Vector, size: int, count: int
) -> tuple[jax.Array, Vector]:
    block, blocks = count + _SPARE, _BLOCKS
    if block * blocks >= size:  # One block spans everything.
        block, blocks = size, 1
    rows = block * blocks
    real = _hessian.real_type(weights)
    tolerance = max(float(jnp.finfo(leaf).eps) for leaf in weights) ** 0.75

    def extend(index: jax.Array, search: _Search) -> _Search:
        # Continue from the block before, or after a restart from the best vectors.
        is_first = (search.restarts > 0) & (index == _KEPT_BLOCKS)
        source = jnp.where(is_first, 0, jnp.maximum(index - 1, 0)) * block
        images = [jax.lax.dynamic_slice_in_dim(leaf, source, block) for leaf in search.images]
        seeds = rows * search.restarts + index * block + jnp.arange(block)
        fresh = jax.vmap(lambda seed: _hessian.scattered_like(weights, seed))(seeds)
        vectors = _new_directions(images, search.basis, fresh)
        basis, images = jax.tree.map(
            lambda stack, new: jax.lax.dynamic_update_slice_in_dim(stack, new, index * block, 0),
            (search.basis, search.images),
            (vectors, jax.lax.map(operator, vectors)),
        )
        return search._replace(basis=basis, images=images)

    def restart(search: _Search) -> _Search:
        first = jnp.where(search.restarts == 0, 0, _KEPT_BLOCKS)
        search = jax.lax.fori_loop(first, blocks, extend, search)
        values, rotation = jnp.linalg.eigh(_overlaps(search.basis, search.images))
        kept = jnp.arange(rows) < _KEPT_BLOCKS * block
        values, rotation = values[::-1], rotation.T[::-1] * kept[:, None]
        basis, images = _combined(rotation, search.basis), _combined(rotation, search.images)
        best = jax.tree.map(lambda leaf: leaf[:count], (values, basis, images))
        misses = jax.vmap(
            lambda value, vector, image: _length(optax.tree.add_scale(image, -value, vector))
        )(*best)
        errors = misses / jnp.maximum(abs(values).max(), jnp.finfo(real).tiny)
        return _Search(basis, images, values[:count], errors, search.restarts + 1)

    def unfinished(search: _Search) -> jax.Array:
        most = _MOST_RESTARTS if rows < size else 1
        return (search.errors.max() > tolerance) & (search.restarts < most)

    zeros = jax.vmap(lambda _: [jnp.zeros_like(_hessian.widened(leaf)) for leaf in weights])
    empty, ones = zeros(jnp.arange(rows)), jnp.ones(count, real)
    found = jax.lax.while_loop(unfinished, restart, _Search(empty, empty, ones, ones, jnp.int32(0)))
    values = jnp.where(found.errors <= tolerance**0.5, found.values, jnp.nan)
    return values, [leaf[:count] for leaf in found.basis]


def _overlaps(left: Vector, right: Vector) -> jax.Array:
    """The inner product of each row of `left` with each row of `right`."""
    products = [
        jnp.einsum("i...,j...->ij", a.conj(), b, precision="highest", out_sharding=_whole(a)).real
        for a, b in zip(left, right, strict=True)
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


def _new_directions(vectors: Vector, basis: Vector, fresh: Vector) -> Vector:
    """Orthonormal rows for what `vectors` add to `basis`, with `fresh` to fill the rest."""
    eps = jnp.finfo(_hessian.real_type(vectors)).eps

    def outside_basis(vectors: Vector) -> Vector:
        return optax.tree.sub(vectors, _combined(_overlaps(vectors, basis), basis))

    def orthonormal(vectors: Vector) -> tuple[Vector, jax.Array]:
        """Also says which rows stand for more than rounding errors."""
        squares, rotation = jnp.linalg.eigh(_overlaps(vectors, vectors))
        scales = jnp.maximum(squares, eps) ** -0.5
        return _combined(scales[:, None] * rotation.T, vectors), squares > 100 * eps

    def unit_or_zero(vector: Vector) -> Vector:
        return optax.tree.scale(_length(vector) > 10 * eps, _unit(vector))

    vectors, real = orthonormal(jax.vmap(unit_or_zero)(outside_basis(jax.vmap(_unit)(vectors))))
    vectors = jax.vmap(optax.tree.where)(real, vectors, jax.vmap(_unit)(fresh))
    # One pass leaves errors that it has itself magnified. A second removes them.
    return jax.lax.fori_loop(0, 2, lambda _, v: orthonormal(outside_basis(v))[0], vectors)


def _length(vector: Vector) -> jax.Array:
    return jnp.sqrt(inner_product(vector, vector, _hessian.real_type(vector)))


def _unit(vector: Vector) -> Vector:
    length = _length(vector)
    return [(leaf / jnp.where(length > 0, length, 1)).astype(leaf.dtype) for leaf in vector]
