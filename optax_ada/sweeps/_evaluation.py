"""Averages a function over more data than it could take at once."""

import inspect
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

from optax_ada import _engine, _jaxpr
from optax_ada.sweeps import _arrays
from optax_ada.sweeps._counts import whole_number

Means = TypeVar("Means")


def in_batches(fn: Callable[..., Means], data: object, batch_size: int) -> Callable[..., Means]:
    """An observer: the mean of `fn(params, batch)` over all rows of `data`, a batch at a time.

    Args:
        fn: Gives a batch's mean, or a dict of means. Its further parameters are the observer's.
        data: Arrays with one example in each row, in memory or on disk.
        batch_size: The rows in one call. A last short batch counts for its own rows alone.

    Example:
        >>> import numpy as np
        >>> from optax_ada import sweeps
        >>> held_out = sweeps.in_batches(lambda w, x: (w * x).mean(), np.arange(5.0), batch_size=2)
        >>> float(held_out(10.0))
        20.0
    """
    arrays = _arrays.snapshot(_arrays.as_arrays(data))
    rows = whole_number("The number of rows", _arrays.count_rows(arrays), 1, 2**31 - 1)
    size = min(whole_number("batch_size", batch_size, 1), rows)

    def observer(params: object, /, *args: object, **names: object) -> Means:
        def of_batch(batch: chex.ArrayTree) -> Means:
            # NNX lets `fn` change a model, as `eval()` does, only in the trace that built it.
            return fn(jax.tree.map(lambda leaf: leaf, params), batch, *args, **names)

        return mean_over_batches(of_batch, arrays, size)

    # A sweep reads the signature to see which names the observer takes.
    first, *rest = inspect.signature(fn).parameters.values()
    observer.__signature__ = inspect.Signature([first, *rest[1:]])  # type: ignore[attr-defined]
    return observer


def mean_over_batches(
    function: Callable[[chex.ArrayTree], Means], data: chex.ArrayTree, size: int
) -> Means:
    rows = _arrays.count_rows(data)
    whole, rest = divmod(rows, size)
    on_disk = _arrays.any_on_disk(data)
    take = _from_disk(data, size) if on_disk else _from_memory(_arrays.as_jax(data, "data"))
    # With its jits opened, what the function closes over is not compiled into the loop.
    opened = _jaxpr.rewritten(lambda batch: _checked(function(batch)), lambda *_: None)
    each = jax.lax.map(lambda index: opened(take(index * size, size)), jnp.arange(whole))
    means = jax.tree.map(lambda values: values.mean(0), each)
    if not rest:
        return means
    last = _checked(function(take(whole * size, rest)))
    return jax.tree.map(lambda a, b: a * (1 - rest / rows) + b * (rest / rows), means, last)


def _checked(result: Any) -> Any:
    for value in result.values() if isinstance(result, Mapping) else [result]:
        if isinstance(value, tuple | list) or np.shape(value):
            got = f"shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise TypeError(f"in_batches needs a batch's mean, or a dict of means; got {got}.")
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, jnp.float32)), result)


def _from_memory(data: chex.ArrayTree) -> Callable[[chex.Numeric, int], chex.ArrayTree]:
    return lambda start, size: jax.tree.map(
        lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), data
    )


def _from_disk(data: chex.ArrayTree, size: int) -> Callable[[chex.Numeric, int], chex.ArrayTree]:
    """The program asks the host for each batch."""
    rows, specs = _arrays.count_rows(data), _arrays.batch_spec(data, size)

    def read(start: chex.Numeric, checksum: object = None) -> chex.ArrayTree:
        wanted = np.arange(size)[: rows - np.asarray(start)] + np.asarray(start)
        batch = jax.tree.map(lambda spec: np.empty(spec.shape, spec.dtype)[: len(wanted)], specs)
        jax.tree.map(lambda array, out: _arrays.read_rows(array, wanted, out), data, batch)
        return batch

    # As a constant of the program, the checksum lets a resume folder tell if the data changed.
    checksum = np.zeros(1, np.uint32)
    for start in range(0, rows, size):
        for array in jax.tree.leaves(read(start)):
            checksum[0] = zlib.crc32(array.tobytes(), int(checksum[0]))

    def take(start: chex.Numeric, count: int) -> chex.ArrayTree:
        with jax.named_scope(_engine.CHECKSUMMED):
            return jax.pure_callback(read, _arrays.batch_spec(data, count), start, checksum)

    return take
