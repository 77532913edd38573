"""Writing files so that a crash leaves the old content or the new, and reading them safely."""

import contextlib
import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

DAMAGE = (OSError, EOFError, KeyError, ValueError, TypeError, RuntimeError, zipfile.BadZipFile)
"""What reading a damaged file can raise."""


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[IO[bytes]]:
    partial = file.with_suffix(f".partial-{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as stream:
            yield stream
            flush(stream)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def flush(stream: IO[bytes]) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def write_arrays(file: Path, arrays: Mapping[str, ArrayLike]) -> None:
    with replacing(file) as stream:
        np.savez(stream, allow_pickle=False, **arrays)


def read_arrays(file: Path) -> dict[str, np.ndarray]:
    """The zip format's checksums show any damage."""
    with file.open("rb") as stream, np.load(stream, allow_pickle=False) as saved:
        return dict(saved)
