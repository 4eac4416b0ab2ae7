"""Measure how fast each rank gets through its pieces, for `balance=True`.

All ranks must deal a batch by the same speeds. So these come from the step reports alone, and by
arithmetic that every processor rounds alike.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Mapping

import torch

from abreast.runtime import readback

Speeds = tuple[float, ...]

_LEAST_WEIGHT = 0.1
# One pause, such as the collector's, must not move much work.
_LARGEST_SURPRISE = 2.0


class Paces:
    """The time that each rank takes for one unit of cost, relative to the others'."""

    def __init__(self, ranks: int, device: torch.device) -> None:
        self.ranks, self._paces, self._updates = ranks, [1.0] * ranks, 0
        self._device = device if readback.runs_ahead(device) else None
        self._began = 0.0
        self._event: torch.Event | None = None
        self._queued: deque[tuple[torch.Event, torch.Event, int]] = deque()

    def speeds(self) -> Speeds:
        return tuple([1 / pace for pace in self._paces])

    def start(self) -> None:
        self._began = time.perf_counter()
        self._event = self._mark()

    def stop(self, cost: int) -> float:
        """Return this rank's seconds for one unit, or 0 if it has nothing new to tell.

        An accelerator is not waited for: its time is that of the latest loop that it has finished.
        """
        began, ended = self._event, self._mark()
        if began is None or ended is None:
            return (time.perf_counter() - self._began) / cost if cost else 0.0
        if cost:
            self._queued.append((began, ended, cost))
        pace = 0.0
        while self._queued and self._queued[0][1].query():
            began, ended, cost = self._queued.popleft()
            pace = began.elapsed_time(ended) / 1000 / cost
        return pace

    def update(self, measured: Mapping[int, float]) -> None:
        """Take in what `stop` has returned on the ranks that had something to tell."""
        if len(measured) < 2:
            return
        paces, self._updates = self._paces, self._updates + 1
        # Loops differ in their work, so only the ratios between ranks mean anything.
        scale = sum(paces[rank] for rank in measured) / sum(measured.values())
        weight = max(1 / (1 + self._updates), _LEAST_WEIGHT)
        for rank, pace in measured.items():
            surprise = min(
                max(pace * scale / paces[rank], 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE
            )
            paces[rank] *= 1 + weight * (surprise - 1)

    def _mark(self) -> torch.Event | None:
        if self._device is None:
            return None
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event


class Forecast(Iterator[Speeds]):
    """Yields the speeds by which each batch of a pass is dealt.

    Workers load ahead, and not equally far on all ranks. So each batch is dealt by what was known
    `lag` batches before it, which is as far as any rank plans ahead.
    """

    def __init__(self, paces: Paces, lag: int) -> None:
        self._paces, self._coming = paces, deque([paces.speeds()] * lag)

    def __next__(self) -> Speeds:
        return self._coming.popleft()

    def advance(self) -> None:
        """The script is through with a batch."""
        self._coming.append(self._paces.speeds())
