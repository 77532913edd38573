"""Training a model, as a system."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_ada._engine import Point
from optax_ada.sweeps import _updating
from optax_ada.sweeps._arrays import Tree, as_jax, snapshot
from optax_ada.sweeps._data import Batch, Data
from optax_ada.sweeps._routing import Taker, share_of
from optax_ada.sweeps._system import Observables, System, name_of
from optax_ada.sweeps._trainer import Observe, Trainer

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
    observe: Observe = None,
    model_state: object = None,
) -> System[TrainingState]:
    """The system that trains `params`, observed as `loss`: the loss before each update.

    Each name of a grid goes to `optimizer` if it has a parameter of that name. Otherwise it goes
    to each of the other functions that has one. A function that requires a name always gets it.

    Args:
        loss_fn: `loss_fn(params)`, or `loss_fn(params, batch)` with `data`. Returns a scalar.
            A further parameter `key` gets a new PRNG key at each step, from the seed.
        params: A pytree of arrays, or a function of a PRNG key that returns one. A function, or
            a `batch_size`, lets the grid have an axis `seed` (0 without one). It seeds the weights
            and the minibatches, and is not passed to `optimizer`.
        optimizer: `optimizer(**point)` returns any Optax transformation.
        data: An array, or a pytree of arrays with one example in each row. A memmap, or an h5py or
            zarr array, is read a batch at a time. Or a function that gives the batch of a step: it
            is called on the host with an int, and with `seed` if it has that parameter.
        batch_size: Rows in each step, from shuffled epochs that depend on the seed alone. By
            default each step gets all of `data`. A grid may have an axis `batch_size` instead.
        observe: More observables, computed only on recorded steps, before the update:
            `{name: function of params}`, or one function of `params` that returns a dict. A
            further parameter `opt_state` gets the optimizer's state.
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
    trainer = _LossAndOptimizer(
        loss_fn, params, optimizer, Data(data, batch_size), observe, model_state
    )
    batches = "" if batch_size is None else f" in batches of {batch_size}"
    description = f"training of {name_of(loss_fn)} by {name_of(optimizer)}{batches}"
    return trainer.as_system(description)


class _LossAndOptimizer(Trainer[TrainingState]):
    def __init__(
        self,
        loss_fn: Callable[..., chex.ArrayTree],
        params: object,
        optimizer: Callable[..., optax.GradientTransformation],
        data: Data,
        observe: Observe,
        model_state: object,
    ):
        self._stateful = model_state is not None
        super().__init__(data, observe, 1 + self._stateful)
        self._loss = Taker("loss_fn", loss_fn, 1 + data.is_given + self._stateful)
        self._params = _of_key("params", params, _trainable)
        self._model_state = _of_key("model_state", model_state, snapshot)
        self._starters = [x for x in (self._params, self._model_state) if isinstance(x, Taker)]
        self.takers = [Taker("optimizer", optimizer, 0), self._loss, *self._starters]
        self.takers += self.observers.values()
        self.loss_names, self.optimizer = frozenset(self._loss.names), self._optimizer

    def is_seeded(self, point: Point) -> bool:
        return bool(self._starters) or "key" in self.loss_names or super().is_seeded(point)

    def check(self, point: Point) -> None:
        self._optimizer(**point)

    def position(self, state: TrainingState) -> object:
        return state.params

    def init(self, /, **point: object) -> TrainingState:
        def first(name: str, source: Any, prepare: Callable[[Tree], Tree]) -> chex.ArrayTree:
            if isinstance(source, Taker):
                source = prepare(self._call(source, point, _seed_key(point)))
            return as_jax(source, name)

        weights = first("params", self._params, _trainable)
        opt_state = _updating.init(self._optimizer(**point), weights)
        return TrainingState(weights, opt_state, first("model_state", self._model_state, snapshot))

    def train(
        self, state: TrainingState, t: jax.Array, batch: Batch, point: Point
    ) -> tuple[TrainingState, Observables]:
        tx = self._optimizer(**point)
        objective = functools.partial(self._evaluate, point, t, batch, state.model_state)
        (loss, model_state), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        opt_state = _updating.with_own_hyperparameters(tx, state.params, state.opt_state, t)
        weights, opt_state = _updating.update(
            tx, state.params, opt_state, loss, grads, lambda weights: objective(weights)[0]
        )
        return TrainingState(weights, opt_state, model_state), {"loss": loss}

    def loss(self, state: TrainingState, batch: Batch, point: Point) -> jax.Array:
        return self._evaluate(point, 0, batch, state.model_state, state.params)[0]

    def observed(self, observer: Taker, state: TrainingState, point: Point) -> object:
        arguments = (state.params, state.model_state)[: 1 + self._stateful]
        extra = {"opt_state": state.opt_state} if "opt_state" in observer.names else {}
        return self._call(observer, point, *arguments, **extra)

    def _optimizer(self, /, **point: object) -> optax.GradientTransformation:
        return self._call(self.takers[0], point)

    def _evaluate(
        self,
        point: Point,
        t: ArrayLike,
        batch: Batch,
        model_state: chex.ArrayTree,
        weights: optax.Params,
    ) -> tuple[jax.Array, chex.ArrayTree]:
        extra = {"key": _step_key(point, t)} if "key" in self.loss_names else {}
        arguments = weights, *batch, *[model_state] * self._stateful
        result = self._call(self._loss, point, *arguments, **extra)
        if self._stateful and not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("With model_state, loss_fn must return (loss, new_model_state).")
        loss, model_state = result if self._stateful else (result, None)
        if isinstance(loss, tuple | Mapping):
            raise TypeError(
                f"loss_fn must return a scalar loss; got a {type(loss).__name__}. To record "
                "metrics beside the loss, give your own training step to sweeps.from_step."
            )
        if getattr(loss, "shape", None) != ():
            got = f"shape {loss.shape}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
            raise TypeError(f"loss_fn must return a scalar loss, such as a mean; got {got}.")
        return loss, model_state

    def _call(self, taker: Taker[Result], point: Point, *args: object, **extra: object) -> Result:
        share = share_of(taker, point, self.used_names(point), self.takers)
        return taker.function(*args, **extra | share)


def _seed_key(point: Point) -> jax.Array:
    return jax.random.key(cast(ArrayLike, point.get("seed", 0)))


def _step_key(point: Point, t: ArrayLike) -> jax.Array:
    # Folding in a small number gives a key that `split` gives too, and so one of the weights' own.
    return jax.random.fold_in(jax.random.fold_in(_seed_key(point), 2**31 - 1), t)


def _is_function(value: object) -> bool:
    # A model object is callable too, but is a pytree of arrays.
    return callable(value) and jax.tree.all(jax.tree.map(callable, value))


def _of_key(role: str, value: Tree, prepare: Callable[[Tree], Tree]) -> Taker | chex.ArrayTree:
    """A function of a key, or else the fixed arrays."""
    return Taker(role, value, 1) if callable(value) and _is_function(value) else prepare(value)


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
    return snapshot(jax.tree.map_with_path(as_float, params))
