"""The one place that traces, walks and rebuilds jaxprs, JAX's record of a function's operations.

It rests on `jax.extend.core`, which JAX may change between versions. JAX 0.10 has two classes, a
jaxpr with constants and one without, and later versions have one. Only what all three share is
used here.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend import core

from optax_ada._constants import frozen

Value = TypeVar("Value")
Result = TypeVar("Result")

Body: TypeAlias = "core.ClosedJaxpr | core.Jaxpr"
Equation: TypeAlias = core.JaxprEqn
Atom: TypeAlias = core.Var | core.Literal
Replace: TypeAlias = Callable[[Equation, list[jax.Array]], Sequence[jax.Array] | None]
"""Gives an equation's results in another way, or None to keep the equation."""

CALLS = frozenset({"jit", "closed_call", "eval_jaxpr", "remat2"})
"""Operations that only call their body."""
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
"""Operations that call their body, and have a derivative rule of their own."""
CONTROL_FLOW = frozenset({"cond", "scan", "while"})

_JAX_FOLDER = str(Path(jax.__file__).parent)


class Function(NamedTuple, Generic[Result]):
    """A traced function. `result` is what it returned, with a shape and type for each array."""

    body: "core.ClosedJaxpr"
    result: Result

    @property
    def consts(self) -> list[jax.Array]:
        """The arrays that it closed over."""
        return list(self.body.consts)

    def __call__(self, consts: Sequence[jax.Array], *args: jax.Array) -> list[jax.Array]:
        """Calls it on flattened arguments, with `consts` in place of its own."""
        return core.jaxpr_as_fun(self.body.replace(consts=consts))(*args)


def trace(function: Callable[..., Result], *args: object) -> Function[Result]:
    body, result = jax.make_jaxpr(function, return_shape=True)(*args)
    # JAX wraps each NumPy constant. While a wrapper lives, JAX reuses it, even after a switch
    # between 32-bit and 64-bit mode. So keep plain copies, and let the wrappers go.
    consts = [frozen(const) if isinstance(const, np.ndarray) else const for const in body.consts]
    specs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), result)
    return Function(body.replace(consts=consts), specs)


def interpret(
    body: Body,
    consts: Sequence[jax.Array],
    args: Sequence[Value],
    wrap: Callable[[jax.Array], Value],
    apply: Callable[[Equation, list[Value]], Sequence[Value]],
    inline: Collection[str] = CALLS,
) -> list[Value]:
    """Evaluates `body` on values of any kind.

    `wrap` makes a value of a constant, and `apply` gives an equation's results. The calls named
    in `inline` are stepped into.
    """
    values = dict(zip([*body.constvars, *body.invars], [*map(wrap, consts), *args], strict=True))

    def read(atom: Atom) -> Value:
        return wrap(atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in _needed(body):
        inputs = list(map(read, equation.invars))
        if equation.primitive.name in inline:
            (inner,) = bodies(equation)
            outputs: Sequence[Value] = interpret(
                inner, consts_of(inner), inputs, wrap, apply, inline
            )
        else:
            outputs = apply(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, body.outvars))


def bind(equation: Equation, arrays: Sequence[jax.Array], **changes: object) -> list[jax.Array]:
    """Does the equation's operation on other arrays, with some parameters changed."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params | changes))
    return result if primitive.multiple_results else [result]


def rewrite(
    body: Body, args: Sequence[jax.Array], replace: Replace, inline: Collection[str] = CALLS
) -> list[jax.Array]:
    """Evaluates `body`, asking `replace` about each equation, in calls, loops and branches too."""

    def rebuilt(inner: Body) -> Body:
        # The jit holds any new constants: the body of a loop or a branch may have none.
        call = jax.jit(lambda *args: rewrite(inner, args, replace, inline))
        return jax.make_jaxpr(lambda *args: call(*args))(*map(spec_of, inner.invars))

    def apply(equation: Equation, arrays: list[jax.Array]) -> Sequence[jax.Array]:
        if equation.primitive.name not in CONTROL_FLOW:
            replaced = replace(equation, arrays)
            return bind(equation, arrays) if replaced is None else replaced
        changes = {
            name: rebuilt(value) if _is_body(value) else tuple(map(rebuilt, value))
            for name, value in equation.params.items()
            if _bodies_in(value)
        }
        return bind(equation, arrays, **changes)

    return interpret(body, consts_of(body), args, lambda array: array, apply, inline)


def rewritten(
    function: Callable[..., Result], replace: Replace, inline: Collection[str] = CALLS
) -> Callable[..., Result]:
    """A function of pytrees of arrays, with its equations changed as by `rewrite`."""

    @functools.wraps(function)
    def changed(*args: object) -> Result:
        body, result = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = rewrite(body, jax.tree.leaves(args), replace, inline)
        return jax.tree.unflatten(jax.tree.structure(result), outputs)

    return changed


def retraced(function: Function[Result], replace: Replace) -> Function[Result]:
    """A traced function with its equations changed as by `rewrite`, and its derivatives dropped."""
    body, inline = function.body, CALLS | CUSTOM_CALLS
    new = trace(lambda *args: rewrite(body, args, replace, inline), *map(spec_of, body.invars))
    return Function(new.body, function.result)


def inputs_read(body: Body) -> list[frozenset[int]]:
    """For each result, the inputs that it depends on. A loop or a branch mixes all of its own."""

    def apply(equation: Equation, inputs: list[frozenset[int]]) -> list[frozenset[int]]:
        return [frozenset[int]().union(*inputs)] * len(equation.outvars)

    inputs = [frozenset({index}) for index in range(len(body.invars))]
    return interpret(
        body, consts_of(body), inputs, lambda _: frozenset(), apply, CALLS | CUSTOM_CALLS
    )


def inputs_returned(body: Body) -> list[int | None]:
    """For each result, the input that it is, or None if it is computed."""

    def apply(equation: Equation, inputs: list[int | None]) -> list[int | None]:
        return [None] * len(equation.outvars)

    return interpret(body, consts_of(body), range(len(body.invars)), lambda _: None, apply)


def bodies(equation: Equation) -> list[Body]:
    """The jaxprs that an equation holds, such as a loop's condition and step."""
    return [body for value in equation.params.values() for body in _bodies_in(value)]


def wrapped_body(equation: Equation) -> "Body | None":
    """What a call with a custom derivative computes, or None for any other equation.

    Flags such as `jax_custom_vjp3` make each such call an object that can expand into its body.
    """
    if equation.primitive.name in CUSTOM_CALLS:
        return equation.params["call_jaxpr"]
    if equation.primitive.name != "call_hi_primitive":
        return None
    call = equation.params["_prim"]
    return jax.make_jaxpr(lambda *args: call.expand(*jax.tree.unflatten(call.in_tree, args)))(
        *(atom.aval for atom in equation.invars)
    )


def custom_jvp_source(equation: Equation) -> str | None:
    """`source_of` the function that a `custom_jvp` call wraps, or None for any other equation."""
    if equation.primitive.name == "custom_jvp_call":
        return source_of(equation.params["call_jaxpr"])
    call = equation.params.get("_prim")
    return source_of(call.traced.jaxpr) if call and hasattr(call, "jvp_rule") else None


def consts_of(body: Body) -> list[jax.Array]:
    return list(getattr(body, "consts", ()))


def equations(body: Body) -> Iterator[Equation]:
    """Every equation, each followed by those inside it."""
    for equation in body.eqns:
        yield from with_inner(equation)


def with_inner(equation: Equation) -> Iterator[Equation]:
    yield equation
    for inner in bodies(equation):
        yield from equations(inner)


class Use(NamedTuple):
    """An equation, how often it runs, and whether any of its inputs varies."""

    equation: Equation
    times: int
    varies: bool


def uses(body: Body, varies: Sequence[bool], times: int = 1) -> Iterator[Use]:
    """Each needed equation at any depth, given which of `body`'s inputs vary.

    It serves for estimates. A call or a loop itself runs 0 times, a while loop's body once, and a
    scan's carry varies if it starts so.
    """
    varying = {var for var, flag in zip(body.invars, varies, strict=True) if flag}
    for equation in _needed(body):
        flags = [not isinstance(atom, core.Literal) and atom in varying for atom in equation.invars]
        name, results = equation.primitive.name, [any(flags)] * len(equation.outvars)
        yield Use(equation, 0 if name in CALLS | CUSTOM_CALLS | CONTROL_FLOW else times, any(flags))
        for inner in bodies(equation):
            if name in CALLS | CUSTOM_CALLS:
                results = [any(flags[index] for index in read) for read in inputs_read(inner)]
            own = flags if len(flags) == len(inner.invars) else [any(flags)] * len(inner.invars)
            yield from uses(
                inner, own, times * (equation.params["length"] if name == "scan" else 1)
            )
        varying.update(var for var, flag in zip(equation.outvars, results, strict=True) if flag)


def _needed(body: Body) -> list[Equation]:
    """The equations that lead to a result or a side effect."""
    wanted, needed = set(map(id, body.outvars)), []
    for equation in reversed(body.eqns):
        if equation.effects or not wanted.isdisjoint(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]


def all_consts(body: Body) -> Iterator[jax.Array]:
    """The arrays that `body` closed over, and those that functions inside it did."""
    yield from consts_of(body)
    for equation in equations(body):
        yield from (atom.val for atom in _literals(equation.invars) if np.ndim(atom.val))
        for inner in bodies(equation):
            yield from consts_of(inner)


def written_numbers(body: Body) -> Iterator[np.ndarray]:
    """The scalar constants in `body`, except those inside JAX's own functions."""
    atoms = [*body.outvars, *(atom for equation in body.eqns for atom in equation.invars)]
    yield from (np.asarray(atom.val) for atom in _literals(atoms) if not np.ndim(atom.val))
    for equation in body.eqns:
        for inner in bodies(equation):
            if equation.primitive.name in CONTROL_FLOW or _JAX_FOLDER not in source_of(inner):
                yield from written_numbers(inner)


def source_of(body: Body) -> str:
    """The name, file and line of the Python function that was traced."""
    return body.debug_info.func_src_info or ""


def holds_only_arrays(body: Body) -> bool:
    """Whether `body` is plain arithmetic: no side effects, references or user-defined types."""
    return not (body.effects or body.is_high) and all(
        isinstance(var.aval, jax.core.ShapedArray)
        for equation in equations(body)
        for var in equation.outvars
    )


def calls_back(equation: Equation) -> bool:
    """Whether Python computes the equation's results. A callback that only prints has none."""
    return equation.primitive.name.endswith("_callback") and bool(equation.outvars)


def scopes_of(equation: Equation) -> str:
    """The names of the `jax.named_scope`s around the equation."""
    return str(equation.source_info.name_stack)


def shape_of(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def dtype_of(atom: Atom) -> np.dtype:
    return getattr(atom.aval, "dtype", np.dtype(bool))


def spec_of(atom: Atom) -> jax.ShapeDtypeStruct:
    weak = getattr(atom.aval, "weak_type", False)
    return jax.ShapeDtypeStruct(shape_of(atom), dtype_of(atom), weak_type=weak)


def _literals(atoms: Sequence[Atom]) -> list[core.Literal]:
    return [atom for atom in atoms if isinstance(atom, core.Literal)]


def _is_body(value: object) -> bool:
    return hasattr(value, "eqns")


def _bodies_in(value: Any) -> list[Body]:
    return list(filter(_is_body, value if isinstance(value, tuple) else (value,)))
