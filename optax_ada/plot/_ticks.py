"""Ticks that stay legible at any zoom."""

from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axis import Axis, XAxis

# A logarithmic axis whose ends differ by less than these factors gets ticks at 1, 2 and 5 times a
# power of ten, or evenly spaced ones.
_FEW_DECADES, _NARROW = 100, 6


def set_scale(axis: Axis, scale: str, **options: float) -> None:
    """Sets the scale. A linear or logarithmic one gets ticks that follow the view."""
    (axis.axes.set_xscale if isinstance(axis, XAxis) else axis.axes.set_yscale)(scale, **options)
    if scale not in ("linear", "log"):
        return
    axis.set_major_locator(_Locator())
    axis.set_major_formatter(_Formatter())
    axis.set_minor_formatter(ticker.NullFormatter())


def distinct_labels(values: Sequence[float] | np.ndarray, digits: int = 3) -> list[str]:
    """The values with at least `digits` digits, and as many more as it takes to tell them apart."""
    for shown in range(digits, 18):
        labels = [f"{value:.{shown}g}" for value in values]
        if len(set(labels)) == len(set(values)):
            break
    return labels


def _log_span(axis: object) -> float:
    """The factor between the ends of a logarithmic axis, and 1 for any other."""
    if not isinstance(axis, Axis) or axis.get_scale() != "log":
        return 1
    low, high = sorted(map(float, axis.get_view_interval()))
    return high / low if low > 0 else np.inf


class _Locator(ticker.Locator):
    def __call__(self) -> Sequence[float]:
        assert isinstance(self.axis, Axis)
        span, room = _log_span(self.axis), self.axis.get_tick_space()
        if span >= _NARROW:
            subs = (1, 2, 5) if span < _FEW_DECADES else (1,)
            locator: ticker.Locator = ticker.LogLocator(subs=subs)
        else:
            # Matplotlib leaves room for labels of four digits. Those of a zoom are twice as long.
            bins = room // 2 if isinstance(self.axis, XAxis) else room
            locator = ticker.MaxNLocator(int(np.clip(bins, 3, 8)), steps=[1, 2, 5, 10])
        locator.set_axis(self.axis)
        return locator()

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        is_log = isinstance(self.axis, Axis) and self.axis.get_scale() == "log"
        if not is_log:
            return super().nonsingular(v0, v1)
        locator = ticker.LogLocator()
        locator.set_axis(self.axis)
        return locator.nonsingular(v0, v1)


class _Formatter(ticker.ScalarFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        span = _log_span(self.axis)
        if span < _NARROW:
            return super().__call__(x, pos)
        power = np.log10(x).round()
        is_decade = span >= _FEW_DECADES and np.isclose(x / 10**power, 1)
        return f"$10^{{{int(power)}}}$" if is_decade else f"{x:g}"

    def get_offset(self) -> str:
        return super().get_offset() if _log_span(self.axis) < _NARROW else ""
