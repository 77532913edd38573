"""Pictures that run their sweep again for whatever range is in view."""

import functools
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colors, transforms
from matplotlib.axes import Axes
from matplotlib.backend_bases import Event, RendererBase
from matplotlib.image import AxesImage

from optax_ada.plot._bifurcation import INK, shading
from optax_ada.plot._scales import Range, label_for, labelled_axes, set_y_range, value_range
from optax_ada.plot._ticks import set_scale
from optax_ada.plot._view import Sampled, View, pixel_values
from optax_ada.sweeps import System

_SURVIVED = colors.LinearSegmentedColormap.from_list("survived", ["#04123F", "#0072B2", "#C8F0FA"])
# Darker where a run lasted longer before it diverged.
_DIVERGED = colors.LinearSegmentedColormap.from_list("diverged", ["#FFF0E0", "#D55E00", "#3A0A00"])
_NOTE_SIZE = 8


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
    (_Map if up else _Diagram)(ax, view)
    return ax


class _Layer(AxesImage):
    """An image that filled the Axes when it was computed, and then moves with the data."""

    def __init__(self, ax: Axes, cmap: colors.Colormap, norm: colors.Normalize):
        # Pixels are evenly spaced after the log of a log scale, so the image is placed there.
        place = ax.transLimits + ax.transAxes
        super().__init__(
            ax, cmap=cmap, norm=norm, origin="lower", interpolation="nearest", transform=place
        )
        self.corners = (0.0, 1.0, 0.0, 1.0)
        self.set_data(np.ma.masked_all((1, 1)))
        self.set_clip_path(ax.patch)
        self.set_in_layout(False)
        ax.add_image(self)

    def show(self, image: np.ndarray) -> None:
        (left, bottom), (right, top) = self.axes.transLimits.inverted().transform([(0, 0), (1, 1)])
        self.corners = left, right, bottom, top
        self.set_data(image)

    def get_extent(self) -> tuple[float, float, float, float]:
        return self.corners


class _Live(_Layer):
    """A layer that catches up with the view just before it is drawn.

    That costs one sweep for each change, whether it came from the toolbar, a key or code.
    """

    def __init__(self, ax: Axes, view: View, cmap: colors.Colormap, norm: colors.Normalize):
        super().__init__(ax, cmap, norm)
        self.view, self.dragging = view, False
        self.drawn_for: object = None
        self.columns = self.rows = 0
        self.laid_out_for: object = None
        box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.9}
        self.note = ax.text(0.02, 0.02, "", transform=ax.transAxes, size=_NOTE_SIZE, bbox=box)
        self.note.set_in_layout(False)
        ax.figure.canvas.mpl_connect("button_press_event", self._follow_mouse)
        ax.figure.canvas.mpl_connect("button_release_event", self._follow_mouse)

    def paint(self) -> list[str]:
        """Computes the image for the present view. Returns notes for the reader."""
        raise NotImplementedError

    def draw(self, renderer: RendererBase) -> None:
        if not self.dragging:
            self.refresh()
        super().draw(renderer)

    def can_composite(self) -> bool:
        # Vector formats would merge the layers without calling `draw`.
        return False

    def refresh(self) -> None:
        ax = self.axes
        self.count_pixels()
        wanted = ax.get_xlim(), ax.get_ylim(), ax.get_xscale(), ax.get_yscale(), self.laid_out_for
        if wanted != self.drawn_for:
            # A letter is at most about 0.6 of the font's size wide, and a point is 1/72 inch.
            letters = int(ax.bbox.width / ax.figure.dpi * 72 / (0.6 * _NOTE_SIZE))
            self.note.set_text("\n".join(textwrap.fill(note, letters + 1) for note in self.paint()))
            self.drawn_for = wanted

    def count_pixels(self) -> None:
        """Counts anew only when the figure is resized, since a new count needs a new program.

        Longer tick labels also change the Axes' size, by a few pixels.
        """
        figure = self.axes.get_figure(root=True)
        assert figure is not None
        size = tuple(figure.get_size_inches().round(1))
        if size != self.laid_out_for:
            if self.laid_out_for is None and (layout := figure.get_layout_engine()):
                layout.execute(figure)
            pixels = np.divide(self.axes.bbox.size, figure.canvas.device_pixel_ratio)
            self.columns, self.rows = (max(2, int(np.ceil(count))) for count in pixels)
            self.laid_out_for = size

    def _follow_mouse(self, event: Event) -> None:
        # While a button is held, the old image slides along, so that panning stays smooth.
        was_dragging, self.dragging = self.dragging, event.name == "button_press_event"
        if was_dragging and not self.dragging:
            event.canvas.draw_idle()


class _Diagram(_Live):
    def __init__(self, ax: Axes, view: View):
        super().__init__(ax, view, INK, colors.Normalize(0, 1))
        self.count_pixels()
        first = self.sample()
        ax.set_ylabel(label_for(first.name))
        set_y_range(ax, value_range(first.values))
        self.refresh()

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


class _Map(_Live):
    def __init__(self, ax: Axes, view: View):
        super().__init__(ax, view, _SURVIVED, colors.Normalize(0, 1))
        self.diverged = _Layer(ax, _DIVERGED, colors.LogNorm(1, max(2, view.steps)))
        add_bar = functools.partial(ax.figure.colorbar, ax=ax, fraction=0.05, pad=0.02, aspect=30)
        add_bar(self.diverged, label="diverged at step")
        self.bar = None if view.variable == "diverged_at" else add_bar(self)
        if self.bar is not None:
            # The ticks change after the figure is laid out, so keep room for the longest.
            root = ax.get_figure(root=True)
            beside = transforms.offset_copy(self.bar.ax.transAxes, root, x=44, units="points")
            self.bar.ax.yaxis.set_label_coords(1, 0.5, beside)
        self.refresh()

    def paint(self) -> list[str]:
        ax = self.axes
        sampled = self.view.sample(
            pixel_values(ax.xaxis, self.columns), pixel_values(ax.yaxis, self.rows)
        )
        diverged_at = sampled.diverged_at.T
        self.diverged.show(np.ma.masked_where(diverged_at < 0, diverged_at.clip(1)))
        if self.bar is None:
            return sampled.notes
        final = np.ma.masked_invalid(sampled.values[..., -1].T)
        self.show(final)
        self.bar.set_label(f"final {label_for(sampled.name)}")
        if final.count():
            low, high, log = _colour_range(final.compressed())
            # A loss of exactly 0 has no log, and belongs at the bottom of the scale.
            self.show(np.ma.maximum(final.astype(float), low))
            self.set_norm((colors.LogNorm if log else colors.Normalize)(low, high))
        return sampled.notes


def _colour_range(values: np.ndarray) -> Range:
    """The range of most runs. The few on their way to infinity would leave the rest one colour."""
    bulk = values[abs(values) <= 1e3 * np.quantile(abs(values), 0.6)]
    return value_range(bulk.clip(*np.quantile(bulk, [0.005, 0.95]).astype(bulk.dtype)))
