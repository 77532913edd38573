"""Traces a system once, for one run, into programs over plain arrays."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.extend import core

from optax_ada.sweeps.layouts import suits_lanes_last
from optax_ada.sweeps.layouts.interpreter import LAPACK, equations, shape_of
from optax_ada.sweeps.system import LeadInSystem, System

# A state may start as a Python int or a scalar and take its type from the first steps.
_TYPE_CHANGES = 3


class Function(NamedTuple):
    """A traced function. The arrays that it closed over are its first arguments."""

    jaxpr: core.Jaxpr
    consts: list[Any]
    result: Any


def trace(function: Callable[..., Any], *args: Any) -> Function:
    closed, result = jax.make_jaxpr(function, return_shape=True)(*args)
    # While its own wrapper of a NumPy constant lives, JAX reuses it in the other precision.
    consts = [
        np.array(const) if isinstance(const, np.ndarray) else const for const in closed.consts
    ]
    jaxpr = closed.jaxpr.replace(
        constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars]
    )
    return Function(jaxpr, consts, jax.tree.map(_spec, result))


class TracedSystem:
    """A system's functions, with the state as a list of arrays that NumPy can store.

    `step` returns the new state and the observables. `position` lists the floating-point arrays
    of the position.
    """

    def __init__(self, system: System, point: Mapping[str, ShapeDtypeStruct]):
        self._structure: Any = None

        def init(point: Any) -> list[jax.Array]:
            leaves, self._structure = jax.tree.flatten(system.init(**point))
            self._key_types = [leaf.dtype if is_key(leaf) else None for leaf in leaves]
            return [raw(leaf) for leaf in leaves]

        def step(state: Any, t: jax.Array, point: Any, advance: Any = system.step) -> Any:
            result = advance(self.unpack(state), t, **point)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise TypeError("A system's step must return (state, {name: array}).")
            leaves, structure = jax.tree.flatten(result[0])
            if self._structure != structure:
                raise TypeError(
                    f"step returned the state {structure}; init gave {self._structure}."
                )
            return [raw(leaf) for leaf in leaves], self._observables(result[1], "step")

        def observe(state: Any, point: Any) -> Any:
            seen = system.observe(self.unpack(state), **point) if system.observe else {}
            return self._observables(seen, "observe")

        def position(state: Any) -> list[jax.Array]:
            whole = self.unpack(state)
            return inexact_leaves(system.position(whole) if system.position else whole)

        self.names: list[str] = []
        self.checks_whole_state = system.position is None
        self.init = trace(init, point)
        self.state: list[ShapeDtypeStruct] = self.init.result
        time = ShapeDtypeStruct((), jnp.int32)
        for _ in range(_TYPE_CHANGES):
            self.step = trace(step, self.state, time, point)
            before, self.state = self.state, self.step.result[0]
            if before == self.state:
                break
        else:
            raise TypeError(f"step keeps changing the state's types: {before} to {self.state}.")
        if self.init.result != self.state:
            self.init = trace(lambda point: self._cast(init(point)), point)
        self.observe = trace(observe, self.state, point)
        self.position = trace(position, self.state)
        self.functions = [self.init, self.step, self.observe, self.position]
        if isinstance(system, LeadInSystem):
            lead_step = functools.partial(step, advance=system.lead_step)
            self.functions.append(trace(lead_step, self.state, time, point))
        if repeated := self.step.result[1].keys() & self.observe.result.keys():
            raise ValueError(f"The observable {repeated.pop()!r} is defined twice.")
        specs = self.step.result[1] | self.observe.result
        self.observables: dict[str, ShapeDtypeStruct] = {name: specs[name] for name in self.names}

    @property
    def work(self) -> int:
        """Roughly, the array elements that one step keeps in memory. Other results are fused."""
        sizes = _results(self.step.jaxpr)
        products = sum(size for name, size in sizes if name.startswith(("dot", "conv_")))
        largest = max((size for _, size in sizes), default=0)
        return sum(math.prod(spec.shape) for spec in self.state) + products + largest

    @functools.cached_property
    def is_small(self) -> bool:
        return suits_lanes_last(list(equations(self.step.jaxpr)))

    @functools.cached_property
    def has_batched_lapack(self) -> bool:
        """Whether a single run factorizes a stack of matrices: see `interpreter.bind_in_lanes`."""
        return any(
            equation.primitive.name in LAPACK and len(shape_of(equation.invars[0])) > 2
            for function in self.functions
            for equation in equations(function.jaxpr)
        )

    @property
    def peak_bytes(self) -> int:
        """An upper estimate of one run's memory: as if no intermediate were ever freed."""
        width = max((spec.dtype.itemsize for spec in self.state), default=4)
        results = _results(self.step.jaxpr) + _results(self.observe.jaxpr)
        return 2 * nbytes(self.state) + max(width, 4) * sum(size for _, size in results)

    @property
    def has_key(self) -> bool:
        return any(dtype is not None for dtype in self._key_types)

    def typed(self, initial: Any) -> Any:
        """An initial state in the shapes and types that the steps give it."""
        return self.unpack(self._cast(list(map(raw, jax.tree.leaves(initial)))))

    def _cast(self, state: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(state, self.state, strict=True)
        return [jnp.broadcast_to(leaf, spec.shape).astype(spec.dtype) for leaf, spec in pairs]

    def unpack(self, state: list[Any]) -> Any:
        return jax.tree.unflatten(
            self._structure,
            [
                leaf if dtype is None else jax.random.wrap_key_data(leaf, dtype=dtype)
                for leaf, dtype in zip(state, self._key_types, strict=True)
            ],
        )

    def _observables(self, seen: Any, source: str) -> dict[str, jax.Array]:
        """Real arrays of 32 bits or more, since netCDF stores no others."""
        if not isinstance(seen, Mapping) or not all(isinstance(name, str) for name in seen):
            raise TypeError(f"{source} must give its observables as {{name: array}}; got {seen!r}.")
        arrays: dict[str, jax.Array] = {}
        for name, value in seen.items():
            try:
                array = jnp.asarray(value)
            except (TypeError, ValueError) as error:
                raise TypeError(f"The observable {name!r} is not an array: {error}") from error
            if jnp.iscomplexobj(array):
                arrays |= {f"{name}_real": array.real, f"{name}_imag": array.imag}
            elif jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
                arrays[name] = array.astype(jnp.float32)
            else:
                arrays[name] = array
        self.names += [name for name in arrays if name not in self.names]
        return arrays


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def raw(leaf: Any) -> jax.Array:
    return jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf)


def is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def inexact_leaves(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in map(raw, jax.tree.leaves(tree)) if is_inexact(leaf)]


def nbytes(specs: Any) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in jax.tree.leaves(specs))


def _spec(value: Any) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(value.shape, value.dtype)


def _results(jaxpr: core.Jaxpr) -> list[tuple[str, int]]:
    """The operation behind each intermediate array, and the array's size."""
    return [
        (equation.primitive.name, math.prod(shape_of(var)))
        for equation in equations(jaxpr)
        for var in equation.outvars
    ]
