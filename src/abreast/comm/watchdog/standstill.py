"""Notice a rank that is stuck in a sample or in its own code, while no other rank waits for it.

That cannot be told from slow work, so it is reported once, and never ends a run.
"""

from __future__ import annotations

import linecache
import re
import threading
import time
from collections.abc import Mapping
from types import FrameType

from abreast.comm.watchdog import TICK, report_after
from abreast.comm.watchdog.diagnosis import (
    Sighting,
    StackTap,
    callers,
    list_sightings,
    main_frame,
    see_self,
)
from abreast.comm.watchdog.heartbeat import Heartbeat
from abreast.errors import is_users, name_ranks
from abreast.runtime.log import say

# Code that is there to wait: for a person, or for ranks that have watchdogs of their own.
_SHELLS = re.compile(
    r"(IPython|ipykernel|marimo|prompt_toolkit|_pyrepl|code|cmd|pdb|getpass|_pydevd_bundle|pydevd"
    r"|abreast\.launch\.(prompts|supervisor))(\.|$)"
)
_READS_A_LINE = re.compile(r"\binput\(|\bstdin\b")


class Standstill:
    """Looks at the main thread from another, once a tick."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._progress: object = None
        self._stack: object = None
        self._without_progress = self._on_one_line = 0.0
        self._has_roamed = False
        self.sighting: Sighting | None = None
        """Where the rank is stuck, for as long as it is."""

    def tick(self, seconds: float, timeout: float) -> bool:
        """Return whether `sighting` has changed."""
        heartbeat, before = self._heartbeat, self.sighting
        progress = heartbeat.entered, heartbeat.finished, heartbeat.work, heartbeat.batches
        has_moved, self._progress = progress != self._progress, progress
        stack = None if has_moved or heartbeat.is_waiting else _working_stack()
        self._without_progress = self._without_progress + seconds if stack else 0.0
        self._on_one_line = self._on_one_line + seconds if stack and stack == self._stack else 0.0
        self._stack = stack
        # Code that goes from line to line is at work, most likely on something that abreast has
        # no part in. It may be an endless loop, though, so that is worth one report in a run.
        is_roaming = self._without_progress >= timeout
        if before is not None:
            self.sighting = before if self._on_one_line or is_roaming else None
        elif self._on_one_line >= report_after(timeout) or (is_roaming and not self._has_roamed):
            self._has_roamed |= is_roaming
            self.sighting = see_self(heartbeat)
        return self.sighting is not before


def _working_stack() -> list[tuple[int, int]] | None:
    """Return what tells one place of the main thread from another, or None if it is idle."""
    with main_frame() as innermost:
        if innermost is None or _is_idle(innermost):
            return None
        return [(id(frame.f_code), frame.f_lineno) for frame in callers(innermost)]


def _is_idle(innermost: FrameType) -> bool:
    # `input` has no frame of its own.
    if _READS_A_LINE.search(
        linecache.getline(innermost.f_code.co_filename, innermost.f_lineno or 0)
    ):
        return True
    for frame in callers(innermost):
        if _SHELLS.match(str(frame.f_globals.get("__name__"))):
            return True
        if is_users(frame.f_code.co_filename):
            return False
    return False


class Reporter:
    """Tells of each place once, so that work which is slow in every epoch does not fill the log."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell(self, sightings: Mapping[int, Sighting]) -> None:
        places = {seen.doing for seen in sightings.values() if seen.state == "busy"}
        if places <= self._told or any(seen.state == "waiting" for seen in sightings.values()):
            return
        self._told |= places
        verb = "has" if len(sightings) == 1 else "have"
        say(
            f"{name_ranks(sightings)} {verb} been in the same code for a long time.\n\n"
            f"{list_sightings(sightings)}\n\n"
            "If that is slow work, all is well: the run goes on, and this is said only once."
        )


def watch_alone(heartbeat: Heartbeat, timeout: float) -> None:
    """Start the watchdog of a world of one."""
    StackTap()
    standstill, reporter = Standstill(heartbeat), Reporter()
    # With no other rank to answer, it can look less often.
    pause = max(TICK, report_after(timeout) / 30)

    def watch() -> None:
        while threading.main_thread().is_alive():
            # Time that passed while this process was suspended does not count.
            if standstill.tick(pause, timeout) and standstill.sighting:
                reporter.tell({0: standstill.sighting})
            time.sleep(pause)

    threading.Thread(target=watch, name="abreast watchdog", daemon=True).start()
