"""Differentiates a function as it is computed, whatever it tells JAX about its derivative.

`stop_gradient` and custom derivatives shape the gradient that training follows. But two nearby runs
part according to the values that a step really computes, and so must a tangent.
"""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp

from optax_ada import _jaxpr

Result = TypeVar("Result")
Arrays = tuple[jax.Array, ...]

_PACKAGE = Path(__file__).parents[2]
_SITE_OF_JAX = Path(jax.__file__).parents[1]
# Operations that JAX cannot look into. A custom rule around one is the only derivative there is.
_OPAQUE = frozenset({"pure_callback", "io_callback", "ffi_call", "pallas_call"})
# Operations with a finite value but an infinite slope at an end of their domain.
_STEEP = frozenset({"pow", "cbrt", "asin", "acos", "acosh"})


def as_computed(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function` with the same values, and with their true derivative in forward mode."""
    return _jaxpr.rewritten(function, _replace)


def _replace(equation: _jaxpr.Equation, arrays: list[jax.Array]) -> Sequence[jax.Array] | None:
    name = equation.primitive.name
    if name == "stop_gradient":
        return arrays
    if name == "sqrt" and not jnp.iscomplexobj(arrays[0]):
        return [_sqrt(arrays[0])]
    if name in _STEEP and all(jnp.issubdtype(jnp.result_type(x), jnp.floating) for x in arrays):
        return [_without_nan_slope(equation, arrays)]
    body, source = _jaxpr.wrapped_body(equation), _jaxpr.custom_jvp_source(equation)
    if body is None or (source is not None and (_has_true_rule(source) or _is_opaque(body))):
        return None
    return _jaxpr.rewrite(body, arrays, _replace)


@functools.cache
def _has_true_rule(source: str) -> bool:
    """Whether a `custom_jvp` is JAX's own or this package's.

    Their rules are true derivatives, where their bodies may mislead: that of `softplus` has a slope
    of 0 at 0, and that of our rounding to 16 bits has no slope at all.
    """
    found = re.fullmatch(r"(.+) at (.+):\d+", source)
    if found is None:
        return False
    name, file = found[1], Path(found[2])
    if not file.is_relative_to(_SITE_OF_JAX / "jax"):
        return file.is_relative_to(_PACKAGE)
    # A user's `custom_jvp(jnp.sign)` also has its body in JAX, but JAX gave that one no rule.
    module = sys.modules.get(".".join(file.relative_to(_SITE_OF_JAX).with_suffix("").parts))
    return hasattr(getattr(module, name, None), "defjvp")


def _is_opaque(body: _jaxpr.Body) -> bool:
    return any(equation.primitive.name in _OPAQUE for equation in _jaxpr.equations(body))


@jax.custom_jvp
def _sqrt(x: jax.Array) -> jax.Array:
    """A root whose slope at 0 is that at the least positive number, and so finite.

    Adam takes the root of 0 for a weight with no gradient. An infinite slope there would give NaN,
    which a norm, as in LAMB, would spread to every weight.
    """
    return jax.lax.sqrt(x)


@_sqrt.defjvp
def _sqrt_jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    root = jax.lax.sqrt(*primals)
    return root, tangents[0] * (0.5 / jnp.maximum(root, float(jnp.finfo(root.dtype).tiny) ** 0.5))


def _without_nan_slope(equation: _jaxpr.Equation, arrays: list[jax.Array]) -> jax.Array:
    """The operation, changed so that a zero tangent times an infinite slope is zero."""

    def operation(*arrays: jax.Array) -> jax.Array:
        return _jaxpr.bind(equation, arrays)[0]

    def rule(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        value, pushed = jax.jvp(operation, primals, tangents)
        return value, jnp.where(jnp.isnan(pushed) & (tangents[0] == 0), 0, pushed)

    guarded = jax.custom_jvp(operation)
    guarded.defjvp(rule)
    return guarded(*arrays)
