"""An image that is computed again for whatever is in view, and its ties to mouse and toolbar."""

import textwrap
from typing import NoReturn

import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.backend_bases import MouseEvent, RendererBase
from matplotlib.image import AxesImage

_NOTE_SIZE = 8


class Layer(AxesImage):
    """An image that filled the Axes when it was computed, and then moves with the data."""

    def __init__(self, ax: Axes, cmap: colors.Colormap, norm: colors.Normalize):
        # Pixels are evenly spaced after the log of a log scale, so the image is placed there.
        place = ax.transLimits + ax.transAxes
        super().__init__(
            ax, cmap=cmap, norm=norm, origin="lower", interpolation="nearest", transform=place
        )
        self.corners = (0.0, 1.0, 0.0, 1.0)
        self.set_data(np.ma.masked_all((1, 1)))
        self.set(clip_path=ax.patch, in_layout=False, mouseover=False)
        ax.add_image(self)

    def show(self, image: np.ndarray) -> None:
        (left, bottom), (right, top) = self.axes.transLimits.inverted().transform([(0, 0), (1, 1)])
        self.corners = left, right, bottom, top
        self.set_data(image)

    def get_extent(self) -> tuple[float, float, float, float]:
        return self.corners


class LiveLayer(Layer):
    """A layer that catches up with the view just before it is drawn.

    That costs one sweep for each change, whether it came from the toolbar, a key or code.
    """

    def __init__(self, ax: Axes, cmap: colors.Colormap):
        super().__init__(ax, cmap, colors.Normalize(0, 1))
        self.columns = self.rows = 0
        self._laid_out_for: object = None
        self._painted_for: object = None
        # A view that keeps the old image: one in the middle of a drag, or one that was interrupted.
        self._skipped: object = None
        self._press: MouseEvent | None = None
        self._dragged = self._has_home = False
        self._home = _limits(ax)
        box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.9}
        self._note = ax.text(0.02, 0.02, "", transform=ax.transAxes, size=_NOTE_SIZE, bbox=box)
        self._note.set_in_layout(False)

    def open(self) -> None:
        """Paints the present view, which becomes the toolbar's Home."""
        self._refresh()
        self._home, canvas = _limits(self.axes), self.axes.figure.canvas
        self._set_home()
        canvas.mpl_connect("draw_event", self._after_draw)
        for name in ("button_press", "motion_notify", "button_release", "figure_leave"):
            canvas.mpl_connect(f"{name}_event", self._follow_mouse)  # type: ignore[arg-type]
        if hasattr(canvas, "toolbar_position"):
            # By default ipympl lays its toolbar over the y axis.
            canvas.toolbar_position = "top"

    def paint(self) -> list[str]:
        """Computes the image for the present view. Returns notes for the reader."""
        raise NotImplementedError

    def draw(self, renderer: RendererBase) -> None:
        canvas = self.axes.figure.canvas
        if self._dragged:
            self._skipped, self._dragged = self._view(), False
        if canvas.toolbar is None or canvas.is_saving():
            self._refresh()
        elif self._view() not in (self._skipped, self._painted_for):
            canvas.toolbar.set_message("Computing...")
            try:
                self._refresh()
            except KeyboardInterrupt:
                # Raising here would leave the whole figure white.
                self._skipped, self._painted_for = self._view(), None
                self._tell(["Interrupted, so this is the old picture. Click to compute the new."])
            finally:
                canvas.toolbar.set_message("")
        super().draw(renderer)

    def can_composite(self) -> bool:
        # Vector formats would merge the layers without calling `draw`.
        return False

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A figure from plot.explore cannot be pickled or copied, since it holds the system's "
            "functions and compiled code. Save the picture with savefig."
        )

    def count_pixels(self) -> None:
        """Counts anew only when the figure is resized, since a new count needs a new program.

        Longer tick labels also change the Axes' size, by a few pixels.
        """
        figure = self.axes.get_figure(root=True)
        assert figure is not None
        size = tuple(figure.get_size_inches().round(1))
        if size != self._laid_out_for:
            if self._laid_out_for is None and (layout := figure.get_layout_engine()):
                layout.execute(figure)
            pixels = np.divide(self.axes.bbox.size, figure.canvas.device_pixel_ratio)
            self.columns, self.rows = (max(2, int(np.ceil(count))) for count in pixels)
            self._laid_out_for = size

    def _view(self) -> object:
        self.count_pixels()
        ax = self.axes
        return _limits(ax), ax.get_xscale(), ax.get_yscale(), self._laid_out_for

    def _refresh(self) -> None:
        if (view := self._view()) != self._painted_for:
            self._tell(self.paint())
            self._painted_for, self._skipped = view, None

    def _tell(self, notes: list[str]) -> None:
        # A letter is at most about 0.6 of the font's size wide, and a point is 1/72 inch.
        letters = int(self.axes.bbox.width / self.axes.figure.dpi * 72 / (0.6 * _NOTE_SIZE))
        self._note.set_text("\n".join(textwrap.fill(note, letters + 1) for note in notes))

    def _follow_mouse(self, event: MouseEvent) -> None:
        if event.name == "button_press_event":
            self._press = event
        elif self._press is None:
            return
        elif event.name == "motion_notify_event":
            self._dragged = True
        elif event.name == "figure_leave_event":
            # A browser does not report a release outside the figure, so the drag ends here.
            name, button = "button_release_event", self._press.button
            release = MouseEvent(name, event.canvas, event.x, event.y, button)
            event.canvas.callbacks.process(name, release)
        else:
            self._press, self._skipped, self._dragged = None, None, False
            event.canvas.draw_idle()

    def _after_draw(self, event: object) -> None:
        # By the first draw, the caller has filled the figure's other Axes, which Home resets too.
        if not self._has_home and event.canvas.toolbar:  # type: ignore[attr-defined]
            self._has_home = True
            self._set_home()

    def _set_home(self) -> None:
        """Starts the toolbar's history, which by itself would start at the first gesture."""
        figure = self.axes.figure.canvas.figure
        if toolbar := figure.canvas.toolbar:
            layers = figure.findobj(LiveLayer)
            moved = [(it, now) for it in layers if (now := _limits(it.axes)) != it._home]
            toolbar.update()
            for layer, _ in moved:
                layer.axes.set(**layer._home)
            toolbar.push_current()
            for layer, now in moved:
                layer.axes.set(**now)


def _limits(ax: Axes) -> dict[str, tuple[float, float]]:
    return {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
