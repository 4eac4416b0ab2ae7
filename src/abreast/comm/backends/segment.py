"""A block of shared memory that has no name, so it is private and cannot be left behind."""

from __future__ import annotations

import mmap
import os
import secrets
import stat
import sys
import tempfile
from typing import NamedTuple

FOLDER = "/dev/shm"
_PROOF_BYTES = 16


class Address(NamedTuple):
    """How another process of the same user on the same host gets at a segment."""

    path: str
    size: int
    proof: str


class Segment:
    """Creates `size` zeroed bytes, or raises `OSError` with the reason why it cannot."""

    def __init__(self, size: int) -> None:
        if sys.platform != "linux":
            raise OSError(f"it needs Linux, and this is {sys.platform}")
        self._file = tempfile.TemporaryFile(dir=FOLDER)  # noqa: SIM115
        try:
            # A page that is only promised raises SIGBUS when touched on a full tmpfs.
            os.posix_fallocate(self._file.fileno(), 0, size + _PROOF_BYTES)
            proof = secrets.token_bytes(_PROOF_BYTES)
            os.pwrite(self._file.fileno(), proof, size)
        except OSError as error:
            self._file.close()
            raise OSError(f"{FOLDER} has no room for {size / 2**20:.1f} MB") from error
        self.address = Address(f"/proc/{os.getpid()}/fd/{self._file.fileno()}", size, proof.hex())

    def withdraw(self) -> None:
        """Let nobody else attach. The memory lives until the last process unmaps it."""
        self._file.close()


def attach(address: Address) -> mmap.mmap:
    """Map a segment, or raise `OSError`."""
    # In another container that path may be some other file. This handle opens nothing yet.
    handle = os.open(address.path, os.O_PATH)
    try:
        found = os.fstat(handle)
        # Ranks unpickle what they read here, so nobody else may be able to write to it.
        if found.st_uid != os.geteuid() or found.st_mode & 0o077 or found.st_nlink:
            raise OSError("it is not private to this user")
        if stat.S_ISREG(found.st_mode):
            with open(f"/proc/self/fd/{handle}", "r+b", buffering=0) as file:
                if os.pread(file.fileno(), _PROOF_BYTES, address.size).hex() == address.proof:
                    return mmap.mmap(file.fileno(), address.size)
    finally:
        os.close(handle)
    raise OSError("the ranks do not see each other's processes")
