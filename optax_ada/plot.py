"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the Axes."""

import itertools
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib import colors, patches
from matplotlib.axes import Axes

__all__ = ["bifurcation", "loss", "lyapunov", "regime_map", "spectrogram", "spectrum"]

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
_REGIME_COLOURS = {
    "drifting": "#56B4E9",
    "settled": "#009E73",
    "periodic": "#F0E442",
    "quasiperiodic": "#CC79A7",
    "chaotic": "#D55E00",
    "diverged": "#000000",
    "undetermined": "#BBBBBB",
}
_LINE, _MARK = "#0072B2", "#D55E00"
_INK = colors.LinearSegmentedColormap.from_list("ink", ["#9DB8D2", "#04121F"])
_SPECTRUM_DECADES = 10


def bifurcation(
    runs: xr.Dataset | xr.DataArray,
    variable: str | None = None,
    *,
    report: xr.Dataset | None = None,
    ylim: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Every recorded value against the grid's axis, darker where a run's values gather.

    Args:
        runs: A sweep over one axis (seeds are pooled), or one of its variables.
        variable: What to draw. By default the first.
        report: From `dynamics.diagnose`: adds a band of regimes along the top.
        ylim: The values to show. By default all but outliers and diverged runs.
        ax: Where to draw.

    Example:
        >>> import numpy as np
        >>> from optax_ada import plot, study, sweeps
        >>> grid = {"learning_rate": np.linspace(0, 1.25, 200)}
        >>> runs = sweeps.sweep(study.error_map(), grid, steps=300, transient=200, progress=False)
        >>> plot.bifurcation(runs).get_xlabel()
        'learning rate'
    """
    values = _variable(runs, variable)
    axis = _only_axis(values, pooled=("seed", "step", "iterate"))
    if isinstance(runs, xr.Dataset) and "diverged_at" in runs and (runs["diverged_at"] < 0).any():
        values = values.where(runs["diverged_at"] < 0)
    values = _sorted(values, axis).transpose(axis, ...)
    grid, points = values[axis].values, values.values.reshape(values.sizes[axis], -1)
    ax = _axes(ax, axis, grid, values.name)
    low, high, log = _value_range(points, ylim)
    rows = max(int(ax.bbox.height), 50)
    y_edges = (np.geomspace if log else np.linspace)(low, high, rows + 1)
    x_edges, column = _columns(grid, ax.bbox.width)
    with np.errstate(all="ignore"):
        height = np.log(points / low) / np.log(high / low) if log else (points - low) / (high - low)
    inside = (height >= 0) & (height < 1)
    cells = column[inside.nonzero()[0]] * rows + (height[inside] * rows).astype(int).clip(
        0, rows - 1
    )
    counts = np.bincount(cells, minlength=rows * (len(x_edges) - 1)).reshape(-1, rows).T
    # Two cells thick, since a line thinner than a pixel can vanish.
    counts[1:] = np.maximum(counts[1:], counts[:-1])
    # Each column has its own scale, or a fixed point would leave chaos too faint to see.
    shade = np.ma.masked_equal(counts, 0) / np.maximum(counts.max(0), 1)
    norm = colors.PowerNorm(0.5, 0, 1)
    ax.pcolormesh(x_edges, y_edges, shade, cmap=_INK, norm=norm, rasterized=True)
    ax.set(yscale="log" if log else "linear", ylim=(low, high))
    return _with_bands(ax, report)


def loss(
    runs: xr.Dataset, variable: str = "loss", *, suggestion: Any = None, ax: Axes | None = None
) -> Axes:
    """The last recorded value against the grid's axis: the median of the seeds, and their range.

    Args:
        runs: A sweep over one axis, and optionally `seed`.
        variable: What to draw.
        suggestion: A rate to mark, such as `dynamics.suggest_learning_rate` returns.
        ax: Where to draw.

    Example:
        >>> import optax
        >>> from optax_ada import plot, sweeps
        >>> system = sweeps.training(lambda w: w**2, 1.0, optax.sgd)
        >>> grid = {"learning_rate": [0.001, 0.01, 0.1]}
        >>> plot.loss(sweeps.sweep(system, grid, steps=9, progress=False), suggestion=0.1).get_xscale()
        'log'
    """
    values = _variable(runs, variable)
    axis = _only_axis(values, pooled=("seed", "step"))
    final = _sorted(values.isel(step=-1) if "step" in values.dims else values, axis)
    grid, seeds = (
        final[axis].values,
        final.transpose(axis, ...).values.reshape(final.sizes[axis], -1),
    )
    ax = _axes(ax, axis, grid, f"final {variable}")
    seeds = np.sort(np.where(np.isfinite(seeds), seeds, np.inf), axis=1)
    middle = np.median(seeds, 1)
    (line,) = ax.plot(grid, middle, color=_LINE if not ax.lines else None, label=_label(variable))
    ax.fill_between(grid, seeds[:, 0], seeds[:, -1], color=line.get_color(), alpha=0.2, linewidth=0)
    if np.isfinite(middle).any():
        # A run on its way to infinity would flatten all the others.
        ceiling = 10 * abs(middle[np.isfinite(middle)][0])
        shown = seeds[seeds <= max(ceiling, seeds.min())]
        low, high, log = _value_range(np.array([shown.min(), shown.max()]), None)
        ax.set(yscale="log" if log else "linear", ylim=(low, high))
    failed = np.isinf(seeds).any(1)
    if failed.any():
        top = np.full(failed.sum(), 0.98)
        ax.plot(grid[failed], top, "kx", ms=4, transform=ax.get_xaxis_transform(), label="diverged")
    if suggestion is not None:
        rate = float(suggestion)
        ax.axvline(rate, color=_MARK, linestyle="--", label=f"suggested: {rate:.3g}")
    ax.legend(fontsize="small")
    return ax


def lyapunov(report: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The exponent against the grid's axis, within two standard errors, under a band of regimes.

    Example:
        >>> from optax_ada import dynamics, plot, study
        >>> grid = {"learning_rate": [0.2, 0.7, 1.2]}
        >>> report = dynamics.diagnose(study.error_map(), grid, steps=900, transient=99, progress=False)
        >>> plot.lyapunov(report).get_ylabel()
        'Lyapunov exponent per step'
    """
    axis = _only_axis(_variable(report, "lyapunov"))
    report = _sorted(report, axis)
    grid, exponent = report[axis].values, report["lyapunov"].values.ravel()
    ax = _axes(ax, axis, grid, "Lyapunov exponent per step")
    ax.axhline(0, color="black", linewidth=0.6)
    ax.plot(grid, exponent, color=_LINE, linewidth=1)
    if "lyapunov_error" in report:
        margin = 2 * report["lyapunov_error"].values.ravel()
        ax.fill_between(grid, exponent - margin, exponent + margin, color=_LINE, alpha=0.25, lw=0)
    if (exponent > 0).any():
        # At a superstable point the exponent falls without bound.
        ax.set_ylim(
            bottom=max(ax.get_ylim()[0], -2 * np.nanmax(abs(np.nanquantile(exponent, [0.05, 1]))))
        )
    return _with_bands(ax, report if "regime" in report else None)


def spectrum(found: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Power against frequency for one or a few runs of `dynamics.spectrum`, with lines marked.

    Example:
        >>> from optax_ada import dynamics, plot
        >>> plot.spectrum(dynamics.spectrum([0.0, 1.0, 0.0, -1.0] * 16)).get_yscale()
        'log'
    """
    power = _variable(found, "power")
    dims = [dim for dim in power.dims if dim != "frequency"]
    count = power.size // power.sizes["frequency"]
    if count > 6:
        raise ValueError(f"{count} spectra are too many: pick some with .sel, or use spectrogram.")
    ax = _axes(ax, _frequency_label(found), None, "power")
    palette = itertools.cycle([_LINE, _MARK, "#009E73", "#CC79A7", "#E69F00", "#000000"])
    floor = _power_floor(power.values)
    for index, colour in zip(
        np.ndindex(*(power.sizes[dim] for dim in dims)), palette, strict=False
    ):
        one = found.isel(dict(zip(dims, index, strict=True)))
        label = ", ".join(f"{_label(dim)} {one[dim].item():.4g}" for dim in dims)
        ax.plot(
            one["frequency"], np.maximum(one["power"], floor), color=colour, lw=0.9, label=label
        )
        ax.plot(one["harmonic_frequency"], one["harmonic_power"], "o", color=colour, ms=3)
    ax.set(yscale="log", ylim=(floor, None))
    if dims:
        ax.legend(fontsize="small")
    return ax


def spectrogram(found: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The power of `dynamics.spectrum` as colour, over the grid's axis and frequency.

    Example:
        >>> from optax_ada import dynamics, plot, study, sweeps
        >>> grid = {"learning_rate": [0.2, 0.7, 1.2]}
        >>> runs = sweeps.sweep(study.error_map(), grid, steps=300, transient=100, progress=False)
        >>> plot.spectrogram(dynamics.spectrum(runs["x"])).get_ylabel()
        'frequency (cycles per step)'
    """
    power = _variable(found, "power")
    axis = _only_axis(power, pooled=("frequency",))
    power = _sorted(power, axis).transpose("frequency", axis, ...)
    grid, image = power[axis].values, power.values.reshape(power.shape[:2])
    ax = _axes(ax, axis, grid, _frequency_label(found))
    x_edges, column = _columns(grid, ax.bbox.width * 0.7)
    y_edges, row = _columns(power["frequency"].values, ax.bbox.height / 2)
    # The maximum keeps a line that is thinner than a pixel.
    for along, cell in enumerate((row, column)):
        image = np.fmax.reduceat(image, np.searchsorted(cell, np.arange(cell[-1] + 1)), along)
    floor = _power_floor(image)
    norm = colors.LogNorm(floor, floor * 10**_SPECTRUM_DECADES)
    mesh = ax.pcolormesh(x_edges, y_edges, np.maximum(image, floor), norm=norm, rasterized=True)
    mesh.set_cmap("cividis")
    ax.figure.colorbar(mesh, ax=ax, label="power")
    return ax


def regime_map(report: xr.Dataset, variable: str = "regime", *, ax: Axes | None = None) -> Axes:
    """The regimes of a report over two axes, the first across. Or a number, such as `fit`.

    Example:
        >>> from optax_ada import dynamics, plot, sweeps
        >>> system = sweeps.iterated_map(lambda x, a, b: a * x * (1 - x) + b, 0.3)
        >>> grid = {"a": [2.5, 3.2, 3.9], "b": [0.0, 0.01]}
        >>> report = dynamics.diagnose(system, grid, steps=900, transient=300, progress=False)
        >>> plot.regime_map(report).get_ylabel()
        'b'
    """
    values = _variable(report, variable)
    values = values.squeeze() if values.ndim > 2 else values
    if values.ndim != 2:
        raise ValueError(f"A map needs two axes; got {values.dims}. Pick others' values with .sel.")
    across, up = map(str, values.dims)
    values = _sorted(_sorted(values, across), up)
    x, y = values[across].values, values[up].values
    ax = _axes(ax, across, x, up)
    # Decays are swept geometrically in 1 - b, which a logit scale spaces evenly.
    decay = bool(((y > 0) & (y < 1)).all()) and _is_geometric(1 - y[::-1]) and not _is_geometric(y)
    ax.set_yscale("logit" if decay else "log" if _is_geometric(y) else "linear")
    edges = _edges(x), 1 - _edges(1 - y[::-1])[::-1] if decay else _edges(y)
    if variable == "regime":
        _draw_regimes(ax, *edges, values.values.T)
    else:
        image = np.ma.masked_invalid(values.values.T.astype(float))
        norm = "log" if image.count() and _value_range(image.compressed(), None)[2] else "linear"
        mesh = ax.pcolormesh(*edges, image, cmap="cividis", norm=norm, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label=_label(variable))
    if decay:
        ticks = y[:: -(-len(y) // 6)]
        ax.set_yticks(ticks, [f"{1 - float(f'{1 - tick:.1g}'):g}" for tick in ticks])
        ax.set_yticks([], minor=True)
    return ax


def _variable(result: xr.Dataset | xr.DataArray, name: str | None) -> xr.DataArray:
    if isinstance(result, xr.DataArray):
        return result
    if name is not None and name not in result:
        raise ValueError(f"The result has no {name!r}, only {list(map(str, result))}.")
    return result[name or next(iter(result))]


def _only_axis(values: xr.DataArray, pooled: tuple[str, ...] = ()) -> str:
    dims = [str(dim) for dim in values.dims if dim not in pooled]
    dims = [dim for dim in dims if values.sizes[dim] > 1] or dims[:1]
    if len(dims) != 1:
        raise ValueError(f"This picture needs one axis; got {dims}. Pick others' values with .sel.")
    return dims[0]


def _sorted(result: Any, axis: str) -> Any:
    return result if (np.diff(result[axis]) >= 0).all() else result.sortby(axis)


def _label(name: Any) -> str:
    return str(name or "value").replace("_", " ")


def _frequency_label(found: xr.Dataset) -> str:
    return f"frequency (cycles per {'step' if found.attrs['along'] == 'step' else 'sample'})"


def _power_floor(power: np.ndarray) -> float:
    return float(np.max(power, where=np.isfinite(power), initial=0) or 1) / 10**_SPECTRUM_DECADES


def _axes(ax: Axes | None, across: str, grid: np.ndarray | None, up: Any) -> Axes:
    ax = plt.subplots(figsize=(8, 4.5), layout="constrained")[1] if ax is None else ax
    ax.set(xlabel=_label(across), ylabel=_label(up))
    if grid is not None and _is_geometric(grid):
        ax.set_xscale("log")
    return ax


def _is_geometric(grid: np.ndarray) -> bool:
    """Whether rising values are spaced more evenly in their logarithms."""
    if len(grid) < 3 or grid[0] <= 0 or grid[0] == grid[-1]:
        return False
    even = np.linspace(0, 1, len(grid))
    linear, log = (abs((x - x[0]) / (x[-1] - x[0]) - even).sum() for x in (grid, np.log(grid)))
    return bool(log < linear)


def _edges(grid: np.ndarray) -> np.ndarray:
    """The borders of cells around rising values."""
    log = _is_geometric(grid)
    x = np.log(grid) if log else grid.astype(float)
    padded = np.pad(x, 1, "reflect", reflect_type="odd")
    edges = (padded[1:] + padded[:-1]) / 2
    if len(x) == 1:
        edges += np.array([-0.5, 0.5]) * (abs(x[0]) or 1)
    return np.exp(edges) if log else edges


def _columns(grid: np.ndarray, most: float) -> tuple[np.ndarray, np.ndarray]:
    """Groups values into equally full columns. Returns their borders, and each value's column."""
    width = int(np.ceil(len(grid) / most))
    edges = _edges(grid)
    return np.append(edges[:-1:width], edges[-1]), np.arange(len(grid)) // width


def _value_range(points: np.ndarray, limits: tuple[float, float] | None) -> tuple[Any, Any, bool]:
    """Limits that leave out far outliers, and whether the scale is logarithmic."""
    finite = points[np.isfinite(points)].astype(float)
    if not finite.size:
        raise ValueError("There is nothing to draw: no value is finite, so every run diverged.")
    if limits is not None:
        return *limits, limits[0] > 0 and limits[1] > 100 * limits[0]
    sample = finite[:: -(-finite.size // 100_003)]
    positive = sample[sample > 0]
    log = finite.min() >= 0 and positive.size > 0 and _spans_decades(positive)
    everything, sample = (np.log(finite[finite > 0]), np.log(positive)) if log else (finite, sample)
    low, high = np.quantile(sample, [0.005, 0.995])
    low, high = (
        max(everything.min(), 1.5 * low - high / 2),
        min(everything.max(), 1.5 * high - low / 2),
    )
    margin = 0.06 * (high - low) or 0.06 * abs(high) or 1
    low, high = low - margin, high + margin
    return (np.exp(low), np.exp(high), True) if log else (low, high, False)


def _spans_decades(positive: np.ndarray) -> bool:
    low, high = (
        np.quantile(positive, [0.05, 0.95]) if positive.size > 2 else np.sort(positive)[[0, -1]]
    )
    return bool(high > 20 * low)


def _with_bands(ax: Axes, report: xr.Dataset | None) -> Axes:
    if report is not None:
        regime = _variable(report, "regime")
        axis = _only_axis(regime)
        regime, limits = _sorted(regime, axis), {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
        edges = _edges(regime[axis].values), np.array([0.965, 1])
        _draw_regimes(ax, *edges, regime.values.reshape(1, -1), transform=ax.get_xaxis_transform())
        ax.set(**limits)
    return ax


def _draw_regimes(
    ax: Axes, x: np.ndarray, y: np.ndarray, regimes: np.ndarray, **style: Any
) -> None:
    masks = {name: regimes == name for name in _REGIME_COLOURS}
    codes = np.argmax(list(masks.values()), 0)
    palette = colors.ListedColormap(list(_REGIME_COLOURS.values()))
    ax.pcolormesh(
        x, y, codes, cmap=palette, vmin=-0.5, vmax=palette.N - 0.5, rasterized=True, **style
    )
    keys = [
        patches.Patch(color=colour, label=name)
        for name, colour in _REGIME_COLOURS.items()
        if masks[name].any()
    ]
    ax.legend(
        handles=keys, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False
    )
