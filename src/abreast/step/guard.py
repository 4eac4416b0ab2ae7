"""Refuse an optimizer step that would not be the one that one process takes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.model.replicas import Replicas
from abreast.model.replicate import is_distributed_tensor
from abreast.runtime.uncompiled import uncompiled
from abreast.step.interop import Interop


class OptimizerGuard:
    """`is_deferred` says whether `no_sync` has kept a gradient of some parameters on this rank."""

    def __init__(
        self,
        scope: Scope,
        replicas: Replicas,
        interop: Interop,
        is_deferred: Callable[[list[Tensor]], bool],
    ) -> None:
        self._scope, self._replicas, self._parameters = scope, replicas, replicas.parameters
        self._interop, self._is_deferred = interop, is_deferred
        self._strangers: Any = WeakTensorKeyDictionary()
        """Parameters that are stepped and not replicated. Each has a weak reference to the
        gradient that it got in a loop, None if it got none, or False if DDP or FSDP has it."""
        self.searched_at = -1
        """How many models had been replicated at the last search."""
        self.then: Callable[[Optimizer], None] | None = None
        """The checkpoint coordinator's own look at an optimizer that is about to step."""
        register_optimizer_step_pre_hook(uncompiled(self._before_step))

    def search(self) -> None:
        """Look for optimizers. One first shows itself at its step, which is too late to see where
        its gradients came from."""
        self.searched_at = self._replicas.added
        for found in self._interop.search(Optimizer):
            if isinstance(found, Optimizer):
                self._watch(_parameters_of(found))

    def _watch(self, parameters: list[Tensor]) -> list[Tensor]:
        strangers = self._parameters.strangers(parameters)
        for parameter in strangers:
            if parameter not in self._strangers and parameter.is_leaf:
                self._strangers[parameter] = None
                parameter.register_post_accumulate_grad_hook(self._on_gradient)
        return strangers

    def _on_gradient(self, parameter: Tensor) -> None:
        scope = self._scope
        is_ours = self._strangers.get(parameter) is not False
        if is_ours and scope.loop is not None and not scope.alone and parameter.grad is not None:
            self._strangers[parameter] = weakref.ref(parameter.grad)

    def _before_step(self, optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
        scope = self._scope
        if scope.loop is not None or scope.unfinished is not None:
            scope.require_no_loop("optimizer.step()")
        scope.optimizer_steps += 1
        if scope.alone:
            return
        parameters = _parameters_of(optimizer)
        if self._is_deferred(parameters):
            raise ConfigError(
                f"optimizer.step() at {call_site()} would use a gradient that `world.no_sync()` "
                "has kept on this rank. Run the last backward pass before it outside that block."
            )
        for parameter in self._watch(parameters):
            looped = self._strangers.get(parameter)
            if looped and parameter.grad is not None and looped() is parameter.grad:
                self._refuse_unless_managed(parameter)
        if self.then is not None:
            self.then(optimizer)

    def _refuse_unless_managed(self, parameter: Tensor) -> None:
        managed = [p for model in self._interop.search() for p in model.parameters()]
        for other in managed:
            self._strangers[other] = False
        if is_distributed_tensor(parameter) or any(parameter is other for other in managed):
            self._strangers[parameter] = False
            return
        raise ConfigError(
            f"optimizer.step() at {call_site()} would move a parameter of shape "
            f"{tuple(parameter.shape)} that is not replicated. It got its gradient in "
            "`for ... in batch`, so that is only this rank's part. Replicate every model and "
            "every loose parameter, also ones added later:\n\n"
            "    model = world.replicate(Net())\n"
            "    temperature = world.replicate(torch.nn.Parameter(torch.ones(())))"
        )


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in vars(optimizer).get("param_groups", ()) for p in group["params"]]
