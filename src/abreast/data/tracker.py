"""Keep a loader's place: which passes count as epochs, and which batches a checkpoint has done.

A loader *trains* once a gradient or an optimizer step has come of its batches, or a checkpointer
says so. From then on a pass without either is a *look*, and leaves the place as it found it.
Nothing says beforehand which a pass will be, so each moves `cursor`, and a look moves it back.
`saved` follows only as far as is certain.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from abreast.comm.scope import Scope
from abreast.data.seeding import Draw, Drawn
from abreast.data.source import Place


class Beginning(NamedTuple):
    """What it takes, beside the seed, to run an epoch a second time."""

    carried: dict[str, Any]
    earlier_seeds: list[Drawn]


class Cursor(NamedTuple):
    place: Place
    step: int
    draw: Draw | None = None
    """Where the seed came from, if it was drawn."""
    beginning: Beginning | None = None
    """None until the epoch has begun."""
    is_spent: bool = False
    """Whether a pass was given up here, so that the next one starts the next epoch."""

    def at_epoch(self, epoch: int) -> Cursor:
        place = Place(self.place.seed, epoch, first_epoch=self.place.first_epoch)
        return Cursor(place, self.step, self.draw)

    def next_epoch(self) -> Cursor:
        return self.at_epoch(self.place.epoch + 1)


@dataclass
class Pass:
    """One `for batch in loader`."""

    number: int
    line: str
    """Where in the script it is."""
    is_a_look: bool
    """Whether that is known from its start."""
    before: Cursor
    saved_before: Cursor
    start: Cursor
    loads: int
    work: int
    """The gradients and optimizer steps there had been when it was last looked at."""
    has_trained: bool = False
    handed: int = 0
    left_behind: int = 0
    """The step after the last batch whose successor was asked for."""
    has_looped: bool = False
    latest: Cursor | None = None
    """The place after its last batch done."""
    end: Cursor | None = None
    """The place after it, if it ran out."""
    is_open: bool = True
    has_looped_late: bool = False
    batches: int = 0
    """The batches that all loaders had done when it last moved."""


class Tracker:
    def __init__(self, scope: Scope, start: Cursor, has_steps: bool) -> None:
        self._scope, self._has_steps = scope, has_steps
        self._cursor = self._saved = self._before_looks = start
        self.trains = False
        self._has_trained = False
        self.has_epochs = False
        """Whether the script has asked for the epoch, or set it."""
        self.passes = self.loads = 0
        self.looks: dict[str, int] = {}
        """The lines that have only looked, and how often they did more than peek."""
        self._is_just_loaded = False
        self._open: list[Pass] = []
        self._last: Pass | None = None
        self._training_line: str | None = None
        self._training_pass = -1
        self._loops = self._loops_when_handed = 0
        self._fetches_ahead = False
        self._ended_at = 0

    @property
    def cursor(self) -> Cursor:
        """The place after the last batch that was looped over, or left behind for the next."""
        self._catch_up()
        return self._cursor

    @property
    def saved(self) -> Cursor:
        """The place from which a resumed run would miss nothing."""
        self._catch_up()
        return self._saved

    @property
    def has_trained(self) -> bool:
        self._catch_up()
        return self._has_trained

    @property
    def is_iterating(self) -> bool:
        return bool(self._open)

    @property
    def pass_has_trained(self) -> bool:
        self._catch_up()
        current = self._open[-1] if self._open else self._last
        return current is not None and current.has_trained

    @property
    def pass_is_a_look(self) -> bool:
        return bool(self._open) and self._open[-1].is_a_look

    def mark_training(self) -> None:
        """Take note that the loader is for training, and so that its passes so far were looks."""
        self._catch_up()
        if not self.trains and not self._open:
            self._cursor = self._saved = self._before_looks
        self.trains = True

    def move_to(self, cursor: Cursor) -> None:
        self._cursor = self._saved = self._before_looks = cursor
        self._last = None

    def load(self, cursor: Cursor, habits: Mapping[str, Any]) -> None:
        self.move_to(cursor)
        self.looks = dict(habits.get("looks", {}))
        self.trains = self.trains or habits.get("trains", False)
        self._training_line = habits.get("training_line")
        self._fetches_ahead = habits.get("fetches_ahead", False)
        self.loads += 1
        self._is_just_loaded = True

    def to_save(self, *, first: Tracker | None = None) -> Cursor:
        """Return `saved`, or the next epoch if the script has left this one for good.

        `first` is the loader that sets the run's epochs, if that is another.
        """
        saved = self.saved
        if not self._cursor.is_spent or self._open:
            return saved
        # As `zip` leaves the longer of two.
        is_over = first is not None and first is not self and first._went_on_since(self._ended_at)
        # A script with no epochs, or one that an exception is ending, has only been stopped.
        if self.trains and not self._has_steps and sys.exc_info()[1] is None:
            is_over = is_over or self.has_epochs or saved.place.epoch > 0
        return self._cursor.next_epoch() if is_over else saved

    def habits(self) -> dict[str, Any]:
        """Return how the script uses the loader, which a resumed run must know from its start."""
        # In mid-epoch, the line that trains must find its place again, even if it also looks.
        training = self._training_line if self._saved.place.position else None
        return {
            "trains": self.trains,
            "looks": {line: times for line, times in self.looks.items() if line != training},
            "training_line": self._training_line,
            "fetches_ahead": self._fetches_ahead,
        }

    def _went_on_since(self, batches: int) -> bool:
        return bool(self._open) or (not self._cursor.is_spent and self._ended_at >= batches)

    # The life of a pass.

    def count_twins(self, line: str) -> int:
        """Return how many passes this line has only just begun, as in `zip(loader, loader)`."""
        return sum(other.line == line and other.latest is None for other in self._open)

    def close_looks(self) -> None:
        """End passes that have not trained, since a script may hold on to an iterator for ever.

        One that goes on after all is opened again.
        """
        while self.trains and self._open and not self.pass_has_trained:
            self.close(self._open[-1])

    def open(self, line: str, is_a_look: bool, start: Cursor) -> Pass:
        current = Pass(
            self.passes, line, is_a_look, self.cursor, self._saved, start, self.loads, self._work()
        )
        self._open.append(current)
        self.passes += 1
        self._cursor = start
        return current

    def begin_epoch(self, current: Pass, start: Cursor) -> None:
        if current.loads != self.loads:  # Rolled back in its midst.
            current.before = current.saved_before = self._cursor
            current.loads, current.latest = self.loads, None
        self._cursor = current.start = start
        current.end = None
        is_level = self._saved.step == start.step or not self._fetches_ahead
        if is_level and not current.is_a_look and (current.has_trained or len(self._open) == 1):
            self._saved = start

    def hand_out(self, current: Pass) -> None:
        current.handed += 1
        current.work, self._loops_when_handed = self._work(), self._loops

    def loop_ended(self, current: Pass, after: Cursor) -> None:
        """A loop over the batch that leads to `after` has ended, maybe long after it came."""
        is_old = after.step <= self._saved.step or self._is_overtaken(current)
        if current.loads != self.loads or (is_old and not current.is_open):
            return
        self._loops += 1
        current.has_looped = True
        if current.latest is None or after.step > current.latest.step:
            self._advance(current, after)
        elif self._saved.step < after.step <= current.left_behind:
            self._fetches_ahead = True
        if current.is_open or self._work() != current.work:
            self._notice_training(current)
        if not current.is_open:
            self._last, current.has_looped_late = current, True
        if (current.has_trained or not self.trains) and after.step > self._saved.step:
            self._saved = current.end if current.end and after is current.latest else after

    def leave_behind(self, current: Pass, after: Cursor) -> None:
        """The batch after the one that leads to `after` is asked for."""
        if not current.is_open:
            if self._is_overtaken(current):
                return
            current.is_open, self._cursor = True, after
            self._open.append(current)
        current.left_behind = after.step
        if current.latest is not after:
            self._advance(current, after)
        has_worked = self._work() != current.work
        if has_worked:
            self._notice_training(current)
        # One that nobody has looped over may only have been fetched ahead. It is done if the
        # script trains on it in some other way, or never loops at all.
        is_done = has_worked and self._loops == self._loops_when_handed
        if is_done or not (self._loops or self.trains):
            self._saved = after

    def end_epoch(self, current: Pass, end: Cursor) -> None:
        if not current.is_open:
            return
        self._cursor = current.end = end
        is_level = self._saved.step == end.step or not self._fetches_ahead
        if is_level and (current.has_trained or not self.trains):
            self._saved = end

    def close(self, current: Pass) -> None:
        if not current.is_open:
            return
        self._open = [other for other in self._open if other is not current]
        current.is_open, self._last = False, current
        self._ended_at = current.batches = self._scope.batches
        own = current.start, current.latest, current.end
        if current.loads != self.loads or not any(self._cursor is cursor for cursor in own):
            return
        if current.latest is not None and self._work() != current.work:
            self._notice_training(current)
        current.work = self._work()
        if current.has_trained:
            return
        if current.end is not None and not current.is_a_look:
            # The empty rest of a resumed epoch, or one whose batches were all skipped.
            is_skipped = current.line == self._training_line and not current.has_looped
            if not current.handed or is_skipped:
                if not current.handed or not self._fetches_ahead:
                    self._saved = current.end
                return
        if current.line in self.looks or not self._is_just_loaded:
            self.looks[current.line] = self.looks.get(current.line, 0) + bool(current.latest)
        if self.trains or (current.latest is None and current.end is None):
            self._cursor = current.before
            if not self._open:
                self._saved = current.saved_before

    def _is_overtaken(self, current: Pass) -> bool:
        return self._training_pass > current.number

    def _advance(self, current: Pass, after: Cursor) -> None:
        if not current.is_open and current.latest is None and current.line in self.looks:
            self.looks[current.line] += 1  # What seemed a peek.
        current.latest = after
        if current.is_open or current.has_trained or not self.trains:
            self._cursor = after
        self._scope.batches += 1
        current.batches = self._scope.batches

    def _notice_training(self, current: Pass) -> None:
        if current.has_trained or self._work() == current.work or current.latest is None:
            return
        current.has_trained = self._has_trained = self.trains = True
        current.is_a_look = self._is_just_loaded = False
        self._training_line, self._training_pass = current.line, current.number
        self.looks.pop(current.line, None)
        if not current.is_open and not self._open:
            self._cursor = current.end or current.latest

    def _catch_up(self) -> None:
        """Notice a backward pass or an optimizer step that came after the batch's loop."""
        current = self._open[-1] if self._open else self._last
        if current is None or current.has_trained:
            return
        if not (current.has_looped if current.is_open else current.has_looped_late):
            return
        if current.loads == self.loads and current.batches == self._scope.batches:
            self._notice_training(current)
            if current.has_trained and current.latest is not None:
                self._saved = current.end or current.latest

    def _work(self) -> int:
        return self._scope.gradients + self._scope.optimizer_steps
