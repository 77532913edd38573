"""Is an orbit on a cycle, allowing for rounding and for a slow approach?"""

import numpy as np

from optax_ada.dynamics import _periods

# An orbit that every perturbation contracts onto, and that repeats this closely, has arrived.
_CONTRACTING_TOLERANCE = 1e-4
# The most cycles over which rounding is taken to add up. A neutral direction allows any number.
_MAGNIFICATION = 1000.0
_RIDING_TOLERANCE, _LONGEST_RIDING = 1e-3, 64


def find(
    orbit: np.ndarray,
    scale: np.ndarray,
    exponent: np.ndarray,
    contracting: np.ndarray,
    eps: float,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Each orbit's period, or 0, and whether it is too close to a shorter one to be sure.

    `orbit` has the axes coordinate, run and time. `tolerance` is relative to `scale`.
    """
    period, mismatch = _periods.shortest_period(orbit, tolerance * scale)
    # A slow drift repeats from one step to the next, but adds up.
    period[(period == 1) & (np.ptp(orbit, axis=2).max(0) > 2 * tolerance * scale)] = 0
    (late,) = np.nonzero((period == 0) & contracting)
    period[late], mismatch[late] = _approached(orbit[:, late], scale[late])

    # Just below a doubling, rounding or a slow approach makes period p repeat only after 2p.
    cycles_left = np.clip(-1 / (np.minimum(exponent, -1e-30) * period), 1, _MAGNIFICATION)
    doubt = 4 * np.maximum(mismatch, eps * scale) * cycles_left
    shortest = period.copy()
    for length in np.unique(period[period > 1]):
        (rows,) = np.nonzero(period == length)
        cycle = orbit[:, rows, -2 * length :]
        for divisor in _divisors(length):
            shortest[rows[_periods.mismatch(cycle, divisor) < doubt[rows]]] = divisor
    return shortest, (shortest != period) & ~(contracting & (cycles_left < _MAGNIFICATION))


def _approached(orbit: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Periods at the looser tolerance, of orbits that come visibly closer to repeating."""
    early, late = np.array_split(orbit, 2, axis=2)
    period, mismatch = _periods.shortest_period(late, _CONTRACTING_TOLERANCE * scale)
    for length in np.unique(period[period > 0]):
        (rows,) = np.nonzero(period == length)
        period[rows[~(mismatch[rows] < 0.8 * _periods.mismatch(early[:, rows], length))]] = 0
    return period, mismatch


def riding(moves: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """The period of a steady oscillation about a centre that drifts, or 0.

    In a network, some weights keep moving along neutral directions while others cycle.
    """
    size = np.ptp(moves, axis=2).max(0)
    last = moves[..., -2 * _LONGEST_RIDING :]
    period, _ = _periods.shortest_period(last, np.maximum(_RIDING_TOLERANCE * size, rounding))
    period[(period == 1) | (size < 30 * rounding) | (period * 8 > moves.shape[2])] = 0
    for length in np.unique(period[period > 0]):
        (rows,) = np.nonzero(period == length)
        spread = _phase_spread(moves[:, rows], length)
        drift = abs(moves[:, rows, : moves.shape[2] // length * length].sum(2)).max(0)
        # With no drift, a slow change of the cycle is a rotation that only nearly closes.
        steady = spread < np.minimum(0.05 * size[rows], 0.05 * drift)
        # A split between the halves of the cycle that is dying away is no doubling.
        for divisor in _divisors(length):
            first, final = (
                _periods.mismatch(moves[:, rows, part], divisor)
                for part in (slice(2 * length), slice(-2 * length, None))
            )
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
    """The proper ones, largest first."""
    return np.flatnonzero(length % np.arange(1, length) == 0)[::-1] + 1
