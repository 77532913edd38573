"""Which observable ranks the runs, and whether a higher or a lower value is better."""

from collections.abc import Callable, Collection

import numpy as np

_MOST_EXAMPLES = 50_000
_SAMPLED_VALUES = 12
# Lower values are not read as percentages, since a loss in 16 bits also has few digits.
_LEAST_PERCENT = 20


def default_metric(
    scalars: Collection[str], searched_in_loss: Callable[[], Collection[str]], loss: str = "loss"
) -> str:
    """`held_out`, or else the training `loss` if nothing could be a better choice.

    `searched_in_loss()` gives the names that vary between the runs and reach the loss.
    """
    if "held_out" in scalars:
        return "held_out"
    if loss not in scalars or set(scalars) - {"loss", loss}:
        raise ValueError(
            f"Which observable should rank the runs? Pass metric=, one of {list(scalars)}. One "
            "that is named 'held_out' is the default."
        )
    if names := sorted(searched_in_loss()):
        raise ValueError(
            f"The training loss depends on {', '.join(names)}, so it cannot rank the runs fairly: "
            "it would favour whatever value shrinks it. Observe 'held_out', a loss that is the "
            f"same function for all runs, or pass metric={loss!r} if you mean it."
        )
    return loss


def higher_is_better(metric: str, maximize: bool | None) -> bool:
    if maximize not in (None, False, True):
        raise TypeError(f"maximize must be True, False or None; got {maximize!r}.")
    if maximize is None and metric not in ("loss", "held_out") and not metric.endswith("_loss"):
        raise ValueError(
            f"Is a higher {metric!r} better? Pass maximize=True or maximize=False. Only 'loss', "
            "'held_out' and names that end in '_loss' are minimized by default."
        )
    return bool(maximize)


def refuse_an_accuracy(held_out: np.ndarray, losses: np.ndarray | None) -> None:
    """Raises if `held_out` rises with training, and is always k of n examples, or that in percent.

    A loss that overfits rises too, but is no such fraction. The last axis has the steps.
    """
    progress = np.indices(held_out.shape)[-1] if losses is None else -losses
    known = np.isfinite(held_out) & np.isfinite(progress)
    values = held_out[known][np.argsort(progress[known], kind="stable")].astype(float)
    half = len(values) // 2
    if not half or values[-half:].mean() <= values[:half].mean() or values.min() < 0:
        return
    shares = values / 100 if values.max() > _LEAST_PERCENT else values
    shares = shares[np.unique(shares.round(5), return_index=True)[1]][-_SAMPLED_VALUES:]
    # A few values would fit some large n by chance, so each value allows one more digit of n.
    counts = np.outer(range(1, min(10 ** (len(shares) - 1), _MOST_EXAMPLES)), shares)
    if shares.max() <= 1 and np.isclose(counts, counts.round(), 5e-7, 0).all(1).any():
        raise ValueError(
            "'held_out' looks like an accuracy: it is a share of some examples, and training "
            "raises it. Is a higher 'held_out' better? Pass maximize=True or maximize=False."
        )
