"""Turn what became of each rank into one short report."""

from __future__ import annotations

import io
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, redirect_stderr
from typing import NamedTuple

from abreast.errors import (
    AbreastError,
    OutOfStep,
    RankFailed,
    Stalled,
    group_ranks,
    is_machinery,
    is_users,
    name_ranks,
    rank_table,
)

_MOST_FRAMES = 6
_MOST_LINES = 31
_PEER_GONE = re.compile(r"gloo.*(Connection (reset|closed) by peer|Broken pipe)")
_SIGNAL_HINTS = {
    "SIGKILL": "If nobody sent it, the kernel ran out of memory: see `dmesg`.",
    "SIGSEGV": "Native code crashed.",
    "SIGABRT": "Native code gave up.",
    "SIGBUS": "A mapped file could not be read or grown: is /dev/shm or a disk full?",
}


class Story(NamedTuple):
    """Why one rank failed. Ranks with the same `summary` are reported together."""

    summary: str
    headline: str
    """What follows the rank's name, such as `raised at train.py:41`."""
    details: str = ""
    echo: bool = False
    """Whether it only follows from another rank's failure."""
    is_everyones: bool = False
    """Whether it is about all ranks, so that the one that raised it is no more to blame."""
    lost_a_peer: bool = False
    """Whether a call straight to torch found a rank gone, whose own end may be heard of later."""


def story_of_exception(error: BaseException) -> Story:
    """Tell of an exception in a few lines, with the user's frames and without the machinery's."""
    frames = traceback.extract_tb(error.__traceback__)
    message = _message(error)
    lines = format_frames(frames)
    if lines:
        lines.insert(0, "Traceback (most recent call last):")
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    ending = [f"(after {_message(cause).splitlines()[0]})"] if cause is not None else []
    lines += _clip(message.splitlines(), _MOST_LINES - len(lines) - len(ending)) + ending

    own = [f for f in frames if is_users(f.filename)]
    own = own or [f for f in frames if not is_machinery(f.filename)]
    line = f"{os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""
    site = f" at {line}" if line else ""
    # An error about the ranks names each one's line itself, so it is one story wherever raised.
    summary = message if isinstance(error, AbreastError) else message + site
    echo = any(isinstance(e, RankFailed) and e.rank is not None for e in (error, cause))
    if isinstance(error, Stalled) or (isinstance(error, OutOfStep) and line in message):
        details = "\n".join(_clip(message.splitlines(), _MOST_LINES))
        return Story(summary, f"raised{site}", details, echo, is_everyones=True)
    lost_a_peer = _PEER_GONE.search(message) is not None
    return Story(summary, f"raised{site}", "\n".join(lines), echo, lost_a_peer=lost_a_peer)


def pass_to_hook(hook: Callable[..., object], error: BaseException) -> None:
    """Let an exception hook hear of an error that is reported already, without printing it."""
    if hook is not sys.__excepthook__:
        # The hook that `init_process_group` installs only prints, but may wrap one that does more.
        is_torchs = str(getattr(hook, "__module__", "")).startswith("torch.")
        with redirect_stderr(io.StringIO()) if is_torchs else nullcontext():
            hook(type(error), error, error.__traceback__)


def story_of_exit(code: int, message: str = "") -> Story:
    """Tell of an end with `code`, which is negative for a signal, or by `sys.exit(message)`."""
    if code > 0:
        headline = f"exited with code {code}"
        details = "\n".join(_clip(message.splitlines(), _MOST_LINES))
        return Story(f"{headline}: {details}" if details else headline, headline, details)
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return Story(f"killed by {name}", f"was killed by {name}", _SIGNAL_HINTS.get(name, ""))


def format_frames(frames: Sequence[traceback.FrameSummary], most: int = _MOST_FRAMES) -> list[str]:
    """Format at most `most` frames: the user's innermost, then the very last if a library's."""
    chosen = [f for f in frames if is_users(f.filename)]
    chosen = chosen or [f for f in frames if not is_machinery(f.filename)]
    ours = f"{os.sep}abreast{os.sep}"
    if frames and frames[-1] not in chosen[-1:] and ours not in frames[-1].filename:
        chosen.append(frames[-1])
    lines = []
    for frame in chosen[-most:]:
        lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
        if frame.line:
            lines.append(f"    {frame.line}")
    return lines


def first_cause(stories: Mapping[int, Story]) -> int:
    """Return the rank whose failure came first. `stories` is in the order of their arrival."""
    return min(stories, key=lambda rank: (stories[rank].echo, stories[rank].lost_a_peer))


def compose(stories: Mapping[int, Story]) -> str:
    """Report the first cause in full and any other in a line. Under 40 lines at any size."""
    first = stories[first_cause(stories)]
    if first.echo:
        return "\n".join(_clip(first.summary.splitlines(), _MOST_LINES))
    causes = {rank: story.summary for rank, story in stories.items() if not story.echo}
    same = group_ranks(causes)[first.summary]
    headline = first.headline.replace("was ", "were ", 1) if same[1:] else first.headline
    parts = ["" if first.is_everyones else f"{name_ranks(same)} {headline}.", first.details]
    others = {
        rank: text.splitlines()[0][:160]
        for rank, text in causes.items()
        if rank not in same and not (first.is_everyones and stories[rank].is_everyones)
    }
    if others:
        parts += ["Other failures:", rank_table(others, most=3)]
    return "\n".join(part for part in parts if part)


def _message(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).rstrip()


def _clip(lines: list[str], most: int) -> list[str]:
    if len(lines) <= most:
        return lines
    head = most // 2
    tail = most - head - 1
    return [*lines[:head], f"[{len(lines) - head - tail} lines left out]", *lines[-tail:]]
