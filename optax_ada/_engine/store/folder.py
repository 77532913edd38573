"""Opens a resume folder, if it holds the same sweep."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path

import numpy as np

from optax_ada._engine.plan import Plan
from optax_ada._engine.request import Series, Store
from optax_ada._engine.store import files, manifest, probes, replay
from optax_ada._engine.store.identity import STREAMED, Identity
from optax_ada._engine.store.journal import Journal
from optax_ada._engine.store.lock import Lock
from optax_ada._engine.store.manifest import AnotherSweepError, Manifest
from optax_ada._engine.task import PlannedGroup, Task

_PROBES = "probes.npz"
_EARLIER_ROUNDING = ["0", "1"], ["0", "2"]
# Constants that come and go with the versions, and not with the user's code: two bit masks of our
# 16-bit moments, and the limit of int32 in JAX's indexing.
_LIBRARY_NUMBERS = {"196607", "65535", "2.14748e+09"}
_SYSTEM = "system (its code, initial state or data)"


@contextlib.contextmanager
def opened(store: Store, identity: Identity) -> Iterator["Folder"]:
    path = Path(store.path).expanduser()
    lock = Lock(path)
    try:
        yield Folder(path, store, identity, lock)
    finally:
        lock.release()


class Folder:
    """One sweep's folder. Nothing is written to an old one until it has proved to be this sweep."""

    def __init__(self, path: Path, store: Store, identity: Identity, lock: Lock):
        self._path, self._store, self._identity, self._lock = path, store, identity, lock
        self._request = identity.request | ({"purpose": store.purpose} if store.purpose else {})
        self._journals: dict[Task, Journal] = {}
        self._series = store.series or Series(0, set(), {})
        self._needs_probes = not self._series.probed.issuperset(identity.traces)
        if self._is_new():
            lock.exclude_other_processes()
        # Another process may have filled the folder just before it was locked.
        self._stored = None if self._is_new() else manifest.read(path)
        if self._stored:
            # Folders from 0.2 and before do not say which columns form a table.
            asked = self._request
            stored = {"tables": asked["tables"]} | self._stored.request
            differing = [key for key in asked | stored if asked.get(key) != stored.get(key)]
            if differing == [STREAMED] and STREAMED in asked:
                raise ValueError(
                    f"The runs in {path} had their data in memory, as all runs did before "
                    "optax-ada 0.3, and this call streams it. To continue them, wrap each array "
                    "on disk in np.asarray(...). Otherwise use another resume_dir."
                )
            if differing:
                raise AnotherSweepError(self._path, *differing)

    def plans(self, proposed: Sequence[Plan]) -> list[Plan] | None:
        """How the folder's runs are divided, or None if it is new."""
        if not self._stored:
            return None
        if len(proposed) != len(self._stored.plans):
            raise AnotherSweepError(self._path, "static values")
        return [
            plan._replace(chunk=chunk, depth=depth, by_seed=bool(by_seed))
            for plan, (chunk, depth, *by_seed) in zip(proposed, self._stored.plans, strict=True)
        ]

    def attach(
        self, whole: Sequence[Plan], groups: list[PlannedGroup], tasks: Sequence[Task]
    ) -> "Folder":
        """Loads the tasks' progress, and from now on saves it."""
        identity, stored = self._identity, self._stored
        plans = [[plan.chunk, plan.depth, *[1] * plan.by_seed] for plan in whole]
        # The groups of one trace differ only in their seed, so one of them is enough to probe.
        groups = list({group.traced: group for group in groups}.values())
        stamp = (
            stored.stamp if stored else manifest.stamp_of([self._request, identity.program, plans])
        )
        self._journals = {task: Journal(self._path, stamp, task) for task in tasks}
        environment = dict(self._store.environment)
        if stored:
            self._verify(stored, groups)
            self._lock.exclude_other_processes()
        self._series.probed.update(identity.traces)
        replayed = [task for task in tasks if task.lanes is not None]
        for task in tasks:
            if task.clock == 0:
                self._journals[task].load()
        if all(task.clock == task.length for task in tasks) and stored and stored.data:
            return self
        for task in replayed:
            self.save(task)
        if self._needs_probes and not (stored and stored.data) and not identity.calls_python:
            taken = probes.take(groups, self._series.steps)
            files.write_arrays(self._path / _PROBES, taken._asdict())
        evidence = identity.data, tuple(identity.numbers)
        current = Manifest(self._request, plans, stamp, identity.program, environment, *evidence)
        if current != stored:
            current.write(self._path)
        return self

    def save(self, task: Task) -> float:
        return self._journals[task].save()

    def stay_open_for(self, worker: "futures.Future[None]") -> None:
        self._lock.hold_for(worker)

    def _is_new(self) -> bool:
        return not (self._path / manifest.FILE).exists() and not self._has_runs()

    def _has_runs(self) -> bool:
        return any(self._path.glob("task-*.npz"))

    def _verify(self, stored: Manifest, groups: list[PlannedGroup]) -> None:
        identity, now = self._identity, self._store.environment
        changed = {
            name: value
            for name, value in stored.environment.items()
            if now.get(name, value) != value
        }
        if stored.system != identity.program and not changed and stored.data:
            raise AnotherSweepError(self._path, _SYSTEM)
        # Other versions trace the same system into another program, so its digest proves nothing.
        doubt = None
        if identity.calls_python and self._has_runs():
            doubt = "the system calls back into Python, and that code cannot be compared"
        elif not stored.data:
            doubt = None if self._store.trusted else self._doubt_from_replay()
        elif stored.system != identity.program and self._needs_probes:
            doubt = self._doubt_from_evidence(stored, groups)
        if doubt and not self._store.trusted:
            raise ValueError(
                f"{self._path} may hold another sweep: {doubt}. It was left as it is. Use another "
                "resume_dir or, if you know that the system and its data are the same, pass "
                "trust_resume_dir=True."
            )
        if changed and self._needs_probes:
            warnings.warn(
                f"{self._path} was written with {changed}. The sweep continues, and its old and "
                "new runs may differ in rounding.",
                stacklevel=1,
            )

    def _doubt_from_replay(self) -> str | None:
        for journal in self._journals.values():
            journal.load()
        if replay.agrees(list(self._journals)):
            return None
        return self._changed_rounding("0.1") or (
            "optax-ada 0.1 wrote it, and a replay of its runs differs, as chaotic ones also would"
        )

    def _doubt_from_evidence(self, stored: Manifest, groups: list[PlannedGroup]) -> str | None:
        try:
            old = probes.Probes(**files.read_arrays(self._path / _PROBES))
        except files.DAMAGE:
            return f"{_PROBES} is missing or damaged"
        new = probes.take(groups, self._series.steps)
        differing = old.differing(new)
        if np.array_equal(old.is_decisive, new.is_decisive) and differing[old.is_decisive].any():
            raise AnotherSweepError(self._path, _SYSTEM)
        if stored.data != self._identity.data:
            return "the data differ"
        changed = set(stored.numbers) ^ set(self._identity.numbers)
        if numbers := sorted(changed - _LIBRARY_NUMBERS):
            doubt = f"the constants in the code differ ({', '.join(numbers[:5])})"
        elif differing.any():
            doubt = "single steps from the same states differ"
        else:
            return None
        return self._changed_rounding(stored.environment.get("optax_ada_version", "")) or doubt

    def _changed_rounding(self, version: str) -> str | None:
        """Why a system with 16-bit weights differs from itself under an earlier version."""
        for traced in self._identity.traces if version.split(".")[:2] in _EARLIER_ROUNDING else ():
            for spec, moves in zip(traced.state, traced.moving, strict=True):
                if moves and spec.dtype.itemsize == 2:
                    return (
                        f"optax-ada {version} wrote it, and rounded updates of {spec.dtype} "
                        "weights in another way, so its runs cannot be compared with new ones"
                    )
        return None
