"""All that has been replicated, and what keeps its buffers equal at the end of a step."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from abreast.comm.gathered import Gathered
from abreast.comm.scope import Scope
from abreast.model import replicate
from abreast.model.batch_norm import BatchNorms, Statistics
from abreast.model.buffers import Buffers, Key
from abreast.model.combining import Rules
from abreast.model.parameters import Parameters
from abreast.pieces import Loop
from abreast.runtime.heap import keep_freed_memory
from abreast.runtime.torch_private import own_buffers


class Replicas:
    def __init__(self, scope: Scope, bitwise: bool) -> None:
        self._scope, self._bitwise = scope, bitwise
        self.parameters = Parameters(scope)
        self.norms = BatchNorms(scope, bitwise)
        self.buffers = Buffers(scope, bitwise)
        self.added = 0
        """How many models have been replicated or sharded."""
        self.has_buffers = False
        self.expects_overflow = False
        """Whether there is a `GradScaler`, for which gradients that are not finite are routine."""

    def add(
        self,
        model: Any,
        sync_batch_norm: bool,
        reduce_dtype: torch.dtype | None,
        buffers: Rules = None,
    ) -> None:
        scope = self._scope
        scope.enter(replicate.NAME)
        replicate.check_reduce_dtype(reduce_dtype, self._bitwise)
        if isinstance(model, torch.amp.GradScaler):
            replicate.ready_scaler(model, scope.device)
            self.expects_overflow |= model.is_enabled()
            return
        parameters = replicate.move_and_copy(scope, model, sync_batch_norm, reduce_dtype, buffers)
        if scope.device.type == "cpu":
            keep_freed_memory()
        # What one rank replicates by itself must not take up numbers that all ranks share.
        for name, parameter in parameters.items():
            self.parameters.add(name, parameter, scope.alone, reduce_dtype)
        self.follow(model, sync_batch_norm, buffers)

    def follow(self, model: Any, sync_batch_norm: bool, rules: Rules) -> None:
        """Keep the buffers equal of a model that has just been replicated or sharded."""
        scope = self._scope
        if isinstance(model, nn.Module) and not scope.alone:
            # One process needs no help with BatchNorm, unless it must round as several do.
            if scope.size > 1 or self._bitwise:
                self.norms.add(model, sync_batch_norm)
            self.buffers.add(model, rules)
            self.has_buffers |= any(map(own_buffers, model.modules()))
        self.added += 1

    def report(self, loop: Loop | None) -> tuple[Statistics | None, tuple[Key, ...]]:
        """Return what this rank has for the others' BatchNorm, and which other buffers changed."""
        if not self.has_buffers:
            return None, ()
        return self.norms.report(loop), self.buffers.changed() if loop else ()

    def settle(
        self,
        loop: Loop | None,
        statistics: Gathered[Statistics],
        changed: Gathered[tuple[Key, ...]],
    ) -> None:
        """Give all ranks the same buffers. This is a collective."""
        self.norms.settle(statistics)
        if loop is not None and changed:
            self.buffers.settle(loop, sorted({key for keys in changed.values for key in keys}))

    def abort(self, restore: bool) -> None:
        """Forget the step, and with `restore`, put back the buffers as its beginning found them."""
        if self.has_buffers:
            self.norms.forget()
            if restore:
                self.buffers.restore()
