"""The progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

_REFRESH_SECONDS = 0.1


@contextlib.contextmanager
def progress_bar(total: int, unit: str, shown: bool) -> Iterator[Callable[[float], None] | None]:
    """Gives a function that takes the share of the work that is done."""
    if not shown:
        yield None
        return
    # Plain text works in terminals and in notebooks, with or without widgets.
    layout = (
        "{percentage:3.0f}%|{bar}| {n:,.0f}/{total:,.0f} {unit} [{elapsed}<{remaining}{postfix}]"
    )
    # A log file keeps every redraw.
    interval = _REFRESH_SECONDS if sys.stderr.isatty() else 5 * _REFRESH_SECONDS
    with tqdm(total=total, unit=unit, bar_format=layout, mininterval=interval, miniters=0) as bar:

        def report(share: float) -> None:
            bar.set_postfix_str("" if share else "compiling", refresh=False)
            bar.update(min(share, 1) * total - bar.n)

        yield report
