"""Settles whether a higher or a lower value of a metric is better."""

import re

import numpy as np
import scipy

_COST_WORDS = {"loss", "error", "err", "cost", "mse", "rmse", "mae", "nll", "perplexity"}
# The share of the records, those with the highest training loss, that stand for a bad model.
_WORST_SHARE = 0.02
_LEAST_RUNS, _CLEAR_AGREEMENT = 8, 0.6


def higher_is_better(
    metric: str, maximize: bool | None, values: np.ndarray, losses: np.ndarray | None
) -> bool:
    """Returns `maximize` if it is given, and False if the metric behaves as a cost does.

    Args:
        metric: The metric's name.
        maximize: What the user said, or None.
        values: The metric, with shape (runs, records). Values that are not finite are ignored.
        losses: The training loss at the same records, if there is one.

    Raises:
        ValueError: Asks for `maximize`, if the data do not show that lower is better.
    """
    if maximize is not None:
        if maximize not in (False, True):
            raise TypeError(f"maximize must be True, False or None; got {maximize!r}.")
        return bool(maximize)
    values = np.asarray(values, float)
    finite = np.isfinite(values)
    if losses is not None:
        finite &= np.isfinite(losses)
    if not finite.any() or np.ptp(values[finite]) == 0:
        return False  # The direction cannot change a ranking.
    words = set(re.findall("[a-z]+", metric.lower()))
    named_cost = bool(words & _COST_WORDS) and values[finite].min() >= 0
    trend = _trend(values)
    if losses is None:
        is_cost = named_cost or trend < 0
    elif np.array_equal(values[finite], losses[finite]):
        is_cost = True
    elif trend > 0 and not named_cost:
        is_cost = False
    else:
        losses, last = np.asarray(losses, float), finite[:, -1]
        agreement = _agreement(values[last, -1], losses[last, -1])
        # A score can be decent where the loss is huge, so being high there is not enough alone.
        is_backed = agreement > 0 or (trend < 0 and agreement > -_CLEAR_AGREEMENT)
        is_cost = agreement > _CLEAR_AGREEMENT or _follows_the_loss(
            values[finite], losses[finite], named_cost, is_backed
        )
    if not is_cost:
        raise ValueError(
            f"Is a higher {metric!r} better? Training does not lower it, as it would a loss. "
            "Pass maximize=True or maximize=False."
        )
    return False


def _follows_the_loss(
    values: np.ndarray, losses: np.ndarray, named_cost: bool, is_backed: bool
) -> bool:
    """Whether the metric is high where the training loss is, or is a loss that overfits."""
    order = np.argsort(losses)
    worst = order[-max(1, round(len(order) * _WORST_SHARE)) :]
    best = order[: max(1, len(order) // 4)]
    bad_value, bad_loss = np.median(values[worst]), np.median(losses[worst])
    if is_backed and bad_value > np.quantile(values[best], 0.75):
        return True
    # An overfitting loss rises as a score does. But it equals the training loss for a bad model,
    # and then either falls before it rises, or outgrows the range of an accuracy.
    starts_equal = abs(bad_value - bad_loss) < 0.25 * abs(bad_loss)
    falls_first = np.quantile(values, _WORST_SHARE) < 0.9 * values[worst].min()
    if starts_equal and values.min() >= 0 and (falls_first or values.max() > 1):
        return True
    # Records of overfitting alone fit both readings. Only then does the name decide.
    return named_cost and bool(bad_value > bad_loss / 2)


def _agreement(values: np.ndarray, losses: np.ndarray) -> float:
    """The rank correlation over runs at one step. They share a batch, so no hard one misleads."""
    if len(values) < _LEAST_RUNS or not (np.ptp(values) and np.ptp(losses)):
        return 0.0
    return float(scipy.stats.spearmanr(values, losses).statistic)


def _trend(values: np.ndarray) -> int:
    """1 or -1 if the metric rises or falls in the runs that change it least, and so are stable."""
    ends = values[:, [0, -1]]
    changes = np.diff(ends[np.isfinite(ends).all(1)]).ravel()
    changes = changes[changes != 0]
    gentle = changes[np.argsort(abs(changes))][: (len(changes) + 1) // 2]
    rising, falling = (gentle > 0).sum(), (gentle < 0).sum()
    return int(rising > 2 * falling) - int(falling > 2 * rising)
