"""Pictures that run their sweep again for whatever range is in view."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colors, transforms
from matplotlib.axes import Axes
from matplotlib.backend_bases import MouseEvent
from matplotlib.colorbar import Colorbar

from optax_ada.plot._bifurcation import INK, shading
from optax_ada.plot._live import Layer, LiveLayer
from optax_ada.plot._scales import Range, label_for, labelled_axes, set_y_range, value_range
from optax_ada.plot._ticks import set_scale
from optax_ada.plot._view import Sampled, View, pixel_values
from optax_ada.sweeps import System

_SURVIVED = colors.LinearSegmentedColormap.from_list("survived", ["#04123F", "#0072B2", "#C8F0FA"])
# Darker where a run lasted longer before it diverged.
_DIVERGED = colors.LinearSegmentedColormap.from_list("diverged", ["#FFF0E0", "#D55E00", "#3A0A00"])


def explore(
    system: System,
    ranges: Mapping[str, Sequence[float] | float | str | None],
    variable: str | None = None,
    *,
    steps: int,
    transient: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """A picture of a sweep that runs again, with one run a pixel, after each zoom or pan.

    One range gives a bifurcation diagram. Two give a map of the last value of `variable`, with
    diverged runs in orange by the step at which they diverged. It is live in a desktop window, and
    in Jupyter under `%matplotlib widget`. In a script, set the limits and then save the figure.

    Every sweep has the precision that held at this call, so for a deep zoom call it under
    `jax.enable_x64()`. A note on the picture says when the numbers run out.

    Args:
        system: Any system. For a costly one, pass a small `ax`, which has fewer pixels.
        ranges: One or two names with `(low, high)`, the first across. A positive range over a
            factor of 100 or more gets a log scale. Other names may have one fixed value.
        variable: What to draw. By default the first observable, or for a map the `loss`. Of an
            array, the first element is drawn.
        steps: Steps in each run, the transient included.
        transient: Steps at the start of each run that a diagram leaves out.
        ax: Where to draw.

    Example:
        >>> from optax_ada import plot, sweeps
        >>> logistic = sweeps.iterated_map(lambda x, r: r * x * (1 - x), 0.3)
        >>> ax = plot.explore(logistic, {"r": (2.8, 4)}, steps=600, transient=400)
        >>> _ = ax.set(xlim=(3.84, 3.857), ylim=(0.44, 0.56))
        >>> ax.figure.savefig("window.png")
    """
    view = View(system, ranges, variable, steps, transient)
    across, *up = view.ranges
    ax = labelled_axes(ax, across, None, up[0] if up else None)
    for axis, (low, high) in zip((ax.xaxis, ax.yaxis), view.ranges.values(), strict=False):
        set_scale(axis, "log" if low > 0 and high >= 100 * low else "linear")
    ax.set(**dict(zip(("xlim", "ylim"), view.ranges.values(), strict=False)))
    (_Map if up else _Diagram)(ax, view).open()
    return ax


class _Diagram(LiveLayer):
    def __init__(self, ax: Axes, view: View):
        super().__init__(ax, INK)
        self.view = view
        self.count_pixels()
        first = self.sample()
        ax.set_ylabel(label_for(first.name))
        set_y_range(ax, value_range(first.values))

    def sample(self) -> Sampled:
        return self.view.sample(pixel_values(self.axes.xaxis, self.columns))

    def paint(self) -> list[str]:
        sampled, axis = self.sample(), self.axes.yaxis
        scale = axis.get_transform().transform
        bottom, top = scale(axis.get_view_interval())
        with np.errstate(all="ignore"):
            scaled = scale(sampled.values.astype(float).ravel()).reshape(sampled.values.shape)
            height = (scaled - bottom) / (top - bottom)
        self.show(shading(height, np.arange(self.columns), self.rows))
        return sampled.notes + sampled.resolution_notes(pixel_values(axis, self.rows))


class _Map(LiveLayer):
    def __init__(self, ax: Axes, view: View):
        super().__init__(ax, _SURVIVED)
        self.view = view
        self.set_mouseover(True)
        self.diverged = Layer(ax, _DIVERGED, colors.LogNorm(1, max(2, view.steps), clip=True))
        _colour_bar(self.diverged).set_label("diverged at step")
        self.bar = None if view.variable == "diverged_at" else _colour_bar(self)
        if self.bar is not None:
            # The ticks change after the figure is laid out, so keep room for the longest.
            root = ax.get_figure(root=True)
            beside = transforms.offset_copy(self.bar.ax.transAxes, root, x=44, units="points")
            self.bar.ax.yaxis.set_label_coords(1, 0.5, beside)

    def paint(self) -> list[str]:
        ax = self.axes
        sampled = self.view.sample(
            pixel_values(ax.xaxis, self.columns), pixel_values(ax.yaxis, self.rows)
        )
        diverged_at = sampled.diverged_at.T
        self.diverged.show(np.ma.masked_where(diverged_at < 0, diverged_at))
        final = np.ma.masked_invalid(sampled.values[..., -1].T)
        self.show(np.ma.masked_where(self.bar is None, final))
        if self.bar is None:
            return sampled.notes
        self.bar.set_label(f"final {label_for(sampled.name)}")
        if final.count():
            low, high, log = _colour_range(final.compressed())
            # Clipping puts a loss of exactly 0, which has no log, at the bottom of the scale.
            self.set_norm((colors.LogNorm if log else colors.Normalize)(low, high, clip=True))
        return sampled.notes

    def get_cursor_data(self, event: MouseEvent) -> str:  # type: ignore[override]
        step, value = self.diverged.get_cursor_data(event), super().get_cursor_data(event)
        if isinstance(step, np.number):
            return f"diverged at step {step}"
        if self.bar is not None and isinstance(value, np.number):
            return f"{self.bar.ax.get_ylabel()} = {value:.6g}"
        return ""

    def format_cursor_data(self, data: str) -> str:
        return data


def _colour_bar(layer: Layer) -> Colorbar:
    bar = layer.axes.figure.colorbar(layer, ax=layer.axes, fraction=0.05, pad=0.02, aspect=30)
    # The colours follow the view. Home and Back would restore limits meant for another scale.
    bar.ax.set_navigate(False)
    bar.ax._set_view = lambda view: None  # type: ignore[attr-defined]
    return bar


def _colour_range(values: np.ndarray) -> Range:
    """The range of most runs. The few on their way to infinity would leave the rest one colour."""
    bulk = values[abs(values) <= 1e3 * np.quantile(abs(values), 0.6)]
    return value_range(bulk.clip(*np.quantile(bulk, [0.005, 0.95]).astype(bulk.dtype)))
