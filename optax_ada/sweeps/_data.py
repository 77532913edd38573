"""Where a step's batch comes from: arrays in memory, arrays on disk, or a function of the step."""

import functools
from collections.abc import Callable
from typing import cast

import chex
import jax
import numpy as np
from jax.typing import ArrayLike

from optax_ada._engine import Feed, Point
from optax_ada.sweeps import _arrays, _shuffling
from optax_ada.sweeps._counts import whole_number
from optax_ada.sweeps._evaluation import mean_over_batches
from optax_ada.sweeps._routing import Taker

Batch = tuple[chex.ArrayTree, ...]
"""What follows the state among a function's arguments: one batch, or nothing without data."""

# A shorter list, such as [inputs, targets], is taken as separate arrays if it cannot fill a batch.
_FEWEST_EXAMPLES = 4


class Data:
    """The `data` and `batch_size` of a system that trains."""

    def __init__(self, data: object, batch_size: int | None):
        self.is_given = data is not None
        self._loader = Taker("data", data, 1) if callable(data) else None
        self._arrays = None if self._loader else _arrays.snapshot(_arrays.as_arrays(data))
        self._batch_size = self._checked(batch_size)

    @property
    def has_rows(self) -> bool:
        return self._arrays is not None

    def draws_batches(self, point: Point) -> bool:
        size = self._size_at(point)
        return bool(self._loader or (size and size < _arrays.count_rows(self._arrays)))

    def is_seeded(self, point: Point) -> bool:
        return "seed" in self._loader.names if self._loader else self._size_at(point) is not None

    def batch(self, point: Point, t: ArrayLike, fed: Batch) -> Batch:
        """The batch of step `t`. In a sweep, one from the host has already been `fed`."""
        size, seed = self._size_at(point), cast(ArrayLike, point.get("seed", 0))
        if fed or not self.is_given:
            return fed
        if feed := self.feed({name: point[name] for name in point if name != "seed"}):

            def read(t: ArrayLike, seed: ArrayLike) -> chex.ArrayTree:
                first, seed = (np.asarray(each).item() for each in (t, seed))
                out = jax.tree.map(lambda spec: np.empty((1, *spec.shape), spec.dtype), feed.batch)
                feed.read(range(first, first + 1), seed, jax.tree.leaves(out))
                return jax.tree.map(lambda array: array[0], out)

            return (jax.pure_callback(read, feed.batch, t, seed, vmap_method="sequential"),)
        arrays = _arrays.as_jax(self._arrays, "data")
        if size is None:
            return (arrays,)
        rows = _shuffling.batch_indices(_arrays.count_rows(arrays), size, t, seed)
        return (jax.tree.map(lambda array: array[rows], arrays),)

    def mean(self, point: Point, function: Callable[[Batch], jax.Array]) -> jax.Array:
        """The mean of a function of a batch over all the rows."""
        size = self._size_at(point)
        if size is None:
            return function(self.batch(point, 0, ()))
        return mean_over_batches(lambda batch: function((batch,)), self._arrays, size)

    def feed(self, static: Point) -> Feed | None:
        """What the engine needs to fetch the batches, or None if the program holds them all."""
        size, first_seed = self._size_at(static), cast(int, static.get("seed", 0))
        if not (self._loader or (size and _arrays.any_on_disk(self._arrays))):
            return None
        if size:
            batch = _arrays.batch_spec(self._arrays, size)
            read = functools.partial(self._read_rows, size)
        else:
            with jax.ensure_compile_time_eval():
                batch = _specs(self._load(0, first_seed), 0)
            read = functools.partial(self._read_loader, batch, jax.enable_x64.value)
        return Feed(
            batch, lambda steps, seed, out: read(steps, first_seed if seed is None else seed, out)
        )

    def _read_rows(self, size: int, steps: range, seed: int, out: list[np.ndarray]) -> None:
        rows = _shuffling.host_indices(_arrays.count_rows(self._arrays), size, steps, seed)
        try:
            for array, target in zip(jax.tree.leaves(self._arrays), out, strict=True):
                _arrays.read_rows(array, rows, target)
        except Exception as error:
            error.add_note(f"The data was being read for steps {steps[0]} to {steps[-1]}.")
            raise

    def _read_loader(
        self, expected: chex.ArrayTree, x64: bool, steps: range, seed: int, out: list[np.ndarray]
    ) -> None:
        structure: object = jax.tree.structure(expected)
        usual = None
        # The loader has a thread of its own, which does not inherit the setting.
        with jax.enable_x64(x64):
            for row, step in enumerate(steps):
                batch = self._load(step, seed)
                leaves, own = jax.tree.flatten(batch)
                # The full check costs more than a small step, so it runs only at a change.
                kinds = own, [(type(x), np.shape(x), getattr(x, "dtype", None)) for x in leaves]
                if kinds != usual or structure != own:
                    _check_like(expected, batch, step)
                    usual, leaves = kinds, jax.tree.leaves(_arrays.as_arrays(batch))
                for leaf, target in zip(leaves, out, strict=True):
                    target[row] = _arrays.narrowed(np.asarray(leaf), target.dtype, f"data({step})")

    def _load(self, step: int, seed: int) -> object:
        assert self._loader
        try:
            return self._loader.call({"seed": seed}, step)
        except Exception as error:
            error.add_note(f"The function `data` raised this at step {step}.")
            raise

    def _size_at(self, point: Point) -> int | None:
        is_swept = self.has_rows and "batch_size" in point
        return self._checked(point["batch_size"]) if is_swept else self._batch_size

    def _checked(self, batch_size: object) -> int | None:
        if batch_size is None:
            return None
        if self._loader:
            raise ValueError("A function as data makes its own batches, so leave out batch_size.")
        if self._arrays is None:
            raise ValueError("batch_size needs data to draw batches from.")
        size = whole_number("batch_size", batch_size, 1)
        lists = jax.tree.leaves_with_path(self._arrays, is_leaf=lambda node: isinstance(node, list))
        for path, node in lists:
            if isinstance(node, list) and _could_be_examples(node, size):
                raise ValueError(
                    f"data{jax.tree_util.keystr(path)} is a list of {len(node)} items of one "
                    "shape, which could be examples or separate arrays. Stack examples into arrays "
                    "with one in each row (np.stack), and put separate arrays in a tuple."
                )
        return whole_number("batch_size", size, 1, _arrays.count_rows(self._arrays))


def _could_be_examples(items: list[chex.ArrayTree], batch_size: int) -> bool:
    shapes = {tuple(leaf.shape for leaf in jax.tree.leaves(item)) for item in items}
    return len(items) >= max(min(batch_size, _FEWEST_EXAMPLES), 2) and len(shapes) == 1


def _specs(batch: object, step: int) -> chex.ArrayTree:
    return jax.tree.map(_arrays.spec_of, _arrays.as_arrays(batch, f"data({step})"))


def _check_like(expected: chex.ArrayTree, batch: object, step: int) -> None:
    if (got := _specs(batch, step)) != expected:
        got, expected = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", (got, expected))
        raise ValueError(
            f"The batch of step {step} is {got}, but that of step 0 is {expected}. One program "
            "serves all steps, so pad every batch to the same shapes, or drop a short one."
        )
