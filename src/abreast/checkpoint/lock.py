"""Keep a second job out of a directory.

The kernel lets go however the holder ends. But a file server may keep the lock of a host that has
crashed, so the holder also renews the file's time, and a lock that is not renewed is taken over.
Those renewals also give away a job on another host where each host keeps locks of its own.
"""

from __future__ import annotations

import errno
import os
import socket
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path

from abreast.errors import CheckpointError, warn
from abreast.runtime.log import say

# A job that was killed a moment ago may still be giving back its memory.
_SECONDS_FOR_THE_LAST_HOLDER = 2.0
_SECONDS_BETWEEN_RENEWALS = 5.0
_SECONDS_OF_A_LEASE = 60.0
_PAUSE = 0.05
UNKNOWN = "unknown"


class Lock:
    def __init__(self, directory: Path) -> None:
        self._path = directory / ".abreast-lock"
        self._descriptor: int | None = None
        self._renewing: threading.Lock | None = None
        """Locked for as long as renewals go on. Unlike an event, it is safe after a fork."""
        if hasattr(os, "register_at_fork"):
            # A forked loader worker would share the lock, and may outlive the job.
            os.register_at_fork(after_in_child=partial(_release, weakref.ref(self)))

    def __del__(self) -> None:
        self.release()

    def is_held(self) -> bool:
        """False also if the lock has been taken over since, or deleted with its directory."""
        return self._descriptor is not None and _is_at(self._descriptor, self._path)

    def holder(self) -> str | None:
        """Return the process that has it or had it last, or None if there never was one."""
        return self._look()[0] if self._path.exists() else None

    def acquire(self, heir_to: str | None = None) -> None:
        self.release()
        if heir_to is not None and self._look()[0] == heir_to:
            self._path.unlink(missing_ok=True)
        try:
            while self._descriptor is None or not self._wait_for(self._descriptor):
                self.release()
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            self._watch_for_another_host()
        except BaseException:
            self.release()
            raise
        with suppress(OSError):  # The disk may be full.
            os.ftruncate(self._descriptor, 0)
            os.write(self._descriptor, f"{this_process()}\n{_kernel()}\n".encode())
        self._renewing = threading.Lock()
        self._renewing.acquire()
        arguments = self._path, os.fstat(self._descriptor), self._renewing
        threading.Thread(target=_renew, args=arguments, name="abreast lock", daemon=True).start()

    def release(self) -> None:
        if self._renewing is not None:
            renewing, self._renewing = self._renewing, None
            renewing.release()
        # By closing: to unlock would take it from the parent too.
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with suppress(OSError):  # On NFS, if the file has gone.
                os.close(descriptor)

    def _wait_for(self, descriptor: int) -> bool:
        """Take the lock, or return False once this file is it no more. Raise if its job lives."""
        start, first, has_spoken = time.monotonic(), None, False
        while not self._try(descriptor):
            if not _is_at(descriptor, self._path):
                return False
            waited = time.monotonic() - start
            if waited > _SECONDS_FOR_THE_LAST_HOLDER:
                holder, kernel, renewed = self._look()
                first = renewed if first is None else first
                # Not by the host's name, which a pod hands on to the one that replaces it.
                if renewed != first or (kernel and kernel == _kernel()):
                    raise in_use(self._path.parent, holder)
                if waited > _SECONDS_OF_A_LEASE:
                    self._path.unlink(missing_ok=True)
                elif waited > 2 * _SECONDS_BETWEEN_RENEWALS and not has_spoken:
                    has_spoken = True
                    say(
                        f"{self._path.parent} is locked by a job that shows no sign of life "
                        f"({holder}). After {_SECONDS_OF_A_LEASE:g} s of that, this one takes over."
                    )
            time.sleep(_PAUSE)
        return True

    def _watch_for_another_host(self) -> None:
        """Raise if one renews the file although we have its lock, as with Lustre's `localflock`."""
        holder, kernel, renewed = self._look()
        if kernel in ("", _kernel()) or time.time() - renewed / 1e9 > _SECONDS_OF_A_LEASE:
            return
        deadline = time.monotonic() + 2 * _SECONDS_BETWEEN_RENEWALS
        while time.monotonic() < deadline:
            time.sleep(_PAUSE)
            if self._look()[2] != renewed:
                raise in_use(self._path.parent, holder)

    def _look(self) -> tuple[str, str, int]:
        """Return who has the lock, under which kernel, and when it was last renewed."""
        # Opened anew, since NFS answers for an open file from its cache.
        with suppress(FileNotFoundError), open(self._path, errors="replace") as file:
            holder, kernel = file.readline(200).strip(), file.readline(200).strip()
            return holder or UNKNOWN, kernel, os.fstat(file.fileno()).st_mtime_ns
        return UNKNOWN, "", 0

    def _try(self, descriptor: int) -> bool:
        try:
            import fcntl  # Not at the top: Windows has none.

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except (ImportError, OSError) as error:
            if getattr(error, "errno", None) == errno.ESTALE:  # Another job has taken it over.
                return False
            warn(
                f"{self._path.parent} cannot be locked ({getattr(error, 'strerror', error)}), so a "
                "second job on this host would not be noticed."
            )
        return True


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def process_space() -> str:
    """Return a word that is the same where a process id means the same process, or none."""
    with suppress(OSError):
        return _kernel() and f"{_kernel()} {os.readlink('/proc/self/ns/pid')}"
    return ""


def in_use(directory: object, holder: str) -> CheckpointError:
    error = CheckpointError(
        f"{directory} is in use by another job ({holder}). Two jobs cannot save in one place: end "
        "that one, or give this one a directory of its own."
    )
    vars(error)["holder"] = holder
    return error


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise


def _kernel() -> str:
    """Return a word that this host's kernel drew when it started, if it draws one."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def _renew(path: Path, own: os.stat_result, renewing: threading.Lock) -> None:
    while not renewing.acquire(timeout=_SECONDS_BETWEEN_RENEWALS):
        with suppress(OSError):
            if os.path.samestat(own, path.stat()):
                os.utime(path)


def _release(reference: weakref.ref[Lock]) -> None:
    if (lock := reference()) is not None:
        lock.release()
