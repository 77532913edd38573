"""Does a series repeat, and after how many samples?"""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import ndimage

from optax_ada.dynamics import _series
from optax_ada.sweeps._shared import whole_number


def period(
    values: ArrayLike,
    dim: str = "step",
    *,
    tolerance: float | None = None,
    window: int | None = None,
) -> xr.DataArray:
    """The least `p` with `|x[t + p] - x[t]| <= tolerance` throughout; 0 if there is none.

    It fails on a transient, which must be cut off first, and on a period of more than half the
    samples. A loss can repeat sooner than the weights do: `diagnose` judges the state.

    Args:
        values: A variable of a sweep, or an array with the samples along its last axis.
        dim: "step", or the last axis of a warm-started sweep.
        tolerance: Absolute. By default, the rounding of the type, relative to the largest value.
        window: Gives a period at each sample, judged on so many neighbours around it.

    Example:
        >>> from optax_ada import dynamics, sweeps
        >>> logistic = sweeps.iterated_map(lambda x, r: r * x * (1 - x), 0.3)
        >>> grid = {"r": [2.8, 3.2, 3.5, 3.9]}
        >>> runs = sweeps.sweep(logistic, grid, steps=600, transient=500, progress=False)
        >>> dynamics.period(runs["x"]).values.tolist()
        [1, 2, 4, 0]
    """
    values = _series.checked(values, dim)
    if _series.stride(values, dim) != 1:
        raise ValueError("A period needs every step, since a stride hides it: sweep with every=1.")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be >= 0; got {tolerance}.")
    span = None if window is None else whole_number("window", window, 2, values.sizes[dim])

    def method(rows: np.ndarray) -> dict[str, np.ndarray]:
        relative, rows = _series.relative_tolerance(rows.dtype), rows.astype(float)
        if tolerance is None:
            allowed = relative * np.max(abs(rows), 1, where=np.isfinite(rows), initial=0)
        else:
            allowed = np.full(len(rows), tolerance)
        if span is None:
            return {"period": shortest_period(rows[None], allowed)[0]}
        return {"period": _local_period(rows, allowed, span)}

    like = values if span else values.isel({dim: 0}, drop=True)
    return xr.DataArray(_series.by_rows(method, values)["period"], like.coords, like.dims, "period")


def mismatch(orbits: np.ndarray, lag: int) -> np.ndarray:
    """How far each orbit is from repeating after `lag`. Axes: coordinate, orbit, time."""
    return abs(orbits[..., lag:] - orbits[..., :-lag]).max(axis=(0, 2))


def shortest_period(orbits: np.ndarray, tolerance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each orbit's period, or 0, and its mismatch at that period."""
    length = orbits.shape[-1]
    # Only a lag at which the last sample repeats is worth a full comparison.
    earlier = orbits[..., length - 1 - length // 2 : -1]
    promising = (abs(earlier - orbits[..., -1:]) <= tolerance[:, None]).all(0)[:, ::-1]
    periods, mismatches = np.zeros(len(tolerance), np.int32), np.full(len(tolerance), np.nan)
    for lag in map(int, np.flatnonzero(promising.any(0)) + 1):
        (rows,) = np.nonzero(promising[:, lag - 1])
        # An orbit that is still converging repeats at its end at every lag, but not at its start.
        rows = rows[(abs(orbits[:, rows, lag] - orbits[:, rows, 0]) <= tolerance[rows]).all(0)]
        if rows.size:
            errors = mismatch(orbits[:, rows], lag)
            repeats = errors <= tolerance[rows]
            periods[rows[repeats]], mismatches[rows[repeats]] = lag, errors[repeats]
            promising[rows[repeats]] = False
    return periods, mismatches


def _local_period(rows: np.ndarray, tolerance: np.ndarray, window: int) -> np.ndarray:
    periods = np.zeros(rows.shape, np.int32)
    for lag in range(window // 2, 0, -1):
        differs = ~(abs(rows[:, lag:] - rows[:, :-lag]) <= tolerance[:, None])
        centred = np.pad(differs, [(0, 0), (lag // 2, lag - lag // 2)], "edge")
        periods[~ndimage.maximum_filter1d(centred, window - lag, axis=1)] = lag
    return periods
