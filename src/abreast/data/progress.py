"""Say how far the whole job has come: a bar where someone watches, sparse lines in a log."""

from __future__ import annotations

import math
import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from abreast import settings
from abreast.comm.scope import Scope
from abreast.launch import link
from abreast.launch.bar import Bar, Reading, TerminalBar, find_bar

_SECONDS_A_FRAME = 0.1
_SECONDS_A_LINE = 30.0
_FRAMES_AVERAGED = 100


class _SupervisorsBar(Bar):
    """A supervised rank writes to pipes, so its supervisor draws for it."""

    def show(self, owner: int, reading: Reading | None) -> None:
        link.tell("progress", (owner, reading))


class Progress:
    """Counts what all ranks have done together. Rank 0 alone shows it.

    `wanted` is the loader's `progress=`. With True, a log also gets a first and a last line.
    """

    def __init__(self, scope: Scope, wanted: bool | None, unit: str = "samples") -> None:
        self._scope, self._wanted, self._unit = scope, wanted, unit
        self._seconds_a_line = self._until_line = _seconds_a_line()
        self._is_open = False
        self._bar: Bar | None = None
        self._label, self._offset = "", 0
        self._total: int | None = None
        self._steps = self._samples = self._logged_at = 0
        self._marks: deque[tuple[float, int, int]] = deque()
        self._due = self._line_due = math.inf

    def another(self) -> Progress:
        """Return one with the same settings, for a pass that may run while this one does."""
        return Progress(self._scope, self._wanted, self._unit)

    def begin(self, label: str, done: int, total: int | None) -> None:
        """Start showing, or go on under another label or from another count."""
        self._label, self._offset, self._total = label, done - self._steps, total
        scope = self._scope
        is_in_a_map = scope.alone and not scope.on_main
        is_off = self._wanted is False or self._seconds_a_line == math.inf
        if self._is_open or is_in_a_map or is_off:
            return
        self._is_open = True
        if link.is_supervised():
            self._bar = _SupervisorsBar() if link.HAS_BAR in os.environ else None
        else:
            self._bar = find_bar()
        if isinstance(self._bar, TerminalBar):
            self._bar.guard(id(self))
        if self._scope.rank == 0:
            now = monotonic()
            most = _FRAMES_AVERAGED if self._bar else 2
            self._marks = deque([(now, self._steps, self._samples)], most)
            self._line_due = now + self._until_line
            self._due = now if self._bar else self._line_due
            if self._wanted:
                self._log(Reading(label, done, total))

    def advance(self, samples: int, steps: int = 1) -> None:
        self._steps += steps
        self._samples += samples
        if monotonic() >= self._due:
            self._report()

    def close(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # A loader's iterator can outlive this module's names.
            return
        if self._is_open and self._scope.rank == 0:
            # Only time under way counts: short epochs add up, and waiting for a turn does not.
            self._until_line = self._line_due - monotonic()
            if self._bar is not None:
                self._bar.show(id(self), None)
            if self._wanted and self._steps > self._logged_at:
                self._log(self._read(monotonic()))
        if isinstance(self._bar, TerminalBar):
            self._bar.release(id(self))
        self._is_open, self._bar, self._due = False, None, math.inf

    def _report(self) -> None:
        now = monotonic()
        reading = self._read(now)
        if now >= self._line_due:
            self._line_due = now + self._seconds_a_line
            self._log(reading)
        if self._bar is not None:
            self._bar.show(id(self), reading)
        self._due = now + _SECONDS_A_FRAME if self._bar else self._line_due

    def _read(self, now: float) -> Reading:
        self._marks.append((now, self._steps, self._samples))
        then, steps, samples = self._marks[0]
        seconds, done, total = max(now - then, 1e-9), self._offset + self._steps, self._total
        left = None
        if total is not None and done <= total and self._steps > steps:
            left = (total - done) * seconds / (self._steps - steps)
        speed = (self._samples - samples) / seconds
        return Reading(self._label, done, total, speed, self._unit, left)

    def _log(self, reading: Reading) -> None:
        self._logged_at = self._steps
        if self._bar is not None:
            link.tell("log", reading.line())
        else:
            with suppress(OSError):  # A full disk under the log is no reason to lose the run.
                print(reading.line(), file=sys.stderr, flush=True)


def _seconds_a_line() -> float:
    typed = settings.variable("ABREAST_PROGRESS")
    if typed is None:
        return _SECONDS_A_LINE
    return (
        math.inf if typed.lower() in ("off", "0") else settings.seconds("ABREAST_PROGRESS", typed)
    )
