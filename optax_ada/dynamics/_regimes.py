"""Which regime does the evidence support?"""

import numpy as np

from optax_ada.dynamics import _cycles, _exponents, _spectra
from optax_ada.sweeps.results import Arrays

# Regimes and reasons. The first whose condition in `classify` holds is given.
VERDICTS = (
    ("diverged", "not finite"),
    ("chaotic", "a positive exponent in every quarter, and sustained motion"),
    ("undetermined", "repeats, but the exponent is positive: held by rounding or symmetry"),
    ("undetermined", "too close to a shorter period: run longer, or in float64"),
    ("settled", "no longer moves"),
    ("periodic", "repeats"),
    ("periodic", "oscillates steadily about a centre that drifts"),
    ("drifting", "keeps its direction"),
    ("drifting", "moves smoothly, and is slowing down"),
    ("undetermined", "its swings grow exponentially: it may be diverging"),
    ("undetermined", "kept moving by random batches or keys"),
    ("undetermined", "the quarters of the window disagree: use a longer transient"),
    ("quasiperiodic", "a zero exponent and a spectrum of lines, but no period"),
    ("undetermined", "no period, and no clearly positive exponent: run longer"),
)

_LONGEST_TAIL = 4096
# The least growth of a perturbation, in e-folds over the window, that counts as growth.
_GROWTH = 6.0
# Random batches alone separate a network's runs, but at well under this rate.
_EXPONENT_OVER_NOISE = 0.1


class _Motion:
    """Measures of the position's path. All but the speeds are of the window's second half."""

    def __init__(self, records: Arrays, tolerance: float, noisy: bool):
        moves = np.ascontiguousarray(np.moveaxis(records["_motion"], 2, 0))
        length = min(moves.shape[2] // 2, _LONGEST_TAIL)
        self.moves = tail = moves[..., -length:].astype(float)
        self.orbit = tail.cumsum(2)
        # Under noise, only the means of long stretches can keep a direction.
        legs = _exponents.block_means(tail, 8) if noisy else tail
        self.straightness = abs(legs.sum(2)).sum(0) / abs(legs).sum((0, 2))
        self.straight = self.straightness >= (0.8 if noisy else 0.5)
        overlap = np.einsum("crt,crt->r", tail[..., 1:], tail[..., :-1])
        self.smooth = overlap > 0.5 * np.einsum("crt,crt->r", tail, tail)
        self.broadband = _spectra.broadband(_spectra.power(tail).sum(0))

        speeds = _exponents.block_means(abs(moves), 4).mean(0)
        falling, rising = np.all(np.diff(speeds) < 0, 1), np.all(np.diff(speeds) > 0, 1)
        halved = speeds[:, -1] <= speeds[:, 0] / 2
        self.slowing = falling & halved
        self.spread = speeds.max(1) / speeds.min(1)
        self.exploding = rising & (self.spread > 10)
        norms, first_norm = records["_scales"][:, -length:, 0], records["_scales"][:, 0, 1]
        # A run that closes in on 0 has no size of its own to be judged by.
        self.scale = np.maximum(norms.max(1), np.where(halved, first_norm, 0)).astype(float)
        # Nor has one that rattles at the edge of underflow.
        self.scale = np.maximum(self.scale, np.sqrt(np.finfo(norms.dtype).tiny))

        # Some weights may drift while others swing: a swing crosses its mean again and again.
        swing = tail - tail.mean(2, keepdims=True)
        crossings = (swing[..., 1:] * swing[..., :-1] < 0).mean((0, 2))
        swings = (crossings > 0.05) & (abs(swing).mean((0, 2)) > 30 * tolerance * self.scale)
        steady = self.spread < np.where(falling | rising, 2, 10)
        self.sustained = steady & (swings | ~self.straight)


def classify(records: Arrays, eps: float, tolerance: float, noisy: bool) -> Arrays:
    """Each run's index into `VERDICTS`, and the evidence. See `tangents.run` for the records."""
    motion, result = _Motion(records, tolerance, noisy), _exponents.estimate(records)
    exponent, window = result["lyapunov"], records["_growth"].shape[1]
    quarters = _exponents.block_means(records["_growth"], 4)
    late = quarters[:, 2:].mean(1)
    contracting = (quarters.max(1) * window < -1) & ~motion.straight & (not noisy)
    period, doubtful = _cycles.find(motion.orbit, motion.scale, late, contracting, eps, tolerance)

    least = np.maximum(3 * result["lyapunov_error"], _EXPONENT_OVER_NOISE * noisy)
    stretching = (quarters.min(1) > exponent / 4) & (exponent > np.maximum(least, _GROWTH / window))
    # A chaotic float32 orbit soon falls into a cycle of rounded values, a strongly repelling one.
    aperiodic = (period == 0) | ((period > 4) & (late * period > 1.5))
    neutral = abs(quarters).max(1) * window < 2 * _GROWTH
    riding = np.zeros_like(period)
    (rows,) = np.nonzero(neutral & (period == 0) & (not noisy))
    riding[rows] = _cycles.riding(motion.moves[:, rows], tolerance * motion.scale[rows])
    lines = neutral & (motion.spread < 1.1) & (motion.broadband < 0.05) & (period == 0)
    lines &= motion.sustained
    lines[lines] = ~_cycles.nearly_periodic(motion.moves[:, lines])
    conditions = [
        records["diverged_at"] >= 0,
        stretching & motion.sustained & aperiodic,
        (period > 0) & (late * window > _GROWTH),
        doubtful,
        period == 1,
        period > 1,
        riding > 0,
        motion.straight,
        motion.smooth & motion.slowing & (not noisy),
        stretching & motion.exploding,
        np.full(len(period), noisy),
        ~motion.sustained | ((quarters.max(1) * window > 4 * _GROWTH) & ~stretching),
        lines,
        np.ones(len(period), bool),
    ]
    verdict = np.argmax(conditions, 0).astype(np.int8)
    cyclic = np.array([regime in ("settled", "periodic") for regime, _ in VERDICTS])[verdict]
    return result | {
        "verdict": verdict,
        "period": np.where(cyclic, period + riding, 0).astype(np.int32),
        "amplitude": np.ptp(motion.orbit, axis=2).max(0),
        "straightness": motion.straightness,
        "broadband": np.where(period == 1, 0, motion.broadband),
    }
