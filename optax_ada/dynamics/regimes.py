"""Which regime does the evidence support?"""

import dataclasses

import numpy as np

from optax_ada.dynamics import exponents, periods, spectra
from optax_ada.sweeps.results import Arrays

# The first verdict whose condition holds is given.
VERDICTS = (
    ("diverged", "not finite"),
    ("chaotic", "a positive exponent in every quarter, and sustained motion"),
    ("undetermined", "repeats, but the exponent is positive: held by rounding or symmetry"),
    ("undetermined", "too close to a shorter period: run longer, or in float64"),
    ("settled", "no longer moves"),
    ("periodic", "repeats"),
    ("drifting", "keeps its direction"),
    ("drifting", "moves smoothly, and is slowing down"),
    ("undetermined", "kept moving by random batches or keys"),
    ("undetermined", "the quarters of the window disagree: use a longer transient"),
    ("quasiperiodic", "a zero exponent and a spectrum of lines, but no period"),
    ("undetermined", "no period, and no clearly positive exponent: run longer"),
)

_QUARTERS = 4
_LONGEST_TAIL = 4096
# The least growth of a perturbation, in e-folds over the window, that counts as growth.
_GROWTH = 6.0
# Random batches alone separate a network's runs, but at well under this rate.
_EXPONENT_OVER_NOISE = 0.1
# A chaotic float32 orbit soon falls into a cycle of rounded values, but rarely one this short.
_SHORT_CYCLE = 32
# Steps over which a nearly neutral cycle is assumed, at most, to magnify rounding.
_MAGNIFICATION = 1000.0


@dataclasses.dataclass(frozen=True)
class Judge:
    """Classifies runs from their records (see `tangents.run`)."""

    eps: float
    tolerance: float
    noisy: bool

    def __call__(self, records: Arrays) -> Arrays:
        with np.errstate(all="ignore"):
            return self._classify(records)

    def _classify(self, records: Arrays) -> Arrays:
        result = exponents.estimate(records)
        exponent, window = result["lyapunov"], records["_growth"].shape[1]
        growths = exponents.block_means(records["_growth"], _QUARTERS)
        moves = np.ascontiguousarray(np.moveaxis(records["_motion"], 2, 0))
        speeds = exponents.block_means(abs(moves), _QUARTERS).mean(0)
        tail = moves[..., -min(window // 2, _LONGEST_TAIL) :].astype(float)
        orbit = tail.cumsum(2)

        slowing = speeds[:, -1] <= speeds[:, 0] / 2
        norms, first_norm = records["_scales"][:, -tail.shape[2] :, 0], records["_scales"][:, 0, 1]
        # A run that closes in on 0 has no size of its own to be judged by.
        scale = np.maximum(norms.max(1), np.where(slowing, first_norm, 0))
        period, mismatch = periods.shortest_period(orbit, self.tolerance * scale)
        amplitude = np.ptp(orbit, axis=2).max(0)
        period[(period == 1) & (amplitude > 2 * self.tolerance * scale)] = 0

        straightness = abs(orbit[..., -1]).sum(0) / abs(tail).sum((0, 2))
        smooth = (tail[..., 1:] * tail[..., :-1]).sum((0, 2)) > 0.5 * (tail * tail).sum((0, 2))
        spread = speeds.max(1) / speeds.min(1)
        trend = np.all(np.diff(speeds) < 0, 1) | np.all(np.diff(speeds) > 0, 1)
        sustained = (spread < np.where(trend, 2, 10)) & (straightness < 0.5)
        broadband = spectra.broadband(
            spectra.power(tail.astype(np.float32) / _largest(tail)).sum(0)
        )
        broadband = np.where(period == 1, 0, broadband)

        late_growth = growths[:, _QUARTERS // 2 :].mean(1) * window
        stretches = (growths.min(1) > exponent / 4) & (exponent * window > _GROWTH)
        stretches &= exponent > np.maximum(
            3 * result["lyapunov_error"], _EXPONENT_OVER_NOISE * self.noisy
        )
        neutral = abs(growths).max(1) * window / _QUARTERS < _GROWTH / 2
        steady = sustained & (spread < 1.1)
        lines = neutral & steady & (broadband < 0.05) & (period == 0)
        conditions = [
            records["diverged_at"] >= 0,
            stretches & sustained & ((period == 0) | (period > _SHORT_CYCLE)),
            (period > 0) & (late_growth > _GROWTH),
            self._near_shorter_period(orbit, period, mismatch, scale, late_growth / window),
            period == 1,
            period > 1,
            straightness >= 0.5,
            smooth & slowing & np.all(np.diff(speeds) < 0, 1) & (not self.noisy),
            np.full(len(period), self.noisy),
            ~sustained | ((growths.max(1) * window > 4 * _GROWTH) & ~stretches),
            lines & ~_nearly_periodic(tail, lines),
            np.ones(len(period), bool),
        ]
        verdict = np.argmax(conditions, 0).astype(np.int8)
        cyclic = np.array([regime in ("settled", "periodic") for regime, _ in VERDICTS])[verdict]
        return result | {
            "verdict": verdict,
            "period": np.where(cyclic, period, 0).astype(np.int32),
            "amplitude": amplitude,
            "straightness": straightness,
            "broadband": broadband.astype(float),
        }

    def _near_shorter_period(
        self,
        orbit: np.ndarray,
        period: np.ndarray,
        mismatch: np.ndarray,
        scale: np.ndarray,
        exponent: np.ndarray,
    ) -> np.ndarray:
        """Just below a doubling, a slow approach to period p already repeats after 2p."""
        cycles_left = np.minimum(1 / (abs(exponent) * period), _MAGNIFICATION)
        doubt = 4 * np.maximum(mismatch, self.eps * scale) * np.maximum(cycles_left, 1)
        # In 16 bits that would be most of the position's size.
        doubt = np.minimum(doubt, 0.02 * scale)
        near = np.zeros(len(period), bool)
        for length in np.unique(period[period > 1]):
            (rows,) = np.nonzero(period == length)
            cycle = orbit[:, rows, -2 * length :]
            for divisor in np.flatnonzero(length % np.arange(1, length) == 0) + 1:
                near[rows] |= periods.mismatch(cycle, divisor) < doubt[rows]
        return near


def _largest(tail: np.ndarray) -> np.ndarray:
    return np.maximum(abs(tail).max((0, 2), keepdims=True), 1e-30).astype(np.float32)


def _nearly_periodic(moves: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Whether the moves keep in step with a short cycle, as near a bifurcation or amid a drift."""
    near = np.zeros(len(asked), bool)
    if asked.any():
        moves = moves[:, asked]
        length, size = moves.shape[2], np.ptp(moves, axis=2).max(0)
        for lag in range(1, max(length // 16, 2) + 1):
            cycles = moves[..., : length // lag * lag].reshape(*moves.shape[:2], -1, lag)
            near[asked] |= np.ptp(cycles, axis=2).max((0, 2)) < 0.2 * size
    return near
