"""Refuse an optimizer step that would not be the one that one process takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import TensorWeakRef, WeakTensorKeyDictionary

from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.model.replicas import Replicas
from abreast.runtime.introspection import instances_of
from abreast.runtime.torch_private import backward_pass_id
from abreast.runtime.uncompiled import uncompiled
from abreast.shard import stepping
from abreast.shard.shards import Shards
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
        self.shards: Shards | None = None
        self.then: Callable[[Optimizer], None] | None = None
        """The checkpoint coordinator's own look at an optimizer that is about to step."""
        register_optimizer_step_pre_hook(uncompiled(self._before_step))

    def adopt(self, found: Sequence[Any]) -> None:
        """Watch the optimizers among `found`. One first shows itself at its step, which is too
        late to see where its gradients came from."""
        for optimizer in found:
            if isinstance(optimizer, Optimizer):
                self._watch(_parameters_of(optimizer))

    def _watch(self, parameters: list[Tensor]) -> list[Tensor]:
        strangers = self._parameters.strangers(parameters)
        if self.shards is not None:
            sharded = set(map(id, self.shards.parameters().values()))
            strangers = [parameter for parameter in strangers if id(parameter) not in sharded]
        for parameter in strangers:
            if parameter not in self._strangers and parameter.is_leaf:
                self._strangers[parameter] = None
                parameter.register_post_accumulate_grad_hook(self._on_gradient)
        return strangers

    def _on_gradient(self, parameter: Tensor) -> None:
        scope = self._scope
        is_ours = self._strangers.get(parameter) is not False
        if is_ours and scope.loop is not None and not scope.alone and parameter.grad is not None:
            self._strangers[parameter] = TensorWeakRef(parameter.grad)

    def _before_step(self, optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
        scope = self._scope
        if scope.loop is not None or scope.unfinished is not None:
            scope.require_no_loop("optimizer.step()")
        scope.optimizer_steps += 1
        if self.shards is not None:
            stepping.refuse_the_unfit(scope, self.shards, optimizer)
        if scope.alone:
            return
        parameters = _parameters_of(optimizer)
        strangers = self._watch(parameters)
        if backward_pass_id() >= 0 and any(p in self._parameters for p in parameters):
            raise ConfigError(
                f"optimizer.step() at {call_site()} is inside a backward pass, where `.grad` is "
                "still only this rank's. Step after it:\n\n"
                "    loss.backward()\n"
                "    optimizer.step()"
            )
        if self._is_deferred(parameters):
            raise ConfigError(
                f"optimizer.step() at {call_site()} would use a gradient that `world.no_sync()` "
                "has kept on this rank. Run the last backward pass before it outside that block."
            )
        is_mixed = bool(strangers) and any(p in self._parameters for p in parameters)
        for parameter in strangers:
            looped = self._strangers.get(parameter)
            if parameter.grad is None or looped is False:
                continue
            if looped and looped() is parameter.grad:
                self._refuse_unless_managed(parameter, "It got its gradient in `for ... in batch`")
            elif is_mixed:
                self._refuse_unless_managed(parameter, "Nothing combines its gradient over ranks")
        if self.then is not None:
            self.then(optimizer)

    def _refuse_unless_managed(self, parameter: Tensor, reason: str) -> None:
        if not self._interop.manages(parameter):
            self._interop.adopt(instances_of(self._interop.kinds()))
        if self._interop.manages(parameter):
            self._strangers[parameter] = False
            return
        raise ConfigError(
            f"optimizer.step() at {call_site()} would move a parameter of shape "
            f"{tuple(parameter.shape)} that is not replicated. {reason}, "
            "so that is only this rank's part. Replicate every model and "
            "every loose parameter, also ones added later:\n\n"
            "    model = world.replicate(Net())\n"
            "    temperature = world.replicate(torch.nn.Parameter(torch.ones(())))"
        )


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in vars(optimizer).get("param_groups", ()) for p in group["params"]]
