"""The counter from which ranks claim work, such as the items of a map."""

from __future__ import annotations

import os
from typing import Protocol

_RECORD_BYTES = 128


class Counters(Protocol):
    """As much of torch's `Store` as that takes."""

    def add(self, key: str, amount: int, /) -> int: ...
    def delete_key(self, key: str, /) -> object: ...


class FileCounter:
    """One counter at a time, in a file that all ranks have open. A new key counts from 0.

    A `FileStore` would do, but that grows with every claim.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def add(self, key: str, amount: int) -> int:
        os.lockf(self._descriptor, os.F_LOCK, 0)
        try:
            held, _, value = os.pread(self._descriptor, _RECORD_BYTES, 0).decode().rpartition("=")
            total = amount + (int(value) if held == key else 0)
            os.pwrite(self._descriptor, f"{key}={total}".encode().ljust(_RECORD_BYTES), 0)
        finally:
            os.lockf(self._descriptor, os.F_ULOCK, 0)
        return total

    def delete_key(self, key: str) -> None:
        """There is nothing to free, since the next key takes its place."""
