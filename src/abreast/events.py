"""Who listens to what, so that a lower layer can be heard without knowing by whom."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, ParamSpec

from abreast.answers import Notes
from abreast.scope import Loop

_Arguments = ParamSpec("_Arguments")


class Event(Generic[_Arguments]):
    """Calls its listeners in the order in which they came. Their errors go to the caller."""

    def __init__(self) -> None:
        self._listeners: tuple[Callable[_Arguments, None], ...] = ()

    def listen(self, listener: Callable[_Arguments, None]) -> None:
        self._listeners = (*self._listeners, listener)

    def forget(self, listener: Callable[_Arguments, None]) -> None:
        self._listeners = tuple(other for other in self._listeners if other != listener)

    def emit(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        for listener in self._listeners:
            listener(*args, **kwargs)


class Events:
    """Everything that can be listened to, in the order in which it happens."""

    def __init__(self) -> None:
        self.replicated: Event[[object]] = Event()
        """This module or parameter has just been replicated."""
        self.batch_wanted: Event[[object]] = Event()
        """This loader begins to load its next batch, or to wait for its workers."""
        self.batch_due: Event[[object]] = Event()
        """This loader is about to hand out a batch."""
        self.batch_handed: Event[[object, object]] = Event()
        """This loader hands out this batch."""
        self.loop_began: Event[[Loop]] = Event()
        self.piece_began: Event[[Loop]] = Event()
        self.piece_ended: Event[[Loop]] = Event()
        self.loop_closing: Event[[Loop]] = Event()
        """This rank is through. Now is the time to add to `loop.note`."""
        self.loop_ended: Event[[Loop, Notes]] = Event()
        """All ranks are through, and these are their notes."""
        self.loop_left: Event[[Loop]] = Event()
        """A rank left the loop early, so it comes to nothing. Put back what it changed."""
        self.loop_done: Event[[Loop]] = Event()
        """The whole batch's gradient is in `.grad`, and the user's code goes on."""
        self.step_began: Event[[object]] = Event()
        """This optimizer is about to step, on all ranks."""
        self.loader_ran_out: Event[[object]] = Event()
        """An iteration over this loader came to its end."""
        self.saving_began: Event[[]] = Event()
        self.saving_ended: Event[[]] = Event()
        """Training pauses for a checkpoint between these two."""
        self.workers_wanted: Event[[int]] = Event()
        """A loader starts this many worker processes on each rank."""
