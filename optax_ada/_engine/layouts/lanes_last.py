"""Lanes along the last axis, for small systems on a CPU.

Every instruction then works on a full vector of runs, whatever the layers' widths. XLA's own
products and reductions are slow in this layout, so they are written out as sums of slices.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ada import _jaxpr
from optax_ada._engine.layouts.operations import ELEMENTWISE, INLINED
from optax_ada._engine.layouts.vmap import Array
from optax_ada._engine.leaves import Leaves
from optax_ada._jaxpr import Equation, bind, dtype_of, shape_of

Combine = Callable[[jax.Array, jax.Array], jax.Array]

LEAST_VECTOR = 16
"""The fewest lanes that fill a CPU's vector registers."""

_MOST_TERMS = 64
_MOST_MULTIPLICATIONS = 150_000
_MOST_ELEMENTS = 4096
_STORED = frozenset({"div", "dot_general", "logistic", "tanh"})
_REDUCTIONS: dict[str, Combine] = {"reduce_sum": lax.add, "reduce_max": lax.max}


def suits_lanes_last(equations: list[Equation]) -> bool:
    """Whether every array is small, and every product can be written out at a low cost."""
    products = [e for e in equations if e.primitive.name.startswith(("dot", "conv_"))]
    sizes = [math.prod(shape_of(var)) for e in equations for var in e.outvars]
    costs = [_terms(e) * math.prod(shape_of(e.outvars[0])) or math.inf for e in products]
    return max(sizes, default=0) <= _MOST_ELEMENTS and sum(costs) <= _MOST_MULTIPLICATIONS


def _terms(equation: Equation) -> int:
    """The length of a product's sums, or 0 if it is not one that is written out."""
    if equation.primitive.name != "dot_general":
        return 0
    (left, _), (batched, _) = equation.params["dimension_numbers"]
    types = set(map(dtype_of, (*equation.invars, *equation.outvars)))
    if (
        batched
        or len(left) != 1
        or len(types) != 1
        or types.pop() not in (jnp.float32, jnp.float64)
    ):
        return 0
    terms = shape_of(equation.invars[0])[left[0]]
    return terms if terms <= _MOST_TERMS else 0


class _Value(NamedTuple):
    array: jax.Array
    has_lanes: bool = False
    # Whether XLA is sure to have it in memory, and not to compute it again for each reader.
    is_stored: bool = False


@dataclasses.dataclass(frozen=True)
class LanesLast:
    """Holds each array with an axis of runs added."""

    chunk: int

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape, self.chunk)

    def enter(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, 0, -1)

    def leave(self, array: Array) -> Array:
        return array.reshape(array.size // self.chunk, self.chunk).T if array.ndim > 1 else array

    def spread(self, flags: jax.Array, like: jax.Array) -> jax.Array:
        return jnp.broadcast_to(flags, like.shape)

    def evaluate(
        self,
        function: _jaxpr.Function,
        consts: Sequence[jax.Array],
        args: Leaves,
        args_vary: Sequence[bool],
        results_vary: Sequence[bool],
    ) -> Leaves:
        values = [_Value(x, varies, varies) for x, varies in zip(args, args_vary, strict=True)]
        results = _jaxpr.interpret(function.body, consts, values, _Value, self._apply, INLINED)
        return [
            self._spread(value, shape_of(var)) if varies else value.array
            for value, var, varies in zip(results, function.body.outvars, results_vary, strict=True)
        ]

    def _apply(self, equation: Equation, inputs: list[_Value]) -> list[_Value]:
        arrays = [value.array for value in inputs]
        if not any(value.has_lanes for value in inputs):
            return list(map(_Value, bind(equation, arrays)))
        if (result := self._directly(equation, inputs)) is not None:
            name = equation.primitive.name
            moved = name in ("transpose", "squeeze", "reshape") and inputs[0].is_stored
            return [_Value(result, True, moved or name in _STORED)]
        axes = [-1 if value.has_lanes else None for value in inputs]
        results = jax.vmap(lambda *lane: bind(equation, lane), axes, -1)(*arrays)
        return [_Value(result, True, equation.primitive.name in _STORED) for result in results]

    def _directly(self, equation: Equation, inputs: list[_Value]) -> jax.Array | None:
        """The result for operations that vmap would do with the runs first, or slowly."""
        name, params, x = equation.primitive.name, equation.params, inputs[0].array
        shape = shape_of(equation.outvars[0]) if equation.outvars else ()
        if name in ELEMENTWISE:
            return bind(equation, [self._spread(value, shape) for value in inputs])[0]
        if name == "broadcast_in_dim":
            kept = (*params["broadcast_dimensions"], len(shape))
            return lax.broadcast_in_dim(x, (*shape, self.chunk), kept)
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            return lax.reshape(x, (*shape, self.chunk))
        if name == "transpose":
            return lax.transpose(x, (*params["permutation"], len(shape)))
        if name in _REDUCTIONS and x.size and x.dtype in (jnp.float32, jnp.float64):
            for axis in sorted(params["axes"], reverse=True):
                x = self._fold(_REDUCTIONS[name], x, axis)
            return x
        if _terms(equation):
            return self._product(equation, inputs, shape)
        return None

    def _spread(self, value: _Value, shape: tuple[int, ...]) -> jax.Array:
        """Broadcasts a scalar, or an array of the same rank, to `shape` and all lanes."""
        kept = [*range(jnp.ndim(value.array) - value.has_lanes), *[len(shape)] * value.has_lanes]
        return lax.broadcast_in_dim(value.array, (*shape, self.chunk), kept)

    def _fold(self, combine: Combine, x: jax.Array, axis: int) -> jax.Array:
        length = x.shape[axis]
        if length > _MOST_TERMS:
            width = math.isqrt(length)
            whole, rest = jnp.split(x, [length // width * width], axis)
            rows = whole.reshape(*x.shape[:axis], -1, width, *x.shape[axis + 1 :])
            return self._fold(
                combine, jnp.concatenate([self._fold(combine, rows, axis), rest], axis), axis
            )
        return _stored(_folded(combine, x, axis))

    def _product(
        self, equation: Equation, inputs: list[_Value], shape: tuple[int, ...]
    ) -> jax.Array:
        ((left,), (right,)), _ = equation.params["dimension_numbers"]
        a, b = (
            (array if is_stored else _stored(array)) if has_lanes else jnp.expand_dims(array, -1)
            for array, has_lanes, is_stored in inputs
        )
        return _stored(_summed_products(a, b, left, right, (*shape, self.chunk)))


def _stored(array: jax.Array) -> jax.Array:
    """Makes XLA compute the array once, by dividing it by 1: XLA never repeats a division.

    Otherwise XLA copies each sum into every term of the next, at a cost that grows exponentially
    with the layers. An optimization barrier does not help, since JAX 0.10 drops it too early.
    """
    one = np.ones((), array.dtype)
    return lax.div(array, lax.clamp(one, array, one))


# Jitted, so that layers of one shape are traced once.
@functools.partial(jax.jit, static_argnums=(0, 2))
def _folded(combine: Combine, x: jax.Array, axis: int) -> jax.Array:
    parts = [lax.slice_in_dim(x, i, i + 1, axis=axis) for i in range(x.shape[axis])]
    return lax.squeeze(functools.reduce(combine, parts), [axis])


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _summed_products(
    a: jax.Array, b: jax.Array, left: int, right: int, shape: tuple[int, ...]
) -> jax.Array:
    rank, split = len(shape) - 1, a.ndim - 2
    a_shape = (*shape[:split], *[1] * (rank - split), a.shape[-1])
    b_shape = (*[1] * split, *shape[split:-1], b.shape[-1])
    terms = [
        lax.mul(
            lax.reshape(lax.slice_in_dim(a, k, k + 1, axis=left), a_shape),
            lax.reshape(lax.slice_in_dim(b, k, k + 1, axis=right), b_shape),
        )
        for k in range(a.shape[left])
    ]
    return functools.reduce(lax.add, terms)
