"""Undo what the top of an epoch does to the state, when a resumed run goes through it again.

A script may change its state on purpose after a restore, such as its learning rate, and that must
stay. So this covers only what happens inside the loop over epochs, which shows itself by reading
`loader.epoch`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from abreast.checkpoint import entries
from abreast.checkpoint.freezing import freeze_state
from abreast.checkpoint.frozen import MOST_COPIED
from abreast.checkpoint.gradients import Unapplied
from abreast.checkpoint.state import reach
from abreast.data.loader import Loader
from abreast.data.meter import Meter
from abreast.errors import CheckpointError, call_site
from abreast.model.replicate import is_distributed_tensor
from abreast.runtime.introspection import Lines
from abreast.shard.slices import local


class EpochTop:
    """The state as the script enters its loop over epochs."""

    def __init__(self, loop: Lines, things: Mapping[str, Any], unapplied: Unapplied) -> None:
        self.loop, self._unapplied = loop, unapplied
        with torch.no_grad():
            self._entries = {key: _Entry(thing) for key, thing in _own_parts(things).items()}
            self._gradients = {
                key: [None if gradient is None else gradient.clone() for gradient in waiting]
                for key, waiting in unapplied.collect(things).items()
            }

    def undo(self, things: Mapping[str, Any], loader: Loader) -> None:
        """The loader has begun to read, and looks after its samplers and its dataset itself."""
        if self._gradients:
            self._unapplied.load(things, (), self._gradients)
        things = _own_parts(things)
        filler, read = entries.filler_for(things), [*loader.samplers, loader.dataset]
        for key in entries.in_loading_order(things):
            if key not in self._entries or any(things[key] is x for x in read):
                continue
            if (state := self._entries[key].to_put_back(key, things[key])) is not None:
                entries.load(things[key], state, filler)


class _Entry:
    def __init__(self, thing: Any) -> None:
        self._watched = freeze_state(thing)
        self._copy = freeze_state(thing) if self._watched.large_bytes <= MOST_COPIED else None
        if self._copy is not None:
            self._copy.copy_large()

    @torch.no_grad()
    def to_put_back(self, key: str, thing: Any) -> Any:
        """Return None if nothing has changed."""
        then = self._watched
        if then.equals(freeze_state(thing)) and then.holds():
            return None
        if self._copy is not None:
            return self._copy.thaw().state
        if then.holds(by_samples=True):
            return then.thaw().state
        raise CheckpointError(
            f"the run has resumed in mid-epoch, and the top of the epoch has changed {key!r} a "
            f"second time, before {call_site()}. It is too large to put back. Move that code to "
            "the end of the epoch, and start again. The checkpoint is unchanged."
        )


@torch.no_grad()
def _own_parts(things: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what `Rewind` has its own ways for. A sharded model becomes a dict of slices."""
    parts = {}
    for key, thing in things.items():
        if isinstance(thing, (Loader, Meter, LRScheduler, Optimizer)):
            continue
        if isinstance(thing, Module) and any(map(is_distributed_tensor, reach([thing]))):
            parts[key] = {
                name: local(value) if is_distributed_tensor(value) else value
                for name, value in thing.state_dict().items()
            }
        else:
            parts[key] = thing
    return parts
