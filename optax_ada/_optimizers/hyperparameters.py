"""Checks of the optimizers' arguments."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_ada._optimizers.precision import is_narrow
from optax_ada._optimizers.storage import CheckedStateDType, StateDType
from optax_ada._optimizers.trees import by_path, plain_path

Scalar: TypeAlias = ArrayLike
ScalarOrSchedule: TypeAlias = Scalar | Callable[[jax.Array], Scalar]
Checked: TypeAlias = float | jax.Array
Mask: TypeAlias = chex.ArrayTree | Callable[[optax.Params], chex.ArrayTree] | None


class AllowedValues(NamedTuple):
    """What a hyper-parameter may be."""

    description: str
    contains: Callable[[float], bool]
    # For a range that a user could not guess, a traced value outside it becomes NaN.
    traced_limit: float | None = None


DECAY = AllowedValues("in [0, 1)", lambda value: 0 <= value < 1)
NON_NEGATIVE = AllowedValues("finite and >= 0", lambda value: 0 <= value < math.inf)


def decay_range(state_dtype: CheckedStateDType, packed_limit: float) -> AllowedValues:
    """In a packed moment, rounding noise would swamp an average slower than the limit."""
    if not isinstance(state_dtype, str):
        return DECAY
    # The margin admits the limit as float32 rounds it.
    limit = packed_limit + 1e-7
    description = f'in [0, {packed_limit}] with state_dtype="packed" (float32 state has no limit)'
    return AllowedValues(description, lambda value: 0 <= value <= limit, limit)


def scalar(name: str, value: Scalar, allowed: AllowedValues) -> Checked:
    """Returns a concrete value as a float, in range, and a traced one as it is."""
    numeric = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    dtype = np.dtype(getattr(value, "dtype", type(value))) if numeric else None
    if dtype is None or not jnp.isdtype(dtype, ("integral", "real floating")):
        raise TypeError(f"{name} must be a real number, {allowed.description}; got {value!r}.")
    if np.shape(value):
        raise ValueError(
            f"{name} must be a scalar; got shape {np.shape(value)}. "
            "To try several values, use jax.vmap or optax_ada.sweeps.sweep."
        )
    # Rounding a rate changes it by under 1%; rounding a decay or an epsilon can erase it.
    if is_narrow(dtype) and name != "learning_rate":
        raise TypeError(
            f"{name} arrived as {dtype}, which rounds 0.999 to 1 or 1e-8 to 0. Pass it as float32; "
            "with optax.inject_hyperparams, set hyperparam_dtype=jnp.float32."
        )
    if isinstance(value, jax.core.Tracer):
        traced = value.astype(dtype if dtype in (jnp.float32, jnp.float64) else jnp.float32)
        if allowed.traced_limit is None:
            return traced
        return jnp.where((traced >= 0) & (traced <= allowed.traced_limit), traced, jnp.nan)
    number = float(np.asarray(value))
    if not allowed.contains(number):
        raise ValueError(f"{name} must be {allowed.description}; got {value}.")
    return number


def schedule(
    name: str, value: ScalarOrSchedule, allowed: AllowedValues
) -> Callable[[jax.Array], Checked]:
    """Returns the checked value as a function of the number of updates done."""
    if callable(value):
        return lambda count: scalar(name, value(count), allowed)
    constant = scalar(name, value, allowed)
    return lambda count: constant


def is_zero(value: Checked) -> bool:
    """True only for a value that is known to be 0, so that its arithmetic can be left out."""
    return isinstance(value, float) and value == 0


def choice(name: str, value: object, options: Collection[object]) -> None:
    if value not in tuple(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def _static_args_hint(name: str) -> str:
    return (
        "optax.inject_hyperparams takes any callable for a schedule and calls it: "
        f"give it static_args=({name!r},)."
    )


def state_dtype(value: StateDType) -> CheckedStateDType:
    if value is None:
        return None
    if isinstance(value, str) and value == "packed":
        return "packed"
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"state_dtype must be a dtype; got an array. {_static_args_hint('state_dtype')}"
        )
    try:
        dtype = jnp.dtype(value)
    except TypeError as error:
        raise TypeError(f'state_dtype must be a dtype or "packed"; got {value!r}.') from error
    if dtype not in (jnp.bfloat16, jnp.float32, jnp.float64):
        raise ValueError(
            f"state_dtype={dtype} cannot hold the moments: they are real, and squared gradients "
            "need float32's exponent range. Use bfloat16, float32, float64 or 'packed'."
        )
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError("state_dtype=float64 needs JAX's 64-bit mode: see jax.enable_x64.")
    return dtype


def decay_mask(mask: Mask) -> Callable[[optax.Params], tuple[bool, ...]]:
    """Returns a function from parameters to one flag for each leaf: is it decayed?"""
    if isinstance(mask, bool | np.bool_ | np.ndarray | jax.Array):
        raise TypeError(
            "weight_decay_mask must be a tree of booleans, or a function of the parameters that "
            f"returns one; got a single value. {_static_args_hint('weight_decay_mask')}"
        )
    # An Equinox model of booleans is callable too.
    is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))

    def flags(params: optax.Params) -> tuple[bool, ...]:
        prefix = True if mask is None else mask(params) if is_function else mask
        if others := [x for x in jax.tree.leaves(prefix) if callable(x) or isinstance(x, str)]:
            raise TypeError(f"weight_decay_mask must hold booleans; got {others[0]!r}.")
        try:
            return tuple(map(bool, jax.tree.leaves(jax.tree.broadcast(prefix, params))))
        except ValueError as error:
            # nnx.Optimizer strips the variables that a mask made from nnx.state still has.
            named = by_path(prefix)
            paths = [plain_path(keys) for keys, _ in jax.tree.leaves_with_path(params)]
            if named.keys() >= set(paths):
                return tuple(bool(named[path]) for path in paths)
            raise ValueError(f"weight_decay_mask does not fit the parameters: {error}") from error

    return flags
