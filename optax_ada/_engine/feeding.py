"""Fetches the batches that the host supplies, ahead of the steps that use them."""

import functools
import zlib
from concurrent import futures

import jax
import numpy as np

from optax_ada._constants import aligned_empty
from optax_ada._engine.iteration import Feed
from optax_ada._engine.leaves import nbytes
from optax_ada._engine.request import Request

# A page is long enough to repay a call of the program, and short enough to start soon.
_PAGE_STEPS, _PAGE_BYTES = 64, 2**22
_CACHE_BYTES, _LEAST_PAGES = 2**25, 4

# One thread, so that a user's loader need not be thread-safe.
_loader = futures.ThreadPoolExecutor(1, "sweep-loader")


def page_length(feed: Feed) -> int:
    """The steps in a page: the batches that a program is given in one call."""
    return min(max(_PAGE_BYTES // max(nbytes(feed.batch), 1), 1), _PAGE_STEPS)


class Pages:
    """The batches of one request. Step `t` is in row `t % length` of page `t // length`.

    Recent pages are kept, so tasks with the same seed share them.
    """

    def __init__(self, feed: Feed, request: Request, takes_checksums: bool):
        self._feed, self._schedule, self.length = feed, request.schedule, page_length(feed)
        self._takes_checksums, self._spare_step = takes_checksums, request.spare_step
        self._checksums: dict[tuple[int | None, int], list[int]] = {}
        count = max(_CACHE_BYTES // max(self.length * nbytes(feed.batch), 1), _LEAST_PAGES)
        self._page = functools.lru_cache(count)(lambda *key: _loader.submit(self._read, *key))

    def holding(self, seed: int | None, t: int) -> list[np.ndarray]:
        """The page with step `t`. The next one is fetched meanwhile."""
        index = t // self.length
        page = self._page(seed, index)
        if self._steps(index + 1):
            self._page(seed, index + 1)
        return page.result()

    def checksum(self, seed: int | None, stop: int) -> int:
        """Of the batches before step `stop`. It reads those that this call has not yet read."""
        start, each = self._schedule.start, []
        for index in range(start // self.length, -(-stop // self.length)):
            if (seed, index) not in self._checksums:
                self._page(seed, index).result()
            each += self._checksums[seed, index]
        return zlib.crc32(np.array(each[: stop - start], "<u4").data)

    def _steps(self, index: int) -> range:
        start, stop = index * self.length, (index + 1) * self.length
        return range(max(start, self._schedule.start), min(stop, self._schedule.steps))

    def _read(self, seed: int | None, index: int) -> list[np.ndarray]:
        steps, specs = self._steps(index), jax.tree.leaves(self._feed.batch)
        page = [aligned_empty((self.length, *spec.shape), spec.dtype) for spec in specs]
        rows = range(steps.start % self.length, steps.start % self.length + len(steps))
        out = [array[rows.start : rows.stop] for array in page]
        for array in page:
            array[: rows.start] = array[rows.stop :] = 0
        if self._spare_step and steps.stop == self._schedule.steps:
            self._feed.read(steps[:-1], seed, [array[:-1] for array in out])
            try:
                self._feed.read(steps[-1:], seed, [array[-1:] for array in out])
            except IndexError:
                self._feed.read(range(1), seed, [array[-1:] for array in out])
        else:
            self._feed.read(steps, seed, out)
        if self._takes_checksums:
            self._checksums[seed, index] = [
                zlib.crc32(b"".join(array[row].tobytes() for array in page)) for row in rows
            ]
        return page
