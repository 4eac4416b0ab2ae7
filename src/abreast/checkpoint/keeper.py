"""What a World's checkpointers share: directories, signals, and one agreement before each batch."""

from __future__ import annotations

import atexit
import hashlib
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from abreast import settings
from abreast.checkpoint.gradients import Unapplied
from abreast.checkpoint.preemption import Preemption
from abreast.checkpoint.writer import Writer
from abreast.comm.channel import Channel
from abreast.comm.fingerprint import Call
from abreast.comm.watch.watchdog import say
from abreast.errors import CheckpointError
from abreast.events import Events
from abreast.launch import link

if TYPE_CHECKING:
    from abreast.checkpoint.checkpointer import Checkpointer

_GRACE = 20.0
_NEXT_BATCH = Call("the checkpointer, in `for batch in loader`")


class _News(NamedTuple):
    """What a rank has to say before a batch. Only rank 0 knows of more than a signal."""

    signal: int | None = None
    due: tuple[int, ...] = ()
    failure: str | None = None


class Keeper:
    """It does nothing, and listens to nothing, until there is a checkpointer."""

    def __init__(self, channel: Channel, events: Events, seed: int) -> None:
        self.channel, self._events, self.seed = channel, events, seed
        self._writers: dict[Path, Writer] = {}
        self._on_duty: list[Checkpointer] = []
        self._preemption: Preemption | None = None
        self._pid = os.getpid()

    @cached_property
    def unapplied(self) -> Unapplied:
        return Unapplied(self._events)

    def open(self, directory: str | os.PathLike[str]) -> Path:
        """On rank 0, claim a directory, and return the one path by which it is known."""
        path = Path(os.path.realpath(os.path.expanduser(directory)))
        if sandbox := os.environ.get(settings.CHECKPOINT_SANDBOX):
            path = Path(sandbox, hashlib.sha256(bytes(path)).hexdigest()[:16])
        if path not in self._writers:
            self._writers[path] = Writer(path)
            atexit.unregister(self._at_exit)
            atexit.register(self._at_exit)
        self._writers[path].join()
        self._writers[path].directory.open()
        return path

    def writer(self, directory: Path) -> Writer:
        return self._writers[directory]

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Announce a pause for a checkpoint, and let nothing cut it short."""
        self._events.saving_began.emit()
        try:
            with nullcontext() if self._preemption is None else self._preemption.put_off():
                yield
        finally:
            self._events.saving_ended.emit()

    def enlist(self, saver: Checkpointer) -> None:
        """Let `saver` save by itself, in place of an earlier one of the same things."""
        if self._preemption is None:
            grace = settings.seconds("ABREAST_GRACE", settings.variable("ABREAST_GRACE") or _GRACE)
            self._preemption = Preemption(self.channel.pulse, self.channel.rank, grace, self._join)
            self._events.batch_due.listen(self._on_batch_due)
            self._events.loader_ran_out.listen(self._on_loader_ran_out)
        self._preemption.listen()
        self._on_duty = [
            *(s for s in self._on_duty if (s.directory, s.names) != (saver.directory, saver.names)),
            saver,
        ]

    def dismiss(self, saver: Checkpointer) -> None:
        self._on_duty = [other for other in self._on_duty if other is not saver]
        is_needed = any(other.directory == saver.directory for other in self._on_duty)
        if saver.directory in self._writers and not is_needed:
            self._writers[saver.directory].directory.close()  # Any later use claims it again.
        if self._preemption is not None and not self._on_duty:
            self._preemption.stop_listening()

    def _following(self, loader: object) -> list[Checkpointer]:
        """Return those for which a batch of `loader` is a place from which a run can go on.

        A batch of another loader is not: it may be an evaluation, in the midst of a step's code.
        """
        if self.channel.scope.alone:
            return []
        followed = [saver.loader for saver in self._on_duty if saver.loader is not None]
        if followed and loader not in followed:
            return []
        return [saver for saver in self._on_duty if saver.loader in (loader, None)]

    def _on_loader_ran_out(self, loader: object) -> None:
        for saver in self._following(loader):
            saver._resume(ran_out=True)

    def _on_batch_due(self, loader: object) -> None:
        if not (savers := self._following(loader)):
            return
        for saver in savers:
            saver._resume(ran_out=False)
        # A directory's newest checkpoint must hold all that a restart needs.
        ranked = sorted(savers, key=lambda saver: (saver.loader is not None, len(saver.names)))
        fullest = list({saver.directory: saver for saver in ranked}.values())

        assert self._preemption is not None
        own = _News(self._preemption.received)
        if self.channel.rank == 0:
            failures = (writer.take_failure() for writer in self._writers.values())
            own = own._replace(
                due=tuple(number for number, saver in enumerate(ranked) if saver._is_due()),
                failure=next(filter(None, failures), None),
            )
        heard = self.channel.survey(_NEXT_BATCH, own if any(own) else None).values()
        if not any(heard):
            return
        news = [_News() if theirs is None else theirs for theirs in heard]
        if news[0].failure is not None:
            raise CheckpointError(news[0].failure)
        if number := next(filter(None, (theirs.signal for theirs in news)), None):
            self._save_and_exit(fullest, signal.Signals(number), self._preemption)
        for number in news[0].due:
            ranked[number]._save(_NEXT_BATCH, None, in_epoch=True, background=True)

    def _save_and_exit(
        self, savers: list[Checkpointer], cause: signal.Signals, preemption: Preemption
    ) -> NoReturn:
        with preemption.put_off():
            for saver in savers:
                # Rank 0 may have saved by itself, in `on_main`.
                if not self.channel.gather(_NEXT_BATCH, saver._is_saved())[0]:
                    saver._save(_NEXT_BATCH, None, in_epoch=True, background=False)
                if self.channel.rank == 0:
                    step = "the run" if saver.loader is None else f"step {saver.loader.step}"
                    say(f"stopping for {cause.name}: {step} is saved in {saver.directory}.")
            preemption.answer()
        raise SystemExit(link.PREEMPTED)

    def _join(self) -> None:
        for writer in list(self._writers.values()):
            writer.join()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        self._join()
        failures = list(filter(None, (writer.take_failure() for writer in self._writers.values())))
        for failure in failures:
            say(f"CheckpointError: {failure}")
        if failures:
            for stream in (sys.stdout, sys.stderr):
                with suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            os._exit(1)  # Python ignores whatever an exit function raises.
