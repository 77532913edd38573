"""How much memory this process may still take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# The files with a control group's limit and usage, and the part of that which can be reclaimed.
_VERSION_2 = "memory.max", "memory.current", "inactive_file"
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def available_bytes() -> int:
    """The machine's free memory, or less inside a container, whose limit psutil does not see."""
    return min([psutil.virtual_memory().available, *_room_in_groups()])


def _room_in_groups() -> Iterator[int]:
    """The room under the limit of each Linux control group that holds this process."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, cache = _VERSION_1 if controllers else _VERSION_2
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = _GROUPS / controllers / group
            # A container shows only some of the groups, and one without a limit says "max".
            with contextlib.suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + int(counts.get(cache, 0))
