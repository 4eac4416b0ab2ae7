"""Gather what is outside a model's blocks, by whichever of its modules the model is entered.

FSDP does so only in the model's own `forward`, which `generate` under peft, or a method such as
`encode`, never calls. In the loop and in `map` it stays gathered to the end.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.model.replicate import is_distributed_tensor
from abreast.nested import flatten
from abreast.runtime import torch_private
from abreast.shard.block import Block
from abreast.shard.choice import Unit, Weight
from abreast.shard.partial_state import mark_slices, only_a_slice
from abreast.shard.shards import Shards
from abreast.shard.slices import divide_like, local


@contextmanager
def frozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    """FSDP wants one dtype for all that is trained, for the sake of sums that it will not make."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


class Root:
    """The model's hooks keep it alive, and it keeps the blocks alive."""

    def __init__(
        self,
        scope: Scope,
        shards: Shards,
        unit: Unit,
        blocks: Sequence[Block],
        gathered: Mapping[Weight, nn.Parameter],
    ) -> None:
        self._scope, self._exchange, self._blocks = scope, shards.exchange, blocks
        model: Any = unit.module
        self._model = model
        self._weights = [(weight, weight.get(), gathered[weight]) for weight in unit.weights]
        self._trained: list[bool] | None = None
        """While they are gathered, which of them needed a gradient at that moment."""
        self._depth = 0
        self._model.set_reshard_after_backward(False, recurse=False)
        self._last: list[Any] = [inner.module for inner in unit.inner[-1:]]
        """The backward pass needs this block first, so it stays gathered until then."""
        for module in self._last:
            module.set_reshard_after_forward(False, recurse=False)

        own = {id(parameter) for _, parameter, _ in self._weights}
        enter, leave = torch.compiler.disable(self._enter), torch.compiler.disable(self._leave)
        for module in [*unit.modules, *(inner.module for inner in unit.walk() if inner != unit)]:
            if module is unit.module or not own.isdisjoint(map(id, module.parameters())):
                module.register_forward_pre_hook(enter, prepend=True)
                module.register_forward_hook(leave, always_call=True)
            if hasattr(module, "generate"):
                torch_private.unmark_fsdp(module)
        self._model.register_state_dict_pre_hook(lambda *_: self._before_state_dict())
        if scope.size > 1:
            self._model.register_state_dict_post_hook(mark_slices)
        self._model.register_load_state_dict_pre_hook(self._before_load)

    def release(self) -> None:
        self._reshard()
        self._depth = 0
        sharded = (slot.parameter for block in self._blocks for slot in block.slots.values())
        torch_private.reset_fsdp(self._model, sharded)

    def _enter(self, module: nn.Module, arguments: Any) -> None:
        self._depth += 1
        self._gather()

    def _leave(self, module: nn.Module, arguments: Any, output: Any) -> None:
        self._depth -= 1
        if self._depth or self._exchange.is_open or torch_private.backward_pass_id() >= 0:
            return
        if not torch.is_grad_enabled():
            self.release()
            return
        self._reshard()
        for leaf in flatten(output)[0]:
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(self._before_backward)

    def _before_backward(self, gradient: Tensor) -> None:
        self._gather()
        if not self._exchange.is_open:
            torch_private.after_backward(self._reshard)

    def _gather(self) -> None:
        if self._trained is not None:
            return
        self._refuse_the_unfit()
        with frozen(parameter for _, parameter, _ in self._weights):
            self._model.unshard()
        for weight, parameter, gathered in self._weights:
            if weight.is_whole:
                gathered.data.copy_(local(parameter))
                weight.put(gathered)
            gathered.requires_grad_(parameter.requires_grad)
        self._trained = [parameter.requires_grad for _, parameter, _ in self._weights]

    def _reshard(self) -> None:
        if self._trained is None:
            return
        trained, self._trained = self._trained, None
        for module in (self._model, *self._last):
            module.reshard()
        for (weight, parameter, gathered), was_trained in zip(self._weights, trained, strict=True):
            if weight.is_whole:
                weight.put(parameter)
            if gathered.requires_grad != was_trained:  # It was frozen or thawed meanwhile.
                parameter.requires_grad_(gathered.requires_grad)

    def _refuse_the_unfit(self) -> None:
        if self._scope.taking_turns:
            raise ConfigError(
                f"the sharded model at {call_site()} runs inside `with world.main_first():`, where "
                "the ranks that hold the rest of it are not. Use `world.on_main`."
            )
        if any(
            s.parameter.dtype != s.dtype for block in self._blocks for s in block.slots.values()
        ):
            raise ConfigError(
                f"the model at {call_site()} has got another dtype since it was sharded. Convert "
                "it first:\n\n    model = world.shard_model(model.to(torch.bfloat16))"
            )

    def _before_state_dict(self) -> None:
        if self._scope.on_main:
            raise only_a_slice("inside world.on_main", "on every rank, outside")
        self._reshard()

    def _before_load(
        self, model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any
    ) -> None:
        """Let `load_state_dict` take whole tensors, as those of a replicated model are."""
        self._reshard()
        if rest[0].get("assign_to_params_buffers"):
            raise ConfigError(
                f"load_state_dict at {call_site()} cannot replace the parameters of a sharded "
                "model. Leave out `assign=True`."
            )
        for name, parameter in model.named_parameters(prefix[:-1], remove_duplicate=False):
            value = state.get(name)
            is_whole = isinstance(value, Tensor) and not is_distributed_tensor(value)
            if (
                is_whole
                and is_distributed_tensor(parameter)
                and state[name].shape == parameter.shape
            ):
                state[name] = divide_like(parameter, state[name])
