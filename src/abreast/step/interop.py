"""DDP and FSDP interop: models under those need every rank in every forward pass."""

from __future__ import annotations

import gc
import sys
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.pieces import Loop
from abreast.runtime.introspection import instances_of


class Interop:
    """Knows of such models, and refuses a loop in which one would wait for a rank without a piece.

    Each rank can tell by itself, so all raise, before any has begun.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._models: WeakSet[Any] = WeakSet()
        self.loaders: WeakSet[object] = WeakSet()
        self._may_be_more = self.may_wait = True

    def search(self, *kinds: type) -> list[Any]:
        """Look for such models anew. Return them, and all instances of `kinds`."""
        wrappers: tuple[type, ...] = (DistributedDataParallel,)
        if fsdp := sys.modules.get("torch.distributed.fsdp"):
            wrappers += (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
        found = instances_of(wrappers + kinds)
        self._models = WeakSet(model for model in found if isinstance(model, wrappers))
        self._may_be_more = False
        self._scope.heartbeat.backward_may_wait = self.may_wait = bool(self._models)
        return found

    def meet(self, loader: object) -> None:
        """Search again if need be: not for each batch, which would take too long."""
        self.loaders.add(loader)
        self._may_be_more = self.may_wait = True

    def check(self, loop: Loop) -> None:
        ranks = self._scope.size
        if _is_even(loop, ranks):
            return
        if self._may_be_more:
            self.search()
        if any(map(_would_wait, self._models)):
            gc.collect()  # One that was dropped may linger on some ranks and not on others.
        if model := next(filter(_would_wait, self._models), None):
            name = "DDP" if isinstance(model, DistributedDataParallel) else "FSDP"
            raise ConfigError(
                f"the ranks have unequal numbers of pieces in `for ... in batch` at {call_site()} "
                f"(step {loop.step}), and the model under {name} would wait for those with fewer. "
                f"{_advice(loop, ranks)}"
            )


def _is_even(loop: Loop, ranks: int) -> bool:
    if loop.micro_batch_size:
        return loop.passes % ranks == 0
    return len(loop.pieces) == loop.passes and all(len(p.ranks) == ranks for p in loop.pieces)


def _would_wait(model: nn.Module) -> bool:
    if not isinstance(model, DistributedDataParallel):
        return True
    return bool(torch.is_grad_enabled() or model.will_sync_module_buffers())


def _advice(loop: Loop, ranks: int) -> str:
    if not loop.dealt:
        fix = "Give world.batches the same number of items on every rank"
    elif loop.micro_batch_size:
        fix = (
            f"This batch of {loop.size} makes {loop.passes} micro-batches for {ranks} ranks. Pass "
            f"drop_last=True and a batch_size that is a multiple of {loop.micro_batch_size * ranks}"
        )
    else:
        fix = (
            f"This is a batch of {loop.size} for {ranks} ranks. Pass drop_last=True and a "
            f"batch_size of {ranks} or more"
        )
    return f"{fix}, or use `world.replicate(model)`, which takes any share."
