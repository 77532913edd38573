"""A convolution as shifted slices, joined, and one matrix product.

XLA's own convolution is slow under vmap, and on a CPU also inside a loop.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_ada import _jaxpr

# More slices than this take too long to compile.
_MOST_SLICES = 64
# The slices repeat the image for each place in the kernel. XLA's convolution needs no such copy.
_MOST_BYTES = 2**25


def suits(equation: _jaxpr.Equation) -> bool:
    if equation.primitive.name != "conv_general_dilated":
        return False
    image, kernel = equation.invars
    window, positions = map(math.prod, _extents(equation))
    batch, feature, *_ = equation.params["dimension_numbers"].lhs_spec
    images = _jaxpr.shape_of(image)[batch] * _jaxpr.shape_of(image)[feature]
    size = images * window * positions * _jaxpr.dtype_of(image).itemsize
    is_empty = not size or 0 in _jaxpr.shape_of(kernel)
    return not is_empty and size <= _MOST_BYTES and min(window, positions) <= _MOST_SLICES


def as_product(equation: _jaxpr.Equation, arrays: list[jax.Array]) -> list[jax.Array]:
    params = equation.params
    (batch, feature, *_), (outputs, *_), (_, result_feature, *_) = params["dimension_numbers"]
    groups = params["feature_group_count"] * params["batch_group_count"]
    if groups == 1:
        return [_ungrouped(equation, *arrays)]
    grouped = feature if params["feature_group_count"] > 1 else batch
    image, kernel = _split(arrays[0], grouped, groups), _split(arrays[1], outputs, groups)
    each = jax.vmap(lambda *pair: _ungrouped(equation, *pair), (grouped, outputs), result_feature)
    return [each(image, kernel).reshape(_jaxpr.shape_of(equation.outvars[0]))]


def _split(array: jax.Array, axis: int, groups: int) -> jax.Array:
    return array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])


def _extents(equation: _jaxpr.Equation) -> tuple[list[int], list[int]]:
    """The spatial shapes of the kernel and of the result."""
    _, kernel_axes, result_axes = equation.params["dimension_numbers"]
    kernel, result = _jaxpr.shape_of(equation.invars[1]), _jaxpr.shape_of(equation.outvars[0])
    return [kernel[axis] for axis in kernel_axes[2:]], [result[axis] for axis in result_axes[2:]]


def _ungrouped(equation: _jaxpr.Equation, image: jax.Array, kernel: jax.Array) -> jax.Array:
    params = equation.params
    image_axes, (outputs, inputs, *kernel_space), result_axes = params["dimension_numbers"]
    batch, feature, *space = image_axes
    padding = [(0, 0, 0)] * image.ndim
    for axis, edges, gaps in zip(space, params["padding"], params["lhs_dilation"], strict=True):
        padding[axis] = (*edges, gaps - 1)
    image = lax.pad(image, jnp.zeros((), image.dtype), padding)
    window, positions = _extents(equation)
    strides, dilation = params["window_strides"], params["rhs_dilation"]
    if math.prod(window) <= math.prod(positions):
        # A slice for each place in the kernel, joined as further input features.
        patches = _shifted(image, space, window, dilation, positions, strides, feature)
        matrix = kernel.transpose(*kernel_space, inputs, outputs)
        summed, result_order = [feature], sorted([batch, *space])
    else:
        # In a kernel's gradient it is the result that is small. Slicing by its places gives the
        # same patches as the forward pass has, so XLA computes them once.
        patches = _shifted(image, space, positions, strides, window, dilation, batch)
        summed, result_order = sorted([feature, *space]), [*space, batch]
        partners = dict(zip([feature, *space], [inputs, *kernel_space], strict=True))
        matrix = kernel.transpose(*(partners[axis] for axis in summed), outputs)
    product = _product(equation, patches, summed, matrix.reshape(-1, matrix.shape[-1]))
    # The product's rows run through the image's axes in `result_order`, and its columns through
    # the output features. Both go where the result has the axis of the same role.
    sizes = {batch: image.shape[batch], **dict(zip(space, positions, strict=True))}
    product = product.reshape(*(sizes[axis] for axis in result_order), -1)
    places = dict(zip(image_axes, result_axes, strict=True))
    return jnp.moveaxis(product, range(product.ndim), [places[a] for a in (*result_order, feature)])


def _shifted(
    image: jax.Array,
    space: Sequence[int],
    shifts: Sequence[int],
    shift_steps: Sequence[int],
    extents: Sequence[int],
    strides: Sequence[int],
    joined_along: int,
) -> jax.Array:
    """Joins a strided slice of the given extents for each shift."""
    slices = []
    for shift in itertools.product(*map(range, shifts)):
        start, limit, step = [0] * image.ndim, list(image.shape), [1] * image.ndim
        for index, axis in enumerate(space):
            start[axis], step[axis] = shift[index] * shift_steps[index], strides[index]
            limit[axis] = start[axis] + (extents[index] - 1) * step[axis] + 1
        slices.append(lax.slice(image, start, limit, step))
    return lax.concatenate(slices, joined_along)


def _product(
    equation: _jaxpr.Equation, patches: jax.Array, summed: list[int], matrix: jax.Array
) -> jax.Array:
    """Sums over some axes of `patches`, as a product of matrices, moving no axis if it can."""
    free = [axis for axis in range(patches.ndim) if axis not in summed]
    if summed[0] == 0:
        left, axis = patches.transpose(*summed, *free).reshape(len(matrix), -1), 0
    else:
        left, axis = patches.transpose(*free, *summed).reshape(-1, len(matrix)), 1
    return lax.dot_general(
        left,
        matrix,
        (((axis,), (0,)), ((), ())),
        precision=equation.params["precision"],
        preferred_element_type=equation.params["preferred_element_type"],
    )
