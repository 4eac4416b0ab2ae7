"""Receive a request to stop, and leave it to a rescue if no chance to save comes in time."""

from __future__ import annotations

import atexit
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from abreast.checkpoint.rescue import Rescue
from abreast.comm.watchdog.heartbeat import Heartbeat
from abreast.errors import warn
from abreast.launch import link
from abreast.runtime.log import say

SIGNALS = (signal.SIGTERM, signal.SIGUSR1) if hasattr(signal, "SIGUSR1") else ()
"""Windows ends a process without asking."""
_TICK = 0.05
# Ranks agree to stop a moment apart, so one that has left need not have failed.
_TICKS_AFTER_A_VERDICT = 8


class Preemption:
    def __init__(self, heartbeat: Heartbeat, rank: int, grace: float, rescue: Rescue) -> None:
        self._heartbeat, self._rank, self._grace = heartbeat, rank, grace
        self._rescue = rescue
        self.received: int | None = None
        self._is_busy = self._is_answered = False
        self._earlier: dict[int, Any] = {}
        self._pipe: int | None = None
        self._has_wakeup = False
        self._forking = threading.local()
        if SIGNALS:
            os.register_at_fork(
                before=self._hold,
                after_in_parent=self._let_in,
                after_in_child=self._leave_to_parent,
            )

    def listen(self) -> None:
        self._is_answered = False
        if self._pipe is not None or not SIGNALS:
            return
        if threading.current_thread() is not threading.main_thread():
            warn("a checkpointer that is made outside the main thread cannot save on SIGTERM.")
            return
        read, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        threading.Thread(target=self._watch, args=[read], name="abreast grace", daemon=True).start()
        for number in SIGNALS:
            if (earlier := signal.signal(number, self._on_signal)) != self._on_signal:
                self._earlier[number] = earlier
        # Python's handlers wait for a call into C to end, which a stuck one never does.
        taken = signal.set_wakeup_fd(self._pipe, warn_on_full_buffer=False)
        self._has_wakeup = taken == -1
        if not self._has_wakeup:
            signal.set_wakeup_fd(taken)

    def stop_listening(self) -> None:
        """Give the signals back to whoever had them. One that has come still ends the run."""
        if self._pipe is None or threading.current_thread() is not threading.main_thread():
            return
        if not self._is_answered:
            self._give_back()
        if self._has_wakeup and (taken := signal.set_wakeup_fd(-1)) != self._pipe:
            signal.set_wakeup_fd(taken)
        pipe, self._pipe = self._pipe, None
        os.close(pipe)

    @contextmanager
    def put_off(self) -> Iterator[None]:
        """Let a save that has begun take as long as it needs."""
        before, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = before

    def answer(self) -> None:
        """The checkpoint is safe, and the process is on its way out.

        No further signal may change its exit code. Launchers send one when the first rank has left.
        """
        self._is_answered, self.received = True, None
        atexit.register(self._turn_deaf)

    def _turn_deaf(self) -> None:
        # Python takes its handlers away as it shuts down, which with torch loaded takes a while.
        for number in SIGNALS if self._is_answered else ():
            signal.signal(number, signal.SIG_IGN)

    def _give_back(self) -> None:
        for number, earlier in self._earlier.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        if self._pipe is not None:
            with suppress(OSError):
                os.write(self._pipe, bytes([number]))
        if callable(earlier := self._earlier[number]):
            earlier(number, frame)

    def _hold(self) -> None:
        """Until a child has its own handlers, a signal to it would count as one to this process."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    def _let_in(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _leave_to_parent(self) -> None:
        was_listening, self._is_answered = self._pipe is not None, False
        self.stop_listening()
        self._give_back()
        # Slurm may send it to every process of the job, and a worker must keep loading.
        if was_listening and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        self._let_in()

    def _watch(self, read: int) -> None:
        with open(read, "rb", buffering=0) as pipe:
            while received := pipe.read(1):
                # The user may have taken the signal over since.
                if received[0] in SIGNALS and signal.getsignal(received[0]) == self._on_signal:
                    self._count_down(received[0])

    def _count_down(self, number: int) -> None:
        deadline, ticks_left = time.monotonic() + self._grace, _TICKS_AFTER_A_VERDICT
        while not self._is_answered:
            is_late = time.monotonic() >= deadline
            ticks_left -= self._heartbeat.verdict is not None
            if ticks_left == _TICKS_AFTER_A_VERDICT - 1:
                self._rescue.announce()
            is_hopeless = is_late or ticks_left < 0
            # In this order: the answer comes while it is still busy.
            if is_hopeless and not self._is_busy and not self._is_answered:
                if self._rescue.before_signal_ends_it(is_late):
                    if is_late:
                        _exit_as_saved()
                elif is_late:
                    say(
                        f"rank {self._rank} got {signal.Signals(number).name}, and no batch came "
                        f"within {self._grace:g} s (ABREAST_GRACE), so it ends unsaved."
                    )
                _die_of(number)
            time.sleep(_TICK)


def _exit_as_saved() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(link.PREEMPTED)


def _die_of(number: int) -> None:
    """End as if there had been no handler, so that the launcher sees why."""
    # `signal.signal` works in the main thread alone, which may be stuck.
    ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_DFL.value))
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process is immune.
