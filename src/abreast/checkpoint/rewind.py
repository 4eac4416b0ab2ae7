"""A run that resumes in mid-epoch goes through the top of the epoch a second time: undo that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from abreast.data.loader import Loader
from abreast.data.meter import Meter
from abreast.runtime import randomness


class Rewind:
    """Made just after a restore. It covers what no script changes on purpose at that point.

    That is random numbers drawn, a scheduler stepped and a meter reset. A learning rate or a value
    in a dict may well be set anew for the resumed run, and stays.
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
            key: (thing.last_epoch, _copied(thing.state_dict()), _copied(_settings(thing)))
            for key, thing in things.items()
            if isinstance(thing, LRScheduler) and hasattr(thing, "last_epoch")
        }
        self._pass: tuple[int, int] | None = None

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
                for group, then in zip(scheduler.optimizer.param_groups, settings, strict=False):
                    for name, value in then.items():
                        _set(group, name, value)


def _settings(scheduler: LRScheduler) -> list[dict[str, Any]]:
    """Return all that torch's schedulers write to."""
    groups = scheduler.optimizer.param_groups
    return [{k: group[k] for k in ("lr", "momentum", "betas") if k in group} for group in groups]


def _copied(value: Any) -> Any:
    """Unlike `deepcopy`, leave alone any object that a scheduler's state refers to."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item) for item in value]
    return value.clone() if isinstance(value, Tensor) else value


def _set(group: dict[str, Any], name: str, value: Any) -> None:
    if isinstance(group[name], Tensor) and isinstance(value, Tensor):
        group[name].copy_(value)  # A compiled step holds on to this very tensor.
    else:
        group[name] = value
