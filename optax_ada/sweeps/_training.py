"""Training a model, as a system."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_ada import _engine
from optax_ada._engine import Point
from optax_ada.sweeps import _minibatches, _updating
from optax_ada.sweeps._routing import Router, Taker
from optax_ada.sweeps._system import Observables, System, Training, Tree, as_jax, name_of

Result = TypeVar("Result")


class TrainingState(NamedTuple):
    """The state of a `training` system, as `final_state` returns it.

    Example:
        >>> import optax
        >>> from optax_ada import sweeps
        >>> sweeps.training(lambda w: w**2, 3, optax.sgd).init(learning_rate=0.1).params
        Array(3., dtype=float32)
    """

    params: optax.Params
    opt_state: optax.OptState
    model_state: chex.ArrayTree


def training(
    loss_fn: Callable[..., chex.ArrayTree],
    params: object,
    optimizer: Callable[..., optax.GradientTransformation],
    *,
    data: object = None,
    batch_size: int | None = None,
    observe: Callable[..., Observables] | Mapping[str, Callable[..., ArrayLike]] | None = None,
    model_state: object = None,
) -> System[TrainingState]:
    """The system that trains `params`, observed as `loss`: the loss before each update.

    Each name of a grid goes to `optimizer` if it has a parameter of that name. Otherwise it goes
    to each of the other functions that has one. A function that requires a name always gets it.

    Args:
        loss_fn: `loss_fn(params)`, or `loss_fn(params, batch)` with `data`. Returns a scalar.
        params: A pytree of arrays, or a function of a PRNG key that returns one. A function, or
            a `batch_size`, lets the grid have an axis `seed` (0 without one). It seeds the weights
            and the minibatches, and is not passed to `optimizer`.
        optimizer: `optimizer(**point)` returns any Optax transformation.
        data: An array, or a pytree of arrays with one example in each row.
        batch_size: Rows in each step, from shuffled epochs that depend on the seed alone. By
            default each step gets all of `data`. A grid may have an axis `batch_size` instead.
        observe: More observables, computed only on recorded steps, before the update:
            `{name: function of params}`, or one function of `params` that returns a dict.
        model_state: What a model changes but does not train, such as batch statistics or a
            dropout key: a pytree, or a function of a PRNG key. `loss_fn` and `observe` then take
            it as their last argument, and `loss_fn` returns `(loss, new_model_state)`.

    Example:
        >>> import optax
        >>> from optax_ada import sweeps
        >>> system = sweeps.training(lambda w: w**2, 1.0, optax.sgd, observe={"w": lambda w: w})
        >>> runs = sweeps.sweep(system, {"learning_rate": [0.25]}, steps=3, progress=False)
        >>> runs["w"].values
        array([[1.  , 0.5 , 0.25]], dtype=float32)
    """
    if not callable(optimizer):
        raise TypeError(
            "optimizer must be a function of the grid's values, such as optax_ada.amsgrad or "
            f"lambda learning_rate: optax.chain(...); got a {type(optimizer).__name__}."
        )
    trainer = _Trainer(loss_fn, params, optimizer, data, batch_size, observe, model_state)
    return System(
        trainer.init,
        trainer.step,
        training=Training(
            trainer.draws_batches,
            () if data is None else ("batch_size",),
            frozenset(trainer._loss.names),
            trainer.full_loss,
            trainer.optimizer,
        ),
        observe=None if observe is None else trainer.observe,
        position=lambda state: state.params,
        check=trainer.check,
        noisy=trainer.draws_batches({}),
        description=f"training of {name_of(loss_fn)} by {name_of(optimizer)}"
        + ("" if batch_size is None else f" in batches of {batch_size}"),
    )


class _Trainer:
    """The functions of a `training` system."""

    def __init__(
        self,
        loss_fn: Callable[..., chex.ArrayTree],
        params: object,
        optimizer: Callable[..., optax.GradientTransformation],
        data: object,
        batch_size: int | None,
        observe: Callable[..., Observables] | Mapping[str, Callable[..., ArrayLike]] | None,
        model_state: object,
    ):
        self._data = _snapshot(_minibatches.as_arrays(data))
        self._batch_size = _minibatches.checked_batch_size(self._data, batch_size)
        self._stateful = model_state is not None
        self._has_random_start = _is_function(params) or _is_function(model_state)
        self._optimizer = Taker("optimizer", optimizer, 0)
        self._loss = Taker("loss_fn", loss_fn, 1 + (data is not None) + self._stateful)
        self._params = _of_key("params", params, _trainable)
        self._model_state = _of_key("model_state", model_state, _snapshot)
        # A single function gives all the observables, and so has no name.
        observers = {None: observe} if callable(observe) else dict(observe or {})
        self._observers: dict[str | None, Taker] = {
            name: Taker(
                "observe" if name is None else f"observe[{name!r}]", function, 1 + self._stateful
            )
            for name, function in observers.items()
        }
        starters = [each for each in (self._params, self._model_state) if isinstance(each, Taker)]
        self._router = Router(self._optimizer, [self._loss, *starters, *self._observers.values()])

    def check(self, /, **point: object) -> None:
        if not jnp.issubdtype(dtype := jnp.result_type(self._seed(point)), jnp.integer):
            raise TypeError(f"The grid's seed must hold integers; got {dtype}.")
        self.optimizer(**point)

    def optimizer(self, /, **point: object) -> optax.GradientTransformation:
        return self._call(self._optimizer, point)

    def draws_batches(self, point: Point) -> bool:
        size = self._batch_size_at(point)
        return size is not None and size < _minibatches.count_rows(self._data)

    def init(self, /, **point: object) -> TrainingState:
        def first(
            source: Taker | chex.ArrayTree, prepare: Callable[[Tree], Tree]
        ) -> chex.ArrayTree:
            if isinstance(source, Taker):
                source = prepare(self._call(source, point, jax.random.key(self._seed(point))))
            return as_jax(source)

        weights = first(self._params, _trainable)
        opt_state = _updating.init(self.optimizer(**point), weights)
        return TrainingState(weights, opt_state, first(self._model_state, _snapshot))

    def step(
        self, state: TrainingState, t: jax.Array, /, **point: object
    ) -> tuple[TrainingState, Observables]:
        tx = self.optimizer(**point)
        batch = _minibatches.batch_at(self._data, self._batch_size_at(point), t, self._seed(point))
        objective = functools.partial(self._evaluate, point, batch, state.model_state)
        (loss, model_state), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        opt_state = _updating.with_own_hyperparameters(tx, state.params, state.opt_state, t)
        weights, opt_state = _updating.update(
            tx, state.params, opt_state, loss, grads, lambda weights: objective(weights)[0]
        )
        return TrainingState(weights, opt_state, model_state), {"loss": loss}

    def full_loss(self, state: TrainingState, /, **point: object) -> jax.Array:
        batch = _minibatches.batch_at(self._data, None, 0, 0)
        return self._evaluate(point, batch, state.model_state, state.params)[0]

    def observe(self, state: TrainingState, /, **point: object) -> Observables:
        arguments = (state.params, state.model_state)[: 1 + self._stateful]
        seen = {
            name: self._call(taker, point, *arguments) for name, taker in self._observers.items()
        }
        return seen.get(None, seen)

    def _evaluate(
        self,
        point: Point,
        batch: tuple[chex.ArrayTree, ...],
        model_state: chex.ArrayTree,
        weights: optax.Params,
    ) -> tuple[jax.Array, chex.ArrayTree]:
        result = self._call(self._loss, point, weights, *batch, *[model_state] * self._stateful)
        if self._stateful and not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("With model_state, loss_fn must return (loss, new_model_state).")
        loss, model_state = result if self._stateful else (result, None)
        if getattr(loss, "shape", None) != ():
            got = f"shape {loss.shape}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
            raise TypeError(f"loss_fn must return a scalar loss, such as a mean; got {got}.")
        return loss, model_state

    def _call(self, taker: Taker[Result], point: Point, *args: object) -> Result:
        used = ["seed"] * self._is_seeded(point) + ["batch_size"] * (self._data is not None)
        return self._router.call(taker, point, used, *args)

    def _batch_size_at(self, point: Point) -> int | None:
        if self._data is None or "batch_size" not in point:
            return self._batch_size
        return _minibatches.checked_batch_size(self._data, point["batch_size"])

    def _is_seeded(self, point: Point) -> bool:
        has_batches = self._batch_size is not None or (
            self._data is not None and "batch_size" in point
        )
        return self._has_random_start or has_batches

    def _seed(self, point: Point) -> ArrayLike:
        return cast(ArrayLike, point.get("seed", 0)) if self._is_seeded(point) else 0


def _is_function(value: object) -> bool:
    # A model object is callable too, but is a pytree of arrays.
    return callable(value) and jax.tree.all(jax.tree.map(callable, value))


def _of_key(role: str, value: Tree, prepare: Callable[[Tree], Tree]) -> Taker | chex.ArrayTree:
    """A function of a key, or else the fixed arrays."""
    return Taker(role, value, 1) if callable(value) and _is_function(value) else prepare(value)


def _snapshot(tree: Tree) -> Tree:
    """Copies the NumPy arrays and containers, which the caller could later change.

    Sharded arrays move to the host.
    """

    def own(leaf: object) -> object:
        return leaf.copy() if isinstance(leaf, np.ndarray) else _engine.off_mesh(leaf)

    return jax.tree.map(own, tree)


def _trainable(params: Tree) -> Tree:
    def as_float(path: jax.tree_util.KeyPath, leaf: object) -> object:
        if isinstance(leaf, int | float | complex | np.integer):
            return np.asarray(leaf * 1.0)
        if not (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is {getattr(leaf, 'dtype', type(leaf))}, "
                "which has no gradient. Convert it to floats, or keep it out of params with "
                "nnx.split or equinox.partition."
            )
        return leaf

    if not jax.tree.leaves(params):
        raise ValueError("params holds no arrays.")
    return _snapshot(jax.tree.map_with_path(as_float, params))
