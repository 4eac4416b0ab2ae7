"""What a rank's main thread and its watchdog tell each other. It costs a few assignments."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from abreast.comm.fingerprint import Call
from abreast.errors import AbreastError, RankFailed, Stalled, call_site
from abreast.events import Event

_SECONDS_FOR_A_VERDICT = 3.0


class Verdict(NamedTuple):
    """Why no collective after number `after` can end."""

    message: str
    after: int
    culprit: int | None
    """The rank that failed, or None for a stall."""


class Heartbeat:
    def __init__(self) -> None:
        self.entered = 0
        self.finished = 0
        """The collectives that this rank has begun and ended. It waits while they differ."""
        self.call = Call("a collective")
        self.batches = 0
        """The batches that all loaders have done together."""
        self.disagreements = 0
        """How many rounds have ended in an error on all ranks."""
        self.refusals = 0
        """How many errors have told the user what is wrong with a call or a loop."""
        self.work = 0
        """Counts other signs of life: pieces, items of a map."""
        self.patient = False
        """Whether the rank that this one waits for may take as long as it likes."""
        self.backward_may_wait = False
        """Whether there is a model under DDP or FSDP, whose backward pass waits for other ranks."""
        self.verdict: Verdict | None = None
        self.has_lost_rank_0 = False
        """Whether rank 0's watchdog has gone, or no longer answers."""
        self.stalled: Event[[]] = Event()
        """The verdict is a stall. The watchdog's thread emits it, and must not be held up."""
        self.leaving: Event[[str]] = Event()
        """This rank is about to end at once, and the others are to hear why."""
        self.giving_up: list[Callable[[AbreastError], object]] = []
        """Called before the watchdog ends a process whose main thread cannot raise."""
        self.blocked_in: int | None = None
        """The collective for which this rank is inside torch, where no verdict reaches it."""
        self._on_device: tuple[int, Callable[[], bool]] | None = None
        """The last collective that was queued on an accelerator, and what says if it has ended."""
        self._seen_to_end: object = None
        self.round_began: Event[[int, Call | None]] = Event()
        """This rank enters the round of this number. With no call, it goes on with the last."""
        self.round_ended: Event[[int]] = Event()

    @property
    def is_waiting(self) -> bool:
        return self.entered != self.finished or self.blocked_in is not None

    def enter(self, call: Call | None) -> int:
        """Begin a collective, and return its number."""
        if self.entered != self.finished:
            self.keep_waiting()
            raise RankFailed(
                f"the collective at {call_site()} cannot run, because an earlier one was "
                "interrupted, or is still under way in another thread."
            )
        self.call = call or self.call
        self.entered += 1
        if self.round_began:
            self.round_began.emit(self.entered, call)
        return self.entered

    def queue(self, has_ended: Callable[[], bool]) -> None:
        """The collective under way, or the next, has work on the accelerator. The host goes on."""
        self._on_device = self.finished + 1, has_ended

    def device_is_in_a_collective(self, after: int = 0) -> bool:
        """Say whether the accelerator has yet to end a collective whose number is above `after`.

        Ask seldom: a question from another thread spoils the capture of a CUDA graph.
        """
        last = self._on_device
        if last is None or last is self._seen_to_end or last[0] <= after:
            return False
        try:
            if not last[1]():
                return True
        except RuntimeError:  # The device has failed, and tells the main thread itself.
            pass
        self._seen_to_end = last
        return False

    def keep_waiting(self) -> None:
        """Raise if the collective under way cannot end."""
        verdict = self.verdict
        if verdict is None or self.entered <= verdict.after:
            return
        raise self.error_for(verdict, call_site())

    def error_for(self, verdict: Verdict, site: str) -> AbreastError:
        if verdict.culprit is None:
            return Stalled(verdict.message)
        waiting = f"The others were waiting for it in {self.call.name} at {site}."
        return RankFailed(f"{verdict.message} {waiting}", verdict.culprit)

    def explain(self, error: BaseException) -> AbreastError:
        """Return the real cause of a lost connection, which is seldom the rank at its far end."""
        deadline = time.monotonic() + _SECONDS_FOR_A_VERDICT
        try:
            while time.monotonic() < deadline:
                self.keep_waiting()
                time.sleep(0.01)
        except AbreastError as cause:
            return cause
        return RankFailed(f"the connection between the ranks broke at {call_site()}: {error}")

    @contextmanager
    def waiting_in(self, call: Call) -> Iterator[None]:
        """Watch over a wait inside torch.distributed that every rank goes through."""
        number = self.blocked_in = self.enter(call)
        try:
            yield
        except RuntimeError as error:
            raise self.explain(error) from error
        finally:
            self.blocked_in = None
        self.finished = number
        self.round_ended.emit(number)

    @contextmanager
    def asking_rank_0(self, call: Call) -> Iterator[None]:
        """Watch over a request to the store, which is no collective and so has no number."""
        self.call, self.blocked_in = call, self.entered + 1
        try:
            yield
        except RuntimeError as error:
            self.entered += 1
            raise self.explain(error) from None
        finally:
            self.blocked_in = None

    @contextmanager
    def patiently(self) -> Iterator[None]:
        self.patient = True
        try:
            yield
        finally:
            self.patient = False
