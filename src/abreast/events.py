"""What observers can watch: `abreast check` and `--trace`.

No result depends on an event, and no listener talks to other ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, ParamSpec

from abreast.pieces import Loop

_Arguments = ParamSpec("_Arguments")


class Event(list[Callable[_Arguments, None]], Generic[_Arguments]):
    """A list of listeners. Most are empty, so what runs at every step asks `if event:` first."""

    def emit(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        for listener in self:
            listener(*args, **kwargs)


class Events:
    """In the order in which they happen."""

    def __init__(self) -> None:
        self.replicated: Event[[object]] = Event()
        """This module or parameter has just been replicated or sharded."""
        self.batch_wanted: Event[[object]] = Event()
        """This loader begins to load its next batch, or to wait for its workers."""
        self.batch_handed: Event[[object, object]] = Event()
        """This loader hands out this batch."""
        self.loop_began: Event[[Loop]] = Event()
        self.piece_began: Event[[Loop]] = Event()
        self.sharded_gradient: Event[[Any, Any]] = Event()
        """A backward pass on this rank has given this sharded parameter this whole gradient."""
        self.loop_done: Event[[Loop, bool]] = Event()
        """The user's code goes on after the loop, in which this rank has made a gradient or not."""
        self.loader_ran_out: Event[[object]] = Event()
        """An iteration over this loader came to its end."""
        self.saving_began: Event[[]] = Event()
        self.saving_ended: Event[[]] = Event()
        """Training pauses for a checkpoint between these two."""
