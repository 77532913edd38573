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
from optax_ada.sweeps._shared import Probe, Run

State = TypeVar("State")

FIT_OBSERVABLES = ("error", "loss")
"""The first of these that a system has measures its fit."""


class MotionSettings(NamedTuple):
    """The tangent's `Seeding`, and the first step of the window's last quarter."""

    seeding: Seeding
    last_quarter: int


class Memory(NamedTuple):
    perturbation: Perturbation
    first_norm: jax.Array
    first_fit: jax.Array
    # Kept only for a noisy system.
    first_position: list[jax.Array]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Traits:
    """Whether the steps draw random numbers, and the precision of the position's coarsest type.

    It holds no arrays, so recording it costs nothing.
    """

    noisy: bool
    precision: float


class MotionRecord(NamedTuple):
    """What each step records.

    Attributes:
        growth: The log of the tangent's growth.
        move: The sketch of the position's change.
        norm: The length of the position. Before the last quarter, that of the first position.
        first_fit: The fit of the first position, if there is one. For a noisy system it is
            measured on each step's own batch, so that a hard first batch is not taken for learning.
    """

    growth: jax.Array | np.ndarray
    move: jax.Array | np.ndarray
    norm: jax.Array | np.ndarray
    first_fit: jax.Array | np.ndarray | None
    traits: Traits


@dataclasses.dataclass(frozen=True)
class MotionProbe(Probe[Memory, MotionRecord, MotionSettings]):
    """Records a `MotionRecord`."""

    def init(self, run: Run[State], state: State) -> Memory:
        perturbation, position = GrowthProbe().init(run, state), run.position(state)
        return Memory(
            perturbation,
            first_norm=_norm(position),
            first_fit=jnp.full((), jnp.nan, float),
            first_position=_position_leaves(run, state) if _is_noisy(run, state) else [],
        )

    def lead(
        self, run: Run[State], state: State, carried: Memory, t: jax.Array, settings: MotionSettings
    ) -> tuple[State, Observables, Memory]:
        new, seen = run.step(state, t)
        return new, seen, _with_firsts(carried, seen, run.position(new))

    def step(
        self, run: Run[State], state: State, carried: Memory, t: jax.Array, settings: MotionSettings
    ) -> tuple[State, Observables, Memory, MotionRecord]:
        new, seen, perturbation, growth = GrowthProbe().step(
            run, state, carried.perturbation, t, settings.seeding
        )
        before, after = run.position(state), run.position(new)
        carried, late = _with_firsts(carried, seen, after), t >= settings.last_quarter
        move = list(map(_change, before, after))
        first_fit = carried.first_fit if seen.keys() & FIT_OBSERVABLES else None
        if carried.first_position and first_fit is not None:
            first = _moved_to(run, state, carried.first_position)
            # This step is no part of the run, so it must not print or check anything.
            replay = _jaxpr.rewritten(lambda: _fit(run.step(first, t)[1]), _drop_callbacks)
            # A GPU would wait for the host at a branch, so there every step is replayed.
            first_fit = jax.lax.platform_dependent(
                cpu=lambda: jax.lax.cond(late, replay, lambda: carried.first_fit), default=replay
            )
        record = MotionRecord(
            growth,
            sketch(flattened(move, carried.first_norm.dtype)),
            jnp.where(late, _norm(after), carried.first_norm),
            first_fit,
            Traits(bool(carried.first_position), max(float(jnp.finfo(x).eps) for x in after)),
        )
        return new, seen, carried._replace(perturbation=perturbation), record


def _is_noisy(run: Run[State], state: State) -> bool:
    """Whether the step sees random batches, or draws random numbers of its own."""
    if run.noisy:
        return True
    body = jax.make_jaxpr(run.step)(state, jnp.int32(0))
    return any(equation.primitive.name == "random_bits" for equation in _jaxpr.equations(body))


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


def _with_firsts(carried: Memory, seen: Observables, position: list[jax.Array]) -> Memory:
    """Keeps the first fit, and the first norm that is not 0, as the measure of later growth."""
    fit, norm = carried.first_fit, carried.first_norm
    return carried._replace(
        first_fit=jnp.where(jnp.isnan(fit), _fit(seen), fit),
        first_norm=jnp.where(norm > 0, norm, _norm(position)),
    )


def _position_leaves(run: Run[State], state: State) -> list[jax.Array]:
    floats = floats_of(state)[0]
    return list(itertools.compress(floats, position_mask(run, state)))


def _moved_to(run: Run[State], state: State, leaves: list[jax.Array]) -> State:
    """`state` with other `_position_leaves`."""
    (floats, rebuild), others = floats_of(state), iter(leaves)
    pairs = zip(floats, position_mask(run, state), strict=True)
    return rebuild([next(others) if hit else leaf for leaf, hit in pairs])
