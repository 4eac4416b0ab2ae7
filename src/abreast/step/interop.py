"""DDP and FSDP interop: weight those models' gradients in the loop, or refuse what would hang.

Both take a plain mean over ranks in each backward pass, and add it to `.grad`. So a piece's
gradient must reach them multiplied by its weight and the number of ranks.
"""

from __future__ import annotations

import sys
from collections.abc import Container, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakTensorKeyDictionary

from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.model.hooks import Hook
from abreast.model.replicate import is_distributed_tensor
from abreast.pieces import Loop


class Interop:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._models: WeakSet[Any] = WeakSet()
        self.own: Container[Any] = ()
        """The modules that `shard_model` has given to FSDP, which need none of this."""
        self._hooked: WeakSet[Any] = WeakSet()
        self._parameters: Any = WeakTensorKeyDictionary()
        self.called: str | None = None
        """`DDP` or `FSDP`, if such a model has run since this was last cleared."""
        self.has_gradient = False
        """Whether one has got a gradient in the loop since this was last cleared."""
        self.has_new_modules = False
        register_module_module_registration_hook(self._on_child)

    @staticmethod
    def kinds() -> tuple[type, ...]:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        return DistributedDataParallel, *(
            (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
        )

    def adopt(self, found: Sequence[Any]) -> None:
        """Follow the models among `found` that are under DDP or FSDP."""
        for model in found:
            is_theirs = issubclass(type(model), self.kinds()) and model not in self.own
            if is_theirs and model not in self._models:
                self._models.add(model)
                self._scope.heartbeat.backward_may_wait = True
                # FSDP's own hook, which gathers its parameters, comes between these.
                model.register_forward_pre_hook(Hook(self._before_forward), prepend=True)
                model.register_forward_pre_hook(Hook(self._hook_parameters))

    def manages(self, parameter: Tensor) -> bool:
        """Say whether DDP or FSDP combines its gradient."""
        others = (p for model in self._models for p in model.parameters())
        return is_distributed_tensor(parameter) or any(parameter is other for other in others)

    def count_refusal(self, replicates_nothing: bool) -> ConfigError:
        return self._scope.refuse(
            f"world.backward at {call_site()} cannot weight by `count=`, since "
            + (
                "no model is replicated"
                if replicates_nothing
                else f"a model is under {self.called}"
            )
            + ". DDP and FSDP combine each backward pass before all counts are known. Use "
            "`world.replicate(model)` in their place, or count before the loop:\n\n"
            "    tokens = batch.total(lambda piece: (piece['labels'] != -100).sum())\n"
            "    for piece in batch:\n"
            "        world.backward(summed_token_loss, weight=1 / tokens)"
        )

    def _on_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """DDP shows itself as it takes its module, also where a search would not find it."""
        self.has_new_modules = True
        if isinstance(parent, DistributedDataParallel):
            self.adopt([parent])

    def _before_forward(self, model: nn.Module) -> None:
        scope, loop = self._scope, self._scope.loop
        name = "DDP" if isinstance(model, DistributedDataParallel) else "FSDP"
        if scope.alone:
            return
        if torch.is_grad_enabled():
            self.called = name
        if loop is None:
            return
        if not is_even(loop, scope.size) and _would_wait(model):
            scope.world.fail_together(
                scope.refuse(
                    f"the ranks have unequal numbers of pieces in `for ... in batch` at "
                    f"{call_site()} (step {loop.step}), and the model under {name} would wait for "
                    f"those with fewer. {_advice(loop, scope.size)}"
                )
            )

    def _hook_parameters(self, model: nn.Module) -> None:
        if model not in self._hooked and torch.is_grad_enabled():
            self._hooked.add(model)
            # The first FSDP keeps them in `params`.
            flat = vars(model).get("params", ()) if hasattr(model, "summon_full_params") else ()
            for parameter in (*model.parameters(), *flat):
                self._hook(parameter)

    def _hook(self, parameter: Tensor) -> None:
        is_fit = parameter.is_floating_point() or parameter.is_complex()
        if is_fit and parameter not in self._parameters and not is_distributed_tensor(parameter):
            self._parameters[parameter], was = True, parameter.requires_grad
            parameter.requires_grad_(True).register_hook(self._weigh)
            parameter.requires_grad_(was)

    def _weigh(self, gradient: Tensor | None) -> Tensor | None:
        scope = self._scope
        if scope.loop is None or scope.alone or gradient is None:
            return None
        self.has_gradient, factor = True, scope.gradient_scale * scope.size
        return None if factor == 1 else gradient * factor


def is_even(loop: Loop, ranks: int) -> bool:
    """Say whether all ranks have as many pieces. Each can tell by itself."""
    if loop.micro_batch_size:
        return loop.passes % ranks == 0 and not loop.is_ragged
    return len(loop.pieces) == loop.passes and len(loop.pieces[-1].ranks) == ranks


def _would_wait(model: nn.Module) -> bool:
    if not isinstance(model, DistributedDataParallel):
        return True
    return bool(torch.is_grad_enabled() or model.will_sync_module_buffers())


def _advice(loop: Loop, ranks: int) -> str:
    if not loop.dealt:
        fix = "Give world.batches the same number of items on every rank"
    elif loop.is_ragged:
        fix = "Leave out lengths, max_tokens and balance, and drop no samples in collate_fn"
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
