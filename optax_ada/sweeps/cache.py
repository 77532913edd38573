"""Keeps a system's traces and programs for as long as the system lives."""

import functools
import weakref
from typing import Any

import jax

from optax_ada.sweeps.grid import Grid
from optax_ada.sweeps.system import System
from optax_ada.sweeps.tracing import TracedSystem

_cache: weakref.WeakKeyDictionary[System, dict[Any, Any]] = weakref.WeakKeyDictionary()


def cached(system: System, key: Any, make: Any) -> Any:
    """Keeps what `make` returns while `system` lives. It must not refer to `system` itself."""
    entries = _cache.setdefault(system, {})
    if key not in entries:
        entries[key] = make()
    return entries[key]


def traced(system: System, grid: Grid) -> TracedSystem:
    """Checks the grid against the system, and traces it unless that is already done."""
    if not isinstance(system, System):
        raise TypeError(
            "system must be a sweeps.System, such as sweeps.training or sweeps.iterated_map "
            f"returns; got a {type(system).__name__}."
        )
    for point in grid.extremes():
        try:
            if system.check:
                system.check(**point)
            else:
                jax.eval_shape(functools.partial(system.init, **point))
        except (TypeError, ValueError) as error:
            values = ", ".join(f"{name}={value!s}" for name, value in point.items())
            error.add_note(f"The system was given the grid point {values}.")
            raise
    specs = {name: jax.ShapeDtypeStruct((), axis.dtype) for name, axis in grid.values.items()}
    settings = jax.enable_x64.value, jax.default_matmul_precision.value
    key = frozenset(specs.items()), settings
    try:
        return cached(system, key, lambda: TracedSystem(system, specs))
    except jax.errors.ConcretizationTypeError as error:
        error.add_note(
            "The grid's values are traced, so Python cannot branch on them. For a schedule, scale "
            "one whose peak is 1: lambda t: learning_rate * schedule(t). For a choice that changes "
            "the code, run one sweep for each value."
        )
        raise
