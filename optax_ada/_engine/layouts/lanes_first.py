"""Lanes along the first axis, as `jax.vmap` has them, with two changes for the CPU.

- Elementwise work on the state is done on flat arrays. XLA vectorizes the last axis only, and a
  layer's width is often short or odd.
- Matrix products get the layout of XLA's fast batched kernel, so that no weight is transposed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_ada import _jaxpr
from optax_ada._engine.layouts.operations import ELEMENTWISE, INLINED
from optax_ada._engine.layouts.vmap import Vmap
from optax_ada._engine.leaves import Leaves
from optax_ada._jaxpr import Equation, bind

_REDUCTIONS = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"})
# A shared factor is repeated for each run if it is at most this many times the other's size.
_MOST_REPEATED = 4


class LanesFirst(Vmap):
    """Holds each array as (chunk, size), or as (chunk,) for a scalar."""

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.chunk, math.prod(shape)) if shape else (self.chunk,)

    def evaluate(
        self,
        function: _jaxpr.Function,
        consts: Sequence[jax.Array],
        args: Leaves,
        args_vary: Sequence[bool],
        results_vary: Sequence[bool],
    ) -> Leaves:
        def one_lane(*arrays: jax.Array) -> Leaves:
            shapes = map(_jaxpr.shape_of, function.body.invars)
            values = [
                _Value(array, shape, varies and len(shape) > 1)
                for array, shape, varies in zip(arrays, shapes, args_vary, strict=True)
            ]
            results = _jaxpr.interpret(function.body, consts, values, _Value.of, _apply, INLINED)
            return [
                result.flat if varies else result.shaped
                for result, varies in zip(results, results_vary, strict=True)
            ]

        return self._in_each_lane(one_lane, args, args_vary, results_vary)


@dataclasses.dataclass
class _Value:
    array: jax.Array
    shape: tuple[int, ...]
    is_flat: bool = False
    # For a matrix product: computes its transpose directly, by swapping the factors.
    transposed: Callable[[], jax.Array] | None = None

    @classmethod
    def of(cls, array: jax.Array, transposed: Callable[[], jax.Array] | None = None) -> "_Value":
        return cls(array, jnp.shape(array), False, transposed)

    @functools.cached_property
    def shaped(self) -> jax.Array:
        return lax.reshape(self.array, self.shape) if self.is_flat else self.array

    @functools.cached_property
    def flat(self) -> jax.Array:
        return self.array if self.is_flat or not self.shape else jnp.ravel(self.array)


def _apply(equation: Equation, inputs: list[_Value]) -> list[_Value]:
    if result := _rearranged(equation, inputs):
        return [result]
    return list(map(_Value.of, bind(equation, [value.shaped for value in inputs])))


def _rearranged(equation: Equation, inputs: list[_Value]) -> _Value | None:
    """The equation's result by a faster route, if there is one."""
    name, params = equation.primitive.name, equation.params
    shapes = {value.shape for value in inputs} - {()}
    if any(value.is_flat for value in inputs) and len(shapes) == 1:
        (shape,) = shapes
        if name in ELEMENTWISE:
            return _Value(bind(equation, [value.flat for value in inputs])[0], shape, True)
        if name in _REDUCTIONS and len(params["axes"]) == len(shape):
            return _Value.of(bind(equation, [inputs[0].flat], axes=(0,))[0])
    if name == "dot_general" and all(len(value.shape) == 2 for value in inputs):
        contracted, batched = params["dimension_numbers"]
        if len(contracted[0]) == 1 and not batched[0]:
            a, b = ((value.shaped, axis) for value, (axis,) in zip(inputs, contracted, strict=True))
            return _Value.of(_product(equation, *a, *b), lambda: _product(equation, *b, *a))
    flips = [value.transposed for value in inputs if value.transposed]
    if name == "transpose" and flips and params["permutation"] == (1, 0):
        return _Value.of(flips[0]())
    if name == "add_any" and len(flips) == 2:
        return _Value.of(inputs[0].array + inputs[1].array, lambda: flips[0]() + flips[1]())
    return None


def _product(equation: Equation, a: jax.Array, a_axis: int, b: jax.Array, b_axis: int) -> jax.Array:
    if a_axis == 0:
        # The barrier stops XLA from folding the transpose back into a slower kernel.
        a = lax.optimization_barrier(a.T)
    if a.size <= _MOST_REPEATED * b.size:
        a = _batched_like(a, b)
    return bind(equation, [a, b], dimension_numbers=(((1,), (b_axis,)), ((), ())))[0]


@jax.custom_batching.custom_vmap
def _batched_like(shared: jax.Array, other: jax.Array) -> jax.Array:
    """Under vmap, repeats a shared factor. Else XLA would transpose the other and the result."""
    return shared


@_batched_like.def_vmap
def _repeat(
    size: int, batched: list[bool], shared: jax.Array, other: jax.Array
) -> tuple[jax.Array, bool]:
    return (shared if batched[0] else jnp.broadcast_to(shared, (size, *shared.shape))), True
