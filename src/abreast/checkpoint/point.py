"""A restore point: the checkpointers' state as one rank had it when a step's code had all run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from abreast.checkpoint.freezing import Freezer, PutOff
from abreast.checkpoint.frozen import Changed, Frozen, Thawed
from abreast.checkpoint.gradients import Unapplied
from abreast.checkpoint.saver import Saver
from abreast.comm.scope import Scope
from abreast.data.loader import Loader
from abreast.data.meter import Meter, OwnSums
from abreast.data.state import Draft
from abreast.errors import AbreastError, RankFailed, Stalled
from abreast.model.parameters import parameters_of
from abreast.model.replicate import is_distributed_tensor
from abreast.optim.state import Parts
from abreast.runtime import readback
from abreast.runtime.randomness import Snapshot

Key = tuple[int, str]
"""A checkpointer's number, and the name of its entry."""
RANDOM: Key = -1, "random"
GRADIENTS = "_gradients"


class Unfit(Exception):
    """Why there is no rescue checkpoint."""


class Member(NamedTuple):
    """A checkpointer's part in a point. An entry that several have is taken once."""

    saver: Saver
    keys: dict[str, Key]
    leader: str | None
    optimizer_steps: int
    groups: list[list[int]]


class Point:
    """All ranks make one together, since a `state_dict` may talk to the others."""

    def __init__(
        self,
        scope: Scope,
        savers: Mapping[int, Saver],
        loader: Loader,
        unapplied: Unapplied,
        freezer: Freezer,
    ) -> None:
        self.step, self._scope = loader.tracker.saved.step, scope
        self.random = Snapshot(scope.device)
        self.frozen: dict[Key, Frozen | PutOff] = {}
        self.loaders: dict[Key, Draft] = {}
        self.meters: dict[Key, OwnSums] = {}
        self.things: dict[Key, type] = {}
        self.members: dict[int, Member] = {}
        self.is_copy = False
        known: dict[int, Key] = {}
        with torch.no_grad():
            for number, saver in savers.items():
                if (things := saver.state.things()) is None:
                    continue
                keys = {k: known.setdefault(id(x), (number, k)) for k, x in things.items()}
                for name, key in keys.items():
                    if key not in self.things:
                        self._take(key, things[name], loader, freezer)
                if waiting := unapplied.collect(things):
                    self.frozen[number, GRADIENTS] = Frozen(waiting, small=-1)
                leader, steps = saver.state.name_of(loader), saver.schedule.optimizer_steps
                self.members[number] = Member(saver, keys, leader, steps, _groups(things))
        self.digests = (
            *((key, frozen.digest) for key, frozen in self.frozen.items()),
            (RANDOM, self.random.digest()),
        )
        self.large_bytes = sum(frozen.large_bytes for frozen in self.frozen.values())
        self.is_reached: Callable[[], bool] = readback.progress_of(scope.device)
        """Says whether the device has done the work that led here."""

    def copy_large(self) -> None:
        """Let it outlast the next optimizer step."""
        with torch.no_grad():
            for frozen in self.frozen.values():
                frozen.copy_large()
        self.is_copy, self.is_reached = True, readback.progress_of(self._scope.device)

    def verify(self) -> None:
        """Raise unless all that it only refers to is still as it was."""
        for member in self.members.values():
            things = member.saver.state.things() or {}
            if things.keys() != member.keys.keys() or _groups(things) != member.groups:
                raise Unfit(f"the state has other entries or parameters than at step {self.step}")
            if not self.is_copy and member.saver.schedule.optimizer_steps != member.optimizer_steps:
                raise Unfit(
                    f"an optimizer had stepped since step {self.step}, and the code of that step "
                    "had not run to its end"
                )
        for (_, name), frozen in self.frozen.items():
            try:
                frozen.verify()
            except Changed:
                what = "a gradient that waited for a step" if name == GRADIENTS else repr(name)
                raise Unfit(f"{what} has been written to since step {self.step}") from None

    def thaw(self, key: Key) -> Thawed:
        try:
            return Thawed(self.random.export(), []) if key == RANDOM else self.frozen[key].thaw()
        except Changed:
            raise Unfit(f"{key[1]!r} has been changed since step {self.step}") from None

    def _take(self, key: Key, thing: Any, leader: Loader, freezer: Freezer) -> None:
        self.things[key], rounds = type(thing), self._scope.heartbeat.entered
        if isinstance(thing, Meter):
            self.meters[key] = thing.own_sums()
        elif isinstance(thing, Loader):
            self.loaders[key] = draft = thing.draft_state(leader.tracker)
            if draft.is_by_rank:
                self.frozen[key] = Frozen(draft.carried)
        else:
            try:
                self.frozen[key] = freezer.freeze(thing)
            except (RankFailed, Stalled):
                raise
            except Exception as error:
                if isinstance(error, AbreastError) and self._scope.heartbeat.entered != rounds:
                    raise
                raise Unfit(f"taking the state of {key[1]!r} raised {error!r}") from None
        if self._scope.heartbeat.entered != rounds:
            raise Unfit(f"the `state_dict()` of {key[1]!r} needs all ranks")


def require_whole(savers: Sequence[Saver]) -> None:
    """Raise if each rank holds only a part of some entry."""
    for saver in savers:
        for name, thing in (saver.state.things() or {}).items():
            if isinstance(thing, Optimizer) and isinstance(thing.state, Parts):
                raise Unfit(f"{name!r} is sharded, so no rank holds all of it")
        if any(map(is_distributed_tensor, saver.state.parameters())):
            raise Unfit("the model is sharded, so no rank holds all of it")


def _groups(things: Mapping[str, Any]) -> list[list[int]]:
    optimizers = (thing for thing in things.values() if isinstance(thing, Optimizer))
    return [[len(x.param_groups), len(parameters_of(x))] for x in optimizers]
