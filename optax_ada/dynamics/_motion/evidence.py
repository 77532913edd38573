"""Measures of the recorded steps of some runs, each computed when a rule first asks for it.

The *window* is the recorded steps, and the *tail* is its second half. Arrays with three axes have
the coordinate first, then the run, then time. All others have the run first.
"""

import copy
import math
from functools import cached_property

import numpy as np

from optax_ada.dynamics import _series
from optax_ada.dynamics._exponents import largest
from optax_ada.dynamics._motion import chance, cycles, spectra

_LONGEST_TAIL = 4096
# The tail is cut into this many stretches, whose mean positions show a drift under swings or noise.
_STRETCHES = 8
# One of these is near half the length of any swing of up to 128 steps.
_LAGS = (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64)
# E-folds that a tangent must lose in each quarter for its orbit to count as attracting.
_CONTRACTION = 0.25
_MOST_LEVELS = 128


class Evidence:
    """What some runs did. Lengths are in multiples of `unit`, so that no square overflows.

    Args:
        moves: The sketch of each change of the position. Its axes are run, step and coordinate.
        norm: The length of the last position, and `first_norm` that of the first.
        precision: The relative precision of the position's coarsest type.
        growth: The log of the tangent's growth in each step, if there is a tangent.
        noisy: Whether the steps draw random numbers. None leaves that to be judged from the moves.
        tolerance: How close two positions must be to count as equal. By default, their rounding.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        moves: np.ndarray,
        norm: np.ndarray,
        first_norm: np.ndarray,
        diverged: np.ndarray,
        precision: float,
        growth: np.ndarray | None = None,
        noisy: bool | None = None,
        tolerance: float | None = None,
    ):
        # The floor keeps noise near underflow from being read as motion.
        norm = np.maximum(norm, np.finfo(moves.dtype).tiny ** 0.5)
        size = np.maximum.reduce([norm, first_norm, abs(moves[:, -1]).max(1)])
        # A power of two divides without rounding.
        self.unit = np.ldexp(0.5, np.frexp(size)[1]).astype(moves.dtype)
        self.moves = np.divide(moves.transpose(2, 0, 1), self.unit[:, None], order="C")
        self.norm, self.first_norm = norm / self.unit, first_norm / self.unit
        self.diverged, self.precision, self.has_tangent = diverged, precision, growth is not None
        self._dtype = np.dtype(np.float32 if precision > np.finfo(float).eps else float)
        self._noisy, self._tolerance = noisy, tolerance
        if growth is None:
            growth = np.zeros(moves.shape[:2])
        # These are in e-folds: the log of the factor by which the tangent grew over the window.
        self.window = window = growth.shape[1]
        self.growth, self.growth_error = np.multiply(largest.estimate(growth, diverged), window)
        self.growth_by_quarter = _series.block_means(growth, 4) * window / 4
        # The log of the tangent's length, at even steps through the window.
        levels = window // math.ceil(window / _MOST_LEVELS)
        self._levels = _series.block_means(growth, levels).cumsum(1) * window / levels

    def take(self, runs: np.ndarray) -> "Evidence":
        """The evidence of some of the runs, with all that is already known of them."""
        taken = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(taken, name, value.take(runs, axis=int(value.ndim == 3)))
        return taken

    @property
    def tail(self) -> np.ndarray:
        return self.moves[..., -min(self.window // 2, _LONGEST_TAIL) :]

    @cached_property
    def positions(self) -> np.ndarray:
        return self.tail.cumsum(2)

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of each move in the window."""
        return _length(self.moves)

    @cached_property
    def speeds(self) -> np.ndarray:
        """The mean length of a move, in each quarter of the window."""
        return _series.block_means(self.lengths, 4)

    @cached_property
    def path_length(self) -> np.ndarray:
        return self.lengths[:, -self.tail.shape[2] :].sum(1)

    @cached_property
    def amplitude(self) -> np.ndarray:
        """The diagonal of the box that holds the tail."""
        return _length(np.ptp(self.positions, axis=2))

    @cached_property
    def straightness(self) -> np.ndarray:
        """The distance from the tail's start to its end, over the length of the path."""
        return _length(self.positions[..., -1]) / self.path_length

    @cached_property
    def broadband(self) -> np.ndarray:
        return spectra.broadband(spectra.power(self.tail).sum(0))

    @cached_property
    def scale(self) -> np.ndarray:
        """The size of the position, to which tolerances are relative."""
        # A run that converges to 0 shrinks with its moves, so measure it against its first size.
        slowed = self.speeds[:, -1] <= self.speeds[:, 0] / 2
        return np.maximum(self.norm + self.amplitude / 2, np.where(slowed, self.first_norm, 0))

    @cached_property
    def noisy(self) -> np.ndarray:
        if self._noisy is None:
            return np.array([chance.looks_random(moves) for moves in self.tail.swapaxes(0, 1)])
        return np.full(len(self.norm), self._noisy)

    @property
    def late_growth(self) -> np.ndarray:
        return self.growth_by_quarter[:, 2:].sum(1)

    @property
    def peak_growth(self) -> np.ndarray:
        """By how much the tangent's peak in the tail exceeds its peak before."""
        before, during = np.array_split(self._levels, 2, axis=1)
        return during.max(1) - before.max(1)

    @property
    def deepest_fall(self) -> np.ndarray:
        """The most that the tangent shrank from an earlier peak."""
        return (np.maximum.accumulate(self._levels, 1) - self._levels).max(1)

    @cached_property
    def period(self) -> np.ndarray:
        """That of the tail, or 0. It is negative where it is too near a shorter one to be sure."""
        if self._tolerance is not None:
            return cycles.within(self.positions, self._tolerance / self.unit)
        attracting = (self.growth_by_quarter.max(1) < -_CONTRACTION) & (not self._noisy)
        exponent = 2 * self.late_growth / self.window
        turning = ~(self.straightness >= 0.5)
        return cycles.find(self.positions, self.scale, exponent, attracting, turning, self._dtype)

    @cached_property
    def riding_period(self) -> np.ndarray:
        """That of a steady oscillation about a centre that drifts, or 0."""
        return cycles.riding(self.tail, _series.relative_tolerance(self._dtype) * self.scale)

    @cached_property
    def stopped(self) -> np.ndarray:
        """Whether it stayed in place during the last quarter."""
        last = self.moves[..., -(self.window // 4) :].cumsum(2)
        return np.ptp(last, axis=2).max(0) <= cycles.FLOAT32_TOLERANCE * self.scale

    @cached_property
    def cosine(self) -> np.ndarray:
        """The mean cosine between successive moves."""
        lengths = self.lengths[:, -self.tail.shape[2] :]
        return _overlap(self.tail / np.where(lengths > 0, lengths, 1), 1) / (lengths.shape[1] - 1)

    @cached_property
    def reversal(self) -> np.ndarray:
        """The lowest correlation between moves that are up to 64 steps apart."""
        overlaps = [_overlap(self.tail, lag) for lag in _LAGS if 8 * lag <= self.tail.shape[2]]
        return np.min(overlaps, 0) / np.square(self.tail).sum((0, 2))

    @cached_property
    def _legs(self) -> np.ndarray:
        """The moves of the mean position, from one stretch of the tail to the next."""
        # In a stretch of even length, the two sides of a flip cancel.
        kept = self.tail.shape[2] // (2 * _STRETCHES) * 2 * _STRETCHES
        return np.diff(_series.block_means(self.positions[..., -kept:], _STRETCHES))

    @property
    def headway(self) -> np.ndarray:
        """How far the mean position moves, in amplitudes."""
        return _length(self._legs.sum(2)) / self.amplitude

    @property
    def mean_straightness(self) -> np.ndarray:
        """The straightness of the path of the mean position."""
        return _length(self._legs.sum(2)) / _length(self._legs).sum(1)


def _length(vectors: np.ndarray) -> np.ndarray:
    squares = np.einsum("c...,c...->...", vectors, vectors)
    return np.sqrt(squares, out=squares)


def _overlap(moves: np.ndarray, lag: int) -> np.ndarray:
    return np.einsum("crt,crt->r", moves[..., lag:], moves[..., :-lag])
