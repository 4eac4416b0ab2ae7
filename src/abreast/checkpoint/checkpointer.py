"""Save a run's state and restore it, on all ranks together."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from abreast import randomness
from abreast.checkpoint import entries, generators, layout, pairing
from abreast.checkpoint.directory import check_name, is_unnamed
from abreast.checkpoint.keeper import Keeper
from abreast.checkpoint.staging import Stage
from abreast.checkpoint.transfer import from_main
from abreast.checkpoint.writer import Job
from abreast.comm.fingerprint import Call
from abreast.comm.turns import run_on_main
from abreast.comm.watch.watchdog import say
from abreast.data.loader import Loader
from abreast.errors import CheckpointError, ConfigError, call_site, name_ranks, warn, whole_number

_SAME_ARGUMENTS = "Every rank must pass the same names in `state`, and the same `every`."
_MOST_DIFFERENCES = 8


class Checkpointer:
    """Made by `world.checkpointer`. Every rank must call its methods, outside the loop.

    Only rank 0 needs to see the directory, and it is rank 0's state that is saved.
    """

    def __init__(
        self,
        keeper: Keeper,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every: int | timedelta | None,
        keep: int | None,
    ) -> None:
        self._keeper, self._channel = keeper, keeper.channel
        if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory).strip():
            raise ConfigError(f"directory must be a path, such as 'runs/a', not {directory!r}.")
        self._things = entries.check_state(state)
        self._keep = None if keep is None else whole_number("keep", keep, least=1)
        self.loader = next((t for t in self._things.values() if isinstance(t, Loader)), None)
        """The first loader in the state, at whose batches it saves by itself."""
        self._every = self._check_every(every)
        self._is_solo = self._channel.scope.alone
        self._stage, self._unapplied = Stage(), keeper.unapplied
        self._is_closed = False
        self._torn: str | None = None
        self._saved_step: int | None = None
        """The step of the newest unnamed checkpoint, if that is known to be durable."""
        self._pending: tuple[int, dict[str, Any]] | None = None
        """A restored step, and the random state to apply again while the loader is at it."""
        self._start_interval()

        facts = ("state", str(list(self._things))), ("every", str(self._every))
        call = self._enter(Call("world.checkpointer(...)", facts, _SAME_ARGUMENTS))
        self.directory: Path = run_on_main(self._channel, call, lambda: keeper.open(directory))
        """Where the checkpoints are, as rank 0 sees it."""
        if not self._is_solo:
            keeper.enlist(self)

    def __repr__(self) -> str:
        return f"<Checkpointer of {', '.join(self._things) or 'nothing'} in {self.directory}>"

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:  # The other ranks may never come, if this one raised.
            self.close()

    @property
    def names(self) -> frozenset[str]:
        """The names in the state."""
        return frozenset(self._things)

    def save(self, name: str | None = None) -> Path:
        """Write a checkpoint, and return its folder once it is durable.

        One with a `name` replaces the last of that name, and is exempt from `keep`.
        """
        if name is not None and is_unnamed(check_name("a checkpoint", name)):
            raise ConfigError(f"{name!r} is the kind of name that unnamed checkpoints get.")
        call = self._enter(Call("saver.save()" if name is None else f"saver.save({name!r})"))
        in_epoch = self.loader is not None and self.loader.state_dict()["position"] > 0
        return self._save(call, name, in_epoch=in_epoch, background=False)

    def restore(self, name: str | None = None) -> bool:
        """Load the newest unnamed checkpoint that is whole, or the one of this name.

        Return False if there is none. Raise `CheckpointError` if all are damaged, or if the
        checkpoint does not fit; nothing has been changed then, unless the error says so.
        """
        if name is not None:
            check_name("a checkpoint", name)
        call = self._enter(Call("saver.restore()" if name is None else f"saver.restore({name!r})"))
        channel, saved = self._channel, dict[str, Any]()
        if channel.scope.alone and not self._is_solo:
            raise ConfigError(
                f"{call.name} at {call_site()} is inside world.on_main, where it would change "
                "rank 0 alone. Call it on every rank."
            )
        folder = run_on_main(channel, call, lambda: self._read(name, saved))
        if folder is None:
            return False
        saved = from_main(channel, call, saved)
        own = saved.pop(layout.OWN)
        pairing.put_in_present_order(self._things, saved, own)
        self._require_fit(call, folder, saved, own["entries"])
        self._load(call, folder, saved)
        self._unapplied.load(self._things, own.get("gradients", {}))

        state = generators.choose(channel, own["random"])
        randomness.import_state(state, channel.device)
        self._pending = (self._step(), state) if own["in_epoch"] else None
        self._saved_step = self._step() if name is None else None
        self._start_interval()
        if name is None and channel.rank == 0:
            step = "" if self.loader is None else f" at step {self.loader.step}"
            say(f"resuming{step} from {folder}.")
        return True

    def wait(self) -> None:
        """Return once the last periodic save is durable, or raise if it failed."""
        call = self._enter(Call("saver.wait()"))
        with self._keeper.saving():
            run_on_main(self._channel, call, lambda: self._keeper.writer(self.directory).finish())

    def close(self) -> None:
        """Wait for the last save, make no more, and leave the directory to other jobs."""
        if not self._is_closed:
            self.wait()
            self._is_closed = True
            self._stage.release()
            self._keeper.dismiss(self)

    # What the keeper calls.

    def _resume(self, *, ran_out: bool) -> None:
        """Undo the draws of code that the restored run had been through before it saved."""
        self._require_whole()
        if (state := self._pending_state()) is not None:
            randomness.import_state(state, self._channel.device)
        if state is None or ran_out:  # Not at the batch itself, which may be only a peek.
            self._pending = None

    def _is_due(self) -> bool:
        step = self._step()
        if self._every is None or step == self._interval_step:
            return False
        if isinstance(self._every, timedelta):
            return time.monotonic() - self._interval_time >= self._every.total_seconds()
        return step % self._every == 0

    def _is_saved(self) -> bool:
        return self._saved_step == self._step()

    def _save(self, call: Call, name: str | None, *, in_epoch: bool, background: bool) -> Path:
        self._require_whole()
        channel, ranks = self._channel, self._channel.size
        step = None if self.loader is None else self.loader.step
        with self._keeper.saving():
            random = self._pending_state()
            own = {
                "in_epoch": in_epoch or random is not None,
                "random": generators.collect(
                    channel, call, random or randomness.export_state(channel.device)
                ),
                "entries": {key: entries.describe(thing) for key, thing in self._things.items()},
                "gradients": self._unapplied.collect(self._things),
                "parameters": pairing.parameter_names(self._things),
            }
            # On every rank, since taking a state may be a collective.
            states = {key: self._state_of(thing) for key, thing in self._things.items()}

            def write() -> Path:
                writer = self._keeper.writer(self.directory)
                writer.finish()  # The stage is in use until then.
                staged = self._stage.prepare({**states, layout.OWN: own}, copy=background)
                job = Job(name, staged, step, ranks, self._keep)
                return writer.write(job, background=background)

            folder: Path = run_on_main(channel, call, write)
        if name is None:
            self._saved_step = None if background else self._step()
            self._start_interval()
        return folder

    # Its own affairs.

    def _check_every(self, every: Any) -> int | timedelta | None:
        if every is None:
            return None
        if self._channel.scope.alone:
            raise ConfigError("`every` has no effect in world.on_main: call `save()` there.")
        if isinstance(every, timedelta):
            if every <= timedelta(0):
                raise ConfigError(f"every must be a time above 0, not {every!r}.")
            return every
        steps = whole_number("every, unless it is a timedelta,", every, least=1)
        if self.loader is None:
            raise ConfigError(
                f"every={steps} counts the steps of the loader in `state`, and there is none. Add "
                'it, as in {"model": model, "train": world.loader(...)}.'
            )
        return steps

    def _enter(self, call: Call) -> Call:
        scope = self._channel.scope
        self._channel.enter(call.name)
        if self._is_closed:
            raise ConfigError(f"{call.name} at {call_site()} comes after `close()`.")
        if scope.alone and not scope.on_main:
            raise ConfigError(
                f"{call.name} at {call_site()} is inside a function that each rank runs by "
                "itself, such as that of world.map. Call it on every rank, outside."
            )
        return call

    def _state_of(self, thing: Any) -> Any:
        if isinstance(thing, Loader) and self.loader is not None:
            return thing.state_beside(self.loader)
        return entries.state_of(thing)

    def _step(self) -> int:
        return self._channel.scope.batches if self.loader is None else self.loader.step

    def _start_interval(self) -> None:
        self._interval_step, self._interval_time = self._step(), time.monotonic()

    def _pending_state(self) -> dict[str, Any] | None:
        return self._pending[1] if self._pending and self._pending[0] == self._step() else None

    def _require_whole(self) -> None:
        if self._torn is not None:
            raise CheckpointError(self._torn)

    def _read(self, name: str | None, saved: dict[str, Any]) -> Path | None:
        """On rank 0, fill `saved`. It is not returned, since a result goes out in one piece."""
        writer = self._keeper.writer(self.directory)
        writer.finish()
        found = writer.directory.find(name)
        if found is None:
            if name is not None:
                warn(f"{self.directory} has no checkpoint named {name!r}: nothing is restored.")
            return None
        folder, present = found
        if missing := [key for key in self._things if key not in present]:
            present.remove(layout.OWN)
            raise CheckpointError(
                f"{folder} has no entry for {missing}, only for {present}. Nothing was changed. "
                "To start the rest afresh, restore with a checkpointer whose state leaves it out."
            )
        self._stage.release()
        saved.update((key, layout.read(folder, key)) for key in (*self._things, layout.OWN))
        return folder

    def _require_fit(
        self, call: Call, folder: Path, saved: dict[str, Any], described: dict[str, Any]
    ) -> None:
        found = [
            f"  {key}: {difference}"
            for key, thing in self._things.items()
            for difference in entries.differences(thing, saved[key], described[key])
        ]
        if more := len(found[_MOST_DIFFERENCES:]):
            found[_MOST_DIFFERENCES:] = [f"  and {more} more"]
        if complaint := self._first_complaint(call, "\n".join(found)):
            raise CheckpointError(
                f"{folder} does not fit the state of {complaint[0]} at {call_site()}:\n\n"
                f"{complaint[1]}\n\nNothing was changed. Build the same things as the run that "
                "saved it, or use another directory."
            )

    def _load(self, call: Call, folder: Path, saved: dict[str, Any]) -> None:
        problem, cause = "", None
        for key, thing in self._things.items():
            try:
                entries.load(thing, saved.pop(key))
            except Exception as error:
                problem, cause = f"{key} raised {type(error).__name__}: {error}", error
                break
        self._torn = None
        if complaint := self._first_complaint(call, problem):
            self._torn = (
                f"{folder} was only partly restored, because on {complaint[0]}, {complaint[1]}\n\n"
                "The run cannot train or save from this mixed state. The checkpoint is unchanged."
            )
            raise CheckpointError(self._torn) from cause

    def _first_complaint(self, call: Call, own: str) -> tuple[str, str] | None:
        """Return the ranks that have it and the complaint, on all ranks, if any has one."""
        complaints = self._channel.gather(call, own)
        if (first := next(filter(None, complaints), None)) is None:
            return None
        return name_ranks(r for r, theirs in enumerate(complaints) if theirs == first), first
