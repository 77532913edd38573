"""Walks a traced function, and leaves each operation to a layout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core

Value = TypeVar("Value")

ELEMENTWISE = frozenset(
    {"abs", "add", "add_any", "and", "clamp", "convert_element_type", "div", "eq", "exp", "ge"}
    | {"gt", "integer_pow", "is_finite", "le", "log", "lt", "max", "min", "mul", "ne", "neg", "not"}
    | {"or", "pow", "reduce_precision", "rsqrt", "select_n", "sign", "sqrt", "square", "sub"}
)
LAPACK = frozenset(
    {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"}
    | {"ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"}
)
# Derivatives are already taken, so a custom rule's call is just its body.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def interpret(
    jaxpr: core.Jaxpr,
    consts: Sequence[Any],
    args: Sequence[Value],
    wrap: Callable[[Any], Value],
    apply: Callable[[core.JaxprEqn, list[Value]], list[Value]],
    calls: Mapping[str, str] = _CALLS,
) -> list[Value]:
    """`wrap` makes a value of a constant, and `apply` gives an equation's results.

    `calls` maps the operations to step into to the parameter that holds their body.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(wrap, consts), *args], strict=True))

    def read(var: Any) -> Value:
        return wrap(var.val) if isinstance(var, core.Literal) else values[var]

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        if equation.primitive.name in calls:
            body = equation.params[calls[equation.primitive.name]]
            outputs = interpret(body.jaxpr, body.consts, inputs, wrap, apply, calls)
        else:
            outputs = apply(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def bind(equation: core.JaxprEqn, arrays: Sequence[Any], **changes: Any) -> list[Any]:
    """Does the equation's operation on other arrays, with some parameters changed."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params | changes))
    return result if primitive.multiple_results else [result]


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(equation.params))
        if not inner:
            yield equation
        for body in inner:
            yield from equations(body)


def bind_in_lanes(equation: core.JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    """`bind`, for use under vmap on a CPU: LAPACK gets one run's matrix at a time.

    Given a batch, it waits for XLA's thread pool from inside it, and two such calls deadlock.
    """
    inner = (e for body in core.jaxprs_in_params(equation.params) for e in equations(body))
    if any(e.primitive.name in LAPACK for e in (equation, *inner)):
        return jax.custom_batching.sequential_vmap(lambda *lane: bind(equation, lane))(*arrays)
    return bind(equation, arrays)


def shape_of(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def dtype_of(var: Any) -> Any:
    return var.aval.dtype
