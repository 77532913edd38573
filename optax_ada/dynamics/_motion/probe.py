"""Follows how a run's position moves, beside the growth of a tangent."""

import dataclasses
import itertools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_ada import _jaxpr
from optax_ada.dynamics._exponents.growth import (
    GrowthProbe,
    Observables,
    Perturbation,
    Seeding,
    position_mask,
)
from optax_ada.dynamics._motion.sketch import sketch
from optax_ada.dynamics._vectors import flattened, floats_of, inner_product
from optax_ada.sweeps import Run

State = TypeVar("State")

FIT_OBSERVABLES = ("error", "loss")
"""The first of these that a system has measures its fit."""


class MotionSettings(NamedTuple):
    """The tangent's `Seeding`, and the first step of those over which the fit is averaged."""

    restart_at: int
    renewal: float
    fit_from: int


class Memory(NamedTuple):
    perturbation: Perturbation
    first_norm: jax.Array
    first_fit: jax.Array
    # Kept only for a noisy system.
    first_position: list[jax.Array]


class MotionRecord(NamedTuple):
    """What each step records. `_regimes.Steps` describes the first four.

    `first_fit` is the fit of the first position. For a noisy system it is measured again on each
    step's own batch, so that the luck of the first batch does not count as learning.
    """

    growth: jax.Array | np.ndarray
    move: jax.Array | np.ndarray
    norm: jax.Array | np.ndarray
    first_norm: jax.Array | np.ndarray
    first_fit: jax.Array | np.ndarray
    holds_key: jax.Array | np.ndarray


@dataclasses.dataclass(frozen=True)
class MotionProbe:
    """Records a `MotionRecord`."""

    def init(self, run: Run[State], state: State) -> Memory:
        perturbation, position = GrowthProbe().init(run, state), run.position(state)
        return Memory(
            perturbation,
            first_norm=_norm(position),
            first_fit=jnp.full((), jnp.nan, float),
            first_position=_position_leaves(run, state) if run.noisy or _holds_key(state) else [],
        )

    def lead(
        self, run: Run[State], state: State, carried: Memory, t: jax.Array, settings: MotionSettings
    ) -> tuple[State, Observables, Memory]:
        new, seen = run.step(state, t)
        return new, seen, _with_first_fit(carried, seen)

    def step(
        self, run: Run[State], state: State, carried: Memory, t: jax.Array, settings: MotionSettings
    ) -> tuple[State, Observables, Memory, MotionRecord]:
        seeding = Seeding(settings.restart_at, settings.renewal)
        new, seen, perturbation, grown = GrowthProbe().step(
            run, state, carried.perturbation, t, seeding
        )
        carried, real = _with_first_fit(carried, seen), carried.first_norm.dtype
        before, after = run.position(state), run.position(new)
        move = list(map(_change, before, after))
        first_fit = carried.first_fit
        if carried.first_position and seen.keys() & FIT_OBSERVABLES:
            first = _moved_to(run, state, carried.first_position)
            # This step is no part of the run, so it must not print or check anything.
            replay = _jaxpr.rewritten(lambda: _fit(run.step(first, t)[1]), _drop_callbacks)
            first_fit = jax.lax.cond(t >= settings.fit_from, replay, lambda: carried.first_fit)
        record = MotionRecord(
            grown.growth,
            sketch(flattened(move, real)),
            _norm(before),
            carried.first_norm,
            first_fit,
            jnp.array(_holds_key(state)),
        )
        return new, seen, carried._replace(perturbation=perturbation), record


def _holds_key(state: object) -> bool:
    """Whether a leaf is a key, from `jax.random.key` or in the raw form of `PRNGKey`."""
    return any(
        jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        or (leaf.dtype == jnp.uint32 and leaf.shape == (2,))
        for leaf in jax.tree.leaves(state)
    )


def _change(start: jax.Array, end: jax.Array) -> jax.Array:
    """`end - start`, of the values as they are stored.

    XLA would use `end` as it was before rounding, and so a run at rest would seem to drift.
    """
    if jnp.finfo(end.dtype).bits < 32:
        bits = jnp.finfo(end.dtype).nmant
        start, end = (
            jax.lax.reduce_precision(x.astype(jnp.float32), 8, bits) for x in (start, end)
        )
    # The select keeps the subtraction out of a fused multiply-add.
    return jnp.where(end == start, start, end) - start


def _norm(position: list[jax.Array]) -> jax.Array:
    square = inner_product(position, position, jnp.result_type(float))
    return jnp.sqrt(jnp.minimum(square, jnp.finfo(square.dtype).max))


def _fit(seen: Observables) -> jax.Array:
    scalars = (seen[name] for name in FIT_OBSERVABLES if name in seen and not seen[name].shape)
    return jnp.asarray(next(scalars, 0.0), float)


def _drop_callbacks(equation: _jaxpr.Equation, arrays: list[jax.Array]) -> list[jax.Array] | None:
    return None if equation.outvars else []


def _with_first_fit(carried: Memory, seen: Observables) -> Memory:
    known = carried.first_fit
    return carried._replace(first_fit=jnp.where(jnp.isnan(known), _fit(seen), known))


def _position_leaves(run: Run[State], state: State) -> list[jax.Array]:
    floats = floats_of(state)[0]
    return list(itertools.compress(floats, position_mask(run, state)))


def _moved_to(run: Run[State], state: State, leaves: list[jax.Array]) -> State:
    """`state` with other `_position_leaves`."""
    (floats, rebuild), others = floats_of(state), iter(leaves)
    pairs = zip(floats, position_mask(run, state), strict=True)
    return rebuild([next(others) if hit else leaf for leaf, hit in pairs])
