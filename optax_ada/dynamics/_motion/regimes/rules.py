"""Which regime does the evidence support?"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optax_ada.dynamics._motion.regimes.evidence import Evidence


class Rule(NamedTuple):
    regime: str
    reason: str
    test: Callable[[Evidence], np.ndarray]


def _is_chaotic(e: Evidence) -> np.ndarray:
    # A chaotic float32 orbit soon falls into a cycle of rounded values, a strongly repelling one.
    rounded = (e.cycle.period > 4) & (e.stretching.late_exponent * e.cycle.period > 1.5)
    recurs = (e.path.turns > 2) & ~e.stopped
    return e.stretching.keeps_growing & recurs & ((e.cycle.period == 0) | rounded)


def _is_held(e: Evidence) -> np.ndarray:
    # Round a cycle the tangent grows and shrinks, so only a large net growth shows that it repels.
    on_cycle = (e.cycle.period > 1) & e.stretching.keeps_growing
    return on_cycle | ((e.cycle.period == 1) & e.stretching.repels)


def _is_quasiperiodic(e: Evidence) -> np.ndarray:
    return e.has_lines & (e.path.correlation > -0.95) & (e.path.travel < 0.8)


def _flips(e: Evidence) -> np.ndarray:
    # Noise about a stable point gives a cosine of -0.5 too, when each step forgets the last.
    return e.path.cosine < np.where(e.noisy, -0.7, -0.5)


def _swings(e: Evidence, turns: float = 4) -> np.ndarray:
    # Noise has a broad spectrum. It cannot explain motion that is nearly all in sharp lines.
    unexplained = ~e.noisy | (e.path.broadband < 0.01)
    return (e.path.turns > turns) & unexplained


DIVERGED = Rule("diverged", "not finite", lambda e: e.diverged)
HELD = Rule(
    "undetermined",
    "repeats, but perturbations grow: only rounding or symmetry holds it there",
    _is_held,
)
NEAR_CYCLE = Rule(
    "oscillating",
    "swings regularly about one place, and may be closing in on a cycle: run longer",
    lambda e: e.cycle.doubtful | (_swings(e) & (e.path.broadband < 0.01) & (e.path.headway < 0.1)),
)

RULES = (
    DIVERGED,
    Rule("chaotic", "perturbations keep growing, and the motion goes on", _is_chaotic),
    HELD,
    Rule("settled", "no longer moves", lambda e: (e.cycle.period == 1) & ~e.cycle.doubtful),
    Rule("periodic", "repeats", lambda e: (e.cycle.period > 1) & ~e.cycle.doubtful),
    Rule(
        "periodic",
        "oscillates steadily about a centre that drifts",
        lambda e: e.riding_period > 0,
    ),
    Rule("drifting", "keeps its direction", lambda e: (e.path.straightness >= 0.5) & ~_flips(e)),
    Rule(
        "undetermined",
        "the step's derivative is not finite, so there is no exponent to tell chaos by",
        lambda e: e.stretching.unknown,
    ),
    Rule(
        "undetermined",
        "its swings grow exponentially: it may be diverging",
        lambda e: e.exploding & e.stretching.grew,
    ),
    Rule(
        "undetermined",
        "perturbations grew, and then it stopped: use a longer transient",
        lambda e: e.stopped & e.stretching.grew,
    ),
    Rule("settled", "came to rest during the window", lambda e: e.stopped & e.slowing),
    Rule(
        "drifting",
        "moves smoothly, and is slowing down",
        lambda e: (e.path.correlation > 0.5) & e.slowing & ~e.noisy & (e.path.turns < 8),
    ),
    Rule("quasiperiodic", "steady, with a spectrum of lines but no period", _is_quasiperiodic),
    NEAR_CYCLE,
    Rule("oscillating", "turns back at nearly every step", _flips),
    Rule(
        "oscillating",
        "swings back and forth, in waves or bursts",
        lambda e: _swings(e, turns=2) & (e.path.reversal < -0.3),
    ),
    Rule(
        "drifting",
        "its mean position keeps its direction",
        lambda e: (e.path.travel >= 0.8) & (e.path.headway > 0.25),
    ),
    Rule("oscillating", "crosses the same ground again and again", _swings),
    Rule(
        "noisy",
        "wanders with no direction and a broad spectrum, as random batches make it",
        lambda e: e.noisy & (e.path.broadband >= 0.01),
    ),
    Rule(
        "drifting",
        "moves smoothly along a curve",
        lambda e: (e.path.cosine > 0.9) & (e.path.turns <= 4),
    ),
    Rule(
        "undetermined",
        "no direction, period or swing: run longer",
        lambda e: np.ones_like(e.diverged),
    ),
)
"""The first that holds for a run gives its regime."""


class Verdicts(NamedTuple):
    """Each run's index into `RULES`, and its period: 1 if it is settled, and 0 if it has none."""

    rule: np.ndarray
    period: np.ndarray


@np.errstate(all="ignore")
def judge(evidence: Evidence) -> Verdicts:
    index = np.argmax([rule.test(evidence) for rule in RULES], 0).astype(np.int8)
    regime = np.array([rule.regime for rule in RULES])[index]
    length = evidence.cycle.period + evidence.riding_period
    period = np.where(regime == "periodic", length, regime == "settled")
    return Verdicts(index, period.astype(np.int32))
