"""Lines gradients and parameters up with an optimizer's state, leaf by leaf."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from optax_ada._optimizers.precision import is_inexact


def is_none(node: Any) -> bool:
    return node is None


def check_trainable(params: Any) -> None:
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


def leaves_like(reference: Any, tree: Any, name: str) -> list[Any]:
    """The leaves of `tree`, checked against those of `reference`. None may stand for a subtree."""
    entries = jax.tree.leaves_with_path(reference)
    structure: Any = jax.tree.structure(reference)

    def spread_none(node: Any, expected: Any) -> Any:
        return jax.tree.map(lambda _: None, expected) if node is None else node

    try:
        leaves = structure.flatten_up_to(
            jax.tree.map(spread_none, tree, reference, is_leaf=is_none)
        )
    except ValueError as error:
        raise ValueError(
            f"The tree of {name} differs from the optimizer's state. "
            f"Was the state made for another model? {error}"
        ) from error
    for (path, expected), leaf in zip(entries, leaves, strict=True):
        if leaf is not None and not (isinstance(leaf, jax.Array) and leaf.shape == expected.shape):
            _refuse_shape(f"{name}{jax.tree_util.keystr(path)}", leaf, expected.shape)
    return leaves


def _refuse_shape(name: str, leaf: Any, expected: tuple[int, ...]) -> None:
    if not hasattr(leaf, "shape") and not np.isscalar(leaf):
        raise TypeError(f"{name} is a {type(leaf).__name__}; the state has an array there.")
    try:
        chex.assert_shape(np.broadcast_to(False, np.shape(leaf)), expected)
    except AssertionError as error:
        raise ValueError(
            f"{name} has shape {np.shape(leaf)}, but the optimizer's state has {expected}."
        ) from error


def is_trained(grad: Any, moment: jax.Array) -> bool:
    """False for an integer parameter, and for a gradient that is None or float0."""
    return grad is not None and grad.dtype != jax.dtypes.float0 and is_inexact(moment.dtype)


def check_both_real_or_complex(grad: jax.Array, weight: Any) -> None:
    if weight is not None and (grad.dtype.kind == "c") != (weight.dtype.kind == "c"):
        raise TypeError(
            f"A {grad.dtype} gradient does not fit a {weight.dtype} weight of shape {grad.shape}: "
            "both must be real, or both complex."
        )
