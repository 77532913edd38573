"""Traces a system once, for one run, into functions of plain arrays."""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Generic

import chex
import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from optax_ada import _jaxpr
from optax_ada._engine import layouts
from optax_ada._engine.cost import Cost
from optax_ada._engine.iteration import SEED, Iteration, Point, State, Step, Stepped, typed_key
from optax_ada._engine.leaves import Leaves, cast, fitted, is_key, nbytes, raw, steady_types
from optax_ada._engine.meshes import without_mesh
from optax_ada._engine.settings import trace_settings
from optax_ada._engine.sharing import Sharing

Specs = Mapping[str, ShapeDtypeStruct]

_traces: "weakref.WeakKeyDictionary[Iteration, dict[Hashable, Traced]]" = (
    weakref.WeakKeyDictionary()
)


class Traced(Generic[State]):
    """A system's functions at one set of static values, with the state as a list of arrays.

    Attributes:
        written: The functions as the user wrote them. They say which system this is.
        functions: The same, with the operations rewritten that run badly side by side.
        state: The shape and type of each array of the state.
        moving: For each of them, whether it is part of the position.
    """

    def __init__(
        self,
        system: Iteration[State],
        static: Point,
        point: Specs,
        settings: chex.ArrayTree,
        platform: str,
    ):
        self.static, self.point, self.settings, self.platform = static, point, settings, platform
        self.feed, self.restore = system.feed and system.feed(static), system.restore
        batch = (self.feed.batch,) if self.feed else ()

        def init(values: Point) -> Leaves:
            leaves, self._structure = jax.tree.flatten(system.init({**values, **static}))
            self._key_types = [leaf.dtype if is_key(leaf) else None for leaf in leaves]
            return list(map(raw, leaves))

        def trace_step(step: Step[State], specs: list[ShapeDtypeStruct]) -> _jaxpr.Function:
            def advance(
                leaves: Leaves, t: jax.Array, shared: chex.ArrayTree, batch: tuple, values: Point
            ) -> Stepped:
                state = self.unpack(leaves)
                new, *rest = step(state, t, {**values, **static}, shared, *batch)
                return Stepped(list(map(raw, jax.tree.leaves(fitted(new, state)))), *rest)

            return _trace(advance, specs, ShapeDtypeStruct((), jnp.int32), settings, batch, point)

        def observe(leaves: Leaves, values: Point) -> chex.ArrayTree:
            return (
                system.observe(self.unpack(leaves), {**values, **static}) if system.observe else {}
            )

        def ends_finite(leaves: Leaves) -> jax.Array:
            position = system.position(self.unpack(leaves))
            self.moving = [any(leaf is part for part in position) for leaf in leaves]
            # Joined, the arrays need one kernel, where each would need three to be compiled.
            flags = [jnp.isfinite(part).ravel() for part in position]
            return jnp.concatenate([jnp.ones(1, bool), *flags]).all()

        steps: list[_jaxpr.Function] = []

        def after_a_step(specs: list[ShapeDtypeStruct]) -> list[ShapeDtypeStruct]:
            steps.append(trace_step(system.step, specs))
            return steps[-1].result.state

        first = _trace(init, point)
        self.state = steady_types(first.result, after_a_step)
        if first.result != self.state:
            first = _trace(lambda values: list(map(cast, init(values), self.state)), point)
        self.written = layouts.Functions(
            first,
            steps[-1],
            _trace(observe, self.state, point),
            _trace(ends_finite, self.state),
            trace_step(system.lead, self.state) if system.lead else None,
        )
        self.functions = self.written.rewritten(platform)
        self._shared: dict[tuple[bool, bool], tuple[Sharing, Cost]] = {}

    def shared(self, by_seed: bool, chained: bool) -> tuple[Sharing, Cost]:
        """What a chunk's lanes share, and so what they cost. `by_seed`, they have one seed."""
        if (by_seed, chained) not in self._shared:
            varies = tuple(not (by_seed and name == SEED) for name in sorted(self.point))
            sharing = Sharing.of(self.functions, varies, chained)
            self._shared[by_seed, chained] = sharing, Cost.of(self.functions, self.state, sharing)
        return self._shared[by_seed, chained]

    @property
    def lane(self) -> list[ShapeDtypeStruct]:
        """What one lane holds: its `diverged_at`, and then its state."""
        return [ShapeDtypeStruct((), jnp.int32), *self.state]

    @property
    def lane_bytes(self) -> int:
        return nbytes(self.lane)

    @property
    def record(self) -> tuple[chex.ArrayTree, chex.ArrayTree]:
        """The shapes and types of what `step` and `observe` give for one record."""
        return self.written.step.result.seen, self.written.observe.result

    @functools.cached_property
    def names_read(self) -> Stepped:
        """Like a step's result, but with the traced names that each array depends on."""
        step, names = self.written.step, sorted(self.point)
        first = len(step.body.invars) - len(names)
        read = [
            {names[index - first] for index in inputs if index >= first}
            for inputs in _jaxpr.inputs_read(step.body)
        ]
        return jax.tree.unflatten(jax.tree.structure(step.result), read)

    def unpack(self, leaves: Leaves) -> State:
        typed = [
            leaf if dtype is None else jax.random.wrap_key_data(leaf, dtype=dtype)
            for leaf, dtype in zip(leaves, self._key_types, strict=True)
        ]
        return jax.tree.unflatten(self._structure, typed)


def _trace(function: Callable[..., object], *specs: object) -> _jaxpr.Function:
    traced = _jaxpr.trace(function, *specs)
    if any(isinstance(const, jax.core.Tracer) for const in traced.consts):
        raise jax.errors.UnexpectedTracerError("A function read a value of an earlier trace.")
    return without_mesh(traced)


def traced(
    system: Iteration[State],
    static: Mapping[str, Hashable],
    point: Specs,
    settings: chex.ArrayTree,
    platform: str,
) -> Traced[State]:
    """Traces the system, unless that is already done for these values, types and JAX settings."""
    shared = jax.tree.map(lambda leaf: ShapeDtypeStruct(leaf.shape, leaf.dtype), settings)
    key = (
        frozenset((name, typed_key(value)) for name, value in static.items()),
        frozenset(point.items()),
        (jax.tree.structure(shared), *jax.tree.leaves(shared)),
        platform,
        trace_settings(),
    )
    traces = _traces.setdefault(system, {})
    if key not in traces:
        try:
            traces[key] = Traced(system, static, point, shared, platform)
        except Exception as error:
            if static:
                error.add_note(f"The system was given the Python values {dict(static)}.")
            raise
    return traces[key]
