"""Training a model, as a system."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ada.sweeps import minibatches
from optax_ada.sweeps.system import System, as_jax, name_of

_NOT_FOR_OPTIMIZERS = {
    "seed": "There is nothing to seed: give params as a function of a key, or give a batch_size.",
    "batch_size": "batch_size changes shapes, so it cannot be an axis: make a system for each.",
}


class TrainingState(NamedTuple):
    """The state of a `training` system, as `final_state` returns it.

    Example:
        >>> import optax
        >>> from optax_ada import sweeps
        >>> sweeps.training(lambda w: w**2, 3, optax.sgd).init(learning_rate=0.1).params
        Array(3., dtype=float32)
    """

    params: Any
    opt_state: optax.OptState
    model_state: Any


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TrainingSystem(System):
    """A system that minimizes `full_loss(params, model_state, **point)` by `optimizer(**point)`."""

    full_loss: Callable[..., jax.Array]
    optimizer: Callable[..., optax.GradientTransformation]


def training(
    loss_fn: Callable[..., Any],
    params: Any,
    optimizer: Callable[..., optax.GradientTransformation],
    *,
    data: Any = None,
    batch_size: int | None = None,
    observe: Callable[..., Mapping[str, Any]] | Mapping[str, Callable[..., Any]] | None = None,
    model_state: Any = None,
) -> System:
    """The system that trains `params`, observed as `loss`: the loss before each update.

    Args:
        loss_fn: `loss_fn(params)`, or `loss_fn(params, batch)` with `data`. Returns a scalar.
        params: A pytree of arrays, or a function of a PRNG key that returns one. A function, or
            a `batch_size`, lets the grid have an axis `seed` (0 without one). It seeds the weights
            and the minibatches, and is not passed to `optimizer`.
        optimizer: `optimizer(**point)` returns any Optax transformation.
        data: An array, or a pytree of arrays with one example in each row.
        batch_size: Rows in each step, from shuffled epochs that depend on the seed alone. By
            default each step gets all of `data`.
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
    data = _snapshot(minibatches.as_arrays(data))
    batch_at = minibatches.batches(data, batch_size)
    seeded = _is_function(params) or _is_function(model_state) or batch_size is not None
    params_from = _of_key(params, _trainable)
    model_state_from = _of_key(model_state, _snapshot)
    stateful = model_state is not None

    def split(point: dict[str, Any]) -> tuple[Any, Any]:
        seed = point.pop("seed", 0) if seeded else 0
        if not jnp.issubdtype(jnp.result_type(seed), jnp.integer):
            raise TypeError(f"The grid's seed must hold integers; got {jnp.result_type(seed)}.")
        try:
            return seed, optimizer(**point)
        except TypeError as error:
            for name in _NOT_FOR_OPTIMIZERS.keys() & point.keys():
                error.add_note(_NOT_FOR_OPTIMIZERS[name])
            raise

    def evaluate(batch: tuple[Any, ...], carried: Any, weights: Any) -> tuple[Any, Any]:
        return _loss_and_state(loss_fn(weights, *batch, *[carried] * stateful), stateful)

    def full_loss(weights: Any, carried: Any, /, **point: Any) -> jax.Array:
        return evaluate(minibatches.batches(data, None)(0, 0), carried, weights)[0]

    def init(**point: Any) -> TrainingState:
        seed, tx = split(point)
        weights = params_from(seed)
        return TrainingState(weights, tx.init(weights), model_state_from(seed))

    def step(state: TrainingState, t: jax.Array, /, **point: Any) -> tuple[TrainingState, Any]:
        seed, tx = split(point)
        objective = functools.partial(evaluate, batch_at(t, seed), state.model_state)
        (loss, carried), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        # JAX's gradient of a complex weight is the conjugate of the direction of ascent.
        grads = jax.tree.map(jnp.conj, grads)
        updates, opt_state = optax.with_extra_args_support(tx).update(
            grads,
            _with_current_hyperparameters(state, tx),
            state.params,
            value=loss,
            grad=grads,
            value_fn=lambda weights: objective(weights)[0],
        )
        weights = optax.apply_updates(state.params, updates)
        return TrainingState(weights, opt_state, carried), {"loss": loss}

    def observe_state(state: TrainingState, /, **point: Any) -> Any:
        arguments = (state.params, state.model_state)[: 1 + stateful]
        if callable(observe):
            return observe(*arguments)
        return {name: function(*arguments) for name, function in (observe or {}).items()}

    return TrainingSystem(
        init,
        step,
        full_loss=full_loss,
        optimizer=lambda **point: split(point)[1],
        observe=None if observe is None else observe_state,
        position=lambda state: state.params,
        check=lambda **point: split(point),
        noisy=batch_size is not None and batch_size < minibatches.count_rows(data),
        description=f"training of {name_of(loss_fn)} by {name_of(optimizer)}"
        + ("" if batch_size is None else f" in batches of {batch_size}"),
    )


def _with_current_hyperparameters(state: TrainingState, tx: Any) -> optax.OptState:
    """`inject_hyperparams` keeps its values in the state, so a warm start would carry them."""

    def injects(node: Any) -> bool:
        return hasattr(node, "hyperparams") and hasattr(node, "inner_state")

    def refreshed(old: Any, new: Any) -> Any:
        if not injects(old):
            return old
        inner = jax.tree.map(refreshed, old.inner_state, new.inner_state, is_leaf=injects)
        return old._replace(hyperparams=new.hyperparams, inner_state=inner)

    if not any(map(injects, jax.tree.leaves(state.opt_state, is_leaf=injects))):
        return state.opt_state
    return jax.tree.map(refreshed, state.opt_state, tx.init(state.params), is_leaf=injects)


def _loss_and_state(result: Any, stateful: bool) -> tuple[Any, Any]:
    if stateful and not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("With model_state, loss_fn must return (loss, new_model_state).")
    loss, model_state = result if stateful else (result, None)
    if getattr(loss, "shape", None) != ():
        got = f"shape {loss.shape}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
        raise TypeError(f"loss_fn must return a scalar loss, such as a mean; got {got}.")
    return loss, model_state


def _is_function(value: Any) -> bool:
    # A model object is callable too, but is a pytree of arrays.
    return callable(value) and jax.tree.all(jax.tree.map(callable, value))


def _of_key(value: Any, prepare: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if _is_function(value):
        return lambda seed: as_jax(prepare(value(jax.random.key(seed))))
    fixed = prepare(value)
    return lambda seed: as_jax(fixed)


def _snapshot(tree: Any) -> Any:
    """Copies what the caller could later change: NumPy arrays, and containers."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def _trainable(params: Any) -> Any:
    def as_float(path: Any, leaf: Any) -> Any:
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
