"""The user's own training step, as a system.

The user's state may hold Python objects that close over the point, such as a `TrainState`'s `tx`.
Those belong to one trace. So a run carries only the arrays, and each trace calls `init` again for
the objects around them.
"""

import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ada import _jaxpr
from optax_ada._engine import Point, typed_key
from optax_ada.sweeps import _arrays
from optax_ada.sweeps._data import Batch, Data
from optax_ada.sweeps._observables import check_disjoint
from optax_ada.sweeps._routing import Taker
from optax_ada.sweeps._system import Observables, State, System, name_of
from optax_ada.sweeps._trainer import Observe, Trainer

_ARRAYS = jax.Array, np.ndarray, np.generic


def from_step(
    init: Callable[..., State],
    step: Callable[..., tuple[State, object]],
    *,
    data: object = None,
    batch_size: int | None = None,
    observe: Observe = None,
    position: Callable[[State], object] | None = None,
) -> System[State]:
    """The system that repeats your own training step, and records its metrics.

    Each name of a grid goes to every function that has a parameter of that name. `final_state`
    and `tune` return a state like `init`'s.

    Args:
        init: `init(**point)` gives any pytree, such as a `TrainState` or `(model, nnx.Optimizer)`.
            Build the optimizer there, from the point.
        step: `step(state, batch)`, or `step(state)` without data, returns `(state, metrics)`: a
            dict of arrays, or the loss alone. It may be jitted.
        data: As for `training`, and so is `batch_size`.
        observe: More observables, computed only on recorded steps, before the step:
            `{name: function of the state}`, or one function of the state that returns a dict.
        position: `position(state)` picks the arrays whose motion the diagnostics judge. By
            default they are those that the loss depends on.

    Example:
        >>> import jax, optax
        >>> from flax.training.train_state import TrainState
        >>> from optax_ada import sweeps
        >>> def init(rate):
        ...     return TrainState.create(apply_fn=None, params={"w": 1.0}, tx=optax.sgd(rate))
        >>> def step(state):
        ...     loss, grads = jax.value_and_grad(lambda params: params["w"] ** 2)(state.params)
        ...     return state.apply_gradients(grads=grads), loss
        >>> system = sweeps.from_step(init, step)
        >>> sweeps.sweep(system, {"rate": [0.25]}, steps=3, progress=False)["loss"].values
        array([[1.    , 0.25  , 0.0625]], dtype=float32)
    """
    if not (callable(init) and callable(step)) or jax.tree.leaves(init) != [init]:
        raise TypeError(
            "init must be a function of the grid's names that returns the first state, such as "
            "lambda learning_rate: TrainState.create(...), and step a function of that state."
        )
    trainer = _OwnStep(init, step, Data(data, batch_size), observe, position)
    batches = "" if batch_size is None else f" in batches of {batch_size}"
    return trainer.as_system(f"training by {name_of(step)}{batches}")  # type: ignore[return-value]


class _Role(enum.Enum):
    """What a leaf of the user's state is to a run."""

    POSITION = enum.auto()
    CARRIED = enum.auto()
    # No step changes it, so each trace takes it from `init`, and all runs share a frozen layer.
    FIXED = enum.auto()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Carried:
    """The leaves of the user's state, with None for each that is fixed.

    If the step `sets_static` parts, as `model.eval()` does, the user gets the state with those set.
    """

    leaves: list[jax.Array | None]
    roles: tuple[_Role, ...] = dataclasses.field(metadata={"static": True})
    sets_static: bool = dataclasses.field(metadata={"static": True})


class _Flat(NamedTuple):
    """A state taken apart. `static` is all but its leaves, and `rebuild` gives it other leaves."""

    paths: list[str]
    leaves: list[Any]
    static: object
    rebuild: Callable[[list[Any]], Any]

    @classmethod
    def of(cls, state: object) -> "_Flat":
        nnx = sys.modules.get("flax.nnx")
        if nnx and any(isinstance(node, nnx.Pytree) for node in _nodes(state, nnx.Pytree)):
            # As a plain pytree, an NNX model would lose the ties between its variables.
            graph, variables = nnx.split(state)
            flat = cls.of(variables)
            return flat._replace(
                static=(graph, flat.static),
                rebuild=lambda new: nnx.merge(graph, flat.rebuild(new), copy=True),
            )
        entries, structure = jax.tree.flatten_with_path(state)
        paths = [jax.tree_util.keystr(path) for path, _ in entries]
        rebuild = functools.partial(jax.tree.unflatten, structure)
        return cls(paths, [leaf for _, leaf in entries], structure, rebuild)


class _Trial(NamedTuple):
    """A traced step. `after` has the leaves from before it, and the static parts that it left."""

    inputs: list[int]
    body: _jaxpr.Body
    after: _Flat


class _OwnStep(Trainer[_Carried]):
    def __init__(
        self,
        init: Callable[..., object],
        step: Callable[..., object],
        data: Data,
        observe: Observe,
        position: Callable[[Any], object] | None,
    ):
        super().__init__(data, observe, 1)
        self._init, self._position = Taker("init", init, 0), position
        self._own_step = Taker("step", step, 1 + data.is_given)
        self.takers = [self._init, self._own_step, *self.observers.values()]
        self.loss_names = frozenset(self._own_step.names)
        # Tracing `init` takes as long as a small sweep, so each point is checked only once.
        self._passed: set[Hashable] = set()

    def check(self, point: Point) -> None:
        plain = {name: x.item() if isinstance(x, np.generic) else x for name, x in point.items()}
        if (key := typed_key(tuple(plain.items()))) not in self._passed:
            jax.eval_shape(lambda: self._first(plain) and None)
            self._passed.add(key)

    def init(self, /, **point: object) -> _Carried:
        first = self._first(point)
        trial = self._first_trial(first, point)
        if sets_static := trial.after.static != first.static:
            _check_repeats(trial, self._trial(trial.after, trial.inputs, point))
        roles = _roles(first, trial, self._drawn_anew(first, point))
        pairs = zip(first.leaves, roles, strict=True)
        leaves = [None if role is _Role.FIXED else leaf for leaf, role in pairs]
        return _Carried(_arrays.as_jax(leaves, "The state"), roles, sets_static)

    def position(self, state: _Carried) -> object:
        return [
            x for x, role in zip(state.leaves, state.roles, strict=True) if role is _Role.POSITION
        ]

    def restore(self, state: _Carried, point: Point) -> object:
        first = self._first(point)
        like = self._first_trial(first, point).after if state.sets_static else first
        return _rebuilt(state.leaves, like)

    def train(
        self, state: _Carried, t: jax.Array, batch: Batch, point: Point
    ) -> tuple[_Carried, Observables]:
        first = self._first(point)
        # `optax.inject_hyperparams` keeps its values in the state, so a warm start must renew them.
        renewed = [
            jnp.where(t == 0, new, old) if old is not None and _is_injected(path, first) else old
            for path, new, old in zip(first.paths, first.leaves, state.leaves, strict=True)
        ]
        after, metrics = self._stepped(_rebuilt(renewed, first), first.paths, batch, point)
        pairs = zip(after.leaves, state.leaves, strict=True)
        leaves = [None if old is None else new for new, old in pairs]
        return dataclasses.replace(state, leaves=leaves), metrics

    def loss(self, state: _Carried, batch: Batch, point: Point) -> jax.Array:
        metrics = self.train(state, jnp.int32(1), batch, point)[1]
        if "loss" not in metrics:
            raise ValueError(f"The step's metrics {list(metrics)} have no 'loss': name a metric.")
        return jnp.asarray(metrics["loss"])

    def observed(self, observer: Taker, state: _Carried, point: Point) -> object:
        return observer.call(point, self.restore(state, point))

    def _first(self, point: Point) -> _Flat:
        return _Flat.of(self._init.function(**self._init.share(point)))

    def _drawn_anew(self, first: _Flat, point: Point) -> set[int]:
        """The leaves that differ at each call of `init`, as those from `np.random` do."""
        kinds = np.ndarray, np.generic, float
        on_host = {i: x for i, x in enumerate(first.leaves) if isinstance(x, kinds)}
        again = self._first(point).leaves if on_host else []
        return {i for i, x in on_host.items() if not (x is again[i] or np.array_equal(x, again[i]))}

    def _stepped(
        self, state: object, paths: list[str], batch: Batch, point: Point
    ) -> tuple[_Flat, Observables]:
        result = self._own_step.call(point, state, *batch)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                "step must return (state, metrics), even if it changes the state in place."
            )
        after = _Flat.of(result[0])
        if after.paths != paths:
            changed = sorted(set(paths) ^ set(after.paths))[:3]
            raise TypeError(f"step must return a state like init's. They differ in {changed}.")
        metrics = result[1] if isinstance(result[1], Mapping) else {"loss": result[1]}
        return after, _flattened(metrics)

    def _trial(self, flat: _Flat, arrays: Collection[int], point: Point) -> _Trial:
        """Traces a step, with the leaves at the indices `arrays` as its inputs."""
        inputs, ends = sorted(arrays), []

        def step(values: list[jax.Array]) -> tuple[list[jax.Array], object]:
            traced = dict(zip(inputs, values, strict=True))
            leaves = [traced.get(index, leaf) for index, leaf in enumerate(flat.leaves)]
            position = self._position(flat.rebuild(leaves)) if self._position else None
            batch = self.data.batch(point, 0, ())
            after, metrics = self._stepped(flat.rebuild(leaves), flat.paths, batch, point)
            ends.append(after)
            read = jax.tree.leaves(metrics.get("loss", metrics) if position is None else position)
            return [after.leaves[i] for i in inputs], [x for x in read if isinstance(x, _ARRAYS)]

        body = jax.make_jaxpr(step)([flat.leaves[index] for index in inputs])
        # A Python number that the step changes, such as a first count of 0, must be an input too.
        changed = [
            index
            for index, (old, new) in enumerate(zip(flat.leaves, ends[0].leaves, strict=True))
            if index not in arrays and (isinstance(new, _ARRAYS) or new != old)
        ]
        if changed:
            return self._trial(flat, {*arrays, *changed}, point)
        return _Trial(inputs, body, ends[0]._replace(leaves=flat.leaves))

    def _first_trial(self, first: _Flat, point: Point) -> _Trial:
        arrays = {index for index, leaf in enumerate(first.leaves) if isinstance(leaf, _ARRAYS)}
        return self._trial(first, arrays, point)


def _rebuilt(carried: list[jax.Array | None], first: _Flat) -> object:
    def fixed(leaf: object) -> object:
        return _arrays.as_jax(leaf, "The state") if isinstance(leaf, np.ndarray) else leaf

    pairs = zip(first.leaves, carried, strict=True)
    return first.rebuild([fixed(leaf) if own is None else own for leaf, own in pairs])


def _roles(first: _Flat, trial: _Trial, drawn_anew: set[int]) -> tuple[_Role, ...]:
    sources = _jaxpr.inputs_returned(trial.body)
    reads = _jaxpr.inputs_read(trial.body)[len(trial.inputs) :]
    # A fixed leaf comes from `init` in each trace, so it must be the same each time, and cheap.
    roles = [
        _Role.CARRIED if index in drawn_anew or _is_computed_array(leaf) else _Role.FIXED
        for index, leaf in enumerate(first.leaves)
    ]
    for place, index in enumerate(trial.inputs):
        if sources[place] != place:
            is_read = not reads or any(place in each for each in reads)
            roles[index] = _Role.POSITION if is_read else _Role.CARRIED
    return tuple(roles)


def _is_computed_array(leaf: object) -> bool:
    """A single number is left out, so that a warm start renews a rate that the state holds."""
    if not isinstance(leaf, jax.core.Tracer):
        return False
    return leaf.ndim > 0 or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_injected(path: str, state: _Flat) -> bool:
    """Whether it is in Optax's field `hyperparams`, which has a `count` beside it."""
    parent, found, rest = path.partition("hyperparams")
    if not found or rest.startswith("_states"):
        return False
    return any(other.startswith(f"{parent}count") for other in state.paths)


def _check_repeats(first: _Trial, second: _Trial) -> None:
    """One program serves all steps, so what the first step sets must not change the second."""

    def operations(body: _jaxpr.Body) -> object:
        names = [equation.primitive.name for equation in _jaxpr.equations(body)]
        return names, [number.tobytes() for number in _jaxpr.written_numbers(body)]

    is_steady = first.after.static == second.after.static
    if not is_steady or operations(first.body) != operations(second.body):
        raise TypeError(
            "step changes a static part of its state, such as a field with pytree_node=False or "
            "a model's mode, so the next step would need another program. Keep a value that "
            "changes in an array, and call model.train() at the start of the step."
        )


def _nodes(tree: object, kind: type) -> list[object]:
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))


def _flattened(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested metrics, and those named like "train/loss", get names that a file can hold."""
    flat: dict[str, Any] = {}
    for key, value in metrics.items():
        name = f"{prefix}{key}".replace("/", "_")
        found = _flattened(value, f"{name}_") if isinstance(value, Mapping) else {name: value}
        check_disjoint(flat, found)
        flat.update(found)
    return flat
