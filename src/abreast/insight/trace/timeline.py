"""Read the log of a run that is over, however it ended."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from abreast.insight.trace.log import (
    COMPUTING,
    DETAIL,
    EXCHANGING,
    NOTHING,
    STARTING,
    WAITING,
    Seconds,
    Summary,
    TraceLog,
    in_order,
)

_MOST_COLUMNS = 200
_OTHER_CALLS = "other calls"


class Span(NamedTuple):
    """Its times are whole microseconds since the run was started."""

    start: int
    end: int
    activity: int
    call: str | None = None
    step: int | None = None
    """The loader's step that begins with it."""


class Track(NamedTuple):
    """One rank's part of the timeline."""

    device: str | None
    """None if the rank never came through `abreast.init()`."""
    spans: list[Span]
    is_abridged: bool
    """Whether the spans of the run's middle are left out. All else covers the whole run."""
    bins: Seconds
    calls: dict[str, Seconds]

    def shares(self) -> Seconds:
        """Return each activity's share of the time after start-up."""
        totals: Seconds = self.bins.sum(0)[:STARTING]
        return totals / (totals.sum() or 1)


class Timeline(NamedTuple):
    command: str
    ending: str
    """What went wrong, if anything did."""
    seconds: float
    bin_seconds: float
    tracks: list[Track]

    @property
    def start_up(self) -> float:
        return min(float(track.bins[:, STARTING].sum()) for track in self.tracks)

    def columns(self) -> tuple[Seconds, list[Seconds]]:
        """Cut the time after start-up into columns. Return the edges, and each rank's shares."""
        first = int(self.start_up / self.bin_seconds)
        used = max(int(np.flatnonzero(track.bins.any(1))[-1]) for track in self.tracks) + 1
        first = min(first, used - 1)
        starts = np.arange(first, used, math.ceil((used - first) / _MOST_COLUMNS))
        edges = np.append(starts, used) * self.bin_seconds
        sums = (np.add.reduceat(track.bins[:used], starts) for track in self.tracks)
        return edges, [seconds / np.diff(edges)[:, None] for seconds in sums]


class Waste(NamedTuple):
    """What the shapes of the pieces cost, in the loops at which the ranks have looked."""

    padding: float = 0.0
    """The share of all positions."""
    idleness: float = 0.0
    """The share of the loop in which ranks wait for one with wider pieces, going by positions."""


def read_waste(log: TraceLog, ranks: int) -> Waste:
    paths = map(log.extents, range(ranks))
    lines = [path.read_text().split("\n")[:-1] if path.exists() else [] for path in paths]
    positions = padding = slowest = 0
    widths = set()
    for loop in zip(*lines, strict=False):
        by_rank = [np.array(json.loads(line), dtype=np.int64).reshape(-1, 3) for line in loop]
        totals = np.array([pieces.sum(0) for pieces in by_rank])
        positions, padding = positions + totals[:, 1].sum(), padding + totals[:, 2].sum()
        slowest += ranks * totals[:, 1].max()
        widths |= {width for pieces in by_rank for width in pieces[:, 0].tolist()}
    if not positions:
        return Waste()
    return Waste(padding / positions, 1 - positions / slowest if len(widths) > 1 else 0.0)


def read_timeline(log: TraceLog, ranks: int, end: int, command: str, ending: str) -> Timeline:
    tracks, widths = zip(*(_read_track(log, rank, end) for rank in range(ranks)), strict=True)
    return Timeline(command, ending, (end - log.origin) / 1e9, widths[0] / 1e9, list(tracks))


def _read_track(log: TraceLog, rank: int, end: int) -> tuple[Track, int]:
    origin, path = log.origin, log.summary(rank)
    summary = Summary.load(path) if path.exists() else Summary(origin, origin)
    marks = in_order(log.ring(rank).read_bytes(), origin)
    if not marks.size:
        marks = np.array([[origin], [STARTING]])
    marks = np.hstack([marks, [[end], [NOTHING]]])

    head = summary.head[:, summary.head[0] < marks[0, 0]]
    is_abridged = bool(head.size) and head.size == summary.head.size
    if is_abridged:
        head[1, -1] = NOTHING
    summary.add(marks[:, marks[0] >= summary.until])

    lines = log.names(rank).read_text().split("\n")[:-1] if log.names(rank).exists() else []
    device, *names = [json.loads(line) for line in lines] or [None]
    names = [_OTHER_CALLS, *names]
    spans = list(_spans(np.hstack([head, marks]).T.tolist(), origin, names))
    calls = {name: row for name, row in zip(names, summary.calls, strict=False) if row.any()}
    return Track(device, spans, is_abridged, summary.bins, calls), summary.width


def _spans(marks: list[list[int]], origin: int, names: list[str]) -> Iterator[Span]:
    for (moment, code), (following, _) in pairwise(marks):
        start, end = (moment - origin) // 1000, (following - origin) // 1000
        detail, activity = divmod(code, DETAIL)
        if start == end or activity == NOTHING:
            continue
        if activity in (WAITING, EXCHANGING):
            yield Span(start, end, activity, call=names[detail if detail < len(names) else 0])
        else:
            yield Span(
                start, end, activity, step=detail if activity == COMPUTING and detail else None
            )
