"""One task's files.

`task-N.log` grows by what each save adds to the results. `task-N.npz` says how much of the log
counts, and holds the lanes. The last save goes into the npz itself, so a short task has no log.
"""

import io
import itertools
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from optax_ada._engine.leaves import packed
from optax_ada._engine.store import files
from optax_ada._engine.store.manifest import AnotherSweepError
from optax_ada._engine.task import Region, Task


class Journal:
    """Saves and loads one task. `stamp` ties the files to their sweep."""

    def __init__(self, folder: Path, stamp: str, task: Task):
        self._task, self._stamp = task, f"{stamp}-{task.number}"
        self._head = folder / f"task-{task.number}.npz"
        self._log = self._head.with_suffix(".log")
        self._forget()

    def _forget(self) -> None:
        self._clocks, self._log_bytes, self._checksum = [0], 0, 0

    def save(self) -> float:
        """Returns the seconds spent on the npz, which each save rewrites. The log only grows."""
        task = self._task
        head: dict[str, ArrayLike] = {"stamp": self._stamp, "clock": task.clock}
        if task.group.pages:
            head["batches"] = task.batches_checksum()
        new = _contents(task.changes(self._clocks[-1], task.clock))
        if task.lanes is None:
            head["last"] = np.concatenate(list(new))
        else:
            head["lanes"] = task.lanes
            self._append(new)
        began = time.monotonic()
        files.write_arrays(self._head, {**head, "clocks": self._clocks, "checksum": self._checksum})
        return time.monotonic() - began

    def _append(self, contents: Iterable[np.ndarray]) -> None:
        with self._log.open("ab") as stream:
            # What lies beyond was written by a save that never finished.
            stream.truncate(self._log_bytes)
            for content in contents:
                stream.write(content.data)
                self._log_bytes += content.size
                self._checksum = zlib.crc32(content.data, self._checksum)
            files.flush(stream)
        self._clocks.append(self._task.clock)

    def load(self) -> None:
        """Puts the task, and its share of the results, back where they stood."""
        if not self._head.exists():
            return
        task, file = self._task, self._head
        size = task.group.plan.chunk, task.group.traced.lane_bytes
        try:
            head = files.read_arrays(file)
            if head["stamp"] != self._stamp:
                raise ValueError("it belongs to another sweep or task")
            task.clock = int(head["clock"])
            if "rows-0" in head:
                self._load_format_1(head)
            else:
                clocks, checksum = head["clocks"].tolist(), int(head["checksum"])
                file = self._log
                self._load_log(clocks, checksum)
                file = self._head
                if task.clock == task.length:
                    last = io.BytesIO(head["last"].data)
                    _fill(task.changes(clocks[-1], task.clock), last, 0)
                    if last.read(1):
                        raise ValueError("it holds more results than this task has")
                else:
                    task.lanes = head["lanes"]
            if task.clock == task.length:
                task.release()
            elif task.lanes is None or task.lanes.shape != size:
                raise ValueError("its state has another size than this system's")
        except files.DAMAGE as error:
            raise ValueError(
                f"{file} is damaged ({error!r}). Delete {self._head.name}, and its runs will be "
                "done again."
            ) from error
        if "batches" in head and head["batches"] != task.batches_checksum():
            raise AnotherSweepError(self._head.parent, "data (the batches that its runs used)")

    def _load_log(self, clocks: list[int], checksum: int) -> None:
        self._forget()
        if len(clocks) == 1:
            return
        with self._log.open("rb") as stream:
            for since, until in itertools.pairwise(clocks):
                self._checksum = _fill(self._task.changes(since, until), stream, self._checksum)
            self._clocks, self._log_bytes = clocks, stream.tell()
        if self._checksum != checksum:
            raise ValueError("its checksum is wrong")

    def _load_format_1(self, head: dict[str, np.ndarray]) -> None:
        """Format 1 has all of a task's rows in the npz, in the order of their names."""
        task, results = self._task, self._task.group.results
        arrays = results.records | {"diverged_at": results.diverged_at}
        for index, name in enumerate(sorted(arrays)):
            arrays[name][task.rows] = head[f"rows-{index}"].reshape(arrays[name][task.rows].shape)
        if count := sum(name.startswith("lanes-") for name in head):
            chunk = task.group.plan.chunk
            task.lanes = packed([head[f"lanes-{i}"].reshape(chunk, -1) for i in range(count)])


def _contents(regions: Iterable[Region]) -> Iterator[np.ndarray]:
    for array, where in regions:
        yield np.ascontiguousarray(array[where]).reshape(-1).view(np.uint8)


def _fill(regions: Iterable[Region], stream: IO[bytes], checksum: int) -> int:
    """Undoes `_contents`, and returns the running checksum."""
    for array, where in regions:
        shape = np.broadcast_to(np.uint8(0), array.shape)[where].shape
        content = stream.read(int(np.prod(shape)) * array.itemsize)
        array[where] = np.frombuffer(content, array.dtype).reshape(shape)
        checksum = zlib.crc32(content, checksum)
    return checksum
