"""Tell which request for a batch begins a turn of the script's loop, where a resumed run begins.

With `for batch in loader`, each does. But a GAN may call `next` once for each of its optimizers,
and only the first of those calls is between two steps.
"""

from __future__ import annotations

import inspect
import sys
from types import FrameType

from abreast.errors import is_machinery
from abreast.runtime.introspection import is_looping


class BatchRequests:
    """Of one loader. Call its methods from within the request."""

    def __init__(self) -> None:
        self._first = self._last = _asker()
        self._has_others = self._has_come_back = False

    def begins_a_turn(self) -> bool:
        if (asker := _asker()) is None:
            return True
        last, self._last = self._last, asker
        if asker == self._first:
            self._has_come_back = True
            return asker != last or not self._has_others
        self._has_others = True
        return asker == last and not self._has_come_back  # The first call only fetched ahead.


def _asker() -> list[int] | None:
    """Return where each caller is, or None for a `for` statement. Generators do not count."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        frame.f_code.co_flags & inspect.CO_GENERATOR or is_machinery(frame.f_code.co_filename)
    ):
        frame = frame.f_back
    if frame is None or is_looping(frame):
        return None
    places: list[int] = []
    while frame is not None:
        places += frame.f_code.co_firstlineno, frame.f_lineno
        frame = frame.f_back
    return places
