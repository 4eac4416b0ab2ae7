"""The thread on each rank that reports on it, and ends a wait that cannot end well."""

from __future__ import annotations

import hmac
import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

from abreast.comm.watchdog import TICK, abort, report_after
from abreast.comm.watchdog.diagnosis import (
    Sighting,
    describe,
    is_in_debugger,
    main_site,
    see_self,
    stays_in_torch,
)
from abreast.comm.watchdog.heartbeat import Heartbeat, Verdict
from abreast.comm.watchdog.hub import DIAGNOSIS_SECONDS, Hub, died
from abreast.comm.watchdog.messages import JsonSocket
from abreast.comm.watchdog.standstill import Reporter, Standstill
from abreast.errors import AbreastError, RankFailed
from abreast.launch import link
from abreast.launch.report import compose, pass_to_hook, story_of_exception
from abreast.runtime.log import say

_SECONDS_FOR_THE_HUB = 1.0
_SECONDS_TO_GET_OUT = 1.0
_STALLED_ADVICE = (
    "If that is slow work and no fault, raise `init(timeout=...)` or ABREAST_TIMEOUT.\n"
    "Work for rank 0 alone has no limit in `world.on_main(fn)`."
)


def give_up(
    error: AbreastError, heartbeat: Heartbeat | None = None, *, frees_device: bool = False
) -> NoReturn:
    """From another thread, end a process whose main thread is where nothing can be raised."""
    if link.is_supervised():
        link.tell_raised(error)
    else:
        say(f"abreast.{type(error).__name__}: {error}")
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if frees_device:
        abort.hold_main_thread()
    for last_words in heartbeat.giving_up if heartbeat else ():
        last_words(error)
    if frees_device:
        abort.collectives()
    os._exit(1)


def _say_unless_supervised(text: str) -> None:
    if not link.is_supervised():
        say(text)


class Watchdog:
    """Rank 0 passes the `listener` at `address`, and runs the hub too."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        *,
        rank: int,
        size: int,
        address: tuple[str, int],
        listener: socket.socket | None,
        secret: bytes,
        timeout: float,
        look_at: Callable[[int], Sighting],
    ) -> None:
        self._heartbeat, self._rank, self._look_at = heartbeat, rank, look_at
        self.timeout = timeout
        password = hmac.digest(secret, b"watchdog", "sha256").hex()
        self._hub = listener and Hub(listener, size, password, look_at, _say_unless_supervised)
        self._socket = JsonSocket(socket.create_connection(address, timeout=max(timeout, 10)))
        self._socket.send("hello", rank=rank, password=password)

        self._progress_of_all = self._ticks_in_debugger = 0
        self._standstill, self._reporter = Standstill(heartbeat), Reporter()
        self._last_seen = (0, 0)
        self._quiet = self._still = self._trapped = self._unheard = 0.0
        self._asked_at: float | None = None
        self._has_warned = False
        self._is_gone = self._closed = False
        self.has_failed = False
        self._reported = threading.Event()

        heartbeat.leaving.append(self._leave)
        self._pid = os.getpid()
        # Under other launchers a rank may rightly outlive its parent, as with nohup.
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        # A loader worker that kept our socket open would hide this rank's death.
        os.register_at_fork(after_in_child=self._forget_sockets)
        self._earlier_hook, sys.excepthook = sys.excepthook, self._on_exception
        threading.Thread(target=self._watch, name="abreast watchdog", daemon=True).start()

    def close(self) -> None:
        """Tell the others that this rank makes no more calls."""
        self._leave(f"rank {self._rank} left (its script ended or called exit) too early.")
        self._wait_for_device()
        if self._hub:
            # Long enough to report for any rank that this strands.
            self._hub.close(_SECONDS_FOR_THE_HUB)
        self._closed = True

    def _wait_for_device(self) -> None:
        """The other ranks need this one's part in what is queued, unless that can never end."""
        deadline = time.monotonic() + self.timeout
        while self._heartbeat.device_is_in_a_collective() and not self.has_failed:
            if self._is_device_stranded() or time.monotonic() > deadline:
                return
            time.sleep(0.01)

    def _is_device_stranded(self) -> bool:
        verdict = self._heartbeat.verdict
        return verdict is not None and self._heartbeat.device_is_in_a_collective(verdict.after)

    def _leave(self, message: str) -> None:
        if not self._is_gone:
            self._is_gone = True
            # A rank that fails aborts what is queued, though its host is through with that.
            is_cut_short = self.has_failed and self._heartbeat.device_is_in_a_collective()
            after = 0 if is_cut_short else self._heartbeat.finished
            self._socket.send("gone", message=message, after=after)

    def _forget_sockets(self) -> None:
        self._socket.raw.close()
        if self._hub:
            self._hub.forget_sockets()

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if os.getpid() != self._pid or interactive:
            self._earlier_hook(kind, error, trace)
            return
        self.has_failed = True
        story = story_of_exception(error)
        if not link.is_supervised():
            self._socket.send("story", story=story)
        self._leave(f"rank {self._rank} {story.headline}: {story.summary.splitlines()[0]}")
        if not link.is_supervised() and not self._reported.wait(_SECONDS_FOR_THE_HUB):
            # The hub cannot. Rank 1 goes first, and the launcher ends the rest before they speak.
            time.sleep(_SECONDS_FOR_THE_HUB if self._rank > 1 else 0)
            say(compose({self._rank: story}))
        pass_to_hook(self._earlier_hook, error)

    def _watch(self) -> None:
        selector = selectors.PollSelector()
        selector.register(self._socket.raw, selectors.EVENT_READ)
        last = time.monotonic()
        while not self._closed:
            if selector.select(last + TICK - time.monotonic()):
                messages = self._socket.receive()
                if messages is None:
                    selector.unregister(self._socket.raw)
                    self._lose_hub()
                for message in messages or ():
                    getattr(self, f"_on_{message.pop('kind')}")(**message)
            now = time.monotonic()
            if now >= last + TICK:
                # Time that passed while this process was suspended does not count.
                seconds, last = min(now - last, 2 * TICK), now
                if selector.get_map():
                    self._tick(seconds)
                self._tell_if_stuck(seconds, has_hub=bool(selector.get_map()))
                self._end_if_trapped(seconds)
                if self._torchrun not in (None, os.getppid()):
                    gone = RankFailed(f"torchrun has gone, so rank {self._rank} ends too.")
                    give_up(gone, self._heartbeat)

    def _tell_if_stuck(self, seconds: float, has_hub: bool) -> None:
        if self._is_gone or not self._standstill.tick(seconds, self.timeout):
            return
        sighting = self._standstill.sighting
        if has_hub:
            self._socket.send("stuck", sighting=sighting)
        elif sighting is not None:
            self._reporter.tell({self._rank: sighting})

    def _end_if_trapped(self, seconds: float) -> None:
        verdict, number = self._heartbeat.verdict, self._heartbeat.blocked_in
        on_device = not self._is_gone and self._is_device_stranded()
        if verdict is None or not (on_device or (number is not None and number > verdict.after)):
            self._trapped = 0.0
            return
        self._trapped += seconds
        if self._trapped > _SECONDS_TO_GET_OUT:
            error = self._heartbeat.error_for(verdict, main_site())
            give_up(error, self._heartbeat, frees_device=on_device)

    def _lose_hub(self) -> None:
        self._heartbeat.has_lost_rank_0 = self._rank != 0
        if self._closed or self._is_gone:
            return
        if self._heartbeat.verdict is None:
            self._heartbeat.verdict = Verdict(died(0), 0, 0)
            if self._rank == 1:
                _say_unless_supervised(died(0))
                self._reported.set()

    def _tick(self, seconds: float) -> None:
        heartbeat = self._heartbeat
        own = heartbeat.entered + heartbeat.finished + heartbeat.work + self._ticks_in_debugger
        if own == self._last_seen[0] and is_in_debugger():
            self._ticks_in_debugger += 1
            own += 1
        self._socket.send("beat", progress=own)
        seen = own, self._progress_of_all
        self._quiet = self._quiet + seconds if seen == self._last_seen else 0.0
        is_waiting = heartbeat.is_waiting
        if not is_waiting and self._quiet >= report_after(self.timeout):
            is_waiting = heartbeat.device_is_in_a_collective()
            self._still = max(self._still, self._quiet - seconds) if is_waiting else self._still
        if seen != self._last_seen or not (is_waiting or stays_in_torch(heartbeat)):
            self._last_seen, self._still = seen, 0.0
            self._asked_at, self._has_warned = None, False
            return
        self._still += seconds
        self._unheard += seconds
        if self._has_warned and not is_waiting:
            return  # A wait in torch is ended by torch's own timeout.
        if self._asked_at is None:
            quiet = self._has_warned or heartbeat.patient
            if self._still >= (self.timeout if quiet else report_after(self.timeout)):
                self._asked_at, self._unheard = self._still, 0.0
                self._socket.send("diagnosis")
        elif self._unheard > DIAGNOSIS_SECONDS + _SECONDS_FOR_THE_HUB:
            # The hub does not answer, so rank 0 is the late one.
            sighting, heartbeat.has_lost_rank_0 = self._look_at(0), self._rank != 0
            self._on_diagnosis(describe({0: sighting}), sighting.state == "frozen", self._rank == 1)

    def _on_diagnosis(self, text: str, frozen: bool, speak: bool) -> None:
        if self._asked_at is None:  # Things have moved since.
            return
        asked_at, self._asked_at = self._asked_at, None
        if self._heartbeat.patient and not frozen:
            self._still = 0.0
        elif asked_at >= self.timeout:
            message = f"nothing has moved for {self.timeout:g} s: {text}\n\n{_STALLED_ADVICE}"
            self._socket.send("stalled", message=message)
            self._on_verdict(message, 0, None)
        else:
            self._has_warned = True
            if speak:
                ending = f"The run ends if nothing moves for {self.timeout:g} s."
                say(f"nothing has moved for {report_after(self.timeout):g} s: {text}\n\n{ending}")

    def _on_beat(self, progress: int) -> None:
        self._progress_of_all, self._unheard = progress, 0.0
        self._heartbeat.has_lost_rank_0 = False

    def _on_look(self) -> None:
        self._socket.send("sighting", sighting=see_self(self._heartbeat))

    def _on_verdict(self, message: str, after: int, culprit: int | None) -> None:
        earlier = self._heartbeat.verdict
        first = earlier or Verdict(message, after, culprit)
        self._heartbeat.verdict = first._replace(after=min(after, first.after))
        if earlier is None and culprit is None:
            self._heartbeat.stalled.emit()

    def _on_reported(self) -> None:
        self._reported.set()
