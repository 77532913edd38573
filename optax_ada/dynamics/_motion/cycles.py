"""Is an orbit on a cycle, allowing for rounding and for a slow approach?

Orbits and their moves have the axes coordinate, run and time.
"""

import numpy as np

from optax_ada.dynamics import _series
from optax_ada.dynamics._motion import periods

_FLOAT32 = np.dtype(np.float32)
FLOAT32_TOLERANCE = _series.relative_tolerance(_FLOAT32)
# An attracting orbit that repeats this closely has arrived. A smaller doubling is missed.
_ARRIVED = 1e-4
# The most cycles over which rounding is taken to add up. A neutral direction allows any number.
_MAGNIFICATION = 1000.0
# A cycle about a drifting centre repeats to this share of its size, within this many steps.
_RIDING_TOLERANCE, _LONGEST_RIDING = 1e-3, 64
# Over all its turns, each phase of such a cycle changes by less than this share. Moves that keep
# within the second share are near a cycle, and so is a rotation that almost closes.
_RIDING_CHANGE, _NEAR_CHANGE = 0.05, 0.2


def find(
    orbit: np.ndarray,
    scale: np.ndarray,
    exponent: np.ndarray,
    attracting: np.ndarray,
    turning: np.ndarray,
    dtype: np.dtype,
) -> np.ndarray:
    """Each orbit's period or 0, negated where it is too close to a shorter one to be sure.

    It is sought within the rounding of `dtype`, and for a `turning` orbit then within float32's.
    So a slow schedule, which float32 would round away, hides no cycle from float64.
    """
    period = _within_rounding(orbit, scale, exponent, attracting & turning, dtype)
    if _series.rounding_step(dtype) < _series.rounding_step(_FLOAT32):
        rows = (period <= 0) & turning
        period[rows] = _within_rounding(
            orbit[:, rows], scale[rows], exponent[rows], attracting[rows], _FLOAT32
        )
    return period


def within(orbit: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Periods at `tolerance`, or else at twice that: after a doubling, branches part fast."""
    strict, loose = (periods.shortest_period(orbit, times * tolerance)[0] for times in (1, 2))
    return np.where(strict > 0, strict, loose)


def _within_rounding(
    orbit: np.ndarray,
    scale: np.ndarray,
    exponent: np.ndarray,
    attracting: np.ndarray,
    dtype: np.dtype,
) -> np.ndarray:
    eps, tolerance = _series.rounding_step(dtype), _series.relative_tolerance(dtype)
    period, mismatch = periods.shortest_period(orbit, tolerance * scale)
    # A slow drift repeats from one step to the next, but adds up.
    (still,) = np.nonzero(period == 1)
    period[still] = np.ptp(orbit[:, still], axis=2).max(0) <= 2 * tolerance * scale[still]
    (late,) = np.nonzero((period == 0) & attracting)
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
    # An attracting orbit will end on the shorter cycle. But it has not settled while it swings.
    swings = (shortest == 1) & (abs(orbit[..., -1] - orbit[..., -2]).max(0) > _ARRIVED * scale)
    sure = attracting & (cycles_left < _MAGNIFICATION) & ~swings
    return np.where(((shortest != period) | fading) & ~sure, -shortest, shortest)


def _splits(orbit: np.ndarray, length: int, divisor: int) -> tuple[np.ndarray, np.ndarray]:
    """How far a cycle of `length` is from repeating after `divisor`, at the start and the end."""
    first, final = orbit[..., : 2 * length], orbit[..., -2 * length :]
    return periods.mismatch(first, divisor), periods.mismatch(final, divisor)


def _approached(orbit: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Periods at the looser tolerance, of orbits that come visibly closer to repeating."""
    early, late = np.array_split(orbit, 2, axis=2)
    period, mismatch = periods.shortest_period(late, _ARRIVED * scale)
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
        steady = spread < _RIDING_CHANGE * np.minimum(size[rows], drift)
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
        # Most lags already fail between the first two turns.
        rows = np.flatnonzero(abs(moves[..., lag] - moves[..., 0]).max(0) < _NEAR_CHANGE * size)
        if rows.size:
            near[rows] |= _phase_spread(moves[:, rows], lag) < _NEAR_CHANGE * size[rows]
    return near


def _phase_spread(moves: np.ndarray, lag: int) -> np.ndarray:
    """How much the moves at one phase of a cycle differ, over all its turns."""
    turns = moves[..., : moves.shape[2] // lag * lag].reshape(*moves.shape[:2], -1, lag)
    return np.ptp(turns, axis=2).max((0, 2))


def _divisors(length: int) -> np.ndarray:
    """The divisors of `length` below itself, largest first."""
    return np.flatnonzero(length % np.arange(1, length) == 0)[::-1] + 1
