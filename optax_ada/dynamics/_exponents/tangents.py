"""One step of a system together with small perturbations of its state, which are called tangents.

A tangent is a list of arrays, one for each floating-point leaf of the state.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from optax_ada.dynamics._exponents.derivatives import as_computed
from optax_ada.dynamics._vectors import flattened, floats_of

State = TypeVar("State")
Seen = TypeVar("Seen")

# Written out, Gram-Schmidt runs faster than as a loop, but takes longer to compile.
_MOST_UNROLLED = 6


def tangent_step(
    step: Callable[[State], tuple[State, Seen]], state: State, tangent: list[jax.Array]
) -> tuple[State, Seen, list[jax.Array]]:
    """The next state, what the step observed, and the step's Jacobian applied to `tangent`."""
    floats, rebuild = floats_of(state)

    def advance(floats: list[jax.Array]) -> tuple[list[jax.Array], tuple[State, Seen]]:
        new, seen = step(rebuild(floats))
        return floats_of(new)[0], (new, seen)

    _, pushed, (new, seen) = jax.jvp(as_computed(advance), (floats,), (tangent,), has_aux=True)
    return new, seen, pushed


def tangents_step(
    step: Callable[[State], tuple[State, Seen]], state: State, tangents: jax.Array
) -> tuple[State, Seen, jax.Array]:
    """The same for several tangents, each flattened into a row. The state is stepped only once."""
    floats = floats_of(state)[0]

    def push(row: jax.Array) -> tuple[State, Seen, jax.Array]:
        new, seen, pushed = tangent_step(step, state, _unflattened(row, floats))
        return new, seen, flattened(pushed, row.dtype)

    return jax.vmap(push, out_axes=(None, None, 0))(tangents)


def dimension(floats: list[jax.Array]) -> int:
    """The length of a flattened tangent, in which a complex number takes two places."""
    return sum(leaf.size * (1 + jnp.iscomplexobj(leaf)) for leaf in floats)


def orthonormalized(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gram-Schmidt: unit rows, and the length of each row's part at right angles to those above.

    A row that depends on those above becomes zero. `jnp.linalg.qr` would call LAPACK once for each
    run and step, which costs more than the step.
    """

    def unit(above: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        once = row - (above @ row) @ above
        # The second pass removes what rounding left of the first. If that is all, nothing is new.
        twice = once - (above @ once) @ above
        square = twice @ twice
        length = jnp.where(square <= 1e-6 * (once @ once), 0, jnp.sqrt(square))
        return jnp.where(length > 0, twice / length, 0), length

    def add(units: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        row, length = unit(units, rows[index])
        return units.at[index].set(row), length

    if len(rows) > _MOST_UNROLLED:
        return jax.lax.scan(add, jnp.zeros_like(rows), jnp.arange(len(rows)))
    done: list[tuple[jax.Array, jax.Array]] = []
    for row in rows:
        done.append(unit(jnp.stack([above for above, _ in done] or [jnp.zeros_like(row)]), row))
    return jnp.stack([row for row, _ in done]), jnp.stack([length for _, length in done])


def _unflattened(row: jax.Array, like: list[jax.Array]) -> list[jax.Array]:
    leaves, start = [], 0
    for leaf in like:
        part = row[start : start + dimension([leaf])]
        start += part.size
        if jnp.iscomplexobj(leaf):
            part = jax.lax.complex(part[: leaf.size], part[leaf.size :])
        leaves.append(part.reshape(leaf.shape).astype(leaf.dtype))
    return leaves
