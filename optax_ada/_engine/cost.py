"""Rough costs of a chunk of runs, read from their traced functions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import ShapeDtypeStruct

from optax_ada import _jaxpr
from optax_ada._engine import layouts
from optax_ada._engine.leaves import nbytes
from optax_ada._engine.sharing import Sharing
from optax_ada._jaxpr import Use

# A matrix product does about this many multiplications in the time of one elementwise operation.
_PRODUCT_SPEED = 8
_SORT_COPIES = 4


class Effort(NamedTuple):
    """One call of a function: its operations, and the array elements that they compute.

    It computes `elements` for each lane, and `shared_elements` once for the whole chunk.
    """

    operations: float
    elements: float
    shared_elements: float

    @classmethod
    def of(cls, uses: Sequence[Use]) -> "Effort":
        return cls(
            sum(use.times for use in uses),
            sum(use.times * _elements(use.equation) for use in uses if use.varies),
            sum(use.times * _elements(use.equation) for use in uses if not use.varies),
        )


class Cost(NamedTuple):
    """What the plan needs to know of a system.

    Attributes:
        live: The array elements that one run's step keeps in memory. Other results are fused.
        peak_bytes: An upper estimate of one run's memory: as if no intermediate were ever freed.
        shared_bytes: The same for what a chunk holds only once, its data included.
        is_small: Whether the step suits the layout with the lanes last.
    """

    step: Effort
    observe: Effort
    live: int
    peak_bytes: int
    shared_bytes: int
    is_small: bool

    @classmethod
    def of(
        cls, functions: layouts.Functions, state: Sequence[ShapeDtypeStruct], sharing: Sharing
    ) -> "Cost":
        step, observe = (
            list(_jaxpr.uses(function.body, sharing.arguments(function)))
            for function in (functions.step, functions.observe)
        )
        own = [spec for spec, varies in zip(state, sharing.state, strict=True) if varies]
        in_lanes = [use.equation for use in step if use.varies]
        products = sum(_size(e) for e in in_lanes if e.primitive.name.startswith(("dot", "conv_")))
        largest = max(map(_size, in_lanes), default=0)
        live = sum(math.prod(spec.shape) for spec in own) + products + largest
        width = max([4, *(spec.dtype.itemsize for spec in state)])
        peak, shared = (
            width * sum(_held(use.equation) for use in step + observe if use.varies == varies)
            for varies in (True, False)
        )
        data = {id(const): const for function in functions for const in function.consts}
        return cls(
            Effort.of(step),
            Effort.of(observe),
            max(live, 1),
            max(2 * nbytes(own) + peak, 1),
            2 * (nbytes(state) - nbytes(own)) + shared + nbytes(list(data.values())),
            layouts.suits_lanes_last([use.equation for use in step]),
        )

    def each_step(self, share_observed: float) -> Effort:
        """The average step, if this share of the steps is recorded."""
        pairs = zip(self.step, self.observe, strict=True)
        return Effort(*(step + share_observed * observe for step, observe in pairs))


def _size(equation: _jaxpr.Equation) -> int:
    return sum(math.prod(_jaxpr.shape_of(var)) for var in equation.outvars)


def _held(equation: _jaxpr.Equation) -> int:
    """The results, and for a scatter the arrays with which a GPU sorts what it adds up."""
    if "scatter" not in equation.primitive.name:
        return _size(equation)
    return _size(equation) + _SORT_COPIES * max(
        math.prod(_jaxpr.shape_of(x)) for x in equation.invars
    )


def _elements(equation: _jaxpr.Equation) -> float:
    if equation.primitive.name != "dot_general":
        return _size(equation)
    (summed, _), _ = equation.params["dimension_numbers"]
    terms = math.prod(_jaxpr.shape_of(equation.invars[0])[axis] for axis in summed)
    return _size(equation) * (1 + terms / _PRODUCT_SPEED)
