"""One step of a system together with small perturbations of its state, which are called tangents.

A tangent is a list of arrays, one for each floating-point leaf of the state.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from optax_ada.dynamics._exponents.derivatives import as_computed
from optax_ada.dynamics._vectors import dimension, floats_of, inner_product

State = TypeVar("State")
Seen = TypeVar("Seen")

Tangent = list[jax.Array]

# A second pass of Gram-Schmidt removes what rounding left of the first. Up to this length it is
# nearly free. Without it, a direction that a step shrinks by e^-12 in float32 counts as erased.
_LONGEST_TWICE = 128


def tangent_step(
    step: Callable[[State], tuple[State, Seen]], state: State, tangent: Tangent
) -> tuple[State, Seen, Tangent]:
    """The next state, what the step observed, and the step's Jacobian applied to `tangent`."""
    floats = floats_of(state)[0]
    _, pushed, (new, seen) = jax.jvp(_of_floats(step, state), (floats,), (tangent,), has_aux=True)
    return new, seen, pushed


def linearized(
    step: Callable[[State], tuple[State, Seen]], state: State
) -> tuple[State, Seen, Callable[[Tangent], Tangent]]:
    """The same, with the Jacobian as a function, for several tangents."""
    _, push, (new, seen) = jax.linearize(_of_floats(step, state), floats_of(state)[0], has_aux=True)
    return new, seen, push


def _of_floats(step: Callable[[State], tuple[State, Seen]], state: State) -> Callable:
    def advance(floats: list[jax.Array]) -> tuple[list[jax.Array], tuple[State, Seen]]:
        new, seen = step(floats_of(state)[1](floats))
        return floats_of(new)[0], (new, seen)

    return as_computed(advance)


def orthogonalized(tangents: list[Tangent]) -> tuple[list[Tangent], jax.Array]:
    """Gram-Schmidt: each tangent's part at right angles to those before it, and its length.

    The length is 0 where only rounding is left.
    """
    real = jnp.result_type(float)
    done: list[tuple[Tangent, jax.Array]] = []
    for tangent in tangents:
        removed = jnp.zeros((), real)
        passes = 2 if dimension(tangent) <= _LONGEST_TWICE else 1
        for other, square in done * passes:
            overlap = inner_product(other, tangent, real)
            share = jnp.where(square > 0, overlap / square, 0)
            tangent = [a - share.astype(a.dtype) * b for a, b in zip(tangent, other, strict=True)]
            removed += share * overlap
        square = inner_product(tangent, tangent, real)
        rounding = (jnp.finfo(real).eps * (32 if passes == 1 else 1)) ** 2 * removed
        done.append((tangent, jnp.where(square <= rounding, 0, square)))
    return [tangent for tangent, _ in done], jnp.sqrt(jnp.stack([square for _, square in done]))


def orthonormalized(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same as a loop over many flattened tangents, which it also scales to length 1.

    `jnp.linalg.qr` would call LAPACK once for each run and step, which costs more than the step.
    """

    def add(units: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        once = rows[index] - (units @ rows[index]) @ units
        twice = once - (units @ once) @ units
        square = twice @ twice
        length = jnp.where(square <= 1e-6 * (once @ once), 0, jnp.sqrt(square))
        return units.at[index].set(jnp.where(length > 0, twice / length, 0)), length

    return jax.lax.scan(add, jnp.zeros_like(rows), jnp.arange(len(rows)))


def unflattened(row: jax.Array, like: list[jax.Array]) -> Tangent:
    leaves, start = [], 0
    for leaf in like:
        part = row[start : start + dimension([leaf])]
        start += part.size
        if jnp.iscomplexobj(leaf):
            part = jax.lax.complex(part[: leaf.size], part[leaf.size :])
        leaves.append(part.reshape(leaf.shape).astype(leaf.dtype))
    return leaves
