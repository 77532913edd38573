"""Which runs end in the same place?

A run's *cloud* is a sample of its positions in the second half of the window. It does not depend on
the run's phase, so two runs are on one attractor if each cloud lies on the other.
"""

import dataclasses
import functools
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
import xarray as xr
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial.distance import cdist

from optax_ada.dynamics._exponents import largest
from optax_ada.dynamics._exponents.growth import (
    GrowthProbe,
    Observables,
    Perturbation,
    Seeding,
    Window,
)
from optax_ada.dynamics._motion.sketch import sketch
from optax_ada.dynamics._vectors import flattened
from optax_ada.sweeps import System
from optax_ada.sweeps._shared import Grid, GridLike, Measured, Probe, Run, measure

State = TypeVar("State")

# The positions that are kept from each half of the window, and those whose neighbours are sought.
_KEPT, _QUERIES = 256, 64
# Two samples of one set lie no farther from each other than this many times their own spacing.
_SAME_SET = 3
# A run is at rest if it moves by less than this share of the tolerance.
_AT_REST = 0.1
# Chaos visits at least this many positions. Fewer, with a positive exponent, are a repeller.
_LEAST_CHAOTIC = 16


def attractors(
    system: System,
    grid: GridLike,
    *,
    over: str | Sequence[str],
    steps: int,
    transient: int,
    tolerance: float = 1e-4,
    progress: bool = True,
) -> xr.Dataset:
    """Groups runs by the point, cycle or chaotic set on which their position ends.

    Args:
        over: The axis, or axes, of starts or seeds. Only runs that differ in these are compared.
        tolerance: Positions closer than this share of their norm count as one.

    The other arguments are those of `sweeps.sweep`.

    Returns:
        - `attractor`, over the grid: 0 for the largest basin among the runs along `over`, then 1,
          and so on. It is -1 for a run that diverged, has not arrived, or is held on a point or
          cycle that repels.
        - `share`, over the other axes and `rank`: each basin's share of those runs, descending.
        - `lyapunov`, `lyapunov_error` and `diverged_at`, as from `lyapunov`.

    Example:
        >>> from optax_ada import dynamics, sweeps
        >>> wells = sweeps.iterated_map(lambda x: x + 0.2 * (x - x**3), lambda start: start)
        >>> grid = {"start": [-1.5, 0.0, 0.5, 1.5, 9.0]}
        >>> found = dynamics.attractors(
        ...     wells, grid, over="start", steps=300, transient=200, progress=False
        ... )
        >>> found["attractor"].values.tolist(), found["share"].values.tolist()
        ([1, -1, 0, 0, -1], [0.4, 0.2])
    """
    points, window = Grid(grid), Window.checked(steps, transient, warm_start=False)
    starts = [over] if isinstance(over, str) else list(dict.fromkeys(over))
    if not starts or not set(starts) <= set(points.dims):
        raise ValueError(f"over must name some of the grid's axes, {points.dims}; got {over!r}.")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must be between 0 and 1; got {tolerance}.")
    report = measure(
        system,
        points,
        _PositionProbe(),
        window.seeding,
        _sample,
        purpose="attractors",
        steps=window.steps,
        transient=window.transient,
        lead_in=window.lead_in,
        dims={"_positions": ("_half", "_sample", "_coordinate")},
        added=("attractor", "share", "rank"),
        progress=progress,
    )
    largest.explain_missing(report["lyapunov"], report["diverged_at"])
    unstable = report["lyapunov"] > np.maximum(2 * report["lyapunov_error"], 1 / window.steps)
    arrays = report["_positions"].where(report["diverged_at"] < 0), report["_first_norm"], unstable
    others: list[Hashable] = [dim for dim in points.dims if dim not in starts]
    ordered = [array.transpose(*others, *starts, ...) for array in arrays]
    runs = np.prod([report.sizes[dim] for dim in starts])
    groups = (array.values.reshape(-1, runs, *array.shape[len(points.dims) :]) for array in ordered)
    labels = np.array(list(map(functools.partial(_labels, tolerance=tolerance), *groups)))
    counts = np.array([np.bincount(row + 1, minlength=max(labels.max(), 0) + 2) for row in labels])
    shares = (counts[:, 1:] / runs).reshape(*ordered[2].shape[: len(others)], -1)
    attractor = xr.Variable(ordered[2].dims, labels.reshape(ordered[2].shape))
    report = report.drop_vars(["_positions", "_first_norm"]).assign(
        attractor=attractor.transpose(*points.dims), share=([*others, "rank"], shares)
    )
    return report.assign_coords(rank=np.arange(shares.shape[-1]))


_Carried = tuple[Perturbation, jax.Array]


@dataclasses.dataclass(frozen=True)
class _PositionProbe(Probe[_Carried, tuple, Seeding]):
    """Records the tangent's growth, a sketch of the first position, and one of each position."""

    def init(self, run: Run[State], state: State) -> _Carried:
        return GrowthProbe().init(run, state), _sketched(run, state)

    def step(
        self, run: Run[State], state: State, carried: _Carried, t: jax.Array, settings: Seeding
    ) -> tuple[State, Observables, _Carried, tuple]:
        perturbation, first = carried
        new, seen, perturbation, growth = GrowthProbe().step(run, state, perturbation, t, settings)
        return new, seen, (perturbation, first), (growth, first, _sketched(run, state))


def _sketched(run: Run[State], state: State) -> jax.Array:
    return sketch(flattened(run.position(state), jax.dtypes.canonicalize_dtype(float)))


def _sample(runs: Measured[tuple]) -> dict[str, np.ndarray]:
    growth, first, path = runs.evidence
    half = path.shape[1] // 2
    # The steps are random, since an even stride would see only one phase of a 2-cycle.
    kept = np.random.RandomState(0).permutation(half)[:_KEPT]
    sampled = {
        "_positions": path[:, [kept, kept + half]],
        "_first_norm": np.linalg.norm(first[:, 0].astype(float), axis=-1),
    }
    return largest.summarize(runs._replace(evidence=growth)) | sampled


class _Cloud(NamedTuple):
    """Positions on an attractor. Any other sample of it lies within `reach` of them."""

    positions: np.ndarray
    reach: float
    is_chaotic: bool

    def covers(self, other: "_Cloud") -> bool:
        return _distance(other.positions, self.positions) <= self.reach


def _cloud(halves: np.ndarray, origin: float, unstable: bool, tolerance: float) -> _Cloud | None:
    """The run's cloud, if it is on an attractor. Positions within `origin` of 0 are taken as 0."""
    if not np.isfinite(halves).all():
        return None
    norms = np.linalg.norm(halves, axis=-1, keepdims=True)
    earlier, later = halves * (norms.max() > origin)
    if unstable:
        # Rounding can close a chaotic orbit into a long cycle, whose repeats have a spacing of 0.
        earlier, later = _distinct(earlier), _distinct(later)
        if min(len(earlier), len(later)) < _LEAST_CHAOTIC:
            return None
    spacings = [_distance(half, half, skip_self=True) for half in (earlier, later)]
    moved, size = _distance(later, earlier), float(np.median(norms[1]))
    if moved > _SAME_SET * min(spacings) + _AT_REST * tolerance * size:
        return None
    return _Cloud(later, _SAME_SET * max(spacings[1], moved) + tolerance * size, unstable)


def _distinct(positions: np.ndarray) -> np.ndarray:
    # As strings of bytes, rows sort several times as fast. Adding 0 turns -0 into 0.
    rows = np.add(positions, 0.0, order="C").view(f"S{positions[0].nbytes}")
    return positions[np.sort(np.unique(rows, return_index=True)[1])]


def _distance(queries: np.ndarray, positions: np.ndarray, skip_self: bool = False) -> float:
    """The median distance from `queries` to the nearest of `positions`."""
    squares = cdist(queries[:_QUERIES], positions, "sqeuclidean")
    if skip_self:
        np.fill_diagonal(squares, np.inf)
    return statistics.median(np.sqrt(squares.min(1)).tolist())


def _labels(
    halves: np.ndarray, first_norms: np.ndarray, unstable: np.ndarray, tolerance: float
) -> np.ndarray:
    """Each run's attractor, by the size of its basin, or -1."""
    # An attractor at 0 has no size of its own, so it borrows that of the starts.
    origin = tolerance * np.median(np.nan_to_num(first_norms))
    found = (
        _cloud(run.astype(float), origin, flag, tolerance)
        for run, flag in zip(halves, unstable, strict=True)
    )
    clouds = {run: cloud for run, cloud in enumerate(found) if cloud is not None}
    labels = np.full(len(halves), -1, np.int32)
    basins = sorted(_linked(clouds).subsets(), key=lambda runs: (-len(runs), min(runs)))
    for rank, runs in enumerate(basins):
        labels[list(runs)] = rank
    return labels


def _linked(clouds: dict[int, _Cloud]) -> DisjointSet:
    """Single-linkage clusters. Each run that is in none yet is compared with all runs near it."""
    runs, clusters = np.array(list(clouds)), DisjointSet(clouds)
    lows = np.array([cloud.positions.min(0) - cloud.reach for cloud in clouds.values()])
    highs = np.array([cloud.positions.max(0) + cloud.reach for cloud in clouds.values()])
    for row, (run, own) in enumerate(clouds.items()):
        if clusters.subset_size(run) > 1:
            continue
        for near in runs[((lows <= highs[row]) & (highs >= lows[row])).all(1)].tolist():
            dense, sparse = sorted((own, clouds[near]), key=lambda cloud: cloud.reach)
            # A chaotic orbit that rounding has closed into a cycle may cover only part of its set.
            both_chaotic = dense.is_chaotic and sparse.is_chaotic
            if dense.covers(sparse) and (both_chaotic or sparse.covers(dense)):
                clusters.merge(run, near)
    return clusters
