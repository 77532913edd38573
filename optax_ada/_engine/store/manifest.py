"""`sweep.json`, which says what sweep a folder holds."""

import json
import uuid
from pathlib import Path
from typing import NamedTuple

from optax_ada._engine.store import files

FORMAT_VERSION = 3
FILE = "sweep.json"


class AnotherSweepError(ValueError):
    """A folder holds other runs than were asked for. The arguments are it and the differences."""

    def __str__(self) -> str:
        folder, *differences = self.args
        return (
            f"{folder} holds another sweep, which differs in: {', '.join(differences)}. "
            "Use another resume_dir, or delete this one."
        )


class Manifest(NamedTuple):
    """The content of the file.

    Attributes:
        request: What the caller asked for.
        plans: The chunk and the depth of each group of runs, then 1 if they are divided by seed.
        stamp: Is in each task's file, so that a stray one is noticed.
        system: The digest of the program that last wrote here, under `environment`.
        data: The digest of the data alone. Format 1 has none, nor `numbers`.
        numbers: The constants in the code.
    """

    request: dict[str, object]
    plans: list[list[int]]
    stamp: str
    system: str
    environment: dict[str, str]
    data: str = ""
    numbers: tuple[str, ...] = ()

    def write(self, folder: Path) -> None:
        with files.replacing(folder / FILE) as stream:
            content = {"format_version": FORMAT_VERSION, **self._asdict()}
            stream.write(json.dumps(content, indent=1).encode())


def stamp_of(description: object) -> str:
    return uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(description, sort_keys=True)).hex


def read(folder: Path) -> Manifest:
    try:
        stored = json.loads((folder / FILE).read_bytes())
        version = stored.pop("format_version")
        if version == 1:
            stored |= {"stamp": stamp_of(stored), "data": "", "numbers": ()}
            stored["plans"] = [[stored["chunk"], stored["depth"]]]
        if version <= FORMAT_VERSION:
            return Manifest(
                dict(stored["request"]),
                [list(map(_count, [chunk, *rest])) for chunk, *rest in stored["plans"]],
                str(stored["stamp"]),
                str(stored["system"]),
                dict(stored["environment"]),
                str(stored["data"]),
                tuple(stored["numbers"]),
            )
    except (*files.DAMAGE, AttributeError) as error:
        raise ValueError(
            f"{folder / FILE} is missing or damaged ({error!r}), so the folder cannot be matched "
            "with this sweep. Restore the file, or use another resume_dir."
        ) from error
    raise ValueError(f"{folder} was written by a later optax-ada: upgrade to open it.")


def stored_request(folder: Path) -> dict[str, object]:
    """What the sweep in `folder` was asked for. It is empty if none was begun there."""
    return read(folder).request if (folder / FILE).exists() else {}


def _count(value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{value!r} is not a count")
    return value
