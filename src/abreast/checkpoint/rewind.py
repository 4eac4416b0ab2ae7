"""A run that resumes in mid-epoch goes through the top of the epoch a second time: undo that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from abreast.checkpoint.epoch_top import EpochTop
from abreast.checkpoint.gradients import Unapplied
from abreast.data.loader import Loader
from abreast.data.meter import Meter
from abreast.runtime import randomness
from abreast.runtime.introspection import Lines


class Rewind:
    """Made just after a restore.

    No script draws random numbers, steps a scheduler or resets a meter there to change the resumed
    run, so that is always undone. All else is undone only if the loop over epochs did it.
    """

    def __init__(
        self,
        things: Mapping[str, Any],
        leader: str | None,
        progress: tuple[int, ...],
        random: dict[str, Any],
    ) -> None:
        self.leader, self.progress, self.random = leader, progress, random
        """The loader at whose batch the run saved, how far it was, and its random state."""
        self._states = {
            key: thing.state_dict() for key, thing in things.items() if isinstance(thing, Meter)
        }
        self._schedules = {
            key: (thing.last_epoch, _copied(thing.state_dict()), _settings(thing.optimizer))
            for key, thing in things.items()
            if isinstance(thing, LRScheduler) and hasattr(thing, "last_epoch")
        }
        self._top: EpochTop | None = None
        self._settings: dict[str, list[dict[str, Any]]] = {}
        self._pass: tuple[int, int] | None = None

    def enter_epochs(self, loop: Lines, things: Mapping[str, Any], unapplied: Unapplied) -> None:
        """The script is about to run `loop`, which counts the leader's epochs."""
        self._top = None  # Free its copies first.
        self._top = EpochTop(loop, things, unapplied)
        self._settings = {k: _settings(x) for k, x in things.items() if isinstance(x, Optimizer)}

    def apply(self, things: Mapping[str, Any], loader: Loader, device: torch.device) -> None:
        randomness.import_state(self.random, device)
        current = id(loader), loader.tracker.passes
        if self.leader is None or loader.tracker.pass_is_a_look or current == self._pass:
            return
        self._pass = current
        for key in self._states.keys() & things.keys():
            things[key].load_state_dict(self._states[key])
        for key in self._schedules.keys() & things.keys():
            scheduler, (last_epoch, state, settings) = things[key], self._schedules[key]
            if scheduler.last_epoch != last_epoch:
                scheduler.load_state_dict(_copied(state))
                _put_settings(scheduler.optimizer, settings, ("lr", "momentum", "betas"))
        if self._top is not None and self._top.loop.is_running():
            self._top.undo(things, loader)
            for key in self._settings.keys() & things.keys():
                _put_settings(things[key], self._settings[key], None)


def _settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    groups = optimizer.param_groups
    return [{k: _copied(x) for k, x in group.items() if k != "params"} for group in groups]


def _put_settings(
    optimizer: Optimizer, settings: list[dict[str, Any]], names: Iterable[str] | None
) -> None:
    for group, then in zip(optimizer.param_groups, settings, strict=False):
        for name in then.keys() & (names or group):
            if isinstance(group[name], Tensor) and isinstance(then[name], Tensor):
                group[name].copy_(then[name])  # A compiled step holds on to this very tensor.
            else:
                group[name] = then[name]


def _copied(value: Any) -> Any:
    """Unlike `deepcopy`, leave alone any object that a scheduler's state refers to."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item) for item in value]
    return value.clone() if isinstance(value, Tensor) else value
