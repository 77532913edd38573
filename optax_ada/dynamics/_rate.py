"""Which learning rate should I use?"""

import dataclasses
import warnings

import numpy as np
import xarray as xr

from optax_ada.sweeps._shared import default_metric, higher_is_better, refuse_an_accuracy

# Rates within this factor of each other are averaged, so that one lucky run does not decide.
_SMOOTHING = 1.5
_MARGIN = 2.0
# The share of the records that give a run's final value.
_LAST_SHARE = 0.1
# A relative gain under this may come from rounding alone.
_LEAST_GAIN = 1e-5
# A rate has not failed if it ends within this share of the best rate's value.
_HARMLESS_SHARE = 0.05


@dataclasses.dataclass(frozen=True, repr=False)
class Suggestion:
    """A suggested learning rate. `float()` gives the rate, and printing it the reason too.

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

    def __repr__(self) -> str:
        return f"Suggested learning rate: {self.rate:.3g}. {self.reason}"


def suggest_learning_rate(
    runs: xr.Dataset,
    metric: str | None = None,
    *,
    maximize: bool | None = None,
    axis: str = "learning_rate",
) -> Suggestion:
    """The rate with the best final `metric`, at least a factor of 2 below the unstable edge.

    The metric is averaged over the last tenth of the records, over a `seed` axis if there is one,
    and over rates within a factor of 1.5. The edge is the first rate above the best at which a
    seed diverges, or keeps under half of the best improvement in both the metric and the training
    loss. The answer holds for runs as long as the sweep's: longer ones usually want a lower rate.

    Args:
        runs: A sweep over `axis`, and optionally `seed`.
        metric: A scalar observable, by default `held_out`. The training loss is the default only
            if it is the only scalar, and the rate does not reach it.
        maximize: Whether a higher metric is better. Needed except for `loss`, `held_out` and
            names that end in `_loss`, which are minimized.
        axis: The name of the rate's axis, or of its column in a table.

    Raises:
        ValueError: If every run diverged, or no rate improved the metric. It names the cause.

    Example:
        >>> import numpy as np, optax
        >>> from optax_ada import dynamics, sweeps
        >>> system = sweeps.training(lambda w: w[0] ** 2 + 9 * w[1] ** 2, np.ones(2), optax.sgd)
        >>> grid = {"learning_rate": np.geomspace(1e-3, 1, 100)}
        >>> runs = sweeps.sweep(system, grid, steps=50, progress=False)
        >>> print(f"{dynamics.suggest_learning_rate(runs).rate:.2f}")
        0.06
    """
    if metric is None:
        scalars = [
            str(name)
            for name, values in runs.items()
            if name != "diverged_at" and f"{name}_dim_0" not in values.dims
        ]
        in_loss = {axis} & set(runs.attrs.get("names_in_loss", "").split())
        metric = default_metric(scalars, lambda: in_loss)
    runs = _by_rate_and_seed(runs, metric, axis)
    sign = -1 if higher_is_better(metric, maximize) else 1
    losses = runs["loss"].values.astype(float) if "loss" in runs else None
    if metric == "held_out" and maximize is None:
        refuse_an_accuracy(runs[metric].values, losses)
    # From here on, lower is better.
    rates, costs = runs[axis].values.astype(float), sign * runs[metric].values.astype(float)
    last, diverged = (
        max(1, round(runs.sizes["step"] * _LAST_SHARE)),
        runs["diverged_at"].values >= 0,
    )
    final = _final(costs, last, diverged)
    if not (final < np.inf).all(1).any():
        raise ValueError(_why_all_failed(runs, metric, axis))

    scores = _mean(final)
    lows = np.searchsorted(rates, rates / _SMOOTHING)
    highs = np.searchsorted(rates, rates * _SMOOTHING, "right")
    smoothed = np.array([_mean(scores[low:high]) for low, high in zip(lows, highs, strict=True)])
    # A perfect score of infinity wins, and says nothing of its neighbours.
    smoothed = smoothed if np.isfinite(smoothed).any() and scores.min() > -np.inf else scores
    best = _lowest(smoothed)

    # The lowest rate that survives shows best where training starts from.
    gentlest = costs[(scores < np.inf).argmax()].mean(0)
    if not _improved(gentlest, scores.min(), last, runs[metric].dtype):
        raise ValueError(_why_none_helped(runs, metric, sign * gentlest[0], scores))

    failing = _loses_the_gain(costs, final, best)
    if losses is not None:
        # A rate whose training loss is good has overfitted, which is no failure to train.
        failing &= _loses_the_gain(losses, _final(losses, last, diverged), best)
    edge = float(rates[failing][0]) if failing.any() else None
    clear = rates * _MARGIN <= (edge or np.inf)
    chosen = _lowest(np.where(clear, smoothed, np.inf)) if clear.any() else 0

    seeds, score = runs.sizes["seed"], sign * float(scores[chosen])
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


def _mean(costs: np.ndarray) -> np.ndarray:
    """Along the last axis. Where it is not a number, it is the worst cost."""
    with np.errstate(all="ignore"):
        mean = costs.mean(-1)
    return np.where(np.isnan(mean), np.inf, mean)


def _final(costs: np.ndarray, last: int, diverged: np.ndarray) -> np.ndarray:
    return np.where(diverged, np.inf, _mean(costs[..., -last:]))


def _loses_the_gain(costs: np.ndarray, final: np.ndarray, best: int) -> np.ndarray:
    """Which rates above the `best` have a seed that keeps under half of the best's gain."""
    scores = _mean(final)
    gentlest = (scores < np.inf).argmax()
    untrained = max(_mean(costs[gentlest, :, 0]), scores[gentlest])
    # A perfect score of infinity counts as the best finite one.
    trained = max(scores[best], costs[np.isfinite(costs)].min(initial=scores.max()))
    limit = max((untrained + trained) / 2, trained + _HARMLESS_SHARE * abs(trained))
    worst = final.max(1)
    return ((worst > limit) | (worst == np.inf)) & (np.arange(len(final)) > best)


def _lowest(scores: np.ndarray) -> int:
    """The middle one of the lowest scores."""
    (ties,) = np.nonzero(scores == scores.min())
    return int(ties[len(ties) // 2])


def _by_rate_and_seed(runs: xr.Dataset, metric: str, axis: str) -> xr.Dataset:
    """The metric, the loss and `diverged_at`, over rising rates, seeds and steps in that order."""
    if metric not in runs:
        raise ValueError(f"metric must be one of {list(map(str, runs))}; got {metric!r}.")
    if axis not in runs.coords or runs[axis].dtype.kind not in "fiu":
        raise ValueError(
            f"axis must name the rates, which are numbers; got {axis!r}. The coordinates are "
            f"{list(map(str, runs.coords))}."
        )
    if runs[axis].ndim == 1 and (table := runs[axis].dims[0]) != axis:
        varied = [
            name
            for name, column in runs.coords.items()
            if column.dims == (table,) and name not in (axis, table)
            if len(set(column.values.tolist())) > 1
        ]
        if varied:
            raise ValueError(
                f"The rows of {table!r} differ in {varied} as well as in {axis!r}, so no rate can "
                "be judged alone. Keep the rows of one setting with runs.isel, or use sweeps.tune."
            )
        runs = runs.swap_dims({table: axis})
    values = runs[metric]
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
    has_loss = "loss" in runs and set(runs["loss"].dims) == set(values.dims)
    runs = runs[list({metric, "diverged_at", "loss" if has_loss else metric})]
    runs = runs.squeeze([dim for dim in runs.dims if dim not in (axis, "seed", "step")], drop=True)
    if "seed" not in runs.dims:
        runs = runs.drop_vars("seed", errors="ignore").expand_dims("seed")
    return runs.transpose(axis, "seed", "step").sortby(axis)


def _improved(curve: np.ndarray, best: float, last: int, dtype: np.dtype) -> bool:
    """Whether `best`, a mean of `last` records, beats the start of `curve` by more than noise."""
    start = curve[0]
    if dtype.kind == "f" and 0 < start < 1e3 * float(np.finfo(dtype).eps) ** 2:
        # The squared error of an exact fit is rounding, which any update may lower or erase.
        return 0 < best < start / 100
    # Minibatches scatter the records. The mean size of a second difference is about twice that.
    with np.errstate(all="ignore"):
        scatter = np.nan_to_num(abs(np.diff(curve, 2)).mean() / 2) if len(curve) >= 8 else 0
    least = _LEAST_GAIN * abs(start)
    from_first = start - best > max(least, 4 * scatter)
    from_early_mean = curve[:last].mean() - best > max(least, 4 * scatter * np.sqrt(2 / last))
    return bool(from_first or from_early_mean or np.isinf(start))


def _why_none_helped(runs: xr.Dataset, metric: str, start: float, scores: np.ndarray) -> str:
    step = runs["step"].values[0]
    message = f"No rate helped: none ends with a clearly better {metric} than {start:.3g}, "
    if step > 0:
        return (
            f"{message}the lowest rate's at step {step}. If training was over by then, record it "
            "from step 0, with no transient. Otherwise sweep lower rates."
        )
    if np.allclose(scores, scores[0], rtol=_LEAST_GAIN, atol=0):
        return (
            f"{message}its first value, and all end alike. Either the gradient is zero, as with "
            "all-zero ReLU weights or a fitted model, or every rate is far too low."
        )
    return f"{message}its first value. Either the model is fitted already, or sweep lower rates."


def _why_all_failed(runs: xr.Dataset, metric: str, axis: str) -> str:
    rates, failed_at = runs[axis].values, runs["diverged_at"].values
    broken = [
        name
        for name in ("loss", metric)
        if name in runs and runs["step"][0] == 0
        if not np.isfinite(runs[name].values[..., 0]).all(1).any()
    ]
    if broken or (failed_at == 0).any(1).all():
        return (
            f"The {(broken or ['loss'])[0]} was not finite before any update, so no rate can help. "
            "Look for a NaN or an infinity in the data and in the initial weights."
        )
    if (failed_at < 0).all():
        return f"The {metric} is not finite at the end of any run, though no run diverged."
    if (failed_at == failed_at[0]).all() and rates[-1] >= 10 * rates[0]:
        return (
            f"Every rate diverged at the same step, {failed_at[failed_at >= 0].min()}, so the rate "
            "is unlikely to be the cause. Look for a NaN in that step's batch or gradient."
        )
    return f"Every rate diverged, down to {rates[0]:.3g}: sweep lower rates."
