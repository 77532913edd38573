"""A folder from which a stopped sweep continues.

`sweep.json` says which sweep it is. `task-N.npz` holds what a task has recorded so far and, until
it ends, its state. Files are replaced atomically, and the zip format's checksums show damage.
"""

import json
import os
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax
import numpy as np

from optax_ada.sweeps.program import Lanes
from optax_ada.sweeps.results import FORMAT_VERSION, Arrays

_DAMAGE = (OSError, EOFError, KeyError, ValueError, TypeError, RuntimeError, zipfile.BadZipFile)


class Checkpoint(NamedTuple):
    """A task after `clock` steps. A finished one has no lanes."""

    clock: int
    lanes: Any
    rows: Arrays


class ResumeFolder:
    """Reads and writes one sweep's folder."""

    def __init__(self, path: str | os.PathLike[str]):
        self.path = Path(path).expanduser()
        self._stamp = ""

    def open(self, wanted: dict[str, Any]) -> dict[str, Any]:
        """Returns the folder's manifest, after writing `wanted` there if the folder is new."""
        file = self.path / "sweep.json"
        self.path.mkdir(parents=True, exist_ok=True)
        if not self.saved_tasks() and not file.exists():
            manifest = json.dumps({"format_version": FORMAT_VERSION, **wanted}, indent=1)
            self._write(file, lambda stream: stream.write(manifest.encode()))
        try:
            stored = json.loads(file.read_bytes())
            newer = stored["format_version"] > FORMAT_VERSION
            if not newer:
                stored = {key: type(value)(stored[key]) for key, value in wanted.items()}
        except _DAMAGE as error:
            raise ValueError(
                f"{file} is missing or damaged ({error!r}), so the folder cannot be matched with "
                "this sweep. Restore the file, or use another resume_dir."
            ) from error
        if newer:
            raise ValueError(f"{self.path} was written by a later optax-ada: upgrade to open it.")
        self._stamp = uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(stored, sort_keys=True)).hex
        return stored

    def saved_tasks(self) -> list[int]:
        names = (file.stem.removeprefix("task-") for file in self.path.glob("task-*.npz"))
        return sorted(int(name) for name in names if name.isdigit())

    def save(self, task: int, checkpoint: Checkpoint) -> None:
        arrays: dict[str, Any] = {"stamp": f"{self._stamp}-{task}", "clock": checkpoint.clock}
        arrays |= {
            f"rows-{i}": checkpoint.rows[name] for i, name in enumerate(sorted(checkpoint.rows))
        }
        if checkpoint.lanes is not None:
            # As bytes, since NumPy's files cannot name bfloat16.
            for index, leaf in enumerate(_leaves(checkpoint.lanes)):
                arrays[f"lanes-{index}"] = np.ascontiguousarray(leaf).view(np.uint8)
        self._write(self._file(task), lambda stream: np.savez(stream, **arrays))

    def load(self, task: int, blank: Checkpoint) -> Checkpoint:
        """Fills `blank.rows` from the task's file and returns where it stood, if there is one."""
        file = self._file(task)
        if not file.exists():
            return blank
        try:
            with file.open("rb") as stream, np.load(stream, allow_pickle=False) as saved:
                if saved["stamp"] != f"{self._stamp}-{task}":
                    raise ValueError("it belongs to another sweep or task")
                for index, name in enumerate(sorted(blank.rows)):
                    blank.rows[name][...] = saved[f"rows-{index}"]
                leaves = _leaves(blank.lanes)
                if any(name.startswith("lanes") for name in saved):
                    leaves = [
                        saved[f"lanes-{index}"].view(leaf.dtype).reshape(leaf.shape)
                        for index, leaf in enumerate(leaves)
                    ]
                return Checkpoint(int(saved["clock"]), Lanes(leaves[1:], leaves[0]), blank.rows)
        except _DAMAGE as error:
            raise ValueError(
                f"{file} is damaged ({error!r}). Delete it, and its runs will be done again."
            ) from error

    def _file(self, task: int) -> Path:
        return self.path / f"task-{task}.npz"

    def _write(self, file: Path, write: Callable[[IO[bytes]], Any]) -> None:
        partial = file.with_suffix(f".partial-{jax.process_index()}")
        with partial.open("wb") as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)


def _leaves(lanes: Lanes) -> list[Any]:
    return [lanes.diverged_at, *lanes.state]
