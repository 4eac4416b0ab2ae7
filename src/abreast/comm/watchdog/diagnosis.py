"""Find out what each rank is doing while nothing moves, and put it into words."""

from __future__ import annotations

import faulthandler
import gc
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import dropwhile
from types import FrameType
from typing import IO, NamedTuple

import psutil

from abreast.comm.watchdog.heartbeat import Heartbeat
from abreast.errors import call_site, group_ranks, is_machinery, name_ranks, rank_table
from abreast.launch.report import format_frames

_MOST_STACKS = 2
_MOST_FRAMES = 4
_SECONDS_FOR_A_STACK = 0.3
_DISTRIBUTED = ("torch.distributed.", "torch.nn.parallel.distributed")


class Sighting(NamedTuple):
    """What one rank is doing."""

    state: str
    """One of `waiting`, `busy`, `frozen` and `silent`."""
    doing: str
    stack: str = ""


@contextmanager
def main_frame() -> Iterator[FrameType | None]:
    # On Python 3.11 a look at another thread's frames allocates. A collection at that moment can
    # let the thread run on, and free the frame. Not `gc.disable`, which that thread may use too.
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield sys._current_frames().get(threading.main_thread().ident or 0)
    finally:
        gc.set_threshold(*thresholds)


def main_site() -> str:
    """Return the line of the user's code at which the main thread is."""
    with main_frame() as frame:
        return call_site(frame)


def is_in_debugger() -> bool:
    """Whether the main thread is at a prompt of pdb, or of a debugger that is built on it."""
    # Not any frame of pdb's or bdb's: under `python -m pdb`, the whole script runs above some.
    with main_frame() as innermost:
        return any(
            frame.f_code.co_name == "interaction" and frame.f_globals.get("__name__") == "pdb"
            for frame in callers(innermost)
        )


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _wait_in_torch(heartbeat: Heartbeat, frame: FrameType | None) -> str | None:
    """Name the call that `frame` is in, if it is one of torch's that waits for other ranks."""
    module = str(frame and frame.f_globals.get("__name__"))
    if module.startswith(_DISTRIBUTED):
        return "torch.distributed"
    if heartbeat.backward_may_wait and module.startswith("torch.autograd"):
        return "the backward pass"
    return None


def stays_in_torch(heartbeat: Heartbeat) -> bool:
    """Whether the main thread is in such a call, and in the same one as at the last look."""
    with main_frame() as frame:
        if frame is None or not _wait_in_torch(heartbeat, frame):
            return False
        # A mark on the frame, since a reference to it would keep its tensors alive.
        is_marked, frame.f_trace_lines = not frame.f_trace_lines, False
        return is_marked


def see_self(heartbeat: Heartbeat) -> Sighting:
    """From the watchdog's thread, look at the main one."""
    with main_frame() as frame:
        site, outwards = call_site(frame), list(traceback.walk_stack(frame)) if frame else []
    # A signal handler or a tensor subclass can hold a rank up in the middle of a collective.
    if heartbeat.is_waiting and (frame is None or is_machinery(frame.f_code.co_filename)):
        return Sighting("waiting", f"waiting in {heartbeat.call.name} at {site}")
    if call := _wait_in_torch(heartbeat, frame):
        return Sighting("waiting", f"waiting in {call} at {site}")
    if heartbeat.device_is_in_a_collective():
        return Sighting("waiting", f"at {site}, while its device waits in a collective")
    frames = list(traceback.StackSummary.extract(reversed(outwards)))
    if any(frame.name == "_try_get_data" for frame in frames) and (sample := _stuck_sample()):
        site += ", waiting for a loader worker"
        frames += sample
    stack = format_frames(frames, _MOST_FRAMES)
    return Sighting("busy", f"busy at {site}", "\n".join(stack))


def _stuck_sample() -> list[traceback.FrameSummary]:
    """Return the frames of a loader worker that is in the dataset's code, if there is one."""
    tap = StackTap().path
    for child in psutil.Process().children() if tap else ():
        with suppress(OSError):
            # Only a fork of this process has the tap. The signal would end any other.
            if tap and os.path.samefile(tap, f"/proc/{child.pid}/fd/{os.path.basename(tap)}"):
                # A fork's stack begins with its parent's.
                frames = _tap(child.pid, tap)
                own = list(dropwhile(lambda frame: frame.name != "_worker_loop", frames))
                if not all(is_machinery(frame.filename) for frame in own):
                    return own
    return []


class StackTap:
    """Lets the ranks of one host read each other's stack, even while it holds the GIL."""

    def __init__(self) -> None:
        self.path: str | None = None
        if sys.platform == "linux":
            self.path = f"/proc/{os.getpid()}/fd/{_tap_file(os.getpid()).fileno()}"


@cache
def _tap_file(pid: int) -> IO[bytes]:
    """A process has one handler for a signal, and so one such file."""
    file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
    faulthandler.register(_tap_signal(), file, all_threads=False)
    return file


def _tap_signal() -> int:
    return signal.SIGRTMAX - 3


def see_from_outside(pid: int | None, tap: str | None) -> Sighting:
    """Look at a rank whose watchdog does not answer. `pid` is None if it is on another host."""
    if pid is None:
        return Sighting(
            "silent", "not responding: frozen, cut off, or in a call that holds the GIL"
        )
    try:
        status = psutil.Process(pid).status()
    except psutil.Error:
        status = psutil.STATUS_DEAD
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return Sighting("frozen", f"not responding: frozen, as by SIGSTOP (process {pid})")
    if status in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
        return Sighting("frozen", f"not responding: its process ({pid}) is gone")
    stack = format_frames(_tap(pid, tap) if tap else [], _MOST_FRAMES)
    return Sighting("busy", "busy in a long call that holds the GIL", "\n".join(stack))


def _tap(pid: int, path: str) -> list[traceback.FrameSummary]:
    try:
        with open(path, errors="replace") as dump:
            dump.seek(0, os.SEEK_END)
            os.kill(pid, _tap_signal())
            text, deadline = "", time.monotonic() + _SECONDS_FOR_A_STACK
            while not text and time.monotonic() < deadline:
                time.sleep(0.05)
                text = dump.read()
            time.sleep(0.02)  # It is written in many small parts.
            text += dump.read()
    except OSError:
        return []
    # faulthandler escapes what is not ASCII.
    text = re.sub(r"\\(x\w{2}|u\w{4}|U\w{8})", lambda code: chr(int(code[1][1:], 16)), text)
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', text)
    return [traceback.FrameSummary(file, int(line), name) for file, line, name in found[::-1]]


def describe(sightings: Mapping[int, Sighting]) -> str:
    """Say who waits for whom, with the stacks of the late, in under 30 lines at any size."""
    late = {rank: seen for rank, seen in sightings.items() if seen.state != "waiting"}
    if late:
        waiting = [rank for rank in sightings if rank not in late]
        verb = "is" if len(waiting) == 1 else "are"
        headline = f"{name_ranks(waiting)} {verb}" if waiting else "the other ranks are"
        headline += f" waiting for {name_ranks(late)}."
    else:
        headline = "every rank is waiting, so the link between them may be down."
    return f"{headline}\n\n{list_sightings(sightings)}"


def list_sightings(sightings: Mapping[int, Sighting]) -> str:
    parts = [rank_table({rank: seen.doing for rank, seen in sightings.items()})]
    stacks = group_ranks({rank: seen.stack for rank, seen in sightings.items() if seen.stack})
    for stack, ranks in list(stacks.items())[:_MOST_STACKS]:
        parts.append(f"Stack of {name_ranks(ranks)}:\n{stack}")
    return "\n\n".join(parts)
