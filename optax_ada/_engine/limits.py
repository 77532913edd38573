"""The memory and the cores that this process may use. A container may allow less than the host."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# The files with a control group's limit and usage, and the part of that which can be reclaimed.
_VERSION_2 = "memory.max", "memory.current", "inactive_file"
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def available_bytes() -> int:
    free = [psutil.virtual_memory().available]
    for folder, version in _control_groups("memory"):
        limit, usage, cache = _VERSION_1 if version == 1 else _VERSION_2
        # A container shows only some of the groups, and one without a limit says "max".
        with contextlib.suppress(OSError, ValueError):
            unused = int((folder / limit).read_text()) - int((folder / usage).read_text())
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            free.append(unused + int(counts.get(cache, 0)))
    return min(free)


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_cpu_quotas()])


@functools.cache
def _cpu_quotas() -> list[int]:
    quotas = []
    for folder, version in _control_groups("cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            # Version 1 writes -1 where version 2 writes "max".
            quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas


def _control_groups(controller: str) -> Iterator[tuple[Path, int]]:
    """The folder and the version of each Linux control group that holds this process."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield _GROUPS / controllers / group, 1 if controllers else 2
