"""Communication streams: sums over all ranks that go on in the background."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from abreast.comm.backends import POLL_SECONDS, Backend
from abreast.comm.watchdog.heartbeat import Heartbeat

_SECONDS_TO_DRAIN = 1.0


class Stream(ABC):
    """Every rank must start sums of the same sizes and dtypes in the same order, but each may do
    so at its own moment."""

    bucket_bytes: int

    def __init__(self) -> None:
        self.started = 0
        """How many sums this rank has started since it last waited."""
        self.started_elsewhere = 0
        """The most that any rank had started at the last round."""
        self.catch_up: Callable[[int], None] = lambda started: None
        """Set by whoever starts the sums: start them, ready or not, until there are this many."""
        self.plan: object = None
        """Set by the same: which sums are to start before the next report. Equal on all ranks."""
        self.held_from: int | None = None
        """With this many started, further ones must wait for another collective to go first."""

    @abstractmethod
    def carries(self, device: torch.device) -> bool:
        """Say whether it can sum tensors on `device`."""

    @abstractmethod
    def start(self, row: Tensor) -> None:
        """Begin to replace `row` by its sum over ranks. Leave it alone until `wait`."""

    @abstractmethod
    def wait(self) -> None:
        """Return when all that was started can be used."""


class _Closed(Exception):
    """Ends a sum that nobody will ask for."""


class HostStream(Stream):
    """A thread with a backend of its own, so its rounds never pair up with the main thread's.

    `connect` makes that backend, given what it should call while it waits.
    """

    bucket_bytes = 8 * 2**20

    def __init__(
        self, connect: Callable[[Callable[[], None]], Backend], heartbeat: Heartbeat
    ) -> None:
        super().__init__()
        self._heartbeat = heartbeat
        self._is_closed = False
        self._backend = connect(self._keep_waiting)
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._done = threading.Semaphore(0)
        self._rows: list[tuple[Tensor, Tensor]] = []
        """Each as it was given, and on the host."""
        self._endings: deque[Callable[[], object]] = deque()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._serve, name="abreast stream", daemon=True)
        self._thread.start()

    def carries(self, device: torch.device) -> bool:
        return True

    def start(self, row: Tensor) -> None:
        staged = row.cpu()
        self._rows.append((row, staged))
        self._tasks.put(partial(self._begin, staged))

    def wait(self) -> None:
        self._tasks.put(self._end_all)
        while not self._done.acquire(timeout=POLL_SECONDS) and self._error is None:
            self._heartbeat.keep_waiting()
        if self._error is not None:
            raise self._error
        rows, self._rows = self._rows, []
        for row, staged in rows:
            if staged is not row:
                row.copy_(staged)

    def close(self) -> None:
        """End the thread: one that is still inside torch as Python shuts down aborts it."""
        self._tasks.put(self._end_all)
        self._tasks.put(None)
        self._thread.join(0 if self._heartbeat.verdict else _SECONDS_TO_DRAIN)
        self._is_closed = True
        self._thread.join(_SECONDS_TO_DRAIN)

    def _serve(self) -> None:
        try:
            while (task := self._tasks.get()) is not None:
                task()
                del task
        except Exception as error:
            self._error = error

    def _begin(self, row: Tensor) -> None:
        with torch.inference_mode(row.is_inference()):
            self._endings.append(self._backend.start_sum(row))

    def _end_all(self) -> None:
        while self._endings:
            self._endings.popleft()()
            self._heartbeat.work += 1
        self._done.release()

    def _keep_waiting(self) -> None:
        if self._is_closed:
            raise _Closed
