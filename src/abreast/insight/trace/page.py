"""Draw a timeline as one HTML page, with no script and nothing to fetch.

The page is built as a tree of elements, so whatever a name holds, it is written out as text.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import timedelta
from importlib.resources import files
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from abreast.insight.trace.log import ACTIVITIES, STARTING, Seconds
from abreast.insight.trace.timeline import Span, Timeline
from abreast.insight.trace.verdict import Finding

_SHOWN = ACTIVITIES[:STARTING]
_SPANS_CLOSE_UP = 48
_CALLS_SHOWN = 8
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(timeline: Timeline, findings: Sequence[Finding], trace_name: str) -> str:
    html = Element("html", lang="en")
    head = _add(html, "head")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
    _add(head, "title", f"Trace of {timeline.command}")
    _add(head, "style", files("abreast.insight.trace").joinpath("page.css").read_text())

    body = _add(html, "body")
    _verdict(body, timeline, findings)
    if any(track.device for track in timeline.tracks):
        _shares(body, timeline)
        _whole_run(body, timeline)
        _close_up(body, timeline)
        _calls(body, timeline)
    note = f"For each step, open {trace_name} in Perfetto (ui.perfetto.dev)."
    if any(track.is_abridged for track in timeline.tracks):
        note += " Of so long a run it has the first and the last steps, and sums for the rest."
    _add(body, "footer", note)
    return f"<!doctype html>\n{tostring(html, 'unicode', method='html')}\n"


def duration(seconds: float) -> str:
    """
    >>> duration(0.00213), duration(12.34), duration(4000)
    ('2.1 ms', '12.3 s', '1:06:40')
    """
    if seconds >= 120:
        return str(timedelta(seconds=round(seconds)))
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def _verdict(body: Element, timeline: Timeline, findings: Sequence[Finding]) -> None:
    _add(_add(body, "p", kind="command"), "code", timeline.command)
    for place, finding in enumerate(findings):
        _prose(_add(body, "h3" if place else "h1"), finding.headline)
        if finding.advice:
            _prose(_add(body, "p"), finding.advice)
    length = (
        f"The run took {duration(timeline.seconds)}. Its start-up, {duration(timeline.start_up)}, "
        "is left out below."
    )
    if any(track.device not in (None, "cpu") for track in timeline.tracks):
        length += " Times are the host's: work on a device counts where the host waits for it."
    _add(body, "p", length, kind="aside")
    if timeline.ending:
        _add(body, "pre", timeline.ending)


def _shares(body: Element, timeline: Timeline) -> None:
    _add(body, "h2", "Where the time went")
    legend = _add(body, "p", kind="legend")
    for name in _SHOWN:
        _add(_add(legend, "span"), "i", kind=name).tail = name
    chart = _add(body, "div", kind="chart", id="shares")
    for rank, track in enumerate(timeline.tracks):
        _add(chart, "span", f"rank {rank}")
        bar = _add(chart, "div", kind="bar")
        for name, share in zip(_SHOWN, track.shares(), strict=True):
            text, title = f"{share:.0%}" if share >= 0.04 else "", f"{name}: {share:.1%}"
            _add(bar, "div", text, kind=name, style=f"width:{share:.2%}", title=title)


def _whole_run(body: Element, timeline: Timeline) -> None:
    _add(body, "h2", "From start to end")
    chart, (edges, columns) = _add(body, "div", kind="chart", id="whole"), timeline.columns()
    for rank, shares in enumerate(columns):
        picture = _strip(chart, rank, f"0 0 {len(shares)} 100", "tall")
        # Each layer is filled from its top down, and the next one covers the lower part.
        for name, top in reversed(list(zip(_SHOWN, shares.cumsum(1).T, strict=False))):
            outline = "".join(f"V{100 - 100 * height:.0f}h1" for height in top)
            _add(_add(picture, "path", kind=name, d=f"M0 100{outline}V100z"), "title", name)
    _axis(chart, edges[0], edges[-1])


def _close_up(body: Element, timeline: Timeline) -> None:
    spans = [s for s in max((t.spans for t in timeline.tracks), key=len) if s.activity != STARTING]
    spans = spans[max(0, min(3 * len(spans) // 4, len(spans) - _SPANS_CLOSE_UP)) :]
    if not spans:
        return
    start, end = spans[0].start, spans[:_SPANS_CLOSE_UP][-1].end
    _add(body, "h2", f"Close up, at {duration(start / 1e6)}")
    chart = _add(body, "div", kind="chart", id="close")
    for rank, track in enumerate(timeline.tracks):
        picture = _strip(chart, rank, "0 0 1000 1", "low")
        within = [span for span in track.spans if span.end > start and span.start < end]
        for span in within[: 4 * _SPANS_CLOSE_UP]:
            left, right = np.interp([span.start, span.end], [start, end], [0, 1000])
            box = {"x": f"{left:.2f}", "width": f"{right - left:.2f}", "height": "1"}
            _add(_add(picture, "rect", kind=ACTIVITIES[span.activity], **box), "title", _tip(span))
    _axis(chart, 0, (end - start) / 1e6)


def _tip(span: Span) -> str:
    detail = f" in {span.call}" if span.call else f" step {span.step}" if span.step else ""
    return f"{ACTIVITIES[span.activity]}{detail}: {duration((span.end - span.start) / 1e6)}"


def _calls(body: Element, timeline: Timeline) -> None:
    means: dict[str, Seconds] = {}
    for track in timeline.tracks:
        for name, seconds in track.calls.items():
            means[name] = means.get(name, 0) + seconds / len(timeline.tracks)
    if not means:
        return
    _add(body, "h2", "Time in each call, for the average rank")
    _add(body, "p", "Ranks wait in whichever call comes next after a delay.", kind="aside")
    table = _add(body, "table")
    rows = sorted(means.items(), key=lambda pair: -pair[1].sum())[:_CALLS_SHOWN]
    header = _add(table, "tr")
    for text in ("call", "waiting", "exchanging"):
        _add(header, "th", text)
    for name, seconds in rows:
        row = _add(table, "tr")
        _prose(_add(row, "td"), name)
        for spent in seconds:
            _add(row, "td", duration(spent))


def _strip(chart: Element, rank: int, view: str, kind: str) -> Element:
    _add(chart, "span", f"rank {rank}")
    return _add(chart, "svg", kind=kind, viewBox=view, preserveAspectRatio="none")


def _axis(chart: Element, start: float, end: float) -> None:
    axis = _add(chart, "div", kind="axis")
    for moment in np.linspace(start, end, 5):
        _add(axis, "span", duration(moment))


def _prose(parent: Element, text: str) -> None:
    """Set what is between backticks as code."""
    parent.text, *parts = re.split("`(.+?)`", text)
    for code, after in zip(parts[::2], parts[1::2], strict=True):
        _add(parent, "code", code).tail = after


def _add(parent: Element, tag: str, text: str = "", kind: str = "", **attributes: str) -> Element:
    element = SubElement(parent, tag, {"class": kind, **attributes} if kind else attributes)
    element.text = text
    return element
