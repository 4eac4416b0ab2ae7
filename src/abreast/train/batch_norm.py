"""Give BatchNorm layers the statistics, and the running statistics, of one process.

Hooks put a `TorchFunctionMode` around each layer's forward, which catches its call of
`F.batch_norm`. That covers subclasses with a forward of their own, and changes no class.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast.answers import Notes
from abreast.comm.channel import Channel
from abreast.scope import Loop
from abreast.torch_private import BatchNorm
from abreast.train import normalise, running
from abreast.uncompiled import uncompiled

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class _Hook:
    """A copy of it does nothing, so a deep copy or a pickle of the model is a plain model."""

    def __init__(self, action: Callable[[Any], None] | None = None) -> None:
        self.action = action and uncompiled(action)

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if self.action is not None:
            self.action(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _Interception(TorchFunctionMode):
    def __init__(self, handle: Callable[[normalise.Arguments], Tensor]) -> None:
        super().__init__()
        self._handle = uncompiled(handle)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        return self._handle(normalise.Arguments(*args, **(kwargs or {})))


@dataclass
class _Layer:
    number: int
    name: str
    is_synchronised: bool


class BatchNorms:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._layers: weakref.WeakKeyDictionary[Any, _Layer] = weakref.WeakKeyDictionary()
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._added = 0
        self._visited: dict[int, _Layer] = {}
        """Those that have run on this rank since the ranks last compared."""
        self._observations = running.Observations(channel, self._modules)
        self._active: list[Any] = []
        self._interception: AbstractContextManager[Any] = _Interception(self._batch_norm)

    def add(self, model: nn.Module, synchronised: bool) -> None:
        for name, module in model.named_modules():
            if isinstance(module, BatchNorm):
                if module not in self._layers:
                    self._layers[module] = _Layer(self._added, name, synchronised)
                    self._modules[self._added] = module
                    self._added += 1
                    module.register_forward_pre_hook(_Hook(self._enter))
                    module.register_forward_hook(_Hook(self._leave), always_call=True)
                self._layers[module].is_synchronised = synchronised

    def statistics(self) -> Iterator[tuple[int, str, Tensor]]:
        """Yield the running means that are equal on all ranks, if all is well."""
        for module, layer in list(self._layers.items()):
            if layer.is_synchronised and module.running_mean is not None:
                yield layer.number, f"{layer.name}.running_mean".lstrip("."), module.running_mean

    def _enter(self, module: Any) -> None:
        scope, layer = self._channel.scope, self._layers.get(module)
        uses_batch = module.training or (module.running_mean is None and scope.loop is not None)
        is_local = scope.loop is None and (self._channel.size == 1 or scope.taking_turns)
        if layer is None or not uses_batch or is_local:
            return
        if module.running_mean is not None:
            if scope.loop is not None or not layer.is_synchronised:
                self._visited[layer.number] = layer
            if scope.loop is not None and scope.loop.micro_batch_size:
                self._observations.expect(layer.number)
        if not self._active:
            self._interception.__enter__()
        self._active.append(module)

    def _leave(self, module: Any) -> None:
        if self._active and self._active[-1] is module:
            self._active.pop()
            if not self._active:
                self._interception.__exit__(None, None, None)

    def _batch_norm(self, given: normalise.Arguments) -> Tensor:
        module, loop = self._active[-1], self._channel.scope.loop
        layer = self._layers[module]
        if given.training and layer.is_synchronised and len(self._channel.company()) > 1:
            return normalise.across_ranks(self._channel, given)
        is_own = given.running_mean is not None and given.running_mean is module.running_mean
        if given.training and is_own and loop is not None and loop.micro_batch_size:
            assert loop.piece is not None
            output, *observed = normalise.and_record(given)
            momentum = None if module.momentum is None else given.momentum
            self._observations.add(loop.piece.number, layer.number, momentum, *observed)
            return output
        return F.batch_norm(*given)

    def report(self, note: dict[str, Any], loop: Loop | None) -> None:
        """Say in `note` what this rank has for the others' running statistics."""
        if waves := self._observations.waves():
            note["observed"] = waves
        observed = {number for numbers, _ in waves for number in numbers}
        is_leader = loop is not None and loop.leader == self._channel.rank
        some_missed = loop and loop.pieces and len(loop.pieces[-1].sharers) < self._channel.size
        if offered := [
            number
            for number, layer in self._visited.items()
            if number not in observed and (not layer.is_synchronised or (is_leader and some_missed))
        ]:
            note["running"] = tuple(offered)

    def apply(self, notes: Notes) -> None:
        self._visited = {}
        self._observations.replay(notes.about("observed"))
        if offers := notes.about("running"):
            running.average(self._channel, self._modules, offers)

    def forget(self) -> None:
        self._visited = {}
        self._observations.forget()
