"""Put a timeline in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from abreast.insight.trace.log import ACTIVITIES, STARTING, Seconds
from abreast.insight.trace.timeline import Timeline, Track


def render(timeline: Timeline, verdict: str) -> str:
    edges, columns = timeline.columns()
    events = []
    for rank, track in enumerate(timeline.tracks):
        own = [*_names(rank), *_slices(track)]
        if any(other.is_abridged for other in timeline.tracks):
            own += _counters(edges, columns[rank])
        # To Perfetto, number 0 is the kernel's idle task.
        events += [{**event, "pid": rank + 1, "tid": rank + 1} for event in own]
    totals = [track.bins.sum(0).round(6).tolist() for track in timeline.tracks]
    about = {
        "command": timeline.command,
        "verdict": verdict,
        "seconds": [dict(zip(ACTIVITIES, row, strict=False)) for row in totals],
    }
    return json.dumps({"traceEvents": events, "otherData": about}, separators=(",", ":"))


def _names(rank: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}}
    yield {"ph": "M", "name": "thread_name", "args": {"name": f"rank {rank}"}}
    yield {"ph": "M", "name": "process_sort_index", "args": {"sort_index": rank}}


def _slices(track: Track) -> Iterator[dict[str, Any]]:
    for start, end, activity, call, step in track.spans:
        event = {"ph": "X", "name": ACTIVITIES[activity], "ts": start, "dur": end - start}
        if call is not None or step is not None:
            event["args"] = {"step": step} if call is None else {"call": call}
        yield event


def _counters(edges: Seconds, shares: Seconds) -> Iterator[dict[str, Any]]:
    for edge, column in zip(edges.tolist(), (100 * shares).round(1).tolist(), strict=False):
        percents = dict(zip(ACTIVITIES[:STARTING], column, strict=False))
        yield {"ph": "C", "name": "% of time", "ts": round(edge * 1e6), "args": percents}
