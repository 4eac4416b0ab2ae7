"""Keep a second job out of a directory. The kernel lets go however the holder ends."""

from __future__ import annotations

import fcntl
import os
import socket
import time
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path

from abreast.errors import CheckpointError, warn

# A job that was killed a moment ago may still be giving back its memory.
_SECONDS_FOR_THE_LAST_HOLDER = 2.0


class Lock:
    def __init__(self, directory: Path) -> None:
        self._path = directory / ".abreast-lock"
        self._descriptor: int | None = None
        # A forked loader worker would share the lock, and may outlive the job.
        os.register_at_fork(after_in_child=partial(_release, weakref.ref(self)))

    def __del__(self) -> None:
        self.release()

    def is_held(self) -> bool:
        """False also if the directory has been deleted since, and the lock with it."""
        with suppress(FileNotFoundError):
            if self._descriptor is not None:
                return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        return False

    def acquire(self) -> None:
        self.release()
        descriptor = self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _SECONDS_FOR_THE_LAST_HOLDER
        while not self._try(descriptor):
            if time.monotonic() > deadline:
                holder = os.read(descriptor, 200).decode(errors="replace").strip()
                self.release()
                raise CheckpointError(
                    f"{self._path.parent} is in use by another job ({holder or 'unknown'}). Two "
                    "jobs cannot save in one place: end that one, or give this one a directory "
                    "of its own."
                )
            time.sleep(0.05)
        with suppress(OSError):  # The disk may be full.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())

    def release(self) -> None:
        # By closing: to unlock would take it from the parent too.
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)

    def _try(self, descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            warn(
                f"{self._path.parent} cannot be locked ({error.strerror}), so a second job that "
                "uses it would not be noticed."
            )
        return True


def _release(reference: weakref.ref[Lock]) -> None:
    if (lock := reference()) is not None:
        lock.release()
