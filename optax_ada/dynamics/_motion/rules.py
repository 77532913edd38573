"""Which regime does the evidence support? The first criterion that holds for a run decides.

Growth is in e-folds over the window. Each threshold's comment says what it tests and when it fails.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optax_ada.dynamics import _series
from optax_ada.dynamics._motion import cycles
from optax_ada.dynamics._motion.evidence import Evidence

# Nearby runs must part by this much for chaos. Weak chaos in a short window stays below it.
_CHAOTIC_GROWTH = 6.0
# The growth must be this many of its standard errors. Chaos in a few rare bursts stays below it.
_CLEAR_ERRORS = 2.0
# This share of it must lie outside the best quarter, and in the tail. One burst is then no chaos.
_LASTING = 0.2
# A cycle that repels by this much in one turn is chaos, closed by rounding, if it is this long.
_ROUNDED_GROWTH, _ROUNDED_PERIOD = 1.5, 4
# A fixed point repels if each late quarter adds this much, and this share of their sum. One that
# repels less reads as settled.
_REPELLING_GROWTH, _EVEN_SHARE = 0.01, 0.4
# Steady divergence speeds up by this factor in each quarter, and keeps this share of that pace,
# which a power of time does not. Slower growth is not recognized.
_DIVERGING_PACE, _KEPT_PACE = 1.5, 0.6
# It has multiplied the position by this, and moves it by this share. Less only leaves a point.
_OUTGROWN, _OUTGROWN_SHARE = 2.0, 0.25
# In erratic divergence, a move is this many times the first position and this share of the last,
# and the speed keeps changing by this factor. Bursts that started very near 0 can look the same.
_LEAP, _LEAP_SHARE, _ERRATIC = 1e3, 0.15, 4.0
# A path at least this straight keeps its direction. So can a random walk, in a short window.
_STRAIGHT = 0.5
# The same for the mean position, which must also cross this share of the amplitude.
_MEAN_STRAIGHT, _HEADWAY = 0.8, 0.25
# Successive moves oppose each other below this cosine. Noise about a stable point gives -0.5.
_FLIP, _NOISY_FLIP = -0.5, -0.7
# A swing returns with a correlation below this. One of over 128 steps can be missed.
_REVERSAL = -0.3
# A path this many amplitudes long comes back. One turn of a circle has 2.2.
_RETURNING = 2.0
# A spectrum is of lines if its floor holds less than this share. So is that of narrow chaos,
# which only a tangent or a far lower floor rules out.
_LINES, _LINES_WITHOUT_TANGENT = 0.01, 1e-4
# Steady motion changes speed by less than this factor. A torus with slow beats can exceed it.
_STEADY = 1.1
# A rotation changes a tangent by less than this in a quarter. A network's flat directions can too.
_RIGID = 1.5
# Moves under this share of the position's rounding come as rare jumps, which pass for noise. Only
# a path that spans this many roundings then shows its shape. Large frozen weights widen both.
_JUMPS, _ROUNDINGS = 0.5, 4.0


class Criterion(NamedTuple):
    regime: str
    reason: str
    holds: Callable[[Evidence], np.ndarray]


def _diverges(e: Evidence) -> np.ndarray:
    paces = np.diff(np.log(e.speeds))
    steady = (paces.min(1) > np.log(_DIVERGING_PACE)) & (paces[:, -1] > _KEPT_PACE * paces[:, 0])
    # A run that left a plateau sped up as well, but has slowed again by the end.
    steady &= e.lengths[:, -(e.window // 16) :].mean(1, dtype=float) > e.speeds[:, -1]
    outgrown = (e.norm > _OUTGROWN * e.first_norm) & (e.amplitude > _OUTGROWN_SHARE * e.norm)
    # Batches multiply the position by random factors, so it can also shrink for a while.
    leaps = e.speeds[:, -1] > _LEAP * e.first_norm
    leaps &= e.lengths[:, -8:].mean(1) > _LEAP_SHARE * e.norm
    # Over 16 steps or more, the speed of bounded chaos evens out.
    tail = e.lengths[leaps, -e.tail.shape[2] :]
    speeds = _series.block_means(tail, np.clip(tail.shape[1] // 16, 2, 16))
    leaps[leaps] = speeds.max(1) > _ERRATIC * speeds.min(1)
    return (steady & outgrown) | leaps


def _keeps_growing(e: Evidence) -> np.ndarray:
    """Whether the tangent's growth is enough for chaos, is clear of its error, and lasts."""
    enough = e.growth > np.maximum(_CHAOTIC_GROWTH, _CLEAR_ERRORS * e.growth_error)
    # A tangent grows along with the run's own moves, as on leaving a saddle.
    own = 4 / 3 * np.log(e.speeds[:, -1] / e.speeds[:, 0])
    later = np.minimum(e.growth - e.growth_by_quarter.max(1), e.late_growth)
    lasts = (later > _LASTING * e.growth) & (e.growth_by_quarter[:, -1] > 0)
    # A tangent that swells and shrinks in turn has a net growth if the window ends near a peak.
    lasts &= (e.growth > e.deepest_fall) & (e.peak_growth > _LASTING * e.growth)
    return enough & lasts & ~(own > e.growth / 2)


def _is_chaotic(e: Evidence) -> np.ndarray:
    per_turn = 2 * e.late_growth / e.window * abs(e.period)
    rounded = (abs(e.period) > _ROUNDED_PERIOD) & (per_turn > _ROUNDED_GROWTH)
    goes_on = e.speeds[:, -1] > cycles.FLOAT32_TOLERANCE * e.scale / e.window
    return _keeps_growing(e) & _returns(e) & goes_on & ((e.period == 0) | rounded)


def _is_held(e: Evidence) -> np.ndarray:
    late = e.growth_by_quarter[:, 2:].min(1)
    steadily = (late > _REPELLING_GROWTH) & (late > _EVEN_SHARE * e.late_growth)
    repels = steadily | (2 * e.late_growth > _CHAOTIC_GROWTH)
    # Round a cycle the tangent grows and shrinks, so only a large net growth shows that it repels.
    return np.where(abs(e.period) == 1, repels, (e.period != 0) & _keeps_growing(e))


def _is_settled(e: Evidence) -> np.ndarray:
    slowing = (np.diff(e.speeds) <= 0).all(1) & (e.speeds[:, -1] <= e.speeds[:, 0] / 2)
    grew = e.growth_by_quarter.clip(0).sum(1) > _CHAOTIC_GROWTH
    return (e.period == 1) | (slowing & e.stopped & ~grew)


def _returns(e: Evidence) -> np.ndarray:
    return e.path_length > _RETURNING * e.amplitude


def _is_calm(e: Evidence) -> np.ndarray:
    """Whether nothing is known to part nearby runs or to shake them."""
    # The first quarter is left out, since a new tangent grows while it aligns.
    calm = e.growth_by_quarter[:, 1:].max(1) < _CHAOTIC_GROWTH / 2
    return calm & ~e.noisy if e.has_tangent else calm


def _flips(e: Evidence) -> np.ndarray:
    return e.cosine < np.where(e.noisy, _NOISY_FLIP, _FLIP)


def _drifts(e: Evidence, headway: float = _HEADWAY) -> np.ndarray:
    return (e.mean_straightness >= _MEAN_STRAIGHT) & (e.headway > headway)


def _is_blurred(e: Evidence) -> np.ndarray:
    rounding = e.precision * e.scale
    # Jumps lengthen the path, so one that may be straight without them is not judged either.
    hidden = (e.amplitude < _ROUNDINGS * rounding) | (e.mean_straightness >= _STRAIGHT)
    return e.stopped | ((e.speeds[:, -1] < _JUMPS * rounding) & hidden & ~_drifts(e))


def _is_regular(e: Evidence) -> np.ndarray:
    """Whether it keeps coming back, with a spectrum of lines and no drift."""
    lines = e.broadband < (_LINES if e.has_tangent else _LINES_WITHOUT_TANGENT)
    return lines & _returns(e) & ~_drifts(e, _HEADWAY / 10)


def _spread(e: Evidence) -> np.ndarray:
    return e.speeds.max(1) / e.speeds.min(1)


def _is_quasiperiodic(e: Evidence) -> np.ndarray:
    holds = _is_regular(e) & _is_calm(e) & (_spread(e) < _STEADY) & (e.period == 0)
    holds &= e.path_length > 2 * _RETURNING * e.amplitude
    holds[holds] = ~cycles.nearly_periodic(e.tail[:, holds])
    return holds


def _is_fading(e: Evidence) -> np.ndarray:
    falls = (np.diff(e.speeds) < 0).all(1) & (_spread(e) > _STEADY)
    return _is_regular(e) & falls


def _is_near_cycle(e: Evidence) -> np.ndarray:
    # An angle that wraps has too many lines to show them, but it keeps the length of a tangent.
    rigid = e.has_tangent & (abs(e.growth_by_quarter).max(1) < _RIGID) & ~_drifts(e, _HEADWAY / 10)
    steady = _is_calm(e) & (_spread(e) < 2 * _STEADY)
    return (e.period < 0) | (steady & (_is_regular(e) | (rigid & _returns(e))))


def _swings(e: Evidence) -> np.ndarray:
    # Noise has a broad spectrum. It cannot explain motion that is nearly all in sharp lines.
    unexplained = ~e.noisy | (e.broadband < _LINES)
    return _flips(e) | (unexplained & _returns(e) & (e.reversal < _REVERSAL))


CRITERIA = {
    "diverged": Criterion("diverged", "not finite", lambda e: e.diverged),
    "diverging": Criterion("diverging", "finite so far, and growing exponentially", _diverges),
    "chaotic": Criterion(
        "chaotic", "perturbations keep growing, and the motion goes on", _is_chaotic
    ),
    "held": Criterion(
        "undetermined",
        "repeats, but perturbations grow: only rounding or symmetry holds it there",
        _is_held,
    ),
    "periodic": Criterion("periodic", "repeats", lambda e: e.period > 1),
    "settled": Criterion("settled", "no longer moves", _is_settled),
    "riding": Criterion(
        "periodic",
        "oscillates steadily about a centre that drifts",
        lambda e: (e.riding_period > 0) & _is_calm(e) & (e.period == 0),
    ),
    "straight": Criterion(
        "drifting", "keeps its direction", lambda e: (e.straightness >= _STRAIGHT) & ~_flips(e)
    ),
    "no derivative": Criterion(
        "undetermined",
        "the step's derivative is not finite, so there is no exponent to tell chaos by",
        lambda e: np.isnan(e.growth),
    ),
    "grew": Criterion(
        "undetermined",
        "perturbations grew, but the window does not show lasting chaos: run longer",
        lambda e: e.growth > _CHAOTIC_GROWTH,
    ),
    "rounding": Criterion(
        "undetermined",
        "by the end it moves by little more than its rounding, which hides any pattern",
        _is_blurred,
    ),
    "quasiperiodic": Criterion(
        "quasiperiodic", "steady, with a spectrum of lines but no period", _is_quasiperiodic
    ),
    "fading": Criterion("oscillating", "swings regularly, less and less: run longer", _is_fading),
    "near cycle": Criterion(
        "undetermined",
        "moves steadily, with no chaos and no clear period: run longer",
        _is_near_cycle,
    ),
    "swings": Criterion("oscillating", "swings back and forth, with no period", _swings),
    "mean drift": Criterion("drifting", "its mean position keeps its direction", _drifts),
    "noisy": Criterion(
        "noisy",
        "wanders with no steady direction and a broad spectrum, as random draws make it",
        lambda e: e.noisy & (e.broadband >= _LINES),
    ),
    "none": Criterion(
        "undetermined",
        "shows no clear direction, period, swing or chaos: run longer",
        lambda e: np.ones_like(e.diverged),
    ),
}
"""A resume folder stores each verdict by its place here, and knows the criteria by their names."""

# As objects, each run of a report holds a reference and not a copy of the text.
REGIMES, REASONS = np.array([each[:2] for each in CRITERIA.values()], object).T


# Runs that diverged or stand still give NaN, which is no cause for a warning.
@np.errstate(all="ignore")
def judge(evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """Each run's place in `CRITERIA`, and its period: 1 if it is settled, and 0 if it has none."""
    runs = np.arange(len(evidence.diverged))
    places, periods = np.zeros(len(runs), np.int8), np.zeros(len(runs), np.int32)
    for place, (name, criterion) in enumerate(CRITERIA.items()):
        holds = criterion.holds(evidence)
        places[runs[holds]] = place
        if criterion.regime == "periodic":
            found = evidence.riding_period if name == "riding" else evidence.period
            periods[runs[holds]] = found[holds]
        if holds.all():
            break
        if holds.any():
            runs, evidence = runs[~holds], evidence.take(np.flatnonzero(~holds))
    return places, np.where(REGIMES[places] == "settled", 1, periods)
