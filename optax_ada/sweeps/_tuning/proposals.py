"""Where to try next, as places in the unit cube."""

import numpy as np
import scipy

from optax_ada.sweeps._tuning.space import Space

_PARENTS, _ELITE = 4, 8
# New places scatter around a parent, one of the best places. The parent is first moved this share
# of the way to the mean of the elite, and the scatter is this share of the elite's.
_PULL, _SHRINK = 0.3, 0.7
_FIRST_WIDTH = 0.15
_CHANGE_OF_CHOICE = 0.15


def spread_out(space: Space, count: int, random: np.random.RandomState) -> np.ndarray:
    """Sobol points, any first few of which also cover the cube evenly."""
    sides = len(space.sides)
    # A shift, unlike SciPy's scrambling, is the same in every version, so resume folders last.
    points = scipy.stats.qmc.Sobol(sides, scramble=False).random_base2((count - 1).bit_length())
    return (points[:count] + random.uniform(size=sides)) % 1


def around(
    space: Space, ranked: np.ndarray, count: int, random: np.random.RandomState
) -> np.ndarray:
    """Places near the first few of `ranked`, in turn.

    Along each side they scatter as the best places do: little where the score is sensitive, and
    widely where it is not.
    """
    ordered = np.array([side.is_ordered for side in space.sides.values()])
    choices = np.array([len(side.choices) for side in space.sides.values()])
    kinds = np.floor(ranked * choices)[:, ~ordered]
    centres, widths = [], []
    for parent, kind in zip(ranked[:_PARENTS], kinds, strict=False):
        # Another optimizer, say, has its own best rate, which says nothing of this one's.
        best = ranked[(kinds == kind).all(1)][:_ELITE]
        centres.append(np.where(ordered, parent + _PULL * (best.mean(0) - parent), parent))
        spread = (best.var(0) * len(best) + _FIRST_WIDTH**2) / (len(best) + 1)
        widths.append(_SHRINK * np.sqrt(spread))
    shape = count, len(space.sides)
    parents = np.resize(centres, shape)
    moved = parents + np.resize(widths, shape) * random.standard_normal(shape)
    # What leaves the cube is mirrored back.
    moved = abs((moved + 1) % 2 - 1)
    changed = random.uniform(size=shape) < _CHANGE_OF_CHOICE
    return np.where(ordered, moved, np.where(changed, random.uniform(size=shape), parents))
