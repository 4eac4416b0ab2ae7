"""When a run fails, write its last restore point as a checkpoint, with no collective.

Up to three ranks try. The claim on the directory lets in one at a time, and one that finds its
step saved already writes nothing.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

import torch

from abreast import settings
from abreast.checkpoint import duties, layout
from abreast.checkpoint.assembly import Assembly
from abreast.checkpoint.directory import Directory
from abreast.checkpoint.lock import UNKNOWN, Lock
from abreast.checkpoint.manifest import Label, manifest_of
from abreast.checkpoint.places import Place
from abreast.checkpoint.point import Point, Unfit
from abreast.checkpoint.points import Points
from abreast.checkpoint.saver import Saver
from abreast.comm.failure import is_on_all_ranks
from abreast.comm.scope import Scope
from abreast.comm.watchdog import TICK
from abreast.errors import CheckpointError, OutOfStep, RankFailed, Stalled, call_site
from abreast.launch import link
from abreast.launch.report import pass_to_hook
from abreast.runtime.log import say

_LIMIT = 120.0
_SECONDS_FOR_THE_DEVICE = 5.0
_HEAD_START = 0.5
_PAUSE = 0.02
_SAVED = "the run was asked to stop, and is in a rescue checkpoint."


class Result(NamedTuple):
    folders: dict[Saver, Place]
    """It is empty if nothing is saved."""
    message: str = ""


class Rescue:
    """`let_go` waits for this rank's writes, and gives up its claims."""

    def __init__(self, scope: Scope, points: Points, let_go: Callable[[], None]) -> None:
        self._scope, self._points, self._let_go = scope, points, let_go
        self._rank, self._size, self._heartbeat = scope.rank, scope.size, scope.heartbeat
        typed = settings.variable("ABREAST_RESCUE_TIMEOUT") or _LIMIT
        self._limit = settings.seconds("ABREAST_RESCUE_TIMEOUT", typed)
        self.lock = threading.RLock()
        """Held during a rescue. Whatever would change the state or save it waits for this."""
        self._final: Result | None = None
        self._pid = os.getpid()
        self._earlier_hook, sys.excepthook = sys.excepthook, self._on_exception
        self._heartbeat.giving_up.append(self._finally)
        self._heartbeat.stalled.append(self._on_stall)
        atexit.register(self._at_exit)

    # What sets it off.

    def announce(self) -> None:
        """Ask the supervisor to spare this rank."""
        if self._points.is_rescuer and self._points.has_begun and self._final is None:
            link.tell("rescuing", self._limit)

    def before_signal_ends_it(self, is_late: bool) -> bool:
        """From another thread. The main one gets no further. Say whether the run is saved."""
        self.lock.acquire()
        heartbeat = self._heartbeat
        if is_late and not self._points.is_rescuer and self._points.candidates():
            # A launcher may end all ranks when the first has left, and heeds every exit code.
            _wait_until(lambda: heartbeat.verdict is not None, self._limit)
            return heartbeat.verdict is not None and heartbeat.verdict.message == _SAVED
        is_saved = bool(self._finally(None).folders)
        if self._final is None:
            self._let_go()
        if is_saved and is_late:
            heartbeat.leaving.emit(_SAVED)
            time.sleep(TICK)  # The hub may be this rank's.
        return is_saved

    def stands_in(self, error: BaseException, name: str | None) -> bool:
        """Say whether a call that is made while `error` is handled can only be a rescue.

        If the other ranks are elsewhere, they raise `RankFailed`, and rescue too.
        """
        scope, points = self._scope, self._points
        if scope.alone or not points.has_begun or id(error) == points.handled:
            return False
        if self._heartbeat.is_waiting or isinstance(error, (RankFailed, Stalled)):
            return True
        is_in_a_loop = scope.loop is not None or scope.unfinished is not None
        if isinstance(error, KeyboardInterrupt):
            return is_in_a_loop or name is None or self._size > 1
        if not is_on_all_ranks(error):
            what = f"{type(error).__name__}: {error}"
            news = f"rank {self._rank} raised {what}, and saved at {call_site()}."
            try:
                if not scope.world.tell_failure(RankFailed(news, self._rank)):
                    scope.unfinished = None
                    return True
            except (RankFailed, Stalled):
                return True
        return is_in_a_loop or (name is None and points.is_in_mid_step())

    def save(self, saver: Saver, error: BaseException, name: str | None) -> Place | None:
        """Return the folder, or on a rank that writes none, the directory. None is a refusal."""
        if not self._points.is_rescuer:
            return saver.directory
        self.announce()
        result = self._attempt(error, None if name is None else (saver, name))
        link.tell("saved", (False, ""))
        if result.message:
            say(result.message)
        return result.folders.get(saver)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        is_the_end = os.getpid() == self._pid and not (hasattr(sys, "ps1") or sys.flags.inspect)
        if is_the_end:
            self.announce()
        try:  # The report comes first.
            if link.is_supervised():
                pass_to_hook(self._earlier_hook, error)
            else:
                self._earlier_hook(kind, error, trace)
        finally:
            if is_the_end:
                self._finally(error)

    def _on_stall(self) -> None:
        """The rank that is stuck will raise nothing, and may have the claim."""
        self.announce()
        threading.Thread(target=self._finally, args=[None], daemon=True).start()

    def _at_exit(self) -> None:
        """The script may have caught the error, or have an exception hook of its own."""
        error = getattr(sys, "last_value", None)
        has_failed = self._heartbeat.is_waiting or isinstance(error, (Exception, KeyboardInterrupt))
        if os.getpid() == self._pid and has_failed:
            self._finally(error)

    def _finally(self, error: BaseException | None) -> Result:
        self.announce()
        with self.lock:
            if not (self._points.is_rescuer and self._points.has_begun):
                return Result({})
            if self._final is None:
                self._final = result = self._attempt(error, None)
                link.tell("saved", (bool(result.folders), result.message))
                if result.message and not link.is_supervised():
                    say(result.message)
            return self._final

    # The rescue.

    def _attempt(self, error: BaseException | None, named: tuple[Saver, str] | None) -> Result:
        """In a thread, since a device or a store may never answer."""
        results, deadline = [], time.monotonic() + self._limit

        def work() -> None:
            try:
                results.append(self._run(error, named, deadline))
            except Exception as problem:
                results.append(self._refusal(problem))
            self._let_go()

        with self.lock:
            thread = threading.Thread(target=work, name="abreast rescue", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts none at exit.
                work()
            while thread.is_alive() and (left := deadline - time.monotonic()) > 0:
                with suppress(Exception):  # Such as torch's, when a loader worker has been ended.
                    thread.join(left)
        return results[0] if results else self._refusal(self._too_late())

    def _too_late(self) -> Unfit:
        return Unfit(f"it took more than {self._limit:g} s (ABREAST_RESCUE_TIMEOUT)")

    def _refusal(self, problem: Exception) -> Result:
        is_ours = isinstance(problem, (Unfit, CheckpointError))
        reason = str(problem) if is_ours else getattr(problem, "strerror", None) or repr(problem)
        return Result(
            {},
            f"rank {self._rank} wrote no rescue checkpoint: {reason.rstrip('.')}. "
            "The last checkpoint stands.",
        )

    def _run(
        self, error: BaseException | None, named: tuple[Saver, str] | None, deadline: float
    ) -> Result:
        points, device = self._points, self._scope.device
        for cause in _causes(error):
            if isinstance(cause, OutOfStep):
                raise Unfit("the ranks were out of step, so their states may differ")
            if isinstance(cause, getattr(torch, "AcceleratorError", ())):
                raise Unfit("its device is in error")
        if points.obstacle is not None:
            raise Unfit(points.obstacle)
        if device.type != "cpu":  # The script's own stream may wait in a collective for ever.
            torch.accelerator.set_device_index(device)
            torch.accelerator.set_stream(torch.Stream(device))
        reasons: list[Unfit] = []
        for point, others in points.candidates():
            try:
                _wait_for_device(point)
                assembly = Assembly(point, others, self._rank, points.only_on_main)
                return self._write(assembly, named, deadline)
            except Unfit as unfit:
                reasons.append(unfit)
        if reasons:
            raise reasons[0]
        return Result({})

    def _write(
        self, assembly: Assembly, named: tuple[Saver, str] | None, deadline: float
    ) -> Result:
        point, name = assembly.point, named[1] if named else None
        savers = [member.saver for member in point.members.values()]
        chosen = duties.fullest([s for s in savers if not duties.only_reads(s, savers)])
        members = {
            n: m for n, m in point.members.items() if m.saver in (named[:1] if named else chosen)
        }
        # One with the loader comes last: its step shows that all are saved.
        numbers = sorted(members, key=lambda number: members[number].leader is not None)
        folders: dict[Saver, Place] = {}
        remarks: dict[str, None] = {}
        self._let_go()
        with ExitStack() as stack:
            directories: dict[Place, Directory] = {}
            for number in reversed(numbers):
                if (path := members[number].saver.directory) not in directories:
                    directories[path] = stack.enter_context(closing(self._claim(path, deadline)))
                if number == numbers[-1] and (
                    found := self._saved(directories[path], point, number, name)
                ):
                    return Result(dict.fromkeys(savers, found))
            for number in numbers:
                saver, run = members[number].saver, self._points.runs[number]
                directory, assembled = directories[saver.directory], assembly.checkpoint(number)
                step = None if members[number].leader is None else point.step
                folders[saver] = target = directory.plan(name, step)
                label = Label(step, self._size, run, finite=True, rescue=True)
                directory.publish(
                    target, {}, label, partial(_write_files, point, assembled.entries)
                )
                if name is None:
                    with suppress(OSError):
                        directory.prune(
                            run, assembled.entries.keys() - {layout.OWN}, 1, rescues=True
                        )
                remarks |= dict.fromkeys(assembled.remarks)
        if not folders:
            return Result({})
        where = " and ".join(map(str, folders.values()))
        message = f"rank {self._rank} rescued step {point.step} in {where}"
        return Result(folders, "; ".join([message, *remarks]) + ".")

    def _saved(
        self, directory: Directory, point: Point, number: int, name: str | None
    ) -> Place | None:
        """Return the checkpoint that makes a rescue needless."""
        names, run = point.members[number].keys.keys(), self._points.runs[number]
        for folder in directory.candidates(name):
            if (manifest := manifest_of(folder)) is None or manifest.label.finite is False:
                continue
            if manifest.is_of(run, names):
                is_as_far = (manifest.label.step or 0) >= point.step
                return folder if is_as_far and (name is None or manifest.label.rescue) else None
        return None

    def _claim(self, path: Place, deadline: float) -> Directory:
        directory, processes = Directory(path), self._points.processes
        ours = {*processes.values(), UNKNOWN}
        if self._rank and isinstance(path, Path) and Lock(path).holder() not in ours:
            raise Unfit(f"it does not see rank 0's {path}")
        if self._rank > 1 and self._heartbeat.has_lost_rank_0:
            time.sleep(_HEAD_START)
        while True:
            try:
                directory.claim(processes[0] if self._heartbeat.has_lost_rank_0 else None)
            except CheckpointError as error:
                if getattr(error, "holder", None) not in ours:
                    raise
                if time.monotonic() > deadline:
                    raise self._too_late() from None
            else:
                return directory


def _write_files(point: Point, entries: Mapping[str, Any], draft: Place) -> dict[str, Any]:
    """The main thread may still be running, and large tensors are written where they are."""
    files = layout.write(draft, entries)
    point.verify()
    return files


def _wait_for_device(point: Point) -> None:
    try:
        if not _wait_until(point.is_reached, _SECONDS_FOR_THE_DEVICE):
            raise Unfit(f"its device has not come to the end of step {point.step}")
    except RuntimeError:
        raise Unfit("its device is in error") from None


def _wait_until(is_so: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not is_so():
        if time.monotonic() > deadline:
            return False
        time.sleep(_PAUSE)
    return True


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
