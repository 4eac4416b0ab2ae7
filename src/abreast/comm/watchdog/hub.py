"""The thread on rank 0 that every rank's watchdog talks to. Its work grows linearly with N."""

from __future__ import annotations

import hmac
import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from abreast.comm.watchdog import TICK
from abreast.comm.watchdog.diagnosis import Sighting, describe
from abreast.comm.watchdog.messages import JsonSocket
from abreast.comm.watchdog.standstill import Reporter
from abreast.launch.report import Story, compose

DIAGNOSIS_SECONDS = 1.0
_STORY_SECONDS = 0.25


def died(rank: int) -> str:
    return f"rank {rank} died without a word: it was killed (out of memory?) or it crashed."


class Hub:
    """`look_at` sees a rank from outside, and `say` prints the report of a failure."""

    def __init__(
        self,
        listener: socket.socket,
        size: int,
        password: str,
        look_at: Callable[[int], Sighting],
        say: Callable[[str], None],
    ) -> None:
        self._listener, self._size, self._password = listener, size, password
        self._look_at, self._say = look_at, say
        # Not `poll`, which looks at every rank's socket each time that one of them speaks.
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._ranks: dict[JsonSocket, int] = {}
        self._progress: dict[int, int] = {}
        self._gone: dict[int, Sighting] = {}
        self._stuck: dict[int, Sighting] = {}
        self._reporter = Reporter()
        self._verdict: dict[str, Any] | None = None
        self._askers: list[JsonSocket] = []
        self._sightings: dict[int, Sighting] = {}
        self._diagnosis: dict[str, Any] | None = None
        self._diagnosed_at = self._spoke_at = -1
        self._stories: dict[int, Story] = {}
        self._reported = False
        self._timers: dict[Callable[[], None], float] = {self._beat: 0.0}
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="abreast hub", daemon=True)
        self._thread.start()

    def close(self, patience: float) -> None:
        """Stop once all ranks have left, or after `patience` seconds."""
        self._thread.join(patience)
        self._closed = True
        self._thread.join(2 * TICK)
        self.forget_sockets()

    def forget_sockets(self) -> None:
        for connection in [self._listener, *(peer.raw for peer in list(self._ranks))]:
            connection.close()

    def _serve(self) -> None:
        while not self._closed:
            for key, _ in self._selector.select(min(self._timers.values()) - time.monotonic()):
                if key.data is None:
                    self._accept()
                else:
                    self._read(key.data)
            for action, moment in list(self._timers.items()):
                if time.monotonic() >= moment:
                    del self._timers[action]
                    action()
            if len(self._gone) == self._size and self._report_stories not in self._timers:
                break
        self._selector.close()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers[action] = time.monotonic() + seconds

    def _accept(self) -> None:
        try:
            peer = JsonSocket(self._listener.accept()[0])
        except OSError:
            return
        self._selector.register(peer.raw, selectors.EVENT_READ, peer)

    def _read(self, peer: JsonSocket) -> None:
        messages = peer.receive()
        if messages and peer not in self._ranks:
            hello = messages.pop(0)
            if hmac.compare_digest(ascii(hello.get("password")), ascii(self._password)):
                self._ranks[peer] = hello["rank"]
                if self._verdict is not None:
                    peer.send("verdict", **self._verdict)
            else:
                messages = None
        if messages is None:
            self._drop(peer)
            return
        for message in messages:
            getattr(self, f"_on_{message.pop('kind')}")(peer, self._ranks[peer], **message)

    def _drop(self, peer: JsonSocket) -> None:
        self._selector.unregister(peer.raw)
        peer.raw.close()
        rank = self._ranks.pop(peer, None)
        if rank is not None and rank not in self._gone:
            # At once: the launcher has seen it too, and is about to end the others.
            if not self._stories:
                self._report(died(rank))
            self._on_gone(peer, rank, died(rank), after=0)

    def _tell_all(self, kind: str, **fields: Any) -> None:
        for peer in list(self._ranks):
            peer.send(kind, **fields)

    def _beat(self) -> None:
        self._tell_all("beat", progress=sum(self._progress.values()))
        self._after(TICK, self._beat)

    def _on_beat(self, peer: JsonSocket, rank: int, progress: int) -> None:
        self._progress[rank] = progress

    def _on_gone(self, peer: JsonSocket, rank: int, message: str, after: int) -> None:
        self._gone.setdefault(rank, Sighting("silent", "has ended"))
        self._decide(message, after, rank)
        self._stuck.pop(rank, None)
        # A rank that has moved on, and so let this one end, says so only at its next tick.
        self._after(4 * TICK, self._tell_of_stuck)

    def _on_stuck(self, peer: JsonSocket, rank: int, sighting: list[str] | None) -> None:
        if sighting is None:
            self._stuck.pop(rank, None)
        else:
            self._stuck[rank] = Sighting(*sighting)
        self._tell_of_stuck()

    def _tell_of_stuck(self) -> None:
        is_told = self._verdict is not None and self._verdict["culprit"] is None  # As a stall.
        if self._stuck and len(self._stuck) + len(self._gone) == self._size and not is_told:
            self._reporter.tell(self._stuck)

    def _on_stalled(self, peer: JsonSocket, rank: int, message: str) -> None:
        self._decide(message, 0, None)

    def _decide(self, message: str, after: int, culprit: int | None) -> None:
        # The first to go is the cause, and the others go because of it. But a later one that
        # got less far also strands ranks in a call that the first had already been through.
        if self._verdict is None or after < self._verdict["after"]:
            self._verdict = self._verdict or {"message": message, "culprit": culprit}
            self._verdict["after"] = after
            self._tell_all("verdict", **self._verdict)

    def _on_story(self, peer: JsonSocket, rank: int, story: list[Any]) -> None:
        if not self._stories:
            # Ranks that fail alike do so at nearly the same moment.
            self._after(_STORY_SECONDS, self._report_stories)
        self._stories[rank] = Story(*story)
        if self._reported:
            peer.send("reported")

    def _report_stories(self) -> None:
        self._report(compose(self._stories))
        self._tell_all("reported")

    def _report(self, text: str) -> None:
        if not self._reported:
            self._reported = True
            self._say(text)

    def _on_diagnosis(self, peer: JsonSocket, rank: int) -> None:
        if self._diagnosis is not None:
            self._send_diagnosis(peer)
            return
        if not self._askers:
            self._sightings = dict(self._gone)
            self._tell_all("look")
            self._after(DIAGNOSIS_SECONDS, self._answer)
        self._askers.append(peer)

    def _on_sighting(self, peer: JsonSocket, rank: int, sighting: list[str]) -> None:
        self._sightings[rank] = Sighting(*sighting)
        if self._askers and len(self._sightings) == self._size:
            self._after(0, self._answer)

    def _answer(self) -> None:
        seen = {}
        for rank in range(self._size):
            if time.monotonic() >= self._timers.get(self._beat, 0.0):
                # Looking takes a moment. Those who asked must not conclude that rank 0 is late.
                self._beat()
            seen[rank] = self._sightings.get(rank) or self._look_at(rank)
        frozen = any(sighting.state == "frozen" for sighting in seen.values())
        self._diagnosis = {"text": describe(seen), "frozen": frozen}
        self._diagnosed_at = sum(self._progress.values())
        # Ranks ask up to a tick apart. One look at all of them does for those that come later.
        self._after(2 * TICK, self._forget_diagnosis)
        for peer in self._askers:
            self._send_diagnosis(peer)
        self._askers = []

    def _send_diagnosis(self, peer: JsonSocket) -> None:
        # One rank prints it, once for each standstill.
        peer.send("diagnosis", speak=self._diagnosed_at != self._spoke_at, **self._diagnosis or {})
        self._spoke_at = self._diagnosed_at

    def _forget_diagnosis(self) -> None:
        self._diagnosis = None
