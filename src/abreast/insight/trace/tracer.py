"""In a rank of a traced run: mark each change of activity. This is on the path of every step."""

from __future__ import annotations

import atexit
import json
import mmap
import os
from contextlib import suppress
from pathlib import Path
from time import monotonic_ns
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.events import Events
from abreast.insight.trace.log import (
    COMPUTING,
    DETAIL,
    ENTRIES,
    EXCHANGING,
    LOADING,
    MOST_CALLS,
    NOTHING,
    SAVING,
    STARTING,
    WAITING,
    Summary,
    TraceLog,
    in_order,
)
from abreast.insight.trace.padding import extent
from abreast.pieces import Loop

_FIRST_LOOPS = 16


class Tracer:
    def __init__(self, scope: Scope, events: Events, packed: str) -> None:
        log = TraceLog.unpack(packed)
        self._log, self._scope, self._rank = log, scope, scope.rank
        self._entries, self._ring = _map(log.entries()), _map(log.ring(self._rank))
        self._room = room = 2 * log.chunk
        self._moments, self._codes = self._ring[:room], self._ring[room:]
        self._details: dict[str, int] = {}
        self._detail = self._entered = self._loops = 0
        self._activity = self._before_saving = COMPUTING
        self._is_training = False
        self._write_name(scope.device.type)
        self._start_afresh()

        events.batch_wanted.append(self._batch_wanted)
        events.batch_handed.append(self._batch_handed)
        events.loop_began.append(self._loop_began)
        events.loader_ran_out.append(lambda loader: self._change(COMPUTING))
        events.saving_began.append(self._saving_began)
        events.saving_ended.append(lambda: self._change(self._before_saving))
        scope.heartbeat.round_began.append(self._round_began)
        scope.heartbeat.round_ended.append(self._round_ended)
        register_optimizer_step_post_hook(self._stepped)
        atexit.register(self._end, os.getpid())

    def _start_afresh(self) -> None:
        """Count everything so far as start-up."""
        origin = self._log.origin
        self._summary, self._count, self._next_sum = Summary(origin, origin), 0, self._log.chunk
        self._log.summary(self._rank).unlink(missing_ok=True)
        self._ring.cast("B")[:] = bytes(self._ring.nbytes)
        self._mark(origin, STARTING)
        self._mark(monotonic_ns(), self._activity)

    def _begin_training(self) -> None:
        if not self._scope.alone:
            self._is_training = True
            self._start_afresh()

    def _stepped(self, optimizer: object, arguments: object, keywords: object) -> None:
        if not self._is_training:  # The script has a loader of its own.
            self._begin_training()

    def _batch_wanted(self, loader: object) -> None:
        if not self._is_training:
            self._begin_training()
        self._activity = LOADING
        self._mark(monotonic_ns(), LOADING)

    def _batch_handed(self, loader: Any, batch: object) -> None:
        self._activity = COMPUTING
        self._mark(monotonic_ns(), COMPUTING + DETAIL * (loader.step + 1))

    def _loop_began(self, loop: Loop) -> None:
        """Look at the pieces of the first loops that train, and of ever fewer later ones."""
        if self._scope.alone or not torch.is_grad_enabled():
            return
        self._loops = loops = self._loops + 1
        if loops <= _FIRST_LOOPS or not loops & (loops - 1):
            found = [extent(piece.data) for piece in loop.pieces]
            with suppress(OSError), self._log.extents(self._rank).open("a") as file:
                print(json.dumps([piece for piece in found if piece]), file=file)

    def _saving_began(self) -> None:
        self._before_saving = self._activity
        self._change(SAVING)

    def _round_began(self, number: int, call: Call | None) -> None:
        self._entries[number % ENTRIES] = self._entered = now = monotonic_ns()
        if self._activity != SAVING:
            if call is not None:
                self._detail = self._details.get(call.name) or self._number(call.name)
            self._mark(now, WAITING + self._detail)

    def _round_ended(self, number: int) -> None:
        if self._activity != SAVING:
            last, now = self._entries[number % ENTRIES], monotonic_ns()
            if not self._entered < last < now:
                last = self._entered + 1
            self._mark(last, EXCHANGING + self._detail)
            self._mark(now, self._activity)

    def _end(self, pid: int) -> None:
        if os.getpid() == pid:
            self._change(NOTHING)

    def _change(self, activity: int) -> None:
        self._activity = activity
        self._mark(monotonic_ns(), activity)

    def _mark(self, moment: int, code: int) -> None:
        at = self._count % self._room
        self._codes[at] = code
        self._moments[at] = moment
        self._count += 1
        if self._count >= self._next_sum:
            self._sum_up()

    def _sum_up(self) -> None:
        self._next_sum = self._count + self._log.chunk
        self._summary.add(in_order(self._ring, self._summary.until))
        with suppress(OSError):  # A full disk is no reason to lose the run.
            self._summary.save(self._log.summary(self._rank))

    def _number(self, name: str) -> int:
        """Return a new call's detail, or 0 once there are too many names."""
        if len(self._details) + 1 == MOST_CALLS:
            return 0
        self._write_name(name)
        return self._details.setdefault(name, DETAIL * (len(self._details) + 1))

    def _write_name(self, name: str) -> None:
        with suppress(OSError), self._log.names(self._rank).open("a") as file:
            print(json.dumps(name), file=file)


def _map(path: Path) -> memoryview:
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
