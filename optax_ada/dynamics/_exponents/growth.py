"""Follows the growth of one tangent along a run."""

import dataclasses
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from optax_ada.dynamics._exponents.tangents import tangent_step
from optax_ada.dynamics._vectors import floats_of, inner_product, random_like
from optax_ada.sweeps._shared import Probe, Run, checked_span

State = TypeVar("State")
Observables = dict[str, jax.Array]

LEAST_STEPS = 32
# A new tangent gets up to this many steps of the transient to turn towards the fastest direction.
_ALIGNMENT_STEPS = 200
# The share of the first direction that is added in each step to a tangent that never restarts.
_RENEWAL = 1e-4
_DIRECTION_SEED = 2


class Seeding(NamedTuple):
    """When the tangent restarts (-1 for never), and what share of its start each step adds."""

    restart_at: int
    renewal: float


CHAINED = Seeding(-1, _RENEWAL)
"""For one tangent that passes through all the runs of a warm start."""


class Window(NamedTuple):
    """The steps of a run. The tangent is left out of the first `lead_in`, which saves time."""

    steps: int
    transient: int
    lead_in: int
    seeding: Seeding

    @classmethod
    def checked(
        cls, steps: int, transient: int, warm_start: bool, thorough: bool = False
    ) -> "Window":
        """`thorough` gives the tangents longer to align, since exponents can lie close together."""
        steps, transient = checked_span(steps, transient)
        if steps - transient < LEAST_STEPS:
            raise ValueError(
                f"steps must exceed transient by at least {LEAST_STEPS}; got {steps} and "
                f"{transient}. For short runs along a warm start, use dynamics.diagnose_chain."
            )
        if not transient:
            return cls(steps, 0, 0, CHAINED if warm_start else Seeding(-1, 0.0))
        most, share = (steps - transient, 3) if thorough else (_ALIGNMENT_STEPS, 8)
        lead_in = transient - min(most, -(-transient // share))
        return cls(steps, transient, lead_in, Seeding(lead_in, 0.0))


class Perturbation(NamedTuple):
    """A tangent and its length. The next step divides by it, which saves a pass over the arrays."""

    tangent: list[jax.Array]
    length: jax.Array


@dataclasses.dataclass(frozen=True)
class GrowthProbe(Probe[Perturbation, jax.Array, Seeding]):
    """Records the log of the factor by which each step stretches a tangent of the position."""

    def init(self, run: Run[State], state: State) -> Perturbation:
        require_floats(run.position(state))
        tangent = [leaf if hit else 0 * leaf for leaf, hit in zip(*_start(run, state), strict=True)]
        return Perturbation(tangent, jnp.ones((), float))

    def step(
        self, run: Run[State], state: State, carried: Perturbation, t: jax.Array, settings: Seeding
    ) -> tuple[State, Observables, Perturbation, jax.Array]:
        new, seen, pushed = tangent_step(lambda state: run.step(state, t), state, carried.tangent)
        real = carried.length.dtype
        restart = (t == settings.restart_at) | ~((carried.length > 0) & (carried.length < jnp.inf))
        # A little of the first direction in each step revives one that was rounded away.
        share = jnp.where(restart, 1, settings.renewal + jnp.finfo(real).eps)
        shrink = 1 / carried.length
        tangent, measured = [], []
        for leaf, start, hit in zip(pushed, *_start(run, state), strict=True):
            leaf = jnp.where(restart, 0, shrink.astype(leaf.dtype) * leaf)
            tangent.append(leaf + share.astype(leaf.dtype) * start if hit else leaf)
            measured += [tangent[-1]] if hit else []
        length = jnp.sqrt(inner_product(measured, measured, real))
        return new, seen, Perturbation(tangent, length), log_length(length)


def log_length(length: jax.Array) -> jax.Array:
    """The log, kept finite where the square of `length` underflowed or overflowed."""
    info = jnp.finfo(length.dtype)
    return jnp.log(jnp.clip(length, jnp.sqrt(info.tiny), jnp.sqrt(info.max)))


def require_floats(floats: list[jax.Array]) -> None:
    if not floats:
        raise TypeError("The system's state has no floating-point arrays, so no exponent.")


def position_mask(run: Run[State], state: State) -> list[bool]:
    """Which floating-point leaves are the position. All are, if it is computed from them."""
    position = run.position(state)
    mask = [any(leaf is part for part in position) for leaf in floats_of(state)[0]]
    return mask if any(mask) else [True] * len(mask)


def _start(run: Run[State], state: State) -> tuple[list[jax.Array], list[bool]]:
    """The tangent's first direction, and the leaves in which it starts and is measured."""
    # Use the position alone: a unit change of a tiny second moment would swamp the exponent.
    mask = position_mask(run, state)
    return random_like(floats_of(state)[0], _DIRECTION_SEED, mask), mask
