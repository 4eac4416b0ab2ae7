"""Save one state and restore it, on all ranks together, and know which checkpoints are its own."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from abreast.checkpoint import (
    by_rank,
    digests,
    entries,
    generators,
    layout,
    pairing,
    restoring,
    search,
)
from abreast.checkpoint.finite import are_finite, is_finite
from abreast.checkpoint.gradients import Unapplied
from abreast.checkpoint.layout import Label
from abreast.checkpoint.manifest import Manifest
from abreast.checkpoint.places import Place
from abreast.checkpoint.rewind import Rewind
from abreast.checkpoint.schedule import Mark, Schedule
from abreast.checkpoint.slice_reader import SliceReader
from abreast.checkpoint.slice_writer import SliceWriters
from abreast.checkpoint.slicer import Slicer
from abreast.checkpoint.staging import Stage, rehearse
from abreast.checkpoint.stand_ins import revive
from abreast.checkpoint.state import State
from abreast.checkpoint.transfer import from_main
from abreast.checkpoint.writer import Job, Writer
from abreast.comm.codec import is_plain
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.comm.turns import run_on_main
from abreast.data.loader import Loader
from abreast.errors import CheckpointError, ConfigError, call_site, warn
from abreast.events import Event
from abreast.optim.optimizer import state_in_slices
from abreast.runtime import randomness
from abreast.runtime.introspection import loop_entered_by
from abreast.runtime.log import say

_SAME_ARGUMENTS = "Every rank must pass the same names in `state`, and the same `every` and `keep`."


class Shared(NamedTuple):
    """What all savers of a World have in common."""

    scope: Scope
    seed: int
    unapplied: Unapplied
    saving: Callable[[], AbstractContextManager[None]]
    """Announces a pause for a checkpoint, and lets nothing cut it short."""
    compare_replicas: Callable[[str], None]
    slice_writers: SliceWriters
    is_in_a_pass: Callable[[], bool]
    """Says whether a loader that trains is under way, in a state or not."""


class _Held(NamedTuple):
    """A checkpoint that is staged, and is written once this pass of the loader proves to train."""

    loader: weakref.ref[Loader]
    passes: int
    mark: Mark
    step: int | None
    is_for_a_signal: bool


class Saver:
    """A *run* is what one checkpointer writes, and those that go on from it by a bare restore."""

    def __init__(
        self,
        shared: Shared,
        state: Mapping[str, Any],
        every: int | timedelta | None,
        keep: int | None,
    ) -> None:
        self._shared, self._scope, self.keep = shared, shared.scope, keep
        self.state = State(state, self.release)
        self.schedule = Schedule(self._scope, self.state, every)
        self.directory: Place = Path()
        self.writer: Writer | None = None
        """Only rank 0 has one."""
        self.has_sibling = False
        """Whether another checkpointer saves the same entries there, with another `keep`."""
        self.has_saved = self.has_restored = self.has_borrowed = self.began_afresh = False
        """To borrow is to restore by name, or only some of the entries."""
        self.has_saved_by_itself = False
        self.saves_between_passes = False
        """Whether the script's own last save came with no training loader under way."""
        self.last_saved = "the run"
        """Names the newest unnamed checkpoint, for a message."""
        self.run = secrets.token_hex(8)
        self.released: Event[[]] = Event()
        self._stage, self._slicer = Stage(), Slicer(self._scope, shared.slice_writers, self.state)
        self._held: _Held | None = None
        self._held_job: Job | None = None
        self._rewind: Rewind | None = None
        self._torn: str | None = None
        self._is_examined = True
        self._has_tried_restoring = self._is_ready_to_stop = False
        self._saved_at: tuple[int, ...] | None = None
        """The progress of the newest unnamed checkpoint, if that is known to be durable."""
        self._data: dict[str, str] = {}
        self._never_finite: set[int] = set()
        """Parameters that were not finite to begin with, such as a mask."""

    def open(self, place: Place, writer_for: Callable[[Place], Writer]) -> None:
        """Refuse a state that could not be saved, and a directory that could not hold it."""
        facts = {"state": list(self.state.names), "every": self.schedule.every, "keep": self.keep}
        told = tuple((name, str(value)) for name, value in facts.items())
        call = Call("world.checkpointer(...)", told, _SAME_ARGUMENTS)
        self._scope.world.barrier(call)
        states = self._outline()
        self._slicer.examine()

        def open_on_main() -> Place:
            self._examine(states)
            self.writer = writer_for(place)
            return self.writer.directory.path

        found = run_on_main(self._scope, call, open_on_main)
        self.directory = place if isinstance(found, str) else found  # Credentials do not travel.
        self._set_origin(states)

    def release(self) -> None:
        """Give up the memory and the directory. This may run whenever garbage is collected."""
        self._stage.release()
        self._slicer.release()
        self._held_job = self.writer = None
        self.released.emit()

    def follow_state(self, call: Call) -> None:
        """Take up what the script has put into its `state` since the last time."""
        if self.state.has_changed():
            if self._has_tried_restoring and (added := self.state.new_names()):
                raise ConfigError(
                    f"state[{added[0]!r}] was added after `restore()`, as found at {call_site()}, "
                    "so a resumed run would start it afresh. Add it before that call."
                )
            self.state.follow()
            self.schedule.add_loaders()
            self._is_examined = False
        if not self._is_examined and not self._scope.alone:
            self._is_examined, states = True, self._outline()
            if self._is_new():
                self._slicer.examine()
            run_on_main(self._scope, call, lambda: self._examine(states))

    # Saving

    def save(self, call: Call, name: str | None, *, at_a_batch: bool = False) -> Place | str:
        """Return the checkpoint's folder once it is durable."""
        self.commit()
        if name is None and not at_a_batch:
            self.saves_between_passes = not self._shared.is_in_a_pass()
        # The stage may be in use, for a checkpoint that is held back.
        stage = self._stage if self._held is None else Stage()
        folder: Place | str = self._take(call, name, stage, at_a_batch, False, Writer.write)
        self.has_saved = True
        if name is None:
            self._saved_at, self.last_saved = self._progress(), _name_step(self._step())
            self.schedule.restart_clock()
            if not self._scope.alone:  # All ranks must count steps alike.
                self._held = self._held_job = None
                self.schedule.restart(self.schedule.mark())
        return folder

    def save_in_background(self, call: Call) -> None:
        self._held = self._held_job = self._saved_at = None
        self._take(call, None, self._stage, True, True, Writer.start)
        self._slicer.start_staged()
        self.has_saved = self.has_saved_by_itself = True
        self.schedule.restart(self.schedule.mark())

    def hold(self, call: Call, loader: Loader, *, is_for_a_signal: bool) -> None:
        """Stage a checkpoint, for `commit` to write."""
        passes, mark = loader.tracker.passes, self.schedule.mark()
        held = _Held(weakref.ref(loader), passes, mark, self._step(), is_for_a_signal)
        if self._held is not None and self._held[:2] == held[:2]:
            if is_for_a_signal:
                self._held = self._held._replace(is_for_a_signal=True)
            return

        def keep(writer: Writer, job: Job) -> None:
            self._held_job = job

        self._held = self._held_job = None
        self._take(call, None, self._stage, True, True, keep)
        self._held = held

    def commit(self) -> None:
        """Write what is held, if its pass has trained by now. This sends no message."""
        if (held := self._held) is None or self._scope.alone:
            return
        loader = held.loader()
        if loader is None or loader.tracker.passes != held.passes:
            self._held = self._held_job = None
        elif loader.tracker.pass_has_trained:
            job, writer = self._held_job, self.writer
            self._held = self._held_job = self._saved_at = None
            if job is not None and writer is not None:
                writer.start(job)
            self._slicer.start_staged()
            self.has_saved = self.has_saved_by_itself = True
            self._is_ready_to_stop, self.last_saved = held.is_for_a_signal, _name_step(held.step)
            self.schedule.restart(held.mark)

    def wait(self, call: Call) -> None:
        self.commit()
        with self._shared.saving():
            self._shared.slice_writers.settle(call, self.directory, self.writer)
            run_on_main(self._scope, call, lambda: self._writer().finish())

    def has_moved(self, call: Call) -> bool:
        """Say whether the state has changed since it was made or restored. A collective."""
        progress, activity, digest = self._origin
        if progress != self.schedule.progress():
            return True
        # Setting things up is no progress, and with an optimizer only training is.
        if self.state.has_optimizer or activity == self._activity():
            return False
        states = self._outline()
        return bool(run_on_main(self._scope, call, lambda: self._digest(states) != digest))

    def is_safe(self) -> bool:
        """Say whether a signal needs no other checkpoint. Rank 0 knows, which may save alone."""
        return self._is_ready_to_stop or self._saved_at == self._progress()

    def _take(
        self,
        call: Call,
        name: str | None,
        stage: Stage,
        at_a_batch: bool,
        copy: bool,
        then: Callable[[Writer, Job], Any],
    ) -> Any:
        """Gather the state, and on rank 0 stage it and pass it to `then`."""
        self._require_whole()
        scope, things, leader = self._scope, self._things(), self.schedule.leader()
        ranks, step = scope.size, self._step()
        with self._shared.saving():
            self._shared.compare_replicas("the checkpoint")
            # On every rank, since taking a state may be a collective.
            states = {
                key: thing.state_beside(leader)
                if isinstance(thing, Loader) and leader is not None
                else state_in_slices(thing) or entries.state_of(thing)
                for key, thing in things.items()
            }
            states[layout.OWN] = {"gradients": self._shared.unapplied.collect(things)}
            sliced = self._slicer.take(call, self.directory, self.writer, states, copy)
            random = self._random_to_rewind_to()
            in_epoch = leader is not None and leader.tracker.to_save().place.position > 0
            states[layout.OWN] |= {
                "in_epoch": at_a_batch or in_epoch or random is not None,
                "between_passes": self.saves_between_passes,
                "leader": leader and self.state.name_of(leader),
                "random": generators.collect(
                    scope, call, random or randomness.export_state(scope.device)
                ),
                "by_rank": by_rank.collect(scope, call, things, states),
                **self.describe(),
            }

            def on_main() -> Any:
                self._writer().finish()  # The stage is in use until then.
                staged = stage.prepare(states, copy=copy, parameters=self.watched_parameters())
                staged.entries[layout.OWN]["types"] = staged.types
                keep = "all" if self.keep is None else self.keep if self.has_sibling else None
                finite = are_finite(p for p in staged.unseen if p.requires_grad)
                label = Label(step, ranks, self.run, finite, keep)
                job = Job(name, staged.entries, staged.parameters, label, self.keep)
                if sliced is None:
                    return then(self._writer(), job)
                return (then if copy else Writer.start)(self._writer(), sliced.add_to(job))

            folder = run_on_main(scope, call, on_main)
            if sliced is None or copy:
                return folder
            return self._slicer.write_now(call, sliced, self.writer)

    # Restoring

    def restore(self, call: Call, name: str | None, *damaged: tuple[Manifest, str]) -> bool:
        scope, things, saved = self._scope, self._things(), dict[str, Any]()
        self.commit()
        self._shared.slice_writers.settle(call, self.directory, self.writer)
        self._slicer.release()
        found = run_on_main(scope, call, lambda: self._read(name, saved, damaged))
        if found is None:
            self._has_tried_restoring |= name is None
            self.began_afresh |= name is None
            return False
        folder_name, manifest = found
        folder, label = self.directory / folder_name, manifest.label
        saved = from_main(scope, call, saved)
        own = saved.pop(layout.OWN)
        saved = {key: revive(plain, own.get("types", {}).get(key)) for key, plain in saved.items()}
        by_rank.choose(scope, saved, own.get("by_rank", {}), label.ranks)
        pairing.put_in_present_order(things, saved, own)
        reader = SliceReader(scope, call, saved, own)
        restoring.require_fit(scope, call, folder, things, saved, own["entries"])
        if fault := reader.fill(folder, manifest, things):
            del reader, saved
            return self.restore(call, name, *damaged, (manifest, fault))

        self._held = self._held_job = self._torn = None
        if torn := restoring.load(scope, call, folder, things, saved):
            self._torn = str(torn)
            raise torn
        self._shared.unapplied.load(things, self.state.parameters(), own.get("gradients", {}))
        resumes = name is None and set(manifest.names) == set(self.state.names)
        if resumes or name is not None:
            self.run = label.run if resumes else secrets.token_hex(8)
        self.has_restored, self.has_borrowed = True, not resumes
        self.saves_between_passes = resumes and own.get("between_passes", False)
        self._has_tried_restoring |= name is None
        self.start_over()

        random = generators.choose(scope, own["random"])
        randomness.import_state(random, scope.device)
        leader = self.schedule.leader()
        key = own.get("leader", leader and self.state.name_of(leader))
        goes_on = own["in_epoch"] and (key is None or key in things)
        self._rewind = Rewind(things, key, self._progress(), random) if goes_on else None
        if name is None and scope.rank == 0:
            step = "" if leader is None else f" at step {self._step()}"
            say(f"resuming{step} from {folder}.")
        return True

    def start_over(self) -> None:
        """Count from the present state, which a restore has just put there. A collective."""
        self._held = self._held_job = self._saved_at = None
        self._is_ready_to_stop = False
        self.schedule.restart(self.schedule.mark())
        self._set_origin(None)

    def note_epoch_read(self, loader: Loader, reader: FrameType) -> None:
        if (rewind := self._rewind) is None or rewind.progress != self._progress():
            return
        leads = rewind.leader is not None and rewind.leader == self.state.name_of(loader)
        if leads and (loop := loop_entered_by(reader)):
            rewind.enter_epochs(loop, self.state.things() or {}, self._shared.unapplied)

    def rewind(self, loader: Loader, *, ran_out: bool) -> None:
        """Undo the effects of code that the restored run had been through before it saved."""
        if self._torn is not None and (not self.state.has_loader or self.state.name_of(loader)):
            self._require_whole()
        if (rewind := self._rewind) is None:
            return
        if rewind.progress != self._progress():
            self._rewind = None
        elif rewind.leader in (None, self.state.name_of(loader)):
            rewind.apply(self.state.things() or {}, loader, self._scope.device)
            # Not at the batch itself, which may be only a peek, nor at the end of a scoring.
            if ran_out and loader.tracker.saved.beginning is None:
                self._rewind = None

    def _read(
        self, name: str | None, saved: dict[str, Any], damaged: Sequence[tuple[Manifest, str]]
    ) -> tuple[str, Manifest] | None:
        """On rank 0, fill `saved`. It is not returned, since a result goes out in one piece."""
        self._writer().finish()
        if self._held is None:
            self._stage.release()
        directory = self._writer().directory
        found = search.find(directory, name, self.state.names, self._holds_finite, damaged)
        if found is None:
            if name is not None:
                warn(f"{self.directory} has no checkpoint named {name!r}: nothing is restored.")
            return None
        folder, manifest = found.folder, found.manifest
        restoring.require_same_data(
            folder, found.entries[layout.OWN], self._shared.seed, self._data
        )
        saved.update(found.entries)
        return folder.name, manifest

    def _holds_finite(self, saved: dict[str, Any]) -> bool:
        watched = set(map(id, self.watched_parameters()))
        values = (
            saved[key].get(name)
            for key, thing in self._things().items()
            if isinstance(thing, Module) and isinstance(saved[key], Mapping)
            for name, parameter in thing.named_parameters()
            if id(parameter) in watched
        )
        return are_finite(value for value in values if isinstance(value, Tensor))

    def _random_to_rewind_to(self) -> dict[str, Any] | None:
        rewind = self._rewind
        return rewind.random if rewind and rewind.progress == self._progress() else None

    # What it knows of its state

    def describe(self) -> dict[str, Any]:
        """Return what a restore must know, and training does not change."""
        things = self._things()
        return {
            "seed": self._shared.seed,
            "data": self._data or restoring.describe_data(things),
            "entries": {key: entries.describe(thing) for key, thing in things.items()},
            "parameters": pairing.parameter_names(things),
        }

    def _things(self) -> dict[str, Any]:
        things = self.state.things()
        assert things is not None
        return things

    def _writer(self) -> Writer:
        assert self.writer is not None
        return self.writer

    def _require_whole(self) -> None:
        if self._torn is not None:
            raise CheckpointError(self._torn)

    def _step(self) -> int | None:
        leader = self.schedule.leader()
        return None if leader is None else leader.tracker.saved.step

    def _progress(self) -> tuple[int, ...]:
        return self.schedule.progress() if self.state.has_loader else self._activity()

    def _activity(self) -> tuple[int, ...]:
        return self._scope.batches, self._scope.optimizer_steps

    def _outline(self) -> dict[str, Any]:
        """Return the states, at little cost. All ranks must call this."""
        return {
            key: entries.outline_of(thing)
            if isinstance(thing, Optimizer)
            else entries.state_of(thing)
            for key, thing in self._things().items()
        }

    def _examine(self, states: dict[str, Any]) -> None:
        rehearse(states)
        self._data = restoring.describe_data(self._things()) | self._data
        if self._is_new():
            self._never_finite = {id(p) for p in self.watched_parameters() if not is_finite(p)}

    def _is_new(self) -> bool:
        return not self.has_saved and self.schedule.stepped_at == self.schedule.made_at

    def watched_parameters(self) -> list[Tensor]:
        plain = (
            p for p in self.state.parameters() if type(p) in (Tensor, Parameter) and is_plain(p)
        )
        return [p for p in plain if id(p) not in self._never_finite]

    def _set_origin(self, states: dict[str, Any] | None) -> None:
        digest = None
        if not self.state.has_optimizer:
            states = self._outline() if states is None else states
            digest = self._digest(states) if self._scope.rank == 0 else None
        self._origin = self.schedule.progress(), self._activity(), digest

    def _digest(self, states: dict[str, Any]) -> str:
        """Of a module only the parameters count: an evaluation may move its buffers."""
        things = self._things()
        rest = {k: v for k, v in states.items() if not isinstance(things[k], (Module, Loader))}
        return digests.of_state([rehearse(rest), self.state.parameters()])


def _name_step(step: int | None) -> str:
    return "the run" if step is None else f"step {step}"
