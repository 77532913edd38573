"""Plain `jax.vmap`: the reference, the GPU's layout, and the one for anything unusual."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ada import _jaxpr
from optax_ada._engine.leaves import Leaves

Array = TypeVar("Array", jax.Array, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Vmap:
    """Holds each array with a first axis of lanes. The other layouts have the same methods."""

    chunk: int

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that holds an array of `shape` for each lane."""
        return (self.chunk, *shape)

    def enter(self, array: np.ndarray) -> np.ndarray:
        """Takes an array of shape (chunk, ...) into the layout."""
        return array.reshape(self.shape(array.shape[1:]))

    def leave(self, array: Array) -> Array:
        """Gives an array back with shape (chunk, size), or (chunk,) for a scalar."""
        return array.reshape(self.chunk, array.size // self.chunk) if array.ndim > 1 else array

    def spread(self, flags: jax.Array, like: jax.Array) -> jax.Array:
        """Broadcasts one flag for each lane to the shape of `like`."""
        return lax.broadcast_in_dim(flags, like.shape, (0,))

    def evaluate(
        self,
        function: _jaxpr.Function,
        consts: Sequence[jax.Array],
        args: Leaves,
        args_vary: Sequence[bool],
        results_vary: Sequence[bool],
    ) -> Leaves:
        """Calls `function` in each lane. An array that does not vary has no axis of lanes."""
        return self._in_each_lane(
            lambda *lane: function(consts, *lane), args, args_vary, results_vary
        )

    def _in_each_lane(
        self,
        one_lane: Callable[..., Leaves],
        args: Leaves,
        args_vary: Sequence[bool],
        results_vary: Sequence[bool],
    ) -> Leaves:
        if self.chunk > 1:
            axes = [[0 if flag else None for flag in flags] for flags in (args_vary, results_vary)]
            return jax.vmap(one_lane, axes[0], axes[1], axis_size=self.chunk)(*args)
        # A batch of one would miss XLA's kernels for plain matrices, and take both sides of a cond.
        results = one_lane(*(x[0] if flag else x for x, flag in zip(args, args_vary, strict=True)))
        return [
            jnp.expand_dims(x, 0) if flag else x
            for x, flag in zip(results, results_vary, strict=True)
        ]
