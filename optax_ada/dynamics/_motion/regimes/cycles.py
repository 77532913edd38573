"""Is an orbit on a cycle, allowing for rounding and for a slow approach?

Orbits and their moves have the axes coordinate, run and time.
"""

from typing import NamedTuple

import numpy as np

from optax_ada.dynamics import _series
from optax_ada.dynamics._motion import periods
from optax_ada.dynamics._motion.regimes.paths import Path

_NARROW = np.dtype(np.float32)
NARROW_TOLERANCE = _series.relative_tolerance(_NARROW)
# An orbit that every perturbation contracts onto, and that repeats this closely, has arrived.
_CONTRACTING_TOLERANCE = 1e-4
# The most cycles over which rounding is taken to add up. A neutral direction allows any number.
_MAGNIFICATION = 1000.0
_RIDING_TOLERANCE, _LONGEST_RIDING = 1e-3, 64


class Cycle(NamedTuple):
    """Each orbit's period, or 0, and whether it is too close to a shorter one to be sure."""

    period: np.ndarray
    doubtful: np.ndarray


def find(
    path: Path, scale: np.ndarray, exponent: np.ndarray, contracting: np.ndarray, dtype: np.dtype
) -> Cycle:
    """Looks for a period within the rounding of `dtype`, and failing that within float32's.

    So a slow schedule, which float32 would round away, hides no cycle from float64.
    """
    cycle = _within(path.positions, scale, exponent, contracting, dtype)
    if _series.rounding_step(dtype) < _series.rounding_step(_NARROW):
        rows = ((cycle.period == 0) | cycle.doubtful) & ~(path.straightness >= 0.5)
        cycle.period[rows], cycle.doubtful[rows] = _within(
            path.positions[:, rows], scale[rows], exponent[rows], contracting[rows], _NARROW
        )
    return cycle


def _within(
    orbit: np.ndarray,
    scale: np.ndarray,
    exponent: np.ndarray,
    contracting: np.ndarray,
    dtype: np.dtype,
) -> Cycle:
    eps, tolerance = _series.rounding_step(dtype), _series.relative_tolerance(dtype)
    period, mismatch = periods.shortest_period(orbit, tolerance * scale)
    # A slow drift repeats from one step to the next, but adds up.
    period[(period == 1) & (np.ptp(orbit, axis=2).max(0) > 2 * tolerance * scale)] = 0
    (late,) = np.nonzero((period == 0) & contracting)
    period[late], mismatch[late] = _approached(orbit[:, late], scale[late])

    # Just below a doubling, rounding or a slow approach makes period p repeat only after 2p.
    cycles_left = np.clip(-1 / (np.fmin(exponent, -1e-30) * period), 1, _MAGNIFICATION)
    rounding = eps * scale * np.minimum(4 * cycles_left, _MAGNIFICATION)
    doubt = 4 * np.maximum(mismatch * cycles_left, rounding)
    shortest, fading = period.copy(), np.zeros(len(period), bool)
    for length in np.unique(period[period > 1]):
        (rows,) = np.nonzero(period == length)
        for divisor in _divisors(length):
            first, final = _splits(orbit[:, rows], length, divisor)
            shortest[rows[final < doubt[rows]]] = divisor
            fading[rows] |= final < 0.999 * first - 8 * eps * scale[rows]
    # A contracting orbit will end on the shorter cycle. But it has not settled while it swings.
    swings = (shortest == 1) & (
        np.ptp(orbit[..., -2:], axis=2).max(0) > _CONTRACTING_TOLERANCE * scale
    )
    sure = contracting & (cycles_left < _MAGNIFICATION) & ~swings
    return Cycle(shortest, ((shortest != period) | fading) & ~sure)


def _splits(orbit: np.ndarray, length: int, divisor: int) -> tuple[np.ndarray, np.ndarray]:
    """How far a cycle of `length` is from repeating after `divisor`, at the start and the end."""
    first, final = orbit[..., : 2 * length], orbit[..., -2 * length :]
    return periods.mismatch(first, divisor), periods.mismatch(final, divisor)


def _approached(orbit: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Periods at the looser tolerance, of orbits that come visibly closer to repeating."""
    early, late = np.array_split(orbit, 2, axis=2)
    period, mismatch = periods.shortest_period(late, _CONTRACTING_TOLERANCE * scale)
    for length in np.unique(period[period > 0]):
        (rows,) = np.nonzero(period == length)
        period[rows[~(mismatch[rows] < 0.8 * periods.mismatch(early[:, rows], length))]] = 0
    return period, mismatch


def riding(moves: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """The period of a steady oscillation about a centre that drifts, or 0.

    In a network, some weights keep moving along neutral directions while others cycle.
    """
    size = np.ptp(moves, axis=2).max(0)
    last = moves[..., -2 * _LONGEST_RIDING :]
    period, _ = periods.shortest_period(last, np.maximum(_RIDING_TOLERANCE * size, rounding))
    period[(period == 1) | (size < 30 * rounding) | (period * 8 > moves.shape[2])] = 0
    for length in np.unique(period[period > 0]):
        (rows,) = np.nonzero(period == length)
        spread = _phase_spread(moves[:, rows], length)
        drift = abs(moves[:, rows, : moves.shape[2] // length * length].sum(2)).max(0)
        # With no drift, a slow change of the cycle is a rotation that only nearly closes.
        steady = spread < np.minimum(0.05 * size[rows], 0.05 * drift)
        # A split between the halves of the cycle that is dying away is no doubling.
        for divisor in _divisors(length):
            first, final = _splits(moves[:, rows], length, divisor)
            steady &= final > 0.97 * first
        period[rows[~steady]] = 0
    return period


def nearly_periodic(moves: np.ndarray) -> np.ndarray:
    """Whether the moves keep in step with a short cycle, as near a bifurcation or amid a drift."""
    length, size = moves.shape[2], np.ptp(moves, axis=2).max(0)
    near = np.zeros(len(size), bool)
    for lag in range(1, max(length // 16, 2) + 1):
        rows = np.flatnonzero(~near)
        if rows.size:
            near[rows] = _phase_spread(moves[:, rows], lag) < 0.2 * size[rows]
    return near


def _phase_spread(moves: np.ndarray, lag: int) -> np.ndarray:
    """How much the moves at one phase of a cycle differ, over all its turns."""
    turns = moves[..., : moves.shape[2] // lag * lag].reshape(*moves.shape[:2], -1, lag)
    return np.ptp(turns, axis=2).max((0, 2))


def _divisors(length: int) -> np.ndarray:
    """The divisors of `length` below itself, largest first."""
    return np.flatnonzero(length % np.arange(1, length) == 0)[::-1] + 1
