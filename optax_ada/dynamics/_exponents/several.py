"""How fast do nearby runs separate or meet, in each direction?"""

import dataclasses
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from optax_ada.dynamics._exponents import largest, tangents
from optax_ada.dynamics._exponents.growth import (
    Observables,
    Seeding,
    Window,
    log_length,
    require_floats,
)
from optax_ada.dynamics._vectors import dimension, flattened, floats_of
from optax_ada.sweeps import System
from optax_ada.sweeps._shared import (
    Folder,
    Grid,
    GridLike,
    Measured,
    Probe,
    Run,
    measure,
    whole_number,
)

State = TypeVar("State")

# A step with all the tangents of a state of n numbers costs n^3.
_MOST_UNASKED = 128
# Up to this many tangents keep the state's own arrays, which runs faster but compiles for longer.
_MOST_SEPARATE = 6

Tangents = list[tangents.Tangent] | jax.Array


def lyapunov_spectrum(
    system: System,
    grid: GridLike,
    *,
    steps: int,
    transient: int,
    count: int | None = None,
    warm_start: bool = False,
    resume_dir: Folder | None = None,
    trust_resume_dir: bool = False,
    progress: bool = True,
) -> xr.Dataset:
    """The largest Lyapunov exponents of each run, per step, and its Kaplan-Yorke dimension.

    They are those of the whole state, the optimizer's included. So they show what a slow second
    moment, whose exponent is near 0, hides from `lyapunov`. An exponent below -12 (-32 in
    float64) says only that the step erases that direction.

    Args:
        system: As for `sweeps.sweep`, and so are all other arguments but `count`.
        count: How many exponents. By default all: one for each floating-point number of the
            state, and two for a complex one. A state of over 128 numbers needs a `count`.

    Returns:
        `exponents`, descending along `index`, and their standard errors `exponents_error`;
        `kaplan_yorke`; and `diverged_at`. For the dimension, an exponent within three errors of
        0 is 0. The dimension is NaN if it needs more exponents than `count`.

    Example:
        >>> from optax_ada import dynamics, sweeps
        >>> henon = sweeps.iterated_map(lambda x, a: [1 - a * x[0] ** 2 + x[1], 0.3 * x[0]], [0, 0])
        >>> found = dynamics.lyapunov_spectrum(
        ...     henon, {"a": [1.4]}, steps=50_000, transient=1000, progress=False
        ... ).squeeze()
        >>> found["exponents"].values.round(1).tolist(), f"{found['kaplan_yorke']:.2f}"
        ([0.4, -1.6], '1.26')
    """
    window = Window.checked(steps, transient, warm_start, thorough=True)
    report = measure(
        system,
        Grid(grid),
        _SpectrumProbe(None if count is None else whole_number("count", count, 1)),
        window.seeding,
        _summarize,
        purpose="lyapunov_spectrum 2",
        steps=window.steps,
        transient=window.transient,
        lead_in=window.lead_in,
        warm_start=warm_start,
        dims={"exponents": ("index",), "exponents_error": ("index",)},
        resume_dir=resume_dir,
        trust_resume_dir=trust_resume_dir,
        progress=progress,
    )
    largest.explain_missing(report["exponents"].isel(index=-1), report["diverged_at"])
    return report.assign_coords(index=np.arange(report.sizes["index"]))


class _Growths(NamedTuple):
    """The log of each tangent's growth in a step, and whether the tangents span the state."""

    growth: jax.Array | np.ndarray
    complete: jax.Array | np.ndarray


@dataclasses.dataclass(frozen=True)
class _SpectrumProbe(Probe[Tangents, _Growths, Seeding]):
    """Carries orthonormal tangents: a few as lists of arrays, or many as the rows of a matrix."""

    count: int | None

    def init(self, run: Run[State], state: State) -> Tangents:
        floats = floats_of(state)[0]
        require_floats(floats)
        size = dimension(floats)
        if self.count is None and size > _MOST_UNASKED:
            raise ValueError(
                f"The state holds {size} numbers, and so as many exponents. Say how many of the "
                "largest you need, such as count=4."
            )
        count = whole_number("count", self.count or size, 1, size)
        draws = np.random.RandomState(0).standard_normal((size, count))
        rows = np.linalg.qr(draws)[0].T
        if count > _MOST_SEPARATE:
            return jnp.asarray(rows, float)
        with jax.ensure_compile_time_eval():
            return [tangents.unflattened(jnp.asarray(row, float), floats) for row in rows]

    def step(
        self, run: Run[State], state: State, carried: Tangents, t: jax.Array, settings: Seeding
    ) -> tuple[State, Observables, Tangents, _Growths]:
        new, seen, push = tangents.linearized(lambda state: run.step(state, t), state)
        floats, first = floats_of(state)[0], self.init(run, state)

        def renewed(unit: jax.Array, length: jax.Array, start: jax.Array) -> jax.Array:
            alive = (length > 0) & (length < jnp.inf) & (t != settings.restart_at)
            # A little of the first direction in each step revives one that was rounded away.
            revived = unit + float(jnp.finfo(length.dtype).eps) ** 2 * start
            return jnp.where(alive, revived.astype(start.dtype), start)

        if isinstance(carried, list):
            parts, lengths = tangents.orthogonalized(list(map(push, carried)))
            carried = [
                [renewed(a * (1 / length), length, b) for a, b in zip(part, start, strict=True)]
                for part, length, start in zip(parts, lengths, first, strict=True)
            ]
        else:
            pushed = jax.vmap(lambda row: flattened(push(tangents.unflattened(row, floats)), float))
            rows, lengths = tangents.orthonormalized(pushed(carried))
            carried = renewed(rows, lengths[:, None], jnp.asarray(first))
        complete = jnp.array(len(carried) == dimension(floats))
        return new, seen, carried, _Growths(log_length(lengths), complete)


def _summarize(runs: Measured[_Growths]) -> dict[str, np.ndarray]:
    found = largest.estimate(np.swapaxes(runs.evidence.growth, 1, 2), runs.diverged_at >= 0)
    order = np.argsort(-found[0], axis=1)
    exponents, errors = (np.take_along_axis(values, order, 1) for values in found)
    # The dimension jumps where the largest exponent crosses 0, so rounding must not decide that.
    rounding = np.finfo(runs.evidence.growth.dtype).eps * 8
    rounded = np.where(abs(exponents) <= 3 * errors + rounding, 0, exponents)
    fractal = _kaplan_yorke(rounded, np.asarray(runs.evidence.complete[:, 0]))
    return {"exponents": exponents, "exponents_error": errors, "kaplan_yorke": fractal}


def _kaplan_yorke(exponents: np.ndarray, complete: np.ndarray) -> np.ndarray:
    """The number of exponents, with a fraction of the next, whose sum is 0."""
    sums, count = exponents.cumsum(1), exponents.shape[1]
    whole = (sums >= 0).sum(1)
    following = np.arange(len(sums)), np.minimum(whole, count - 1)
    fractal = whole + 1 - sums[following] / exponents[following]
    return np.where(whole < count, fractal, np.where(complete, count, np.nan))
