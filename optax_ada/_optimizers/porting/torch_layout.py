"""Finds which torch parameters each JAX leaf is made of, by running the user's converter.

Each parameter goes in filled with a mark: a number of its own. A leaf's marks name its sources.
"""

import collections
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, TypeAlias

import jax
import numpy as np
import optax
from numpy.lib.mixins import NDArrayOperatorsMixin

from optax_ada._optimizers.porting.torch_state import Name, TorchRun, as_numpy
from optax_ada._optimizers.trees import Path, by_path, plain_path

# A converter's own annotation is for one type of key, so the argument is left open here.
ToTree: TypeAlias = Callable[..., optax.Params]

_WEIGHTS_HINT = "pass weights=model.state_dict()"


class TrainedLeaves(NamedTuple):
    """Any other leaf of the weights was frozen in torch."""

    sources: dict[Path, set[Name]]
    moments: dict[str, dict[Path, np.ndarray]]


def trained_leaves(
    run: TorchRun, params: optax.Params, to_tree: ToTree, weights: Mapping[str, object] | None
) -> TrainedLeaves:
    converter = _Converter(run, to_tree, weights or {})
    found = converter.sources(params)
    if ties := _ties(run, found, params, weights):
        converter.ties = ties
        found = converter.sources(params)
    sources = _trained_sources(run, found)
    _check_no_tied_copy(params, sources)
    fields = next(iter(run.parameters.values())).moments
    return TrainedLeaves(sources, {field: converter.moment(field, sources) for field in fields})


class _Unknown(NDArrayOperatorsMixin):
    """Stands for an array of unknown shape. Whatever is done to it returns it."""

    def __init__(self, mark: np.float32) -> None:
        self._mark = mark

    def _itself(self, *args: object, **kwargs: object) -> Self:
        return self

    __array_ufunc__ = __array_function__ = __getitem__ = _itself
    astype = copy = flatten = ravel = reshape = squeeze = swapaxes = transpose = _itself
    T = mT = property(_itself)
    # Without this, unpacking would go through __getitem__ for ever.
    __iter__ = None

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._mark, dtype)


class _Arrays(dict[Name, np.ndarray]):
    """What the converter reads. Asked for another name, it answers with `other(name)`."""

    def __init__(
        self, arrays: Mapping[Name, np.ndarray], other: Callable[[Name], _Unknown]
    ) -> None:
        super().__init__(arrays)
        self._other = other

    def __missing__(self, name: Name) -> _Unknown:
        return self._other(name)


class _Converter:
    """Runs `to_tree` on the trained parameters, with marks in place of any others that it reads."""

    def __init__(self, run: TorchRun, to_tree: ToTree, weights: Mapping[str, object]) -> None:
        self._run, self._to_tree = run, to_tree
        self._shapes: dict[Name, tuple[int, ...]] = {
            **{name: tuple(getattr(x, "shape", ())) for name, x in weights.items()},
            **{name: parameter.shape for name, parameter in run.parameters.items()},
        }
        # Marks are values of bfloat16 where they fit, since converters often cast to it.
        self._stride = 2**16 if len(self._shapes) < 15_000 else 2**8
        self._marks = {name: self._mark(number) for number, name in enumerate(self._shapes)}
        self.ties: dict[Name, Name] = {}

    def sources(self, params: optax.Params) -> dict[Path, collections.Counter[Name]]:
        """For each leaf that the converter makes, how many values come from each name."""
        marked = {name: self._filled(name) for name in self._run.parameters}
        leaves = self._convert(marked)
        shapes = {path: np.shape(x) for path, x in by_path(params).items()}
        names = {float(mark): name for name, mark in self._marks.items()}
        found = {}
        for path, (label, leaf) in leaves.items():
            if path not in shapes:
                raise ValueError(f"to_tree's result{label} is not in params.")
            values, counts = np.unique(np.asarray(leaf, np.float32), return_counts=True)
            if not all(float(value) in names for value in values):
                raise ValueError(f"{_NOT_A_REARRANGEMENT} It does so in {label}.")
            sources = [names[float(value)] for value in values]
            if np.shape(leaf) != shapes[path] and self._run.parameters.keys() & sources:
                raise ValueError(
                    f"to_tree's result{label} has shape {np.shape(leaf)}, but params has "
                    f"{shapes[path]}."
                )
            found[path] = collections.Counter(dict(zip(sources, map(int, counts), strict=True)))
        return found

    def moment(self, field: str, trained: Mapping[Path, set[Name]]) -> dict[Path, np.ndarray]:
        arrays = {name: each.moments[field] for name, each in self._run.parameters.items()}
        leaves = self._convert(arrays)
        for path, names in trained.items():
            if leaves[path][1].dtype == np.float16 and any(_too_fine(arrays[n]) for n in names):
                raise ValueError(
                    "to_tree casts to float16, which would erase small moments. Cast the weights "
                    "outside it."
                )
        # A copy, since a tensor's array changes with the torch optimizer's next step.
        return {path: np.array(as_numpy(leaves[path][1])) for path in trained}

    def _mark(self, number: int) -> np.float32:
        # The first is just above 2**-13, so float16 holds them too.
        return np.uint32(0x39010000 + number * self._stride).view(np.float32)

    def _filled(self, name: Name) -> np.ndarray:
        return np.full(self._shapes[name], self._marks[name])

    def _unknown(self, name: Name) -> _Unknown:
        return _Unknown(self._marks.setdefault(name, self._mark(len(self._marks))))

    def _convert(self, trained: Mapping[Name, np.ndarray]) -> dict[Path, tuple[str, np.ndarray]]:
        """The converter's leaves, each with its path as text."""
        arrays = {name: self._filled(name) for name in self._shapes if name not in trained}
        arrays |= {**trained, **{name: trained[tied] for name, tied in self.ties.items()}}
        try:
            tree = self._to_tree(_Arrays(arrays, self._unknown))
        except Exception as error:
            error.add_note(
                f"to_tree was given the keys {list(arrays)}; `names` sets them. If it reads "
                f"frozen or tied weights too, {_WEIGHTS_HINT}, which has their shapes."
            )
            raise
        return {
            plain_path(keys): (jax.tree_util.keystr(keys), np.asarray(leaf))
            for keys, leaf in jax.tree.leaves_with_path(tree)
        }


_NOT_A_REARRANGEMENT = (
    "to_tree must only rearrange: it drops, repeats, scales or adds values, which would change the "
    "steps."
)


def _too_fine(moment: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return bool((moment.astype(np.float16) != moment).any())


def _ties(
    run: TorchRun,
    found: Mapping[Path, collections.Counter[Name]],
    params: optax.Params,
    weights: Mapping[str, object] | None,
) -> dict[Name, Name]:
    """For a tied weight that the converter reads under another name, the optimizer's name for it.

    torch lists a tied weight once. So a trained parameter that is not read must be one of the
    untrained names that are: the one of its size and, if `weights` shows it, with its values.
    """
    leaves = by_path(params)
    sizes: collections.Counter[Name] = collections.Counter()
    for path, counts in found.items():
        sizes.update(dict.fromkeys(counts, np.size(leaves[path])) if len(counts) == 1 else counts)

    def may_be(name: Name, unread: Name) -> bool:
        if not (isinstance(name, str) and isinstance(unread, str)) or name in run.parameters:
            return False
        if sizes[name] != np.prod(run.parameters[unread].shape):
            return False
        if weights and name in weights and unread in weights:
            return np.array_equal(as_numpy(weights[name]), as_numpy(weights[unread]))
        return True

    ties: dict[Name, Name] = {}
    for unread in (name for name in run.parameters if name not in sizes):
        candidates = [name for name in sizes if may_be(name, unread)]
        if len(candidates) > 1:
            raise ValueError(
                f"to_tree does not read the trained parameter {unread!r}. Correct `names`, or if "
                f"it is tied to one of {candidates}: {_WEIGHTS_HINT}, which shows to which."
            )
        ties |= dict.fromkeys(candidates, unread)
    return ties


def _trained_sources(
    run: TorchRun, found: Mapping[Path, collections.Counter[Name]]
) -> dict[Path, set[Name]]:
    used: collections.Counter[Name] = collections.Counter()
    for counts in found.values():
        used.update(counts)
    wrong = [name for name, each in run.parameters.items() if used[name] != np.prod(each.shape)]
    if wrong:
        others = [name for name in used if name not in run.parameters]
        raise ValueError(
            f"{_NOT_A_REARRANGEMENT} It does so for {wrong}. For tied weights: {_WEIGHTS_HINT}."
            + f" It reads {others}, which the optimizer does not name: check `names`."
            * bool(others)
        )
    sources = {
        path: set(counts) for path, counts in found.items() if run.parameters.keys() & counts
    }
    for path, names in sources.items():
        if frozen := names - run.parameters.keys():
            raise ValueError(
                f"to_tree joins trained parameters and the frozen {sorted(frozen, key=str)} into "
                f"one array, {'/'.join(path)}."
            )
    return sources


def _check_no_tied_copy(params: optax.Params, trained: Mapping[Path, set[Name]]) -> None:
    """Refuses a leaf that only seems frozen, because torch trains it under another name."""
    leaves = by_path(params)
    frozen = [path for path in leaves if path not in trained and np.size(leaves[path]) > 1]
    sizes = {np.size(leaves[path]) for path in frozen} & {np.size(leaves[path]) for path in trained}

    def content(path: Path) -> int | None:
        """The same for any order of the same values. None if they prove nothing."""
        if np.size(leaves[path]) not in sizes:
            return None
        values = np.sort(as_numpy(leaves[path]), axis=None)
        return hash(values.tobytes()) if values[0] != values[-1] else None

    originals = {content(path): path for path in trained}
    for path in frozen:
        if (key := content(path)) is not None and key in originals:
            raise ValueError(
                f"{'/'.join(path)} is a copy of {'/'.join(originals[key])}. torch ties the two, "
                "and as separate leaves they would drift apart: keep one, and use it twice."
            )
