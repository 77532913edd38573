"""Hands a user's system and grid to the engine."""

import copy
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import TypeVar

import chex
import jax
import jax.numpy as jnp

from optax_ada import _engine
from optax_ada._engine import Point, Stepped
from optax_ada.sweeps._grid import Grid
from optax_ada.sweeps._observables import Recorded, recorded
from optax_ada.sweeps._routing import Taker, check_taken
from optax_ada.sweeps._system import Observables, State, System

AnySystem = TypeVar("AnySystem", bound=System)

_adapted: "weakref.WeakKeyDictionary[System, dict[Hashable, _engine.Iteration]]" = (
    weakref.WeakKeyDictionary()
)


def adapted(
    system: AnySystem, key: Hashable, adapt: Callable[[AnySystem], _engine.Iteration]
) -> _engine.Iteration:
    """The engine's form of a system, which is kept with its programs while the system lives."""
    if not isinstance(system, System):
        raise TypeError(
            "system must be a sweeps.System, such as sweeps.training or sweeps.from_step "
            f"returns; got a {type(system).__name__}."
        )
    forms = _adapted.setdefault(system, {})
    if key not in forms:
        # The form refers to a copy. If it referred to `system`, the weak entry would never go.
        forms[key] = adapt(copy.copy(system))
    return forms[key]


def plain(system: System[State]) -> _engine.Iteration[State]:
    """The system, recording its own observables."""
    return adapted(system, None, _plain)


def _plain(system: System[State]) -> _engine.Iteration[State]:
    def step(
        state: State, t: jax.Array, point: Point, settings: chex.ArrayTree, *fed: object
    ) -> Stepped[State]:
        state, seen = take_step(system, point, state, t, *fed)
        return Stepped(state, seen, *finite_flags(system, state, seen))

    def observe(state: State, point: Point) -> Recorded:
        return recorded(system.observe(state, **point) if system.observe else {}, "observe")

    return _engine.Iteration(
        lambda point: system.init(**point),
        step,
        functools.partial(position, system),
        observe,
        feed=system.training.feed if system.training else None,
        restore=system.training.restore if system.training else None,
    )


def take_step(
    system: System[State], point: Point, state: State, t: jax.Array, *fed: object
) -> tuple[State, Recorded]:
    result = system.step(state, t, *fed, **point)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("A system's step must return (state, {name: array}).")
    return result[0], recorded(result[1], "step")


def position(system: System[State], state: State) -> list[jax.Array]:
    return _engine.inexact_leaves(system.position(state) if system.position else state)


def finite_flags(
    system: System[State], state: State, seen: Observables
) -> tuple[jax.Array, jax.Array]:
    """A system with a position is watched through its observables, which costs far less."""
    return _engine.all_finite(seen), _engine.all_finite(() if system.position else state)


def names_in_loss(system: System, form: _engine.Iteration, grid: Grid) -> set[str]:
    """The grid's names that change a step's `loss` even where the state is the same."""
    traces = _engine.trace(form, grid)
    traced = {name for each in traces for name in each.names_read.seen.get("loss", ())}
    static = {name for group in grid.groups() for name in group.static}
    return traced | (static & system.training.loss_names if system.training else set())


def prepared(system: System, form: _engine.Iteration, points: Grid, settings: object = ()) -> Grid:
    """Checks the grid against the system and traces it, so that mistakes show before any run."""
    __tracebackhide__ = True
    if system.training and points.traced.keys() & system.training.static_names:
        points = points.with_static(system.training.static_names)
    try:
        return _checked(system, form, points, settings)
    except TypeError as error:
        # Flags and single values cost at most one more program as Python values, so they need no
        # mark. They are traced if they can be, so that another value needs no compile.
        cheap = [
            name
            for name in _may_need_python(points, error)
            if points.traced[name].dtype == jnp.bool_ or len(points.traced[name]) == 1
        ]
        if not cheap:
            raise
    return _checked(system, form, points.with_static(cheap), settings)


def _may_need_python(grid: Grid, error: TypeError) -> list[str]:
    """The traced names that could have caused this error.

    A branch on a traced value raises JAX's own error. A shape or a dict's key raises a plain one,
    and only a whole number or a flag can be that.
    """
    if isinstance(error, jax.errors.JAXTypeError):
        return list(grid.traced)
    return [name for name, own in grid.traced.items() if own.dtype.kind != "f" and name != "seed"]


def _checked(system: System, form: _engine.Iteration, grid: Grid, settings: object) -> Grid:
    __tracebackhide__ = True
    with _engine.engine_settings():
        for point in grid.extremes():
            try:
                if system.check:
                    system.check(**point)
                else:
                    init = Taker("init", system.init, 0)
                    check_taken(point.keys() - init.share(point), [init])
                    jax.eval_shape(functools.partial(system.init, **point))
            except (TypeError, ValueError) as error:
                values = ", ".join(f"{name}={value!s}" for name, value in point.items())
                error.add_note(f"The system was given the grid point {values}.")
                raise
    try:
        _engine.trace(form, grid, settings)
    except jax.errors.UnexpectedTracerError as error:
        raise TypeError(
            "A Python object, such as a TrainState's tx, kept a traced value of the grid from one "
            "call for the next. For a state with such objects, use sweeps.from_step(init, step)."
        ) from error
    except Exception as error:
        if note := _remedy(grid, error):
            error.add_note(note)
        raise
    return grid


def _remedy(grid: Grid, error: Exception) -> str | None:
    """What may help, when tracing the system has raised this error."""
    if isinstance(error, TypeError) and (names := _may_need_python(grid, error)):
        return (
            f"The grid's numbers ({', '.join(names)}) are traced, so Python cannot branch on them "
            "or use them as shapes. Wrap such an axis in sweeps.static(...), which compiles a "
            "program for each value. For a schedule, scale one whose peak is 1: lambda t: "
            "learning_rate * schedule(t). Flax's Dropout branches on its rate: give it a few "
            "static rates, or sweep any rate by multiplying with jax.random.bernoulli(key, "
            "1 - rate, shape) / (1 - rate) yourself."
        )
    if isinstance(error, ValueError) and "seed" in grid.traced:
        return "The seed is traced. For a call such as nnx.Rngs(seed), pass jax.random.key(seed)."
    if any(isinstance(x.sharding, jax.NamedSharding) for x in jax.live_arrays()):
        return (
            "Each run lives on one device. Give sharded arrays to sweeps.training as `data` or "
            "`params`, or fetch those that your functions close over with jax.device_get."
        )
    return None
