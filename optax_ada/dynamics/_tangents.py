"""A system that also carries a perturbation, and reports how it and the state move."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from optax_ada.dynamics._vectors import (
    finite_or_zero,
    floats_of,
    forward_differentiable,
    inner_product,
    random_like,
)
from optax_ada.sweeps import cache
from optax_ada.sweeps.grid import Grid, Schedule
from optax_ada.sweeps.results import Summary
from optax_ada.sweeps.running import summarized
from optax_ada.sweeps.system import LeadInSystem, System
from optax_ada.sweeps.tracing import inexact_leaves

PROJECTIONS = 2
FIT_OBSERVABLES = ("error", "loss")
# The most steps of the transient in which a new tangent turns towards the fastest direction.
_ALIGNMENT_STEPS = 200
# What a tangent that is never seeded afresh gets of its seed in each step.
_CHAIN_RENEWAL = 1e-4


class Perturbed(NamedTuple):
    inner: Any
    tangent: list[jax.Array]
    length: jax.Array
    motion: jax.Array
    # The size of the position and the fit at the first step, which the transient would hide.
    origin: jax.Array


def run(
    system: System, grid: Any, schedule: Schedule, summarize: Summary, progress: bool, chain: bool
) -> xr.Dataset:
    """Sweeps `system` with a tangent. Along a `chain`, one tangent passes through all the runs.

    `summarize` gets the system's scalar observables, and for each step:
    `_growth`: the log of the tangent's growth;
    `_motion`: random projections of the position's last change;
    `_scales`: the position's norm, its norm at the first step, and the fit at the first step.
    """
    asked = Grid(grid)
    traced = cache.traced(system, asked)
    wrapped = cache.cached(system, (run, traced), lambda: _with_tangent(system, traced))
    carried = chain or (schedule.warm_start and not schedule.transient)
    alignment = min(_ALIGNMENT_STEPS, -(-schedule.transient // 8))
    schedule = dataclasses.replace(schedule, lead_in=schedule.transient - alignment)
    seed_at = schedule.lead_in if schedule.transient else -1
    # As axes, these need no new compile when they change.
    settings = {"_seed_at": [seed_at], "_renewal": [_CHAIN_RENEWAL if carried else 0.0]}
    # Runs that diverged or stand still give NaN, which is no cause for a warning.
    quiet = np.errstate(all="ignore")(summarize)
    result = summarized(wrapped, Grid(settings | asked.coords), schedule, quiet, progress)
    return result.squeeze(list(settings), drop=True)


def _with_tangent(system: System, traced: Any) -> System:
    inner_init, inner_step = system.init, system.step
    position = system.position or (lambda state: state)
    real = jnp.result_type(float)
    info = jnp.finfo(real)

    def where(state: Any) -> list[jax.Array]:
        return inexact_leaves(position(state))

    def seeds(state: Any) -> tuple[list[jax.Array], list[bool]]:
        """A direction, and the leaves in which the tangent is seeded and measured."""
        floats, moving = floats_of(state)[0], where(state)
        # A unit change of a tiny second moment would swamp the exponent: so, the position's only.
        hit = [any(leaf is part for part in moving) for leaf in floats]
        hit = hit if any(hit) else [True] * len(floats)
        return random_like(floats, PROJECTIONS, hit), hit

    def norm(state: Any) -> jax.Array:
        return jnp.sqrt(jnp.minimum(inner_product(where(state), where(state), real), info.max))

    def plain_step(inner: Any, t: jax.Array, point: dict[str, Any]) -> Any:
        new, seen = inner_step(inner, t, **point)
        scalars = {
            name: jnp.asarray(value)
            for name, value in seen.items()
            if name in traced.observables and not traced.observables[name].shape
        }
        return traced.typed(new), scalars

    def with_first_fit(origin: jax.Array, seen: dict[str, Any]) -> jax.Array:
        fit = next((seen[name].astype(real) for name in FIT_OBSERVABLES if name in seen), 0.0)
        return jnp.where(jnp.isnan(origin), fit, origin)

    def lead_step(
        state: Perturbed, t: jax.Array, /, _seed_at: Any, _renewal: Any, **point: Any
    ) -> Any:
        new, seen = plain_step(state.inner, t, point)
        # NaN motion marks a divergence at the step that a plain sweep would give.
        finite = [jnp.isfinite(leaf).all() for leaf in where(new) if traced.checks_whole_state]
        motion = jnp.where(jnp.array(finite, bool).all(), jnp.zeros_like(state.motion), jnp.nan)
        origin = with_first_fit(state.origin, seen)
        return state._replace(inner=new, motion=motion, origin=origin), seen | {
            "_motion": state.motion
        }

    def init(_seed_at: Any, _renewal: Any, **point: Any) -> Perturbed:
        state = traced.typed(inner_init(**point))
        if not where(state):
            raise TypeError("The system's state has no floating-point arrays, so no exponent.")
        motion, origin = jnp.zeros(PROJECTIONS, real), jnp.stack([norm(state), jnp.nan])
        tangent = [seed if hit else 0 * seed for seed, hit in zip(*seeds(state), strict=True)]
        return Perturbed(state, tangent, jnp.ones((), real), motion, origin)

    def step(state: Perturbed, t: jax.Array, /, _seed_at: Any, _renewal: Any, **point: Any) -> Any:
        floats, rebuild = floats_of(state.inner)
        before = where(state.inner)

        def advance(floats: list[jax.Array]) -> Any:
            new, seen = plain_step(rebuild(floats), t, point)
            return floats_of(new)[0], (new, seen)

        _, pushed, (new, seen) = jax.jvp(
            forward_differentiable(advance), (floats,), (state.tangent,), has_aux=True
        )
        # A share of the seed in each step revives a direction that a stable stretch rounded away.
        afresh = t == _seed_at
        keep = jnp.where(afresh, 0, finite_or_zero(1 / state.length))
        share = jnp.where(afresh, 1, _renewal + info.eps)
        tangent, measured = [], []
        for leaf, seed, hit in zip(pushed, *seeds(state.inner), strict=True):
            # A root of 0, as Adam takes for a weight with no gradient, has a NaN derivative.
            leaf = keep.astype(leaf.dtype) * finite_or_zero(leaf)
            tangent.append(leaf + share.astype(leaf.dtype) * seed if hit else leaf)
            measured += tangent[-1:] * hit
        length = jnp.sqrt(inner_product(measured, measured, real))
        change = [after - start for after, start in zip(where(new), before, strict=True)]
        motion = [inner_product(change, random_like(change, i), real) for i in range(PROJECTIONS)]

        origin = with_first_fit(state.origin, seen)
        seen |= {
            "_growth": jnp.log(jnp.clip(length, jnp.sqrt(info.tiny), jnp.sqrt(info.max))),
            "_motion": state.motion,
            "_scales": jnp.concatenate([norm(state.inner)[None], origin]),
        }
        return Perturbed(new, tangent, length, jnp.stack(motion), origin), seen

    return LeadInSystem(
        init,
        step,
        lead_step=lead_step,
        position=lambda state: where(state.inner),
        check=lambda **point: None,
        description=system.description,
    )
