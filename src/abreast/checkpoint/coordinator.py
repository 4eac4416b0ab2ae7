"""What a World's checkpointers share: directories, signals, and one agreement before each batch."""

from __future__ import annotations

import atexit
import hashlib
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from torch.optim import Optimizer

from abreast import settings
from abreast.checkpoint import duties
from abreast.checkpoint.batch_requests import BatchRequests
from abreast.checkpoint.duties import Duty
from abreast.checkpoint.gradients import Unapplied
from abreast.checkpoint.omissions import name_omissions
from abreast.checkpoint.places import Place
from abreast.checkpoint.points import PointReport, Points
from abreast.checkpoint.preemption import Preemption
from abreast.checkpoint.rescue import Rescue
from abreast.checkpoint.saver import Saver, Shared
from abreast.checkpoint.schedule import Chance
from abreast.checkpoint.slice_writer import SliceWriters
from abreast.checkpoint.writer import Writer
from abreast.comm import objects
from abreast.comm.fingerprint import Call
from abreast.comm.gathered import Gathered
from abreast.data.loader import Loader
from abreast.errors import CheckpointError
from abreast.launch import link
from abreast.runtime.introspection import before_thread_pools_end
from abreast.runtime.log import say
from abreast.step.stepper import Stepper

_GRACE = 20.0
_NEXT_BATCH = Call("the checkpointer, in `for batch in loader`")
_ENLIST = Call("world.checkpointer(...)")
_ASIDE = "interrupted"
_SAVED_ASIDE = (
    "the run will go on from the script's last `save()`, since its training loader is not in the "
    "state. The newer weights are in {}"
)


class News(NamedTuple):
    """What a rank has to say before a batch. Only rank 0 knows of more than a signal."""

    signal: int | None = None
    due: tuple[int, ...] = ()
    """The numbers of the savers whose time has come."""
    failure: str | None = None


class Coordinator:
    """It does nothing until there is a checkpointer.

    Training drives it through the methods of a stepper's `Follower`.
    """

    def __init__(self, stepper: Stepper, seed: int) -> None:
        self.scope, self._stepper, self._seed = stepper.scope, stepper, seed
        self._writers: WeakValueDictionary[Place, Writer] = WeakValueDictionary()
        self._slice_writers = SliceWriters(self.scope)
        self._failures: dict[Place, str] = {}
        self._savers: dict[int, Saver] = {}
        """Those that save by themselves, under numbers that are the same on all ranks."""
        self._numbers = count()
        self._preemption: Preemption | None = None
        self.rescue: Rescue | None = None
        self._pid = os.getpid()
        self._loaders: WeakSet[Loader] = WeakSet()
        self._requests: WeakKeyDictionary[Loader, BatchRequests] = WeakKeyDictionary()
        self._has_seen_a_batch = self._is_between_steps = False
        self._examined: WeakSet[Optimizer] = WeakSet()

    @cached_property
    def shared(self) -> Shared:
        return Shared(
            self.scope,
            self._seed,
            Unapplied(self.scope),
            self._saving,
            self._stepper.compare_replicas,
            self._slice_writers,
            self._is_in_a_pass,
        )

    @cached_property
    def points(self) -> Points:
        return Points(self.scope, self.shared.unapplied, self._stepper.replicated)

    # What training calls.

    def point_report(self) -> PointReport | None:
        return self.points.report()

    def on_point_reports(self, reports: Gathered[PointReport]) -> None:
        self.points.receive(reports)

    def after_batch(self, loader: Loader) -> None:
        """The script has asked `loader` for another batch, of which there may be none."""
        requests = self._requests.get(loader)
        self._is_between_steps = requests is not None and requests.begins_a_turn()
        if not self._is_beside_others(loader):
            self._take_point(loader)

    def news(self) -> News | None:
        """Return what the other ranks must know before the next batch. It changes nothing."""
        if not self._savers or self._preemption is None:
            return None
        news = News(self._preemption.received)
        if self.scope.rank == 0:
            due = tuple(n for n, saver in self._savers.items() if saver.schedule.is_due_by_time())
            news = News(news.signal, due, next(iter(self._failures.copy().values()), None))
        return news if any(news) else None

    def before_batch(self, loader: Loader, is_quiet: bool) -> None:
        """Save, stop or raise, as is due just before `loader` hands out a batch."""
        if not self._savers or self.scope.alone:
            return
        self._loaders.add(loader)
        if loader not in self._requests:
            self._requests[loader] = BatchRequests()
        self._has_seen_a_batch = True
        for saver in self._savers.values():
            saver.follow_state(_NEXT_BATCH)
            saver.commit()
            saver.rewind(loader, ran_out=False)
            if loader.tracker.has_trained:
                saver.schedule.count_batch()
        if self._is_beside_others(loader):
            self._take_point(loader)
        # The last step's reports have said whether any rank has news, so mostly there is no round.
        received = [] if is_quiet else self.scope.world.agree(_NEXT_BATCH, self.news()).values

        self._act(loader, [news for news in received if news is not None])

    def on_epoch_read(self, loader: Loader, reader: FrameType) -> None:
        for saver in self._savers.values():
            saver.note_epoch_read(loader, reader)

    def loader_ran_out(self, loader: Loader) -> None:
        if not self.scope.alone:
            for saver in self._savers.values():
                saver.commit()
                saver.rewind(loader, ran_out=True)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Count the step, and see that it will be saved. This sends no message."""
        if self._preemption is None or self.scope.alone:
            return
        self.shared.unapplied.count_step(optimizer)
        self.points.before_optimizer_step()
        for saver in self._savers.values():
            saver.commit()
            state, schedule = saver.state, saver.schedule
            if state.has_parameters and not state.is_stepped_by(optimizer):
                continue
            if schedule.stepped_at == schedule.made_at:
                self._claim_early(saver)
            schedule.count_step()
            is_stray = schedule.every and not any(x.tracker.is_iterating for x in self._loaders)
            if is_stray and state.has_parameters and state.things() is not None:
                schedule.count_stray_step(has_seen_a_batch=self._has_seen_a_batch)
        if optimizer not in self._examined:
            self._examine(optimizer)
        self._wait_for_rescue()

    # What a checkpointer calls.

    def writer_for(self, path: Place) -> Writer:
        """On rank 0, return the one writer of a directory, whichever path leads to it."""
        if isinstance(path, Path):
            path = Path(os.path.realpath(os.path.expanduser(path)))
        if sandbox := os.environ.get(settings.CHECKPOINT_SANDBOX):
            path = Path(sandbox, hashlib.sha256(os.fsencode(str(path))).hexdigest()[:16])
        writer = self._writers.setdefault(path, Writer(path, self._failures))
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        writer.open()
        if not isinstance(path, Path):
            before_thread_pools_end(self._leave)
        return writer

    def enlist(self, saver: Saver, mapping: Mapping[str, Any]) -> None:
        """Let `saver`, which was made from `mapping`, save by itself."""
        if self._preemption is None:
            grace = settings.seconds("ABREAST_GRACE", settings.variable("ABREAST_GRACE") or _GRACE)
            self.rescue = Rescue(self.scope, self.points, self._leave)
            self._preemption = Preemption(self.scope.heartbeat, self.scope.rank, grace, self.rescue)
            self._stepper.follow_with(self)
        self._preemption.listen()
        for earlier in self._savers.values():
            earlier.state.detach(mapping)
        self._hold_things(_ENLIST)
        for number, earlier in list(self._savers.items()):
            if duties.takes_over(saver, earlier):
                del self._savers[number]
            elif duties.are_siblings(saver, earlier):
                saver.has_sibling = earlier.has_sibling = True
        self._savers[next(self._numbers)] = saver
        self._examined.clear()
        self.points.start_over()
        saver.released.append(self.points.forget)

    def restored(self, saver: Saver, call: Call) -> None:
        """What `saver` has loaded is no progress for the others that hold it too."""
        if not self.scope.alone:
            self.points.start_over()
        if self.scope.alone or list(self._savers.values()) in ([], [saver]):
            return
        things = self._hold_things(call)
        for other in self._savers.values():
            if other is not saver and other.state.overlaps(saver.state):
                other.start_over()
        del things

    def dismiss(self, saver: Saver) -> None:
        self._savers = {n: other for n, other in self._savers.items() if other is not saver}
        if saver.writer and all(
            other.writer is not saver.writer for other in self._savers.values()
        ):
            saver.writer.directory.close()  # Any later save claims it again.
        saver.release()
        if not self.scope.alone:
            self.points.start_over()
        if self._preemption is not None and not self._savers:
            self._preemption.stop_listening()

    # Its own affairs.

    def _is_beside_others(self, loader: Loader) -> bool:
        """As in a `zip`. Their place after the last batch of `loader` is not known before then."""
        others = (x for saver in self._savers.values() for x in saver.state.loaders())
        return any(x is not loader and x.tracker.is_iterating for x in others)

    def _is_in_a_pass(self) -> bool:
        return any(x.tracker.is_iterating and x.tracker.pass_has_trained for x in self._loaders)

    def _take_point(self, loader: Loader) -> None:
        if not (self._is_between_steps and loader.tracker.pass_has_trained):
            return
        chances = duties.chances(list(self._savers.values()), loader)
        if any(saver.state.name_of(loader) for saver in chances):
            self.points.take({n: s for n, s in self._savers.items() if s in chances}, loader)

    def _wait_for_rescue(self) -> None:
        if self.rescue is not None:
            with self.rescue.lock:
                pass

    def _act(self, loader: Loader, received: Sequence[News]) -> None:
        due = [n for n, saver in self._savers.items() if saver.schedule.is_due_by_steps(loader)]
        if not (due or received):
            return
        if failure := next((news.failure for news in received if news.failure), None):
            for path in [path for path, told in self._failures.copy().items() if told == failure]:
                del self._failures[path]
            raise CheckpointError(failure)
        due += [number for news in received for number in news.due]
        cause = next((news.signal for news in received if news.signal), None)
        chances = duties.chances(list(self._savers.values()), loader)
        if not (cause or any(self._savers.get(number) in chances for number in due)):
            return
        things = self._hold_things(_NEXT_BATCH)
        if cause:
            self._stop(loader, chances, signal.Signals(cause))
            return
        for saver in (self._savers.get(number) for number in due):
            if saver is None or saver not in chances:
                continue
            if not saver.has_moved(_NEXT_BATCH):
                saver.schedule.restart_clock()
            elif chances[saver] is Chance.SURE:
                saver.save_in_background(_NEXT_BATCH)
            else:
                saver.hold(_NEXT_BATCH, loader, is_for_a_signal=False)
        del things

    def _stop(self, loader: Loader, chances: dict[Saver, Chance], cause: signal.Signals) -> None:
        """Save what has moved and exit, or return if this batch is no place for that."""
        assert self._preemption is not None
        savers = list(self._savers.values())
        if any(saver.schedule.is_in_a_step_around(loader) for saver in savers):
            return
        own = [duties.on_a_signal(saver, savers) for saver in savers]
        agreed = objects.all_gather(self.scope.world, _NEXT_BATCH, own)[0]
        duty = dict(zip(savers, agreed, strict=True))
        moved = [s for s in savers if duty[s] is not Duty.NONE and s.has_moved(_NEXT_BATCH)]
        unsaved = [saver for saver in moved if duty[saver] is Duty.SAVE]
        elsewhere = [saver for saver in unsaved if saver not in chances]
        if elsewhere and not any(saver in chances for saver in moved):
            return
        needed = [s for s in duties.fullest([s for s in moved if s in chances]) if s in unsaved]
        if any(chances[saver] is Chance.IF_IT_TRAINS for saver in needed):
            for saver in needed:
                saver.hold(_NEXT_BATCH, loader, is_for_a_signal=True)
            return
        with self._preemption.put_off():
            reports = []
            for saver in moved:
                if duty[saver] is Duty.SAVE_ASIDE:
                    folder = saver.save(_NEXT_BATCH, _ASIDE, at_a_batch=True)
                    reports.append(_SAVED_ASIDE.format(folder))
                    continue
                if saver in needed:
                    saver.save(_NEXT_BATCH, None, at_a_batch=True)
                elif saver in unsaved:
                    continue
                else:
                    saver.wait(_NEXT_BATCH)
                reports.append(f"{saver.last_saved} is saved in {saver.directory}")
            if self.scope.rank == 0:
                link.tell("saved", (bool(reports), ""))
                for report in reports or ["there is nothing new to save"]:
                    say(f"stopping for {cause.name}: {report}.")
            self._preemption.answer()
        raise SystemExit(link.PREEMPTED)

    def _hold_things(self, call: Call) -> list[Any]:
        """Forget each saver whose things some rank has dropped. The result keeps the rest alive."""
        things = {number: saver.state.things() for number, saver in self._savers.items()}
        if things:
            gone = objects.all_gather(
                self.scope.world, call, [n for n, held in things.items() if held is None]
            )
            for number in {number for theirs in gone for number in theirs}:
                self._savers.pop(number).release()
        return list(things.values())

    def _claim_early(self, saver: Saver) -> None:
        """A script that trains will save: let a second job learn now that it cannot."""
        will_save = saver.schedule.every is not None or not saver.has_borrowed
        writer = saver.writer
        if writer and will_save and not duties.only_reads(saver, list(self._savers.values())):
            writer.claim(must_be_writable=saver.schedule.every is not None)

    def _examine(self, optimizer: Optimizer) -> None:
        self._examined.add(optimizer)
        savers = list(self._savers.values())
        if self.scope.rank == 0 and any(duties.is_starting(s, optimizer) for s in savers):
            things = [thing for saver in savers for thing in (saver.state.things() or {}).values()]
            trackers = {loader: loader.tracker for loader in self._loaders}
            loaders = [
                x for x, its in trackers.items() if its.is_iterating and its.pass_has_trained
            ]
            name_omissions(things, optimizer, loaders)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        self._wait_for_rescue()
        self._stepper.events.saving_began.emit()
        self.scope.saving = True
        try:
            with nullcontext() if self._preemption is None else self._preemption.put_off():
                yield
        finally:
            self.scope.saving = False
            self._stepper.events.saving_ended.emit()

    def _leave(self) -> None:
        if os.getpid() == self._pid:
            self._slice_writers.join()
            for writer in list(self._writers.values()):
                writer.join()
                writer.directory.close()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        self._leave()
        for failure in self._failures.values():
            say(f"CheckpointError: {failure}")
        if self._failures:
            for stream in (sys.stdout, sys.stderr):
                with suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            os._exit(1)  # Python ignores whatever an exit function raises.
