"""The progress bar."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from tqdm import tqdm

_REFRESH_SECONDS = 0.1
# Plain text works in terminals and in notebooks, with or without widgets.
_LAYOUT = "{percentage:3.0f}%|{bar}| {n:,.0f}/{total:,.0f} {unit} [{elapsed}<{desc}{postfix}]"


class Progress:
    """Call it with the share of the work that is done.

    The engine first reports the share that a resume folder held. That took no time, so it is left
    out of the estimate of the remaining time. So is the first real progress, which includes
    compiling.
    """

    def __init__(self, bar: tqdm):
        self._bar = bar
        self._done: float | None = None
        self._resumed = self._timed = 0.0
        self._timed_since: float | None = None

    def __call__(self, share: float, resumed: bool = False) -> None:
        share, now = round(float(min(share, 1)), 12), time.monotonic()
        gained = share - (self._done or 0)
        if resumed or self._done is None:
            self._resumed += gained
        elif self._timed_since is not None:
            self._timed += gained
        elif gained:
            self._timed_since = now
        self._done = share
        if share == 1:
            self._bar.desc = tqdm.format_interval(0)
        elif self._timed > 0 and self._timed_since is not None:
            left = (1 - share) * (now - self._timed_since) / self._timed
            self._bar.desc = tqdm.format_interval(left)
        status = [f"resumed at {self._resumed:.0%}"] * bool(self._resumed)
        status += ["compiling"] * (self._timed_since is None and share < 1)
        self._bar.set_postfix_str(", ".join(status), refresh=False)
        self._bar.update(share * self._bar.total - self._bar.n)

    def part(self, start: float, end: float) -> Callable[[float], None]:
        """Reports for one of several runs of the engine, which moves the bar between two shares."""
        reports = 0

        def report(share: float) -> None:
            nonlocal reports
            reports += 1
            self(start + share * (end - start), resumed=reports == 1 and share > 0)

        return report


@contextlib.contextmanager
def progress_bar(
    total: int, unit: str, shown: bool, resume_dir: str | os.PathLike[str] | None = None
) -> Iterator[Progress | None]:
    """Gives the `Progress` of a bar, or None if none is shown."""
    stream = _stream()
    # A log file keeps every redraw.
    interval = _REFRESH_SECONDS if stream.isatty() else 5 * _REFRESH_SECONDS
    style = {"bar_format": _LAYOUT, "mininterval": interval, "miniters": 0, "desc": "?"}
    bar = tqdm(total=total, unit=unit, file=stream, **style) if shown else None
    try:
        yield None if bar is None else Progress(bar)
    except KeyboardInterrupt as interrupt:
        if resume_dir is not None:
            interrupt.add_note(
                f"The work so far is saved in {resume_dir}. Repeat the call to go on."
            )
            if bar is not None:
                bar.set_postfix_str("stopped and saved", refresh=False)
        raise
    finally:
        if bar is not None:
            bar.close()


def _stream() -> TextIO:
    """stderr, except in Jupyter, which gives it the red background of an error."""
    jupyter = sys.modules.get("ipykernel.iostream")
    return sys.stdout if jupyter and isinstance(sys.stderr, jupyter.OutStream) else sys.stderr
