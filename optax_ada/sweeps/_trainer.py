"""What `training` and `from_step` share: a step on a batch, as a system."""

import abc
from collections.abc import Callable, Mapping
from typing import Generic

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ada._engine import Point
from optax_ada.sweeps._data import Batch, Data
from optax_ada.sweeps._routing import Taker, check_taken
from optax_ada.sweeps._system import Observables, State, System

Observe = Callable[..., Observables] | Mapping[str, Callable[..., ArrayLike]] | None


class Trainer(abc.ABC, Generic[State]):
    """The user's functions and data. It is also the `training` part of its system.

    Attributes:
        takers: The functions that may get the grid's names. The first may take any, as `**kwargs`.
        loss_names: The names that the loss takes.
    """

    takers: list[Taker]
    loss_names: frozenset[str]
    optimizer: Callable[..., object] | None = None

    def __init__(self, data: Data, observe: Observe, observer_arguments: int):
        self.data, self.draws_batches, self.feed = data, data.draws_batches, data.feed
        self.static_names = ("batch_size",) if data.has_rows else ()
        # A function of the step has no last batch.
        self.full_loss = self._full_loss if data.has_rows or not data.is_given else None
        # A single function gives all the observables, and so has no name.
        observers = {None: observe} if callable(observe) else dict(observe or {})
        self.observers: dict[str | None, Taker] = {
            name: Taker("observe" if name is None else f"observe[{name!r}]", fn, observer_arguments)
            for name, fn in observers.items()
        }

    @abc.abstractmethod
    def init(self, /, **point: object) -> State: ...

    @abc.abstractmethod
    def position(self, state: State) -> object: ...

    @abc.abstractmethod
    def train(
        self, state: State, t: jax.Array, batch: Batch, point: Point
    ) -> tuple[State, Observables]: ...

    @abc.abstractmethod
    def loss(self, state: State, batch: Batch, point: Point) -> jax.Array: ...

    @abc.abstractmethod
    def observed(self, observer: Taker, state: State, point: Point) -> object: ...

    @abc.abstractmethod
    def check(self, point: Point) -> None:
        """Raises for a concrete value that is out of range."""

    def restore(self, state: State, point: Point) -> object:
        """What the user gets of a run's state."""
        return state

    def is_seeded(self, point: Point) -> bool:
        return self.data.is_seeded(point)

    def used_names(self, point: Point) -> list[str]:
        """The names that training itself reads."""
        return [*["seed"] * self.is_seeded(point), *self.static_names]

    def as_system(self, description: str) -> System[State]:
        return System(
            self.init,
            self._step,
            observe=self._observe if self.observers else None,
            position=self.position,
            check=self._check,
            noisy=self.draws_batches({}),
            description=description,
            training=self,
        )

    def _check(self, /, **point: object) -> None:
        __tracebackhide__ = True
        if not self.takers[0].takes_any:
            check_taken((name for name in point if name not in self.used_names(point)), self.takers)
        dtype = jnp.result_type(point.get("seed", 0)) if self.is_seeded(point) else int
        if not jnp.issubdtype(dtype, jnp.integer):
            raise TypeError(f"The grid's seed must hold integers; got {dtype}.")
        self.check(point)

    def _step(
        self, state: State, t: jax.Array, /, *fed: object, **point: object
    ) -> tuple[State, Observables]:
        return self.train(state, t, self.data.batch(point, t, fed), point)

    def _full_loss(self, state: State, /, **point: object) -> jax.Array:
        return self.data.mean(point, lambda batch: self.loss(state, batch, point))

    def _observe(self, state: State, /, **point: object) -> Observables:
        seen = {name: self.observed(each, state, point) for name, each in self.observers.items()}
        return seen.get(None, seen)  # type: ignore[return-value]
