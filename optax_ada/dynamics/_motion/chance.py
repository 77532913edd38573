"""Do a run's moves look like the work of random batches? For runs whose setup is not known."""

import numpy as np
from scipy.spatial import KDTree

# The moves before it from which each move is predicted: enough for momentum and one resonance.
_ORDER = 2
# Random errors correlate less than this with the last one in size, and with that of the most
# similar past. Chaos with many degrees of freedom and an even pace can pass both tests.
_SIZE_CORRELATION, _NEIGHBOUR_CORRELATION = 0.45, 0.4


def looks_random(moves: np.ndarray) -> bool:
    """Whether the errors of a linear prediction of each move look like independent draws.

    In chaos they do not: large errors follow each other, or similar pasts give similar errors.
    `moves` has the axes coordinate and time.
    """
    moves = moves - moves.mean(1, keepdims=True, dtype=float)
    if not (np.isfinite(moves).all() and moves.any()):
        return False
    moves = moves / abs(moves).max()
    windows = np.lib.stride_tricks.sliding_window_view(moves, _ORDER + 1, axis=1)
    past, present = windows[..., :-1], windows[..., -1]
    weights = np.linalg.lstsq(past.reshape(-1, _ORDER), present.ravel())[0]
    errors = present - past @ weights
    sizes = np.log(np.linalg.norm(errors, axis=0) + 1e-12)
    clustered = np.corrcoef(sizes[1:], sizes[:-1])[0, 1] > _SIZE_CORRELATION

    pasts = past.transpose(1, 0, 2).reshape(len(sizes), -1)
    nearest = KDTree(pasts).query(pasts, k=[2])[1][:, 0]
    foreseeable = (errors * errors[:, nearest]).sum() > _NEIGHBOUR_CORRELATION * (errors**2).sum()
    return not (clustered or foreseeable)
