"""Take a restore point after each step, and learn what the other ranks have there.

A rescue cannot ask them. So each step's report carries a `PointReport` on the point before it:
digests that show whether the ranks' entries are equal, the values of those that are not, and
meters' sums. The newest point has had no report yet. For it, what held one step earlier is taken
to hold still.
"""

from __future__ import annotations

import math
import pickle
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from abreast.checkpoint.freezing import Freezer
from abreast.checkpoint.frozen import MOST_COPIED, Frozen
from abreast.checkpoint.gradients import Unapplied
from abreast.checkpoint.lock import this_process
from abreast.checkpoint.point import GRADIENTS, RANDOM, Key, Point, Unfit, require_whole
from abreast.checkpoint.saver import Saver
from abreast.comm.gathered import Gathered
from abreast.comm.scope import Scope
from abreast.data.loader import Loader
from abreast.data.meter import OwnSums
from abreast.model.parameters import Parameters

# Points are taken less often if they cost more than both of these.
_SHARE_OF_A_STEP = 0.02
_FREE_SECONDS = 4e-3


class _Pace(NamedTuple):
    """How often a point is made a copy, which alone outlasts an optimizer step."""

    always_up_to: int
    bytes_a_second: int


_SELDOM, _OFTEN = _Pace(2**16, 2**20), _Pace(2**20, 2**22)


class PointReport(NamedTuple):
    digests: tuple[tuple[Key, int], ...] = ()
    values: tuple[tuple[Key, bytes], ...] = ()
    """Entries in which the ranks are known to differ, if they changed since the last report."""
    meters: tuple[tuple[Key, OwnSums, OwnSums], ...] = ()
    """The sums at the point, and now."""
    skips: int = 0
    """The steps that this rank would like to go without a point."""
    obstacle: str | None = None
    rescuer: tuple[str, tuple[tuple[int, str], ...]] | None = None
    """In the first report, this rank's process, and the run of each checkpointer."""


class Others(NamedTuple):
    """What is known of all ranks at a point."""

    reports: Gathered[PointReport]
    apart: frozenset[Key]
    """The entries in which they differ."""
    values: Mapping[Key, Mapping[int, bytes]]
    is_exact: bool = True
    """False if the reports are those of the point before."""


def rescuers(size: int) -> list[int]:
    """Return the ranks that may write a rescue. The last is the likeliest on another host."""
    return sorted({0, min(1, size - 1), size - 1})


class Points:
    def __init__(self, scope: Scope, unapplied: Unapplied, replicated: Parameters) -> None:
        self._scope, self._unapplied, self._replicated = scope, unapplied, replicated
        self._freezer = Freezer()
        self.is_rescuer = scope.rank in rescuers(scope.size)
        self.handled = 0
        """The id of the exception, if the script trains in an `except` block."""
        self.processes: dict[int, str] = {}
        """The names under which the rescuers claim a directory."""
        self.start_over()

    def start_over(self) -> None:
        """All ranks do so together, when the state has been restored or has other owners."""
        self.forget()
        self.obstacle: str | None = None
        self.runs: dict[int, str] = {}
        self.only_on_main: set[Key] = set()
        """Entries that are rank 0's in a checkpoint, and not known to be equal elsewhere."""
        self._known: Others | None = None
        self._apart: frozenset[Key] = frozenset()
        self._sent: dict[Key, int] = {}
        self._report: PointReport | None = None
        self._savers: Mapping[int, Saver] = {}
        self._is_exchanged, self._skips = True, 0
        self._costs = deque([0.0] * 4, maxlen=4)
        self._steps, self._taken_at = 0, time.monotonic()
        self._copied_at = -math.inf
        self._counts: list[list[int]] = []
        self._rounds_at_update: int | None = None
        self._needs_copies = self._needs_a_copy = False
        """Whether any step has had a collective after its update, and whether the last one had."""

    def forget(self) -> None:
        """Give up the memory. This may run whenever garbage is collected."""
        self._held: dict[Point, Others | None] = {}
        """The newest point last, and before it at most one, which is a copy."""

    @property
    def has_begun(self) -> bool:
        return self._report is not None

    def before_optimizer_step(self) -> None:
        if self._rounds_at_update is None:
            self._rounds_at_update = self._scope.heartbeat.entered

    def take(self, savers: Mapping[int, Saver], loader: Loader) -> None:
        """A step's code has all run. Every rank calls this, and it sends no message."""
        self.handled = id(sys.exc_info()[1])
        if self.obstacle is not None:
            return
        self._savers, self._steps = savers, self._steps + 1
        self._counts = [*self._counts[-1:], self._count()]
        # A survivor would be stranded in that collective, as between a GAN's two optimizer steps.
        self._needs_a_copy = self._rounds_at_update not in (None, self._scope.heartbeat.entered)
        self._needs_copies |= self._needs_a_copy
        self._rounds_at_update = None
        if self._steps <= self._skips or not self._is_exchanged:
            return
        began = time.monotonic()
        try:
            if self._report is None:
                require_whole(list(savers.values()))
            point = Point(self._scope, savers, loader, self._unapplied, self._freezer)
            self._examine(point)
            report = self._write_report(point, began)
        except Unfit as unfit:
            report = PointReport(obstacle=str(unfit))
            self.forget()
        else:
            self._hold(point)
        self._report, self._is_exchanged, self._steps, self._taken_at = report, False, 0, began
        if self._scope.size == 1:
            self.receive(Gathered([report], [range(1)]))

    def report(self) -> PointReport | None:
        """Return what rides in a step's report."""
        if (report := self._report) is None or self.obstacle is not None or self._scope.size == 1:
            return None
        if not report.meters:
            return report
        now = [(key, then, self._thing(key)) for key, then, _ in report.meters]
        return report._replace(meters=tuple([(k, a, m.own_sums() if m else a) for k, a, m in now]))

    def receive(self, reports: Gathered[PointReport]) -> None:
        """Take in all ranks' reports."""
        if self._is_exchanged or self._report is None:  # It is a step's second report.
            self._known = self._known and self._known._replace(reports=reports)
            return
        self._is_exchanged, first = True, reports.values[0]
        self._skips = max(report.skips for report in reports.values)
        self.obstacle = next(filter(None, (report.obstacle for report in reports.values)), None)
        if self.obstacle is not None:
            self.forget()
            return
        apart = frozenset(
            key
            for report in reports.values
            if report.digests != first.digests
            for key, _ in {*report.digests} ^ {*first.digests}
        )
        self._apart |= apart
        values = self._known.values if self._known else {}
        if any(report.values or report.rescuer for report in reports.values):
            values = self._read(reports.by_rank(), values)
        self._known = Others(reports, apart, values)
        if held := self._held:
            held[next(reversed(held))] = self._known

    def candidates(self) -> list[tuple[Point, Others | None]]:
        """Return the points, the newest first, each with what is known of the other ranks."""
        known = self._known and self._known._replace(apart=self._apart, is_exact=False)
        return [(point, others or known) for point, others in list(self._held.items())[::-1]]

    def is_in_mid_step(self) -> bool:
        """Say whether the step has had some of the last one's gradients and updates, not all."""
        if not self._counts or len(now := self._count()) != len(last := self._counts[-1]):
            return False
        before = self._counts[0] if len(self._counts[0]) == len(last) else last
        return now != last and any(c - b < b - a for a, b, c in zip(before, last, now, strict=True))

    def _count(self) -> list[int]:
        things = (
            x for saver in self._savers.values() for x in (saver.state.things() or {}).values()
        )
        epochs = [getattr(x, "last_epoch", 0) for x in things if isinstance(x, LRScheduler)]
        return [self._scope.gradients, self._scope.optimizer_steps, *epochs]

    def _thing(self, key: Key) -> Any:
        return (self._savers[key[0]].state.things() or {}).get(key[1])

    def _examine(self, point: Point) -> None:
        """Numbers on a device are in no digest, since reading them would stall it."""
        for key, frozen in point.frozen.items() if self._scope.size > 1 else ():
            if frozen.is_on_host or key in self._sent or key[1] == GRADIENTS:
                continue
            self._sent[key] = frozen.digest
            if isinstance(thing := self._thing(key), Module):
                parameters = list(thing.parameters())
                if not parameters or self._replicated.strangers(list(parameters)):
                    self.only_on_main.add(key)
            elif not isinstance(thing, (Optimizer, GradScaler)):
                self.only_on_main.add(key)
                if isinstance(frozen, Frozen) and frozen.has_a_number_on_a_device():
                    raise Unfit(
                        f"{key[1]!r} holds a number on the device, which may differ from rank to "
                        "rank. Keep it in a meter, or as a Python number"
                    )

    def _write_report(self, point: Point, began: float) -> PointReport:
        values = []
        for key, digest in point.digests if self._apart else ():
            if key in self._apart and can_travel(point, key) and self._sent.get(key) != digest:
                self._sent[key] = digest
                values.append((key, pickle.dumps(point.thaw(key).state)))
        meters = tuple([(key, sums, sums) for key, sums in point.meters.items()])
        rescuer = None
        if self.is_rescuer and not point.members.keys() <= self.runs.keys():
            rescuer = this_process(), tuple((n, m.saver.run) for n, m in point.members.items())
        self._costs.append(time.monotonic() - began)
        allowed = max(_FREE_SECONDS, _SHARE_OF_A_STEP * (began - self._taken_at) / self._steps)
        skips = max(0, math.ceil(min(self._costs) / allowed) - 1)
        return PointReport(point.digests, tuple(values), meters, skips, None, rescuer)

    def _hold(self, point: Point) -> None:
        size, now = point.large_bytes, time.monotonic()
        pace = _OFTEN if self._needs_a_copy or self._apart or self._skips else _SELDOM
        rate = (_OFTEN if self._needs_copies else pace).bytes_a_second
        is_due = now - self._copied_at >= max(size, _OFTEN.always_up_to) / rate
        is_due |= size <= pace.always_up_to and self._scope.device.type == "cpu"
        copies = [pair for pair in self._held.items() if pair[0].is_copy]
        if self.is_rescuer and is_due and size <= MOST_COPIED:
            if size > _OFTEN.always_up_to:  # One copy of that size is enough.
                self._held, copies = {}, []
            point.copy_large()
            self._copied_at = now
        self._held = dict([*copies[-1:], (point, None)])

    def _read(
        self, reports: Mapping[int, PointReport], values: Mapping[Key, Mapping[int, bytes]]
    ) -> dict[Key, dict[int, bytes]]:
        merged = {key: dict(by_rank) for key, by_rank in values.items()}
        for rank, report in reports.items():
            for key, value in report.values:
                merged.setdefault(key, {})[rank] = value
            if report.rescuer is not None:
                self.processes[rank] = report.rescuer[0]
                self.runs |= report.rescuer[1] if rank == 0 else ()
        return merged


def is_by_rank(point: Point, key: Key) -> bool:
    """Say whether a checkpoint gives each rank its own. Of the rest it holds rank 0's."""
    return key == RANDOM or not issubclass(point.things.get(key, Module), (Module, Optimizer))


def can_travel(point: Point, key: Key) -> bool:
    if key == RANDOM:
        return True
    frozen = point.frozen[key]
    return is_by_rank(point, key) and frozen.is_on_host and not frozen.large_bytes
