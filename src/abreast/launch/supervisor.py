"""Run N ranks on this host to their end, and end all of them when one fails."""

from __future__ import annotations

import os
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from abreast.launch import link, private_files, solitude
from abreast.launch.console import Console
from abreast.launch.output import Relay
from abreast.launch.processes import (
    Guardian,
    Process,
    Request,
    Starter,
    common_environment,
    signal_group,
    spawn,
)
from abreast.launch.report import Story, compose, first_cause, story_of_exit
from abreast.runtime.log import in_our_name

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

# Seconds after a failure. Ranks that wait for the failed one leave by themselves before these.
_TERMINATE_AFTER = 0.6
_KILL_AFTER = 1.2
# Seconds for the user's own clean-up, after Ctrl-C or a checkpoint on preemption.
_CLEAN_UP = 5.0
_TICK = 0.05


@dataclass
class Rank:
    """What the supervisor knows of one rank."""

    process: Process
    log: BinaryIO | None
    link: int
    code: int | None = None
    joining: bool = False
    joined: bool = False
    result: bytes | None = None
    exception: bytes | None = None
    announced: int | None = None
    """The exit code that it said it would end with. Its way out may yet be cut short."""
    spared_until: float = 0.0
    """While it writes a rescue checkpoint, only a second Ctrl-C ends it."""
    received: bytearray = field(default_factory=bytearray)

    def write_log(self, text: str) -> None:
        if self.log is not None:
            with suppress(OSError):
                self.log.write(text.encode(errors="replace"))


@dataclass(frozen=True)
class Outcome:
    """How a run ended."""

    code: int
    report: str = ""
    culprit: int | None = None
    stopped: bool = False
    """Whether it was asked to stop, so that starting it again would be wrong."""


class Supervisor:
    """One attempt at a run. `task` and `descriptors` go to `abreast.launch.rank`.

    If a rescue holds up the end, the report of the failure goes to `tell_early`, not the outcome.
    """

    def __init__(
        self,
        task: Sequence[str],
        size: int,
        *,
        descriptors: Sequence[int] = (),
        log_dir: Path | None = None,
        start: Starter = spawn,
        tell_early: Callable[[str], None] | None = None,
    ) -> None:
        self._task, self._size, self._descriptors = task, size, descriptors
        self._log_dir, self._start = log_dir, start
        self.ranks: list[Rank] = []
        self._stories: dict[int, Story] = {}
        self._stopped_by: int | None = None
        self._sent: set[int] = set()
        self._alone: dict[bool, set[int]] = {False: set(), True: set()}
        """The ranks that were in no group after a while, and at their end."""
        self._due: dict[int, float] = {}
        self._tell_early, self._has_told = tell_early, False
        self._rescues: dict[int, tuple[bool, str]] = {}
        """For each rank that has tried, whether the run is saved, and what it has to say."""

    def run(self) -> Outcome:
        """Return once every rank, and everything that a rank started, has ended."""
        with ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._console = stack.enter_context(closing(Console()))
            guardian = Guardian()
            stack.callback(guardian.dismiss)
            self._files = stack.enter_context(private_files.create())
            # Bound from here on, so nobody else is given the port. Since it may be reused, a
            # script that calls `init_process_group` itself can listen on it. So does rank 0, where
            # there are no private files to meet through.
            store = stack.enter_context(socket.socket())
            store.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            store.bind(("127.0.0.1", 0))
            port, has_bar = store.getsockname()[1], self._console.bar is not None
            environment = common_environment(self._size, port, has_bar=has_bar)
            try:
                for number in range(self._size):
                    guardian.watch(self._start_rank(number, environment, store, stack))
                while any(rank.code is None for rank in self.ranks):
                    try:
                        self._tick()
                    except KeyboardInterrupt:
                        self.stop(signal.SIGINT)
            finally:
                self.signal_all(signal.SIGKILL)
                for rank in self.ranks:
                    rank.process.wait()
                self._drain()
        outcome = self._outcome()
        parts = ("" if self._has_told else outcome.report, self._rescue_report())
        return replace(outcome, report="\n".join(filter(None, parts)))

    @property
    def is_saved(self) -> bool:
        """Whether a rank has said that the run is in a checkpoint, as it ended."""
        return any(is_saved for is_saved, _ in self._rescues.values())

    def stop(self, number: int) -> None:
        """Pass on a signal that asks the run to stop. It is safe in a signal handler."""
        again = self._stopped_by == number
        self._stopped_by = number
        if number in PREEMPTION_SIGNALS:
            # Not to their workers, which must keep loading until the checkpoint.
            self._sent.add(number)
            for rank in self.ranks:
                if rank.code is None:
                    with suppress(ProcessLookupError):
                        os.kill(rank.process.pid, number)
        else:
            self.signal_all(signal.SIGKILL if again else number)
            self._schedule(signal.SIGKILL, _CLEAN_UP)

    def signal_all(self, number: int) -> None:
        self._sent.add(number)
        for rank in self.ranks:
            if rank.code is None:
                signal_group(rank.process, number)

    def _start_rank(
        self, number: int, common: dict[str, str], store: socket.socket, stack: ExitStack
    ) -> Process:
        environment = {**common, "RANK": str(number), "LOCAL_RANK": str(number)}
        descriptors = list(self._descriptors)
        if self._files is not None:
            environment[link.PRIVATE_FILES] = " ".join(map(str, self._files))
            descriptors += self._files
        elif number == 0:
            environment[link.STORE_SOCKET] = str(store.fileno())
            descriptors.append(store.fileno())
        log = None
        if self._log_dir is not None:
            log = stack.enter_context((self._log_dir / f"rank{number}.log").open("ab", 0))
        out, err = Relay(sys.stdout, log, self._console), Relay(sys.stderr, log, self._console)
        stack.callback(err.finish)
        stack.callback(out.finish)

        with ExitStack() as ours:

            def connect(reader: Callable[[bytes], None], read: int, write: int) -> int:
                stack.callback(os.close, read)
                ours.callback(os.close, write)
                self._selector.register(read, selectors.EVENT_READ, reader)
                return write

            near, far = (end.detach() for end in socket.socketpair())
            own = connect(partial(self._on_message, number), near, far)
            stdout, stderr = connect(out.feed, *os.pipe()), connect(err.feed, *os.pipe())
            arguments = [str(own), *self._task]
            process = self._start(
                Request(arguments, environment, stdout, stderr, [own, *descriptors])
            )
            self.ranks.append(Rank(process, log, near))
        if self._stopped_by is not None:
            signal_group(process, self._stopped_by)
        return process

    def _tick(self) -> None:
        self._read(_TICK)
        for number, rank in enumerate(self.ranks):
            if rank.code is None and (code := rank.process.poll()) is not None:
                # Now, while the group's number cannot yet belong to anyone else.
                signal_group(rank.process, signal.SIGKILL)
                self._drain()
                rank.code = code
                self._console.forget(number)
                self._ended(number, code)
        if self._console.is_asked:
            self._drain()  # What a rank printed before it asked comes before its prompt.
            if signal.SIGINT in self._sent:
                self._console.refuse()
            else:
                self._console.serve()
        if any(rank.joining for rank in self.ranks) and not self._stories:
            for number, rank in enumerate(self.ranks):
                if rank.code == 0 and not rank.joined:
                    left = "left before `abreast.init()`, where the others wait for it"
                    self._fail(number, Story(left, left))
        for due, moment in list(self._due.items()):
            if time.monotonic() >= moment:
                del self._due[due]
                self._end_all_but_rescuers(due)

    def _end_all_but_rescuers(self, number: int) -> None:
        self._sent.add(number)
        now, left = time.monotonic(), [rank for rank in self.ranks if rank.code is None]
        for rank in left:
            if rank.spared_until < now:
                signal_group(rank.process, number)
        if number == signal.SIGKILL and any(rank.spared_until >= now for rank in left):
            self._schedule(number, _TICK)
            if self._stories and self._tell_early and not self._has_told:
                self._has_told = True
                self._tell_early(compose(self._stories))

    def _rescue_report(self) -> str:
        """Ranks mostly fail to rescue for the same reason, which is moot if one has succeeded."""
        results = [self._rescues[rank] for rank in sorted(self._rescues)]
        if any(is_saved for is_saved, _ in results):
            return "\n".join(text for is_saved, text in results if is_saved and text)
        return next((text for _, text in results if text), "")

    def _read(self, patience: float) -> bool:
        ready = self._selector.select(patience)
        for key, _ in ready:
            data = b""
            with suppress(ConnectionResetError):  # The rank ended with an answer unread.
                data = os.read(key.fd, 2**16)
            if data:
                key.data(data)
            else:
                self._selector.unregister(key.fd)
        return bool(ready)

    def _drain(self) -> None:
        # A pipe holds one read's worth. The bound is for ranks that are still writing.
        for _ in range(16):
            if not self._read(0):
                return

    def _on_message(self, number: int, data: bytes) -> None:
        rank = self.ranks[number]
        rank.received += data
        for topic, content in link.take_messages(rank.received):
            rank.joining |= topic == "joining"
            rank.joined |= topic == "joined"
            if topic == "returned":
                rank.result = content
            elif topic == "progress" and self._console.bar is not None:
                self._console.bar.show(*content)
            elif topic == "alone":
                self._alone[content].add(number)
                if not content and self._are_all_alone(at_end=False):
                    notice = in_our_name(solitude.describe(self._size, has_ended=False))
                    Relay(sys.stderr, rank.log, self._console).feed(f"{notice}\n".encode())
            elif topic == "rescuing":
                rank.spared_until = time.monotonic() + content + _KILL_AFTER
            elif topic == "saved":
                rank.spared_until, self._rescues[number] = time.monotonic() + _KILL_AFTER, content
            elif topic == "log":
                rank.write_log(f"{content}\n")
            elif topic == "asking":
                self._console.ask(number, content, partial(link.send, rank.link))
            elif topic == "raised":
                story, whole, rank.exception = content
                rank.announced = 1
                rank.write_log(whole)
                if not self._is_ending():
                    self._fail(number, story)
            elif topic == "exiting" and content[0]:
                rank.announced = content[0]
                if rank.announced != link.PREEMPTED and not self._is_ending():
                    self._fail(number, story_of_exit(*content))

    def _are_all_alone(self, *, at_end: bool) -> bool:
        has_joiner = any(rank.joining for rank in self.ranks)
        return len(self._alone[at_end]) == self._size and not has_joiner

    def _is_ending(self) -> bool:
        """What a rank says as we end it, such as that its workers died, is no cause."""
        is_terminated = bool(self._stories) and signal.SIGTERM not in self._due
        return is_terminated or signal.SIGINT in self._sent

    def _ended(self, number: int, code: int) -> None:
        announced = self.ranks[number].announced
        if link.PREEMPTED in (code, announced) or signal.SIGINT in self._sent:
            self._schedule(signal.SIGKILL, _CLEAN_UP)
        elif -code in self._sent or announced:
            self._schedule(signal.SIGKILL, _KILL_AFTER)
        elif code < 0 or (code > 0 and not self._is_ending()):
            if -code in PREEMPTION_SIGNALS:
                self._stopped_by = -code
            self._fail(number, story_of_exit(code))

    def _fail(self, number: int, story: Story) -> None:
        if not self._stories:
            self._schedule(signal.SIGTERM, _TERMINATE_AFTER)
            self._schedule(signal.SIGKILL, _KILL_AFTER)
        self._stories[number] = story

    def _schedule(self, number: int, delay: float) -> None:
        moment = time.monotonic() + delay
        self._due[number] = min(moment, self._due.get(number, moment))

    def _outcome(self) -> Outcome:
        codes = [rank.announced or rank.code or 0 for rank in self.ranks]
        stopped = self._stopped_by is not None
        culprit = first_cause(self._stories) if self._stories else None
        if culprit is not None and not self._stories[culprit].echo:
            code = codes[culprit] or 1
            return Outcome(
                code if code > 0 else 128 - code, compose(self._stories), culprit, stopped
            )
        if link.PREEMPTED in codes:
            return Outcome(link.PREEMPTED, stopped=True)
        if self._stopped_by is not None and any(codes):
            name = signal.Signals(self._stopped_by).name
            return Outcome(128 + self._stopped_by, f"stopped by {name}.", stopped=True)
        if culprit is not None:
            return Outcome(1, compose(self._stories), culprit)
        if self._are_all_alone(at_end=True):
            return Outcome(0, solitude.describe(self._size, has_ended=True))
        return Outcome(0)
