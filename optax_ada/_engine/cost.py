"""Rough costs of one run, read from its traced functions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import ShapeDtypeStruct

from optax_ada import _jaxpr
from optax_ada._engine import layouts
from optax_ada._engine.leaves import nbytes

# A matrix product does about this many multiplications in the time of one elementwise operation.
_PRODUCT_SPEED = 8


class Effort(NamedTuple):
    """One call of a function: its operations, and the array elements that they compute."""

    operations: float
    elements: float

    @classmethod
    def of(cls, function: _jaxpr.Function) -> "Effort":
        counted = list(_jaxpr.repeated_equations(function.body))
        elements = sum(times * _elements(equation) for equation, times in counted)
        return cls(sum(times for _, times in counted), elements)


class Cost(NamedTuple):
    """What the plan needs to know of a system.

    Attributes:
        live: The array elements that one step keeps in memory. Other results are fused.
        peak_bytes: An upper estimate of one run's memory: as if no intermediate were ever freed.
        is_small: Whether the step suits the layout with the lanes last.
    """

    step: Effort
    observe: Effort
    live: int
    peak_bytes: int
    is_small: bool

    @classmethod
    def of(cls, functions: layouts.Functions, state: Sequence[ShapeDtypeStruct]) -> "Cost":
        step, observe = (
            list(_jaxpr.equations(function.body))
            for function in (functions.step, functions.observe)
        )
        products = sum(_size(e) for e in step if e.primitive.name.startswith(("dot", "conv_")))
        largest = max(map(_size, step), default=0)
        live = sum(math.prod(spec.shape) for spec in state) + products + largest
        width = max([4, *(spec.dtype.itemsize for spec in state)])
        peak = 2 * nbytes(list(state)) + width * sum(map(_size, step + observe))
        efforts = Effort.of(functions.step), Effort.of(functions.observe)
        return cls(*efforts, max(live, 1), max(peak, 1), layouts.suits_lanes_last(step))

    def each_step(self, share_observed: float) -> Effort:
        """The average step, if this share of the steps is recorded."""
        pairs = zip(self.step, self.observe, strict=True)
        return Effort(*(step + share_observed * observe for step, observe in pairs))


def _size(equation: _jaxpr.Equation) -> int:
    return sum(math.prod(_jaxpr.shape_of(var)) for var in equation.outvars)


def _elements(equation: _jaxpr.Equation) -> float:
    if equation.primitive.name != "dot_general":
        return _size(equation)
    (summed, _), _ = equation.params["dimension_numbers"]
    terms = math.prod(_jaxpr.shape_of(equation.invars[0])[axis] for axis in summed)
    return _size(equation) * (1 + terms / _PRODUCT_SPEED)
