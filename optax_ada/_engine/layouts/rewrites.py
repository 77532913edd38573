"""Replaces the operations that would be wrong, stuck or slow in many lanes at once."""

from collections.abc import Callable, Sequence

import jax

from optax_ada import _jaxpr
from optax_ada._constants import LARGE_BYTES
from optax_ada._engine.layouts import convolutions
from optax_ada._engine.leaves import nbytes

LAPACK = frozenset(
    {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"}
    | {"ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"}
)
_DRAWS = frozenset({"random_bits", "random_fold_in", "random_gamma", "random_split"})

Rewrite = Callable[[_jaxpr.Equation, list[jax.Array]], Sequence[jax.Array]]


def apply(function: _jaxpr.Function, platform: str) -> _jaxpr.Function:
    """The function with its operations replaced, or itself if none needs it."""
    body = function.body
    rewrites = (_rewrite_for(equation, platform) for equation in _jaxpr.equations(body))
    if not (any(rewrites) or _compiles_data_in(body)):
        return function

    def replace(equation: _jaxpr.Equation, arrays: list[jax.Array]) -> Sequence[jax.Array] | None:
        rewrite = _rewrite_for(equation, platform)
        return rewrite(equation, arrays) if rewrite else None

    return _jaxpr.retraced(function, replace)


def _compiles_data_in(body: _jaxpr.Body) -> bool:
    """Whether an inner jit closes over large arrays. Retracing makes them arguments instead."""
    inner = (each for equation in _jaxpr.equations(body) for each in _jaxpr.bodies(equation))
    return any(nbytes(_jaxpr.consts_of(each)) >= LARGE_BYTES for each in inner)


def _rewrite_for(equation: _jaxpr.Equation, platform: str) -> Rewrite | None:
    inside = list(_jaxpr.with_inner(equation))
    if any(map(_draws_for_the_whole_batch, inside)):
        return _lane_by_lane
    # Given a batch, LAPACK waits for XLA's thread pool from inside it, and two such calls deadlock.
    if platform == "cpu" and any(each.primitive.name in LAPACK for each in inside):
        return _lane_by_lane
    is_slow = platform in ("cpu", "gpu") and convolutions.suits(equation)
    return convolutions.as_product if is_slow else None


def _draws_for_the_whole_batch(equation: _jaxpr.Equation) -> bool:
    """Under vmap, the "rbg" generators draw every lane's numbers from the first lane's key."""
    name = equation.primitive.name
    if name in _DRAWS:
        return "rbg" in str(_jaxpr.dtype_of(equation.invars[0]))
    return name == "rng_bit_generator"


def _lane_by_lane(equation: _jaxpr.Equation, arrays: list[jax.Array]) -> Sequence[jax.Array]:
    return jax.custom_batching.sequential_vmap(lambda *lane: _jaxpr.bind(equation, lane))(*arrays)
