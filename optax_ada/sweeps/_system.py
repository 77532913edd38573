"""What a sweep iterates."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy import typing as npt

from optax_ada.sweeps._arrays import as_jax
from optax_ada.sweeps._routing import Taker, check_taken

if TYPE_CHECKING:
    from optax_ada.sweeps._trainer import Trainer

State = TypeVar("State")
Observables = Mapping[str, ArrayLike]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class System(Generic[State]):
    """A state and a rule that advances it, both depending on a point of a grid.

    The functions are traced as by `jax.jit`, once for each system, precision and set of static
    values. Arrays that they close over are passed to the compiled program, and shared by all runs.

    Attributes:
        init: `init(**point) -> state`, any pytree of arrays.
        step: `step(state, t, **point) -> (state, {name: array})`. `t` counts from 0 in each run.
        observe: `observe(state, **point) -> {name: array}`. Computed only on recorded steps,
            from the state before the step.
        position: `position(state) -> pytree`: the part whose motion the diagnostics judge, such
            as the weights. By default, the whole state.
        check: `check(**point)` raises for a value out of range. It gets concrete values, before
            any run. By default `init` is traced with them.
        noisy: Whether the steps draw random numbers, whose effect must not pass for chaos.
        description: Recorded in the results.
        training: Set by `training` and `from_step`, for `tune` and `dynamics`.

    Example:
        >>> from optax_ada import sweeps
        >>> decay = sweeps.System(lambda k: 1.0, lambda x, t, k: (k * x, {"x": x}))
        >>> sweeps.sweep(decay, {"k": [0.5]}, steps=3, progress=False)["x"].values
        array([[1.  , 0.5 , 0.25]], dtype=float32)
    """

    init: Callable[..., State]
    step: Callable[..., tuple[State, Observables]]
    _: dataclasses.KW_ONLY
    observe: Callable[..., Observables] | None = None
    position: Callable[[State], object] | None = None
    check: Callable[..., object] | None = None
    noisy: bool = False
    description: str = "system"
    training: "Trainer | None" = None

    def __repr__(self) -> str:
        return f"System: {self.description}"


def iterated_map(
    f: Callable[..., npt.ArrayLike], x0: npt.ArrayLike | Callable[..., npt.ArrayLike]
) -> System[jax.Array]:
    """The system `x <- f(x, **point)`, observed as `x`. Step 0 records `x0`.

    `x0` may be a function of the grid's names, for a sweep over starts. `f` and `x0` each get the
    names that they take.

    Example:
        >>> from optax_ada import sweeps
        >>> logistic = sweeps.iterated_map(lambda x, r: r * x * (1 - x), 0.5)
        >>> sweeps.sweep(logistic, {"r": [3.0]}, steps=3, progress=False)["x"].values
        array([[0.5   , 0.75  , 0.5625]], dtype=float32)
    """
    fixed = None if callable(x0) else np.array(x0)
    rule, start = Taker("f", f, 1), Taker("x0", x0 if callable(x0) else lambda: fixed, 0)

    def check(**point: object) -> None:
        __tracebackhide__ = True
        check_taken(point.keys() - rule.share(point) - start.share(point).keys(), [rule, start])

    def init(**point: object) -> jax.Array:
        return jnp.asarray(as_jax(start.function(**start.share(point))))

    def step(x: jax.Array, t: jax.Array, /, **point: object) -> tuple[jax.Array, Observables]:
        return jnp.asarray(f(x, **rule.share(point))), {"x": x}

    return System(init, step, check=check, description=f"map {name_of(f)}")


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
