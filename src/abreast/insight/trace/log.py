"""The files in which a rank keeps account of its time. Moments are `time.monotonic_ns()`."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ACTIVITIES = ("loading", "computing", "waiting", "exchanging", "saving", "starting", "nothing")
LOADING, COMPUTING, WAITING, EXCHANGING, SAVING, STARTING, NOTHING = range(len(ACTIVITIES))

# A mark is a moment and a code. The code is an activity, plus a detail times `DETAIL`: the number
# of a call that is waited for or exchanged in, or that of a step whose computing begins.
DETAIL = 8
MOST_CALLS = 256
BINS = 1024
ENTRIES = 64

Marks = NDArray[np.int64]
"""Two rows: moments and codes."""
Seconds = NDArray[np.float64]


class TraceLog(NamedTuple):
    """Where the files of one run are. It travels in an environment variable."""

    folder: str
    origin: int
    chunk: int
    """A rank keeps its first chunk of marks, and its last two."""

    def pack(self) -> str:
        return json.dumps(self)

    @classmethod
    def unpack(cls, text: str) -> TraceLog:
        return cls(*json.loads(text))

    def entries(self) -> Path:
        """All ranks write here when they enter a round, so it holds the last one's moment."""
        return Path(self.folder, "entries")

    def ring(self, rank: int) -> Path:
        return Path(self.folder, f"{rank}.ring")

    def summary(self, rank: int) -> Path:
        return Path(self.folder, f"{rank}.summary")

    def names(self, rank: int) -> Path:
        """Lines of JSON: the rank's device, then the name of each call, by number from 1."""
        return Path(self.folder, f"{rank}.names")

    def extents(self, rank: int) -> Path:
        """Lines of JSON for a few loops: the width, positions and padding of each piece."""
        return Path(self.folder, f"{rank}.extents")

    def create(self, ranks: int) -> None:
        # Written in full, since a mapped page that a full disk cannot supply raises SIGBUS.
        self.entries().write_bytes(bytes(8 * ENTRIES))
        for rank in range(ranks):
            self.ring(rank).write_bytes(bytes(8 * 2 * 2 * self.chunk))


def in_order(ring: Any, since: int) -> Marks:
    """Return a copy of the marks in a ring's memory from the moment `since` on."""
    marks: Marks = np.frombuffer(ring, dtype=np.int64).reshape(2, -1)
    marks = marks[:, marks[0] >= since]
    return marks[:, np.argsort(marks[0], kind="stable")]


@dataclass
class Summary:
    """All of a rank's time from `origin` to `until`, in a size that never grows."""

    origin: int
    until: int
    width: int = 10**5
    bins: Seconds = field(default_factory=lambda: np.zeros((BINS, NOTHING)))
    """By stretch of `width` nanoseconds, and by activity."""
    calls: Seconds = field(default_factory=lambda: np.zeros((MOST_CALLS, 2)))
    """Waiting and exchanging, by the call's number."""
    head: Marks = field(default_factory=lambda: np.zeros((2, 0), dtype=np.int64))
    """The marks that were added first."""

    def add(self, marks: Marks) -> None:
        """Take in the time between marks that begin at `until`."""
        moments, (details, activities) = marks[0] - self.origin, divmod(marks[1, :-1], DETAIL)
        while moments[-1] > self.width * BINS:
            halved = self.bins[::2] + self.bins[1::2]
            self.width, self.bins = 2 * self.width, np.vstack([halved, 0 * halved])
        seconds, edges = np.diff(moments) / 1e9, np.arange(BINS + 1) * self.width
        for activity in range(NOTHING):
            so_far = np.append(0, np.cumsum(seconds * (activities == activity)))
            self.bins[:, activity] += np.diff(np.interp(edges, moments, so_far))
        for column, activity in enumerate((WAITING, EXCHANGING)):
            chosen = activities == activity
            numbers = details[chosen] % MOST_CALLS
            self.calls[:, column] += np.bincount(numbers, seconds[chosen], MOST_CALLS)
        self.until = int(marks[0, -1])
        if not self.head.size:
            self.head = marks

    def save(self, path: Path) -> None:
        """It is replaced in one step, so a kill leaves the old summary or the new."""
        with path.with_suffix(".new").open("wb") as file:
            for value in vars(self).values():
                np.save(file, value)
        os.replace(file.name, path)

    @classmethod
    def load(cls, path: Path) -> Summary:
        with path.open("rb") as file:
            origin, until, width, bins, calls, head = (np.load(file) for _ in range(6))
        return cls(int(origin), int(until), int(width), bins, calls, head)
