"""Turns the recorded steps of some runs into the facts that the rules ask about."""

from typing import NamedTuple

import numpy as np

from optax_ada.dynamics import _series
from optax_ada.dynamics._motion.regimes import chance, cycles, paths

LEAST_STEPS = 32
# Growth is counted in e-folds over the window: the log of the factor by which a tangent grew.
_CHAOTIC_GROWTH = 6.0
# A network that flips while it learns is passing through, so a little growth proves less.
_CHAOTIC_GROWTH_IN_PASSING = 20.0
# Random batches alone separate a network's runs, but at well under this rate per step.
_EXPONENT_OVER_NOISE = 0.1
_REPELLING_GROWTH = 0.05


class Steps(NamedTuple):
    """What was recorded of some runs. The axes are run, step, and for `moves` coordinate."""

    moves: np.ndarray
    """The sketch of each change of the position."""
    norms: np.ndarray
    first_norm: np.ndarray
    diverged: np.ndarray
    dtypes: tuple[np.dtype, ...]
    """Those of the position."""
    growth: np.ndarray | None = None
    """The log of the tangent's growth in each step, if there is a tangent."""
    noisy: bool | None = None
    """Whether the steps draw random numbers. None leaves that to be judged from the moves."""


class Stretching(NamedTuple):
    """What each run does to a small perturbation."""

    unknown: np.ndarray
    """The step's derivative was not finite."""
    late_exponent: np.ndarray
    neutral: np.ndarray
    contracts: np.ndarray
    grew: np.ndarray
    """Somewhere in the window it grew by enough for chaos."""
    keeps_growing: np.ndarray
    """It grew by enough, faster than the moves did, in several quarters, and goes on."""
    repels: np.ndarray
    """It grows steadily, if slowly, at the end."""


class Evidence(NamedTuple):
    """Facts about each run."""

    diverged: np.ndarray
    noisy: np.ndarray
    path: paths.Path
    stretching: Stretching
    cycle: cycles.Cycle
    riding_period: np.ndarray
    """That of a steady oscillation about a centre that drifts, or 0."""
    stopped: np.ndarray
    """It did not move in the last quarter of the window."""
    slowing: np.ndarray
    """Its moves got shorter with each quarter, and have halved."""
    exploding: np.ndarray
    """Its moves at least trebled with each quarter."""
    has_lines: np.ndarray
    """Its motion is steady, with a spectrum of lines that no short cycle explains."""


# Runs that diverged or stand still give NaN, which is no cause for a warning.
@np.errstate(all="ignore")
def gather(steps: Steps) -> Evidence:
    path = paths.measure(np.moveaxis(steps.moves, 2, 0))
    if steps.noisy is None:
        noisy = np.array([chance.looks_random(moves) for moves in path.moves.swapaxes(0, 1)])
    else:
        noisy = np.full(len(steps.moves), steps.noisy)
    growth = np.zeros(steps.norms.shape) if steps.growth is None else steps.growth
    stretching = _stretching(growth, path, noisy)

    spread = path.speeds.max(1) / path.speeds.min(1)
    halved = path.speeds[:, -1] <= path.speeds[:, 0] / 2
    scale = _scale(steps, path, halved)
    coarsest = max(steps.dtypes, key=_series.rounding_step)
    rounding = _series.relative_tolerance(coarsest) * scale
    approaching = stretching.contracts & ~(path.straightness >= 0.5) & ~noisy
    cycle = cycles.find(path, scale, stretching.late_exponent, approaching, coarsest)

    unexplained = stretching.neutral & (cycle.period == 0) & ~noisy
    riding_period = np.zeros_like(cycle.period)
    riding_period[unexplained] = cycles.riding(path.moves[:, unexplained], rounding[unexplained])
    # Chaos in narrow bands has strong lines too. With no tangent, only its floor gives it away.
    floor = 1e-4 if steps.growth is None else 0.05
    has_lines = unexplained & (spread < 1.1) & (path.broadband < floor) & (path.turns > 4)
    has_lines[has_lines] = ~cycles.nearly_periodic(path.moves[:, has_lines])
    last_quarter = steps.moves[:, -(steps.moves.shape[1] // 4) :].cumsum(1, dtype=float)
    return Evidence(
        steps.diverged,
        noisy,
        path,
        stretching,
        cycle,
        riding_period,
        stopped=np.ptp(last_quarter, axis=1).max(1) <= cycles.NARROW_TOLERANCE * scale,
        slowing=(np.diff(path.speeds) <= 0).all(1) & halved,
        exploding=(path.speeds[:, 1:] > 3 * path.speeds[:, :-1]).all(1),
        has_lines=has_lines,
    )


def _scale(steps: Steps, path: paths.Path, halved: np.ndarray) -> np.ndarray:
    """The size of the position, to which tolerances are relative."""
    scale = steps.norms[:, -path.moves.shape[2] :].max(1).astype(float)
    # A run that converges to 0 shrinks with its moves, so measure it against its first size.
    scale = np.maximum(scale, np.where(halved, steps.first_norm, 0))
    # Floor the scale, so that noise near underflow is not read as motion.
    return np.maximum(scale, np.sqrt(np.finfo(steps.norms.dtype).tiny))


def _stretching(growth: np.ndarray, path: paths.Path, noisy: np.ndarray) -> Stretching:
    window = growth.shape[1]
    quarters = _series.block_means(growth, 4) * window / 4
    total, late = quarters.sum(1), quarters[:, 2:].sum(1)
    passing = (path.cosine < -0.9) & (path.travel >= 0.5)
    enough = np.where(passing, _CHAOTIC_GROWTH_IN_PASSING, _CHAOTIC_GROWTH)
    enough = np.maximum(enough, _EXPONENT_OVER_NOISE * window * noisy)
    # A tangent grows along with the run's own moves, as on leaving a saddle. That is no chaos.
    speeding = 4 / 3 * np.log(np.maximum(path.speeds[:, -1] / path.speeds[:, 0], 1))
    # Adam's chaos comes in bursts, so ask for one recent rise, and not for an even rate.
    recent = growth[:, -(window // 4) :].cumsum(1, dtype=float)
    rose = (recent - np.minimum.accumulate(recent, 1)).max(1) > 0.5
    spread_out = np.minimum(total - quarters.max(1), late) > total / 10
    lasting = spread_out & rose & (quarters[:, -1] > -total / 4)
    steady = quarters[:, 2:].min(1) > 0.4 * late
    return Stretching(
        unknown=np.isnan(total),
        late_exponent=2 * late / window,
        neutral=abs(quarters).max(1) < _CHAOTIC_GROWTH / 2,
        contracts=quarters.max(1) < -0.25,
        grew=quarters.clip(0).sum(1) > enough,
        keeps_growing=(total > enough) & (speeding < total / 2) & lasting,
        repels=(2 * late > _CHAOTIC_GROWTH) | (steady & (2 * late > _REPELLING_GROWTH)),
    )
