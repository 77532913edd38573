"""What shape is the path that a run's position takes?

Arrays of moves have the axes coordinate, run and time. The tail is the window's second half.
"""

from typing import NamedTuple

import numpy as np

from optax_ada.dynamics import _series
from optax_ada.dynamics._motion import spectra

_LONGEST_TAIL = 4096
# The tail is cut into this many stretches, whose mean positions show a drift under swings or noise.
_STRETCHES = 8
# One of these is near half the length of any swing of up to 128 steps.
_LAGS = (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64)


class Path(NamedTuple):
    """Measures of each run's path. All but `speeds` are of the tail."""

    moves: np.ndarray
    positions: np.ndarray
    speeds: np.ndarray
    """The mean length of a move, in each quarter of the window."""
    amplitude: np.ndarray
    """The diagonal of the box that holds the path."""
    straightness: np.ndarray
    """The distance from start to end, over the length of the path."""
    travel: np.ndarray
    """The straightness of the path of the mean position, or 0 if that hardly moves."""
    headway: np.ndarray
    """How far the mean position moves, in amplitudes."""
    cosine: np.ndarray
    """The mean cosine between successive moves."""
    correlation: np.ndarray
    """The same, with each move weighted by its squared length."""
    reversal: np.ndarray
    """The lowest such correlation, over lags of up to 64 steps."""
    turns: np.ndarray
    """The length of the path, in amplitudes."""
    broadband: np.ndarray


def measure(moves: np.ndarray) -> Path:
    tail = moves[..., -min(moves.shape[2] // 2, _LONGEST_TAIL) :].astype(float, order="C")
    positions, lengths = tail.cumsum(2), length(tail)
    amplitude = length(np.ptp(positions, axis=2))
    units = tail / np.where(lengths > 0, lengths, 1)
    lags = [lag for lag in _LAGS if 8 * lag <= tail.shape[2]]
    correlations = np.array([_overlap(tail, lag) for lag in lags]) / (lengths**2).sum(1)
    # In a stretch of even length, the two sides of a flip cancel.
    stretch = tail.shape[2] // (2 * _STRETCHES) * 2
    legs = np.diff(_series.block_means(positions[..., -_STRETCHES * stretch :], _STRETCHES))
    headway = length(legs.sum(2)) / amplitude
    return Path(
        tail,
        positions,
        speeds=_series.block_means(length(moves), 4),
        amplitude=amplitude,
        straightness=_straightness(tail),
        # A swing that does not fit a stretch shifts its mean a little, which is no travel.
        travel=np.where(headway > 1 / max(stretch, 4), _straightness(legs), 0),
        headway=headway,
        cosine=_overlap(units, 1) / (tail.shape[2] - 1),
        correlation=correlations[0],
        reversal=correlations.min(0),
        turns=lengths.sum(1) / amplitude,
        broadband=spectra.broadband(spectra.power(tail).sum(0)),
    )


def length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(vectors, dtype=float).sum(0))


def _overlap(moves: np.ndarray, lag: int) -> np.ndarray:
    return np.einsum("crt,crt->r", moves[..., lag:], moves[..., :-lag])


def _straightness(moves: np.ndarray) -> np.ndarray:
    return length(moves.sum(2)) / length(moves).sum(1)
