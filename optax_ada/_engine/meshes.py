"""Takes arrays and traced functions off a mesh of devices, since each run lives on one device."""

from collections.abc import Sequence
from typing import TypeVar

import jax

from optax_ada import _jaxpr

Leaf = TypeVar("Leaf")

_PLACEMENTS = frozenset({"mesh_cast", "reshard", "sharding_constraint"})


def off_mesh(leaf: Leaf) -> Leaf:
    """Copies a sharded array to the host. Its type would keep the mesh on any device."""
    return jax.device_get(leaf) if _is_on_mesh(leaf) else leaf


def without_mesh(function: _jaxpr.Function) -> _jaxpr.Function:
    """The same function, if it closed over sharded arrays, with no trace of their sharding."""
    body = function.body
    if not any(map(_is_on_mesh, _jaxpr.all_consts(body))):
        return function

    def replace(equation: _jaxpr.Equation, arrays: list[jax.Array]) -> Sequence[jax.Array]:
        arrays = list(map(off_mesh, arrays))
        if equation.primitive.name in _PLACEMENTS:
            return arrays
        unsharded = {name: None for name in equation.params if name.endswith("sharding")}
        return _jaxpr.bind(equation, arrays, **unsharded)

    on_host = body.replace(consts=list(map(off_mesh, function.consts)))
    return _jaxpr.retraced(_jaxpr.Function(on_host, function.result), replace)


def _is_on_mesh(leaf: object) -> bool:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and isinstance(getattr(leaf, "sharding", None), jax.NamedSharding)
