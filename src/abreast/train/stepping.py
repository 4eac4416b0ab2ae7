"""Refuse an optimizer step that would not be the one that one process takes."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from abreast.errors import ConfigError, call_site
from abreast.events import Events
from abreast.scope import Loop, Scope
from abreast.train.beside import Wrappers
from abreast.train.flat import FlatGradient
from abreast.train.parameters import Parameters
from abreast.train.replicate import is_distributed_tensor
from abreast.uncompiled import uncompiled


class StepGuard:
    def __init__(
        self,
        scope: Scope,
        events: Events,
        parameters: Parameters,
        flat: FlatGradient,
        wrappers: Wrappers,
    ) -> None:
        self._scope, self._parameters, self._flat = scope, parameters, flat
        self._events, self._wrappers = events, wrappers
        self._strangers: Any = WeakTensorKeyDictionary()
        """Parameters that are stepped and not replicated. Each has a weak reference to the
        gradient that it got in a loop, None if it got none, or False if DDP or FSDP has it."""
        self.must_search = True
        events.loop_began.listen(self._search)
        register_optimizer_step_pre_hook(uncompiled(self._before_step))

    def _search(self, loop: Loop) -> None:
        # An optimizer first shows itself at its step, too late to see where its gradients came
        # from. So look for optimizers once, and again whenever there is a new model.
        if self.must_search:
            self.must_search = False
            for found in self._wrappers.search(Optimizer):
                if isinstance(found, Optimizer):
                    self._watch(_parameters_of(found))

    def _watch(self, parameters: list[Tensor]) -> list[Tensor]:
        strangers = [p for p in self._parameters.strangers(parameters) if p.requires_grad]
        for parameter in strangers:
            if parameter not in self._strangers and parameter.is_leaf:
                self._strangers[parameter] = None
                parameter.register_post_accumulate_grad_hook(self._hear)
        return strangers

    def _hear(self, parameter: Tensor) -> None:
        scope = self._scope
        is_ours = self._strangers.get(parameter) is not False
        if is_ours and scope.loop is not None and not scope.alone and parameter.grad is not None:
            self._strangers[parameter] = weakref.ref(parameter.grad)

    def _before_step(self, optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
        self._scope.require_no_loop("optimizer.step()")
        self._scope.optimizer_steps += 1
        if self._scope.alone:
            return
        parameters = _parameters_of(optimizer)
        if self._flat.is_pending(parameters):
            raise ConfigError(
                f"optimizer.step() at {call_site()} would use a gradient that `world.no_sync()` "
                "has kept on this rank. Run the last backward pass before it outside that block."
            )
        for parameter in self._watch(parameters):
            looped = self._strangers.get(parameter)
            if looped and parameter.grad is not None and looped() is parameter.grad:
                self._refuse_unless_managed(parameter)
        self._events.step_began.emit(optimizer)

    def _refuse_unless_managed(self, parameter: Tensor) -> None:
        managed = [p for model in self._wrappers.search() for p in model.parameters()]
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
