"""Evaluates a traced function in the array layouts that are fast under vmap on a CPU.

The arithmetic is unchanged, and the function was traced with its real shapes. Two things change:

- Elementwise work on the state is done on flat arrays. XLA vectorizes the last axis only, and a
  layer's width is often short or odd.
- Matrix products get the layout of XLA's fast batched kernel, so no weight is transposed.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

_ELEMENTWISE = frozenset(
    {"abs", "add", "add_any", "and", "clamp", "convert_element_type", "div", "eq", "exp", "ge"}
    | {"gt", "integer_pow", "is_finite", "le", "log", "lt", "max", "min", "mul", "ne", "neg", "not"}
    | {"or", "pow", "reduce_precision", "rsqrt", "select_n", "sign", "sqrt", "square", "sub"}
)
_REDUCTIONS = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"})


@dataclasses.dataclass
class _Value:
    array: Any
    shape: tuple[int, ...]
    is_flat: bool = False
    # For a matrix product: computes its transpose directly, by swapping the factors.
    transposed: Callable[[], jax.Array] | None = None

    @classmethod
    def of(cls, array: Any) -> "_Value":
        return cls(array, jnp.shape(array))

    @functools.cached_property
    def shaped(self) -> Any:
        return lax.reshape(self.array, self.shape) if self.is_flat else self.array

    @functools.cached_property
    def flat(self) -> Any:
        return self.array if self.is_flat or not self.shape else jnp.ravel(self.array)


def evaluate(
    jaxpr: core.Jaxpr, consts: Sequence[Any], state: Sequence[Any], others: Sequence[Any], cpu: bool
) -> list[Any]:
    """Calls `jaxpr` on `state` and then `others`. The state and all results are flat, or 0-D."""
    shapes = [var.aval.shape for var in jaxpr.invars]  # type: ignore[attr-defined]
    flat = [_Value(leaf, shape, len(shape) > 1) for leaf, shape in zip(state, shapes, strict=False)]
    return [out.flat for out in _run(jaxpr, consts, [*flat, *map(_Value.of, others)], cpu)]


def _run(jaxpr: core.Jaxpr, consts: Sequence[Any], args: list[_Value], cpu: bool) -> list[_Value]:
    values = dict(zip(jaxpr.constvars, map(_Value.of, consts), strict=True))
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(var: Any) -> _Value:
        return _Value.of(var.val) if isinstance(var, core.Literal) else values[var]

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        outputs = _rearranged(equation, inputs) if cpu else None
        if outputs is None:
            outputs = list(map(_Value.of, _bind(equation, [value.shaped for value in inputs])))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _bind(equation: core.JaxprEqn, arrays: Sequence[Any], **changes: Any) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params | changes))
    return result if primitive.multiple_results else [result]


def _rearranged(equation: core.JaxprEqn, inputs: list[_Value]) -> list[_Value] | None:
    """The equation's results by a faster route, or None if there is none."""
    name, params = equation.primitive.name, equation.params
    shapes = {value.shape for value in inputs} - {()}
    if name == "jit":
        return _run(params["jaxpr"].jaxpr, params["jaxpr"].consts, inputs, cpu=True)
    if any(value.is_flat for value in inputs) and len(shapes) == 1:
        (shape,) = shapes
        if name in _ELEMENTWISE:
            return [_Value(_bind(equation, [value.flat for value in inputs])[0], shape, True)]
        if name in _REDUCTIONS and len(params["axes"]) == len(shape):
            return [_Value.of(_bind(equation, [inputs[0].flat], axes=(0,))[0])]
    if name == "dot_general" and all(len(value.shape) == 2 for value in inputs):
        contracted, batched = params["dimension_numbers"]
        if len(contracted[0]) == 1 and not batched[0]:
            factors = [
                (value.shaped, axis) for value, (axis,) in zip(inputs, contracted, strict=True)
            ]
            product = _Value.of(_product(equation, *factors))
            product.transposed = lambda: _product(equation, *reversed(factors))
            return [product]
    flips = [value.transposed for value in inputs if value.transposed]
    if name == "transpose" and flips and params["permutation"] == (1, 0):
        return [_Value.of(flips[0]())]
    if name == "add_any" and len(flips) == 2:
        total = _Value.of(inputs[0].array + inputs[1].array)
        total.transposed = lambda: flips[0]() + flips[1]()
        return [total]
    return None


def _product(equation: core.JaxprEqn, left: tuple[Any, int], right: tuple[Any, int]) -> jax.Array:
    (a, a_axis), (b, b_axis) = left, right
    if a_axis == 0:
        # The barrier stops XLA from folding the transpose back into a slower kernel.
        a = lax.optimization_barrier(a.T)
    if a.size <= b.size:
        a = _batched_like(a, b)
    return _bind(equation, [a, b], dimension_numbers=(((1,), (b_axis,)), ((), ())))[0]


@jax.custom_batching.custom_vmap
def _batched_like(shared: jax.Array, other: jax.Array) -> jax.Array:
    """Under vmap, repeats a small shared factor. Else XLA would transpose the larger one."""
    return shared


@_batched_like.def_vmap
def _repeat(size: int, batched: list[bool], shared: jax.Array, other: jax.Array) -> Any:
    return (shared if batched[0] else jnp.broadcast_to(shared, (size, *shared.shape))), True
