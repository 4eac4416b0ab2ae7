"""The user's handle on checkpoints: it checks each call, and a `Saver` does the work."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from abreast.checkpoint.coordinator import Coordinator
from abreast.checkpoint.directory import check_name
from abreast.checkpoint.places import Place, for_the_user, locate
from abreast.checkpoint.saver import Saver
from abreast.checkpoint.storage import is_unnamed
from abreast.comm.fingerprint import Call
from abreast.errors import ConfigError, call_site, whole_number


class Checkpointer:
    """Made by `world.checkpointer`. Every rank must call its methods, outside the loop.

    Only rank 0 needs to see the directory, and it is rank 0's state that is saved.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every: int | timedelta | None,
        keep: int | None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._coordinator, self._scope = coordinator, coordinator.scope
        self._is_solo, self._is_closed = self._scope.alone, False
        place = locate(directory, storage_options)
        keep = None if keep is None else whole_number("keep", keep, least=1)
        every = self._check_every(every)
        self._require_place("world.checkpointer(...)")
        self._saver = saver = Saver(coordinator.shared, state, every, keep)
        if isinstance(every, int) and not saver.state.has_loader:
            raise ConfigError(
                f"every={every} counts the steps of the loader in `state`, and there is none. Add "
                'it, as in {"model": model, "train": world.loader(...)}.'
            )
        saver.open(place, coordinator.writer_for)
        self.directory = for_the_user(saver.directory)
        """Where the checkpoints are, as rank 0 sees it: a `Path`, or a URL without credentials."""
        if not self._is_solo:
            coordinator.enlist(saver, state)
        weakref.finalize(self, _let_go, weakref.ref(saver), self._is_solo).atexit = False

    def __repr__(self) -> str:
        names = ", ".join(self._saver.state.names) or "nothing"
        return f"<Checkpointer of {names} in {self.directory}>"

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:  # The other ranks may never come, if this one raised.
            self.close()

    def save(self, name: str | None = None) -> Path | str:
        """Write a checkpoint, and return its folder once it is durable: a `Path`, or a URL.

        One with a `name` is exempt from `keep`, and replaces this run's last of that name.

        In an `except` or `finally` block, after an error that has cut a step short or parted the
        ranks, it writes a rescue checkpoint of the last whole step. A rank that has no part in that
        returns the directory. One that can write none says why, and raises that error again.
        """
        if name is not None and is_unnamed(check_name("a checkpoint", name)):
            raise ConfigError(f"{name!r} is the kind of name that unnamed checkpoints get.")
        if (rescued := self._rescue(name)) is not None:
            if isinstance(rescued, BaseException):
                raise rescued
            return for_the_user(rescued)
        call = self._enter("saver.save()" if name is None else f"saver.save({name!r})")
        return for_the_user(self._saver.save(call, name))

    def restore(self, name: str | None = None) -> bool:
        """Go on from the newest unnamed checkpoint that is fit, or start a run from a named one.

        Return False if there is none. Raise `CheckpointError` if all are unfit, or if the
        checkpoint does not match the state; nothing has been changed then, unless it says so.
        """
        if name is not None:
            check_name("a checkpoint", name)
        call = self._enter("saver.restore()" if name is None else f"saver.restore({name!r})")
        if self._scope.alone and not self._is_solo:
            raise ConfigError(
                f"{call.name} at {call_site()} is inside world.on_main, where it would change "
                "rank 0 alone. Call it on every rank."
            )
        if is_found := self._saver.restore(call, name):
            self._coordinator.restored(self._saver, call)
        return is_found

    def wait(self) -> None:
        """Return once the last periodic save is durable, or raise if it failed."""
        self._saver.wait(self._enter("saver.wait()"))

    def close(self) -> None:
        """Wait for the last save, make no more, and leave the directory to other jobs."""
        if not self._is_closed:
            if self._rescue(None) is None:
                self.wait()
            self._is_closed = True
            self._coordinator.dismiss(self._saver)

    def _rescue(self, name: str | None) -> Place | BaseException | None:
        """Return None if an ordinary call will do, and the error at hand if a rescue fails."""
        rescue, error = self._coordinator.rescue, sys.exc_info()[1]
        if error is None or rescue is None or self._is_closed or not rescue.stands_in(error, name):
            return None
        return rescue.save(self._saver, error, name) or error

    def _check_every(self, every: Any) -> int | timedelta | None:
        if every is None:
            return None
        if self._scope.alone:
            raise ConfigError("`every` has no effect in world.on_main: call `save()` there.")
        if isinstance(every, timedelta):
            if every <= timedelta(0):
                raise ConfigError(f"every must be a time above 0, not {every!r}.")
            return every
        return whole_number("every, unless it is a timedelta,", every, least=1)

    def _enter(self, name: str) -> Call:
        self._require_place(name)
        if self._is_closed:
            raise ConfigError(f"{name} at {call_site()} comes after `close()`.")
        call = Call(name)
        self._saver.follow_state(call)
        return call

    def _require_place(self, name: str) -> None:
        scope = self._scope
        self._scope.enter(name)
        if scope.alone and not scope.on_main:
            raise ConfigError(
                f"{name} at {call_site()} is inside a function that each rank runs by "
                "itself, such as that of world.map. Call it on every rank, outside."
            )


def _let_go(reference: weakref.ref[Saver], is_solo: bool) -> None:
    """A saver may outlive its checkpointer, and must not keep the script's models alive then."""
    if (saver := reference()) is not None:
        saver.release() if is_solo else saver.state.loosen()
