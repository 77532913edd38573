"""Which learning rate should I use?"""

import dataclasses
import warnings

import numpy as np
import xarray as xr

# Rates within this factor of each other are averaged, so that one lucky run does not decide.
_SMOOTHING = 1.5
_MARGIN = 2.0
_LAST_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Suggestion:
    """A suggested learning rate. `float()` gives the rate, and `str()` the reason too.

    Attributes:
        rate: The rate to use: one of the grid's.
        reason: Why, in a sentence or two.
        score: The metric's final value at that rate, averaged over seeds.
        best_rate: The rate with the best smoothed metric, however near the edge.
        unstable_from: The lowest rate above the best at which some seed fails, or None.
        at_grid_end: Whether the best rate is the grid's first or last, so a better may lie beyond.

    Example:
        >>> from optax_ada import dynamics
        >>> float(dynamics.Suggestion(0.01, "It is the best.", 0.1, 0.01, None, False))
        0.01
    """

    rate: float
    reason: str
    score: float
    best_rate: float
    unstable_from: float | None
    at_grid_end: bool

    def __float__(self) -> float:
        return self.rate

    def __str__(self) -> str:
        return f"Suggested learning rate: {self.rate:.3g}. {self.reason}"


def suggest_learning_rate(
    runs: xr.Dataset,
    metric: str = "loss",
    *,
    maximize: bool | None = None,
    axis: str = "learning_rate",
) -> Suggestion:
    """The rate with the best final `metric`, at least a factor of 2 below the unstable edge.

    The metric is averaged over the last tenth of the records, over a `seed` axis if there is one,
    and over rates within a factor of 1.5. The edge is the first rate above the best at which a
    seed diverges or keeps under half of the best improvement. The answer holds for runs as long
    as the sweep's: longer ones usually want a lower rate.

    Args:
        runs: A sweep over `axis`, and optionally `seed`.
        metric: An observable, best a held-out loss.
        maximize: Whether higher is better. You must say if the metric looks like an accuracy.
        axis: The name of the rate's axis.

    Example:
        >>> import numpy as np, optax
        >>> from optax_ada import dynamics, sweeps
        >>> system = sweeps.training(lambda w: w[0] ** 2 + 9 * w[1] ** 2, np.ones(2), optax.sgd)
        >>> grid = {"learning_rate": np.geomspace(1e-3, 1, 100)}
        >>> runs = sweeps.sweep(system, grid, steps=50, progress=False)
        >>> print(f"{dynamics.suggest_learning_rate(runs).rate:.2f}")
        0.06
    """
    sign = -1 if maximize else 1
    first, final = _first_and_final(runs, metric, axis, sign)
    rates = final[axis].values.astype(float)
    scores, worst = final.mean("seed").values, final.max("seed").values
    if not np.isfinite(scores).any():
        raise ValueError(f"Every rate diverged, down to {rates[0]:.3g}: sweep lower rates.")
    bounded = 0 <= scores.min() <= scores.max() <= 1
    rises = runs["step"][0] == 0 and first - scores.min() < (scores.max() - first) / 5
    named_cost = "loss" in metric.lower() or "err" in metric.lower()
    if maximize is None and not named_cost and ((bounded and rises) or "acc" in metric.lower()):
        raise ValueError(f"Is a higher {metric!r} better? Pass maximize=True or maximize=False.")
    lows = np.searchsorted(rates, rates / _SMOOTHING)
    highs = np.searchsorted(rates, rates * _SMOOTHING, "right")
    smoothed = np.array([scores[low:high].mean() for low, high in zip(lows, highs, strict=True)])
    smoothed = smoothed if np.isfinite(smoothed).any() else scores
    best = _lowest(smoothed)

    untrained = max(first, scores[np.isfinite(scores)][0])
    failing = (worst > (untrained + smoothed[best]) / 2) & (rates > rates[best])
    edge = float(rates[failing][0]) if failing.any() else None
    clear = rates * _MARGIN <= (edge or np.inf)
    chosen = _lowest(np.where(clear, smoothed, np.inf)) if clear.any() else 0

    seeds, score = final.sizes["seed"], sign * float(scores[chosen])
    reason = f"Its {metric} by step {runs['step'].values[-1]} is {score:.3g}"
    reason += f" over {seeds} seeds" if seeds > 1 else ""
    reason += ", the best" if chosen == best else f"; the best is at {rates[best]:.3g}"
    reason += f", and training fails from {edge:.3g}." if edge else ", and no higher rate fails."
    low_end, high_end = best == 0 or not clear.any(), best == len(rates) - 1
    if low_end or high_end:
        message = (
            f"The best rate is at the {'low' if low_end else 'high'} end of the grid: sweep "
            f"{'lower' if low_end else 'higher'} rates too."
        )
        warnings.warn(message, stacklevel=2)
        reason += f" {message}"
    return Suggestion(
        float(rates[chosen]),
        reason,
        score,
        float(rates[best]),
        edge,
        low_end or high_end,
    )


def _lowest(scores: np.ndarray) -> int:
    """The middle one of the lowest scores."""
    (ties,) = np.nonzero(scores == scores.min())
    return int(ties[len(ties) // 2])


def _first_and_final(
    runs: xr.Dataset, metric: str, axis: str, sign: int
) -> tuple[float, xr.DataArray]:
    """The metric's typical first value, and its final one by rate and seed: inf if diverged."""
    if metric not in runs:
        raise ValueError(f"metric must be one of {list(map(str, runs))}; got {metric!r}.")
    values = sign * runs[metric].astype(float)
    dims = {dim for dim, size in values.sizes.items() if size > 1}
    if axis not in dims or "step" not in values.dims or dims - {axis, "seed", "step"}:
        raise ValueError(
            f"Need {metric!r} over several values of {axis!r}, over step, and perhaps seed; "
            f"got {dict(values.sizes)}. Pick one value of any other axis with runs.sel."
        )
    if runs["step"][-1] < (runs.attrs.get("steps", 0) - 1) / 2 or runs["step"][-1] == 0:
        raise ValueError(
            f"The last record is of step {runs['step'].values[-1]}, too early to judge a run by. "
            "Use a smaller `every`, or steps = a multiple of it plus 1."
        )
    last = max(1, round(values.sizes["step"] * _LAST_SHARE))
    with np.errstate(all="ignore"):
        final = values.isel(step=slice(-last, None)).mean("step", skipna=False)
    final = final.where(np.isfinite(final) & (runs["diverged_at"] < 0), np.inf).squeeze(drop=True)
    starts = values.isel(step=0).values
    first = float(np.median(starts[np.isfinite(starts)])) if np.isfinite(starts).any() else -np.inf
    return first, (final if "seed" in final.dims else final.expand_dims("seed")).sortby(axis)
