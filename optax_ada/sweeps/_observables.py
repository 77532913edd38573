"""Checks what a system records, and gives it types that a file can hold."""

import collections
from collections.abc import Mapping

import jax
import jax.numpy as jnp

Recorded = collections.OrderedDict[str, jax.Array]
"""Unlike a dict, it keeps the user's order when JAX flattens it."""


def recorded(seen: object, source: str) -> Recorded:
    """Real arrays of 32 bits or more, since netCDF stores no others."""
    if not isinstance(seen, Mapping) or not all(isinstance(name, str) for name in seen):
        raise TypeError(f"{source} must give its observables as {{name: array}}; got {seen!r}.")
    arrays: Recorded = collections.OrderedDict()
    for name, value in seen.items():
        try:
            array = jnp.asarray(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"The observable {name!r} is not an array: {error}") from error
        if jnp.iscomplexobj(array):
            parts = {f"{name}_real": array.real, f"{name}_imag": array.imag}
        elif jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
            parts = {name: array.astype(jnp.float32)}
        elif jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            raise TypeError(
                f"The observable {name!r} is a PRNG key: record its jax.random.key_data."
            )
        else:
            parts = {name: array}
        check_disjoint(arrays, parts)
        arrays.update(parts)
    return arrays


def check_disjoint(first: Mapping[str, object], second: Mapping[str, object]) -> None:
    if repeated := sorted(first.keys() & second.keys()):
        raise ValueError(f"The observable {repeated[0]!r} is defined twice.")
