"""Where to try next, as places in the unit cube."""

import numpy as np
import scipy

from optax_ada.sweeps._tuning.space import Space

_PARENTS = 4
_WIDEST, _NARROWEST = 0.16, 0.06
_CHANGE_OF_CHOICE = 0.15


def spread_out(space: Space, count: int, random: np.random.RandomState) -> np.ndarray:
    """Sobol points, any first few of which also cover the cube evenly."""
    sides = len(space.sides)
    # A shift, unlike SciPy's scrambling, is the same in every version, so resume folders last.
    points = scipy.stats.qmc.Sobol(sides, scramble=False).random_base2((count - 1).bit_length())
    return (points[:count] + random.uniform(size=sides)) % 1


def around(
    space: Space, ranked: np.ndarray, count: int, progress: float, random: np.random.RandomState
) -> np.ndarray:
    """Places near the first few of `ranked`, in turn. They lie closer as `progress` nears 1."""
    parents = np.resize(ranked[:_PARENTS], (count, len(space.sides)))
    width = _WIDEST * (_NARROWEST / _WIDEST) ** progress
    moved = parents + width * random.standard_normal(parents.shape)
    # What leaves the cube is mirrored back.
    moved = abs((moved + 1) % 2 - 1)
    changed = random.uniform(size=parents.shape) < _CHANGE_OF_CHOICE
    chosen = np.where(changed, random.uniform(size=parents.shape), parents)
    return np.where([side.is_ordered for side in space.sides.values()], moved, chosen)
