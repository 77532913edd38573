"""Lets one call at a time write to a folder."""

import os
import threading
from concurrent import futures
from pathlib import Path

import filelock
import jax

_NO_LOCKS = (
    "Some network file systems cannot lock files. Put resume_dir on a local disk, or mount the "
    "file system with locks (for NFS, local_lock=flock)."
)

_in_this_process: dict[Path, threading.Lock] = {}


class Lock:
    """A call in this process waits its turn. One in another process is refused.

    After Ctrl-C the workers may still be saving when the call returns. So the lock has several
    holders, and the last one to leave releases it.
    """

    def __init__(self, folder: Path):
        self._folder = folder
        # The processes of one `jax.distributed` job write different files.
        self._file = filelock.FileLock(folder / f"lock-{jax.process_index()}", thread_local=False)
        self._holders, self._counting = 1, threading.Lock()
        self._turn = _in_this_process.setdefault(folder.resolve(), threading.Lock())
        self._turn.acquire()

    def exclude_other_processes(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        # A finished folder may be read-only.
        if self._file.is_locked or not os.access(self._folder, os.W_OK):
            return
        try:
            self._file.acquire(blocking=False)
        except filelock.Timeout:
            # Older versions of filelock raise this for any failure to lock.
            raise RuntimeError(
                f"Another process is running a sweep in {self._folder}. Wait for it to end, or "
                f"use another resume_dir. If none is running: {_NO_LOCKS}"
            ) from None
        except (OSError, NotImplementedError) as error:
            raise RuntimeError(f"Cannot lock {self._folder} ({error}). {_NO_LOCKS}") from error

    def hold_for(self, worker: "futures.Future[None]") -> None:
        with self._counting:
            self._holders += 1
        worker.add_done_callback(lambda _: self.release())

    def release(self) -> None:
        with self._counting:
            self._holders -= 1
            if not self._holders:
                self._file.release(force=True)
                self._turn.release()
