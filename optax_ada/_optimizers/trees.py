"""Lines gradients and parameters up with an optimizer's state, leaf by leaf."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

# None stands for a gradient, weight or carry that was left out.
Leaf: TypeAlias = jax.Array | None
Path: TypeAlias = tuple[str, ...]


def is_placeholder(params: optax.Params) -> bool:
    """True for the leafless tree with which `optax.tree_map_params` probes `init`."""
    return not jax.tree.leaves(params)


def plain_path(keys: jax.tree_util.KeyPath) -> Path:
    """A leaf's path as names, whatever the containers.

    NNX holds the same weights as variables, as arrays or as dicts, and a variable adds a last
    `.value` to the path.
    """
    if keys and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def by_path(tree: chex.ArrayTree) -> dict[Path, jax.Array]:
    return {plain_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def map_by_path(f: Callable[[Path, jax.Array], object], tree: chex.ArrayTree) -> chex.ArrayTree:
    return jax.tree.map_with_path(lambda keys, leaf: f(plain_path(keys), leaf), tree)


def check_trainable(params: optax.Params) -> None:
    """Refuses leaves that can have no moments."""
    for path, leaf in jax.tree.leaves_with_path(params):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
            kind = f"a {type(leaf).__name__}"
        elif isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            kind = "a PRNG key"
        else:
            continue
        raise TypeError(
            f"params{jax.tree_util.keystr(path)} is {kind}, which cannot be trained: filter it "
            "out, for example with nnx.state(model, nnx.Param) or equinox.filter."
        )


def restricted_to(reference: chex.ArrayTree, tree: chex.ArrayTree | None) -> chex.ArrayTree | None:
    """`tree` with None where `reference` has it. Equinox users pass unfiltered models as params."""
    with _naming_the_tree("params"):
        return jax.tree.map(
            lambda x, seen: None if seen is None else x,
            tree,
            reference,
            is_leaf=lambda x: x is None,
        )


def leaves_like(reference: chex.ArrayTree, tree: chex.ArrayTree | None, name: str) -> list[Leaf]:
    """The leaves of `tree`, checked against those of `reference`. None may stand for a subtree."""
    entries, structure = jax.tree.flatten_with_path(reference)

    def spread_none(node: chex.ArrayTree | None, expected: chex.ArrayTree) -> chex.ArrayTree:
        return jax.tree.map(lambda _: None, expected) if node is None else node

    with _naming_the_tree(name):
        leaves = structure.flatten_up_to(  # type: ignore[attr-defined]
            jax.tree.map(spread_none, tree, reference, is_leaf=lambda x: x is None)
        )
    for (path, expected), leaf in zip(entries, leaves, strict=True):
        if leaf is not None and not (isinstance(leaf, jax.Array) and leaf.shape == expected.shape):
            _check_shape(f"{name}{jax.tree_util.keystr(path)}", leaf, expected.shape)
    return leaves


@contextlib.contextmanager
def _naming_the_tree(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"The tree of {name} differs from the optimizer's state. "
            f"Was the state made for another model? {error}"
        ) from error


def _check_shape(name: str, leaf: chex.Numeric, expected: tuple[int, ...]) -> None:
    if not hasattr(leaf, "shape") and not np.isscalar(leaf):
        raise TypeError(f"{name} is a {type(leaf).__name__}; the state has an array there.")
    if np.shape(leaf) != expected:
        raise ValueError(
            f"{name} has shape {np.shape(leaf)}, but the optimizer's state has {expected}."
        )


def check_float16_fits(grad: Leaf, weight: Leaf) -> None:
    """Updates must have their gradients' types, or `optax.apply_if_finite` would fail."""
    grad_is_float16, weight_is_float16 = (
        x is not None and x.dtype == jnp.float16 for x in (grad, weight)
    )
    if grad_is_float16 and not weight_is_float16:
        raise TypeError(
            "An update has its gradient's type, and float16 cannot hold small updates. Unless "
            "params are float16 too, widen the gradients: optax.tree.cast(grads, jnp.float32)."
        )


def check_both_real_or_complex(grad: jax.Array, weight: Leaf) -> None:
    if weight is not None and (grad.dtype.kind == "c") != (weight.dtype.kind == "c"):
        raise TypeError(
            f"A {grad.dtype} gradient does not fit a {weight.dtype} weight of shape {grad.shape}: "
            "both must be real, or both complex."
        )
