"""Do a run's moves look like the work of random batches? For runs whose setup is not known."""

import numpy as np
from scipy.spatial import KDTree

from optax_ada.dynamics._motion.regimes.paths import length

# The moves before it from which each move is predicted: enough for momentum and one resonance.
_ORDER = 2


def looks_random(moves: np.ndarray) -> bool:
    """Whether the part of each move that a linear rule cannot predict comes like a fresh draw.

    Chaos gives itself away in one of two ways. With many degrees of freedom it comes in gusts, so
    one large surprise announces the next. With few, similar pasts are followed by similar
    surprises. `moves` has the axes coordinate and time.
    """
    moves = moves - moves.mean(1, keepdims=True)
    if not (np.isfinite(moves).all() and moves.any()):
        return False
    moves = moves / abs(moves).max()
    windows = np.lib.stride_tricks.sliding_window_view(moves, _ORDER + 1, axis=1)
    past, present = windows[..., :-1], windows[..., -1]
    weights = np.linalg.lstsq(past.reshape(-1, _ORDER), present.ravel())[0]
    surprises = present - past @ weights
    sizes = np.log(length(surprises) + 1e-12)
    gusty = np.corrcoef(sizes[1:], sizes[:-1])[0, 1] > 0.45

    pasts = past.transpose(1, 0, 2).reshape(len(sizes), -1)
    nearest = KDTree(pasts).query(pasts, k=[2])[1][:, 0]
    foreseeable = (surprises * surprises[:, nearest]).sum() > 0.4 * (surprises**2).sum()
    return not (gusty or foreseeable)
