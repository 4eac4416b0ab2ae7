"""A barrier in shared memory, made of one POSIX semaphore for each rank.

Semaphores rather than flags, because they are fences too: what a rank wrote before the barrier
is seen after it, on ARM as on x86.
"""

from __future__ import annotations

import ctypes
import mmap
import time
from collections.abc import Callable

from abreast.comm.backends import POLL_SECONDS

BYTES_PER_RANK = 128  # Its own cache lines.
_SPINS = 4000  # About a millisecond.


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


def _semaphores(memory: mmap.mmap, size: int) -> list[ctypes.c_void_p]:
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return [ctypes.c_void_p(base + rank * BYTES_PER_RANK) for rank in range(size)]


def prepare(memory: mmap.mmap, size: int) -> None:
    """Set up the start of `memory` for `size` ranks. One of them does this, before any uses it."""
    for semaphore in _semaphores(memory, size):
        if ctypes.CDLL(None).sem_init(semaphore, 1, 0):
            raise OSError("this system has no semaphores that processes can share")


class Barrier:
    """Each rank posts to all the others, then takes as many posts from its own semaphore.

    A post for the next round may be counted for this one. That is safe: its sender has passed
    this round, so every rank has arrived.
    """

    def __init__(
        self, memory: mmap.mmap, rank: int, size: int, spin: bool, keep_waiting: Callable[[], None]
    ) -> None:
        self._others = _semaphores(memory, size)
        self._own = self._others.pop(rank)
        self._spins = range(_SPINS if spin else 1)
        self._keep_waiting = keep_waiting
        # PyDLL keeps the GIL, which is quicker for the calls that cannot block.
        quick = ctypes.PyDLL(None)
        self._post, self._try = quick.sem_post, quick.sem_trywait
        self._sleep = ctypes.CDLL(None).sem_timedwait

    def wait(self) -> None:
        own, attempt = self._own, self._try
        for other in self._others:
            self._post(other)
        for _ in self._others:
            for _ in self._spins:
                if not attempt(own):
                    break
            else:
                while self._sleep(own, ctypes.byref(_deadline())):
                    self._keep_waiting()


def _deadline() -> _Timespec:
    return _Timespec(*divmod(time.time_ns() + int(POLL_SECONDS * 1e9), 10**9))
