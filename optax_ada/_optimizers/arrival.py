"""Notices when updates do not reach 16-bit weights as they were sent.

The carry is right only if they do, and an optimizer cannot see what follows it in a chain. So
each weight keeps six bits of history, in the low bits of its carry, where checkpoints already
have room. A weight "misses" when it does not have the value that it was sent to. Once in a window
of steps the histories are counted, and the step raises if too many weights keep missing.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ada._optimizers.primitives import any_across_vmap, raise_if
from optax_ada._optimizers.rounding import bits_of

WINDOW = 48
BITS = 6

# A history's fields. Two values are compared by their last bit alone.
_EXPECTED = 1  # The last bit of the value that the weight was sent to.
_PREVIOUS = 2  # The last bit of the value that it had.
_MOVED = 4  # It has changed in this window.
_WHOLE = 8  # The history began with this window. Older checkpoints have arbitrary bits instead.
_MISS, _MISSES = 16, 48  # How often it has missed in this window, up to 3.

_MESSAGE = (
    "The optimizer's updates are not reaching the 16-bit weights as they were sent, so rounding "
    "would make the run wrong. Something changes them afterwards, such as a later link of "
    "optax.chain or optax.lookahead. Wrap the whole transformation: "
    "optax_ada.compensated(optax.chain(...)). That also allows editing the weights at every step."
)


class _Tally(NamedTuple):
    """Numbers of weights, over one window."""

    moved: jax.Array
    clean: jax.Array  # They moved, and never missed.
    astray: jax.Array  # They moved, and missed three times. A one-off edit is one miss.
    stalled: jax.Array  # They missed, and never moved.
    pinned: jax.Array  # They missed, and are the extremes of an array whose values differ widely.
    stuck_near_zero: jax.Array  # They stalled, though far smaller than their array's largest.
    partial: jax.Array  # Their history does not cover the window.


def probe(count: jax.Array) -> jax.Array:
    """1 or -1 on one step in four, else 0.

    On those steps an update is sent to the very edge of the range that rounds to the new weight.
    A later change too small to move the weight on other steps, such as weight decay, then shows.
    """
    phase = count & 7
    return (phase == 3).astype(jnp.float32) - (phase == 7).astype(jnp.float32)


def recorded(
    history: jax.Array, weight: jax.Array, expected: jax.Array, grid: np.dtype, count: jax.Array
) -> jax.Array:
    """The history after update number `count`, which sends `weight` to `expected`.

    Both are values of type `grid`, held as float32.
    """
    info = jnp.finfo(grid)
    last, next_last = (bits_of(x) >> (23 - info.nmant) & 1 for x in (weight, expected))
    # Pruning and projection put weights at 0, where nothing is rounded away.
    judged = (weight != 0) & (abs(weight) < float(info.max)) & (history & _MISSES != _MISSES)
    missed = jnp.where(judged, (history ^ last) & _EXPECTED, 0) * _MISS
    moved = ((history ^ last * _PREVIOUS) & _PREVIOUS) * (_MOVED // _PREVIOUS)
    past = ((history | moved) & (_MOVED | _WHOLE | _MISSES)) + missed
    return jnp.where(_phase(count) == 1, _WHOLE, past) | last * _PREVIOUS | next_last


def failed(
    leaves: Sequence[tuple[jax.Array, jax.Array]], count: jax.Array, *, alone: bool
) -> jax.Array:
    """Raises if a window ends with this update, and its updates did not arrive. See `raise_if`.

    Args:
        leaves: Each new stored carry, with its weight as it was before this update.
        count: The number of this update.
        alone: Whether these are all the trained weights, with no wider ones beside them.
    """
    due = _phase(count) == 0
    leaves = lax.stop_gradient(leaves)

    def judge() -> jax.Array:
        return raise_if(due & _verdict([_tally(*leaf) for leaf in leaves], alone), _MESSAGE)

    return lax.cond(any_across_vmap(due), judge, lambda: jnp.zeros((), bool))


def _phase(count: jax.Array) -> jax.Array:
    return lax.rem(count, np.asarray(WINDOW, count.dtype))


@jax.jit
def _tally(carry: jax.Array, weight: jax.Array) -> _Tally:
    axes = range(weight.ndim)
    infinity = np.asarray(np.inf, weight.dtype)
    least, most = lax.reduce(
        (weight, weight),
        (infinity, -infinity),
        lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])),
        axes,
    )
    size = jnp.maximum(-least, most)
    history = lax.bitcast_convert_type(carry, np.dtype(f"uint{8 * carry.dtype.itemsize}"))
    moved, missed = history & _MOVED != 0, history & _MISSES != 0
    kinds = _Tally(
        moved=moved,
        clean=moved & ~missed,
        astray=moved & (history & _MISSES == _MISSES),
        stalled=~moved & missed,
        pinned=missed & ((weight == least) | (weight == most)) & (most - least > size / 8),
        stuck_near_zero=~moved & missed & (abs(weight) < size / 128),
        partial=history & _WHOLE == 0,
    )
    # One reduction with many results makes one pass. Separate sums would each get a temporary.
    counts = lax.reduce(
        [kind.astype(jnp.uint32) for kind in kinds],
        [np.uint32(0)] * len(kinds),
        lambda these, those: list(map(lax.add, these, those)),
        axes,
    )
    return _Tally(*(count.astype(jnp.float32) for count in counts))


def _verdict(leaves: Sequence[_Tally], alone: bool) -> jax.Array:
    """True if the updates did not arrive."""
    each = jax.tree.map(lambda *counts: jnp.stack(counts), *leaves)
    total = jax.tree.map(functools.partial(jnp.sum, axis=0), each)
    # An array that never moves while others do is taken as frozen. A tiny one, such as a clamped
    # temperature, counts only as part of the total.
    in_an_array = (_is_astray(each) | _is_held_back(each)) & (each.moved >= 8)
    # Beside wider weights, all 16-bit ones may be frozen on purpose. Updates that were only
    # scaled down would still move the weights near zero.
    all_frozen = jnp.logical_and(not alone, total.stuck_near_zero > 0)
    none_moves = (total.moved == 0) & (total.stalled > 0) & ~all_frozen
    wrong = in_an_array.any() | _is_astray(total) | none_moves
    return wrong & (total.partial == 0) & ~_is_clipped(each)


def _is_astray(tally: _Tally) -> jax.Array:
    return 100 * tally.astray > tally.moved


def _is_held_back(tally: _Tally) -> jax.Array:
    """Most weights stall, and not because of a mask, under which the rest would all be clean."""
    return (tally.stalled > tally.moved) & (tally.clean < tally.moved)


def _is_clipped(each: _Tally) -> jax.Array:
    """The misses gather at the arrays' extremes, as when the user clips weights to a box."""
    missing = jnp.where(each.moved + each.pinned > 0, each.astray + each.stalled, 0).sum()
    pinned = each.pinned.sum()
    # Any array has two extremes, so two are evidence only if most other weights are clean.
    evident = (each.pinned > 2).any() | (2 * each.clean.sum() > each.moved.sum())
    return (pinned > 0) & (10 * pinned >= missing) & evident
