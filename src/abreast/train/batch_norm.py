"""Give BatchNorm layers the statistics, and the running statistics, of one process.

Hooks put a `TorchFunctionMode` around each layer's forward, which catches its call of
`F.batch_norm`. That covers subclasses with a forward of their own, and changes no class.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast.answers import Notes
from abreast.comm.channel import Channel
from abreast.scope import Loop
from abreast.torch_private import BatchNorm
from abreast.train import normalise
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


@dataclass
class _Visit:
    """What one layer has done on this rank since the ranks last compared."""

    module: Any
    tracked_before: Tensor | None
    observations: list[Tensor] = field(default_factory=list)
    momenta: list[float | None] = field(default_factory=list)


class BatchNorms:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._layers: weakref.WeakKeyDictionary[Any, _Layer] = weakref.WeakKeyDictionary()
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._added = 0
        self._visits: dict[int, _Visit] = {}
        self._running: list[Any] = []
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
        needs_note = scope.loop is not None or not layer.is_synchronised
        if needs_note and module.running_mean is not None and layer.number not in self._visits:
            tracked = module.num_batches_tracked
            self._visits[layer.number] = _Visit(
                module, None if tracked is None else tracked.clone()
            )
        if not self._running:
            self._interception.__enter__()
        self._running.append(module)

    def _leave(self, module: Any) -> None:
        if self._running and self._running[-1] is module:
            self._running.pop()
            if not self._running:
                self._interception.__exit__(None, None, None)

    def _batch_norm(self, given: normalise.Arguments) -> Tensor:
        module, loop = self._running[-1], self._channel.scope.loop
        layer = self._layers[module]
        if given.training and layer.is_synchronised and len(self._channel.company()) > 1:
            return normalise.across_ranks(self._channel, given)
        is_own = given.running_mean is not None and given.running_mean is module.running_mean
        if given.training and is_own and loop is not None and loop.micro_batch_size:
            output, observation = normalise.and_record(given)
            visit = self._visits[layer.number]
            visit.observations.append(observation)
            visit.momenta.append(None if module.momentum is None else given.momentum)
            return output
        return F.batch_norm(*given)

    def report(self, note: dict[str, Any], loop: Loop | None) -> None:
        """Say in `note` what the other ranks need for their running statistics."""
        observed, values = {}, {}
        is_leader = loop is not None and loop.leader == self._channel.rank
        some_missed = loop and loop.pieces and len(loop.pieces[-1].sharers) < self._channel.size
        for number, visit in self._visits.items():
            module = visit.module
            if visit.observations:
                observed[number] = torch.stack(visit.observations), visit.momenta
            elif not self._layers[module].is_synchronised or (is_leader and some_missed):
                values[number] = [getattr(module, name) for name in STATISTICS]
        if observed or values:
            note["batch norm"] = observed, values

    def apply(self, notes: Notes) -> None:
        self.forget()
        reports = notes.about("batch norm").by_rank().values()
        for observed, _ in reports:
            # Ranks hold contiguous runs, so this is the order of the micro-batches.
            for number, (observations, momenta) in observed.items():
                _replay(self._modules[number], observations, momenta)
        for number in {number for _, values in reports for number in values}:
            columns = zip(
                *(values[number] for _, values in reports if number in values), strict=True
            )
            for name, column in zip(STATISTICS, columns, strict=True):
                if column[0] is not None:
                    stack = torch.stack(column)
                    merged = stack.mean(0) if stack.is_floating_point() else stack.max()
                    getattr(self._modules[number], name).data.copy_(merged)

    def forget(self) -> None:
        """Drop what was recorded, and take back the batches that it was counted as."""
        for visit in self._visits.values():
            if visit.observations and visit.tracked_before is not None:
                visit.module.num_batches_tracked.data.copy_(visit.tracked_before)
        self._visits = {}


def _replay(module: Any, observations: Tensor, momenta: list[float | None]) -> None:
    tracked = module.num_batches_tracked
    before = int(tracked) if tracked is not None and None in momenta else 0
    for count, ((mean, variance), momentum) in enumerate(
        zip(observations, momenta, strict=True), 1
    ):
        share = 1 / (before + count) if momentum is None else momentum
        normalise.blend(module.running_mean, mean, share)
        normalise.blend(module.running_var, variance, share)
    if tracked is not None:
        tracked.data.add_(len(momenta))
