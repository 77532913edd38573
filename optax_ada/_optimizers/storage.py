"""How a rule's moments are kept between steps."""

import dataclasses
from typing import Literal, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optax_ada._optimizers.precision import is_inexact, wide, with_precision, zeros_sharded_like

Arrays: TypeAlias = tuple[jax.Array, ...]
StateDType: TypeAlias = DTypeLike | Literal["packed"] | None
CheckedStateDType: TypeAlias = np.dtype | Literal["packed"] | None


class Storage(Protocol):
    """Converts between what the state holds for one weight array and its moments. Hashable."""

    @property
    def fields(self) -> tuple[str, ...]:
        """The state's fields that are trees like the weights. The first has their shapes."""

    def is_frozen(self, stored: Arrays) -> bool:
        """True if this belongs to an integer or boolean weight."""

    def admit(self, x: jax.Array) -> jax.Array:
        """Returns a gradient or a hyper-parameter, or raises if the moments cannot follow it."""

    def load(self, stored: Arrays) -> Arrays: ...

    def save(self, moments: Arrays, count: jax.Array) -> Arrays: ...


@dataclasses.dataclass(frozen=True)
class OneArrayEach:
    """Each moment is a floating-point array. The rule rounds it, with `rounding.store`."""

    fields: tuple[str, ...]

    def is_frozen(self, stored: Arrays) -> bool:
        return not is_inexact(stored[0].dtype)

    def admit(self, x: jax.Array) -> jax.Array:
        return x

    def load(self, stored: Arrays) -> Arrays:
        return stored

    def save(self, moments: Arrays, count: jax.Array) -> Arrays:
        return moments


def zero_moments(params: optax.Params, dtype: np.dtype | None, *, squared: bool) -> optax.Updates:
    """One moment for `OneArrayEach`. An integer weight keeps its type, which marks it as frozen."""

    def zeros(param: jax.Array) -> jax.Array:
        param = jnp.asarray(param)
        stored = param.dtype
        if is_inexact(stored):
            real = wide(jnp.finfo(stored).dtype) if dtype is None else dtype
            stored = real if squared else with_precision(stored, real)
        return zeros_sharded_like(jnp.real(param) if jnp.iscomplexobj(param) else param, stored)

    return jax.tree.map(zeros, params)


@runtime_checkable
class PackedState(Protocol):
    """A rule's state with one word for each weight."""

    @property
    def words(self) -> optax.Updates: ...

    def unpacked(self) -> optax.OptState: ...


def _has_words(node: object) -> bool:
    return isinstance(node, tuple) and isinstance(node, PackedState)


def is_packed(opt_state: optax.OptState) -> bool:
    """Whether it holds packed moments, at any depth."""
    return any(map(_has_words, jax.tree.leaves(opt_state, is_leaf=_has_words)))


def unpacked(opt_state: optax.OptState) -> optax.OptState:
    """Returns an optimizer's state with any packed moments in it as float32 arrays.

    Each packed part, at any depth, becomes a `ScaleByAmsgradState` or `ScaleByAdaDeltaState`.
    Everything else is returned as it is. The optimizer accepts the result, and then continues
    in float32.

    Example:
        >>> import jax.numpy as jnp, optax, optax_ada
        >>> tx = optax_ada.amsgrad(0.1, b1=0.5, state_dtype="packed")
        >>> _, state = tx.update(jnp.array([1.0, -4.0]), tx.init(jnp.zeros(2)))
        >>> optax.tree.get(optax_ada.unpacked(state), "mu")
        Array([ 0.5, -2. ], dtype=float32)
    """
    return jax.tree.map(
        lambda node: node.unpacked() if _has_words(node) else node, opt_state, is_leaf=_has_words
    )
