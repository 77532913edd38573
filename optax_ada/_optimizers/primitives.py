"""Small JAX operations that let a traced step fail with a message.

They are primitives because each needs a rule of its own for vmap, lowering or differentiation.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_any = Primitive("optax_ada_any")
_fail = Primitive("optax_ada_fail")
_constant = Primitive("optax_ada_without_derivative")


def any_across_vmap(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds in any run of a vmap. A `lax.cond` on the result still skips work."""
    return _any.bind(flag)


def raise_if(flag: jax.Array, message: str) -> jax.Array:
    """Raises when the program runs, if `flag` holds in any run of a vmap.

    Use the result, or the compiler drops the check. It is False, except in a program from
    `jax.export`, which cannot call Python and returns True instead.
    """
    found = any_across_vmap(flag)
    fail = functools.partial(_fail.bind, message=message)
    return lax.cond(found, fail, lambda found: found, found)


def without_derivative(x: jax.Array, message: str) -> jax.Array:
    """`x` itself, but differentiating it is a TypeError with this message."""
    return _constant.bind(x, message=message)


def _flag_type() -> jax.core.ShapedArray:
    return jax.typeof(np.zeros((), bool))


def _raise(flag: object, *, message: str) -> NoReturn:
    raise ValueError(message)


def _lower_fail(context: mlir.LoweringRuleContext, flag: Any, *, message: str) -> Sequence[Any]:
    if context.module_context.lowering_parameters.for_export:
        return [flag]
    # This calls Python on every device. `jax.pure_callback` would on the first alone, and the
    # others would wait for its result until XLA aborts the process.
    results, _, _ = mlir.emit_python_callback(
        context,
        functools.partial(_raise, message=message),
        None,
        [flag],
        [_flag_type()],
        [_flag_type()],
        has_side_effect=False,
        returns_token=False,
    )
    return results


def _refuse_derivative(primals: object, tangents: object, *, message: str) -> NoReturn:
    raise TypeError(message)


_any.def_impl(jnp.any)
_any.def_abstract_eval(lambda flag: _flag_type())
batching.primitive_batchers[_any] = lambda flags, axes: (_any.bind(*flags), None)
mlir.register_lowering(_any, mlir.lower_fun(jnp.any, multiple_results=False))

_fail.def_impl(_raise)
_fail.def_abstract_eval(lambda flag, message: flag)
mlir.register_lowering(_fail, _lower_fail, cacheable=False)

_constant.def_impl(lambda x, message: x)
_constant.def_abstract_eval(lambda x, message: x)
batching.defvectorized(_constant)
ad.primitive_jvps[_constant] = _refuse_derivative
mlir.register_lowering(_constant, lambda context, x, message: [x])
