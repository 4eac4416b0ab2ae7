"""Bring BatchNorm's running statistics together, where the layers could not do that themselves.

Step reports name only the layers. The numbers follow in one row, and stay on the device.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from abreast.comm.gathered import Gathered
from abreast.comm.scope import Scope
from abreast.model.normalise import blend
from abreast.runtime.torch_private import add_each, copy_each

Wave = tuple[tuple[int, ...], float | None, int]
"""Layers that one micro-batch went through and that are blended in one go, their momentum, and
with a fixed order, the micro-batch's number. Otherwise ranks hold contiguous runs."""


class Observations:
    """The means and variances of this rank's micro-batches, until all ranks replay everyone's."""

    def __init__(self, scope: Scope, modules: Mapping[int, Any], bitwise: bool) -> None:
        self._scope, self._modules, self._bitwise = scope, modules, bitwise
        self._tracked_before: dict[int, Tensor] = {}
        self._waves: list[tuple[list[int], float | None, int]] = []
        self._kind: object = None
        """What the last wave's layers have in common."""
        self._values: list[Tensor] = []

    def expect(self, number: int) -> None:
        """This layer is about to count a batch."""
        tracked = self._modules[number].num_batches_tracked
        if tracked is not None and number not in self._tracked_before:
            self._tracked_before[number] = tracked.clone()

    def add(
        self, piece: int, number: int, momentum: float | None, mean: Tensor, variance: Tensor
    ) -> None:
        # With no momentum, a layer's share depends on its own count.
        kind = piece, mean.dtype, mean.device, (number,) if momentum is None else momentum
        if kind != self._kind or number in self._waves[-1][0]:
            self._waves.append(([], momentum, piece if self._bitwise else 0))
            self._kind = kind
        self._waves[-1][0].append(number)
        self._values += mean, variance

    def waves(self) -> tuple[Wave, ...]:
        return tuple(
            [(tuple(numbers), momentum, piece) for numbers, momentum, piece in self._waves]
        )

    def replay(self, waves: Gathered[tuple[Wave, ...]]) -> None:
        """Blend in what all ranks have observed. This is a collective."""
        own = self._values
        self.forget()
        if not waves:
            return
        by_rank = waves.by_rank()
        ordered = list(chain(*by_rank.values()))
        layers = {numbers: _layers(self._modules, numbers) for numbers, *_ in set(ordered)}
        running = {numbers: _statistics(modules) for numbers, modules in layers.items()}
        sizes = {numbers: sum(map(Tensor.numel, tensors)) for numbers, tensors in running.items()}
        lengths = [
            sum(sizes[numbers] for numbers, *_ in by_rank.get(rank, ()))
            for rank in range(self._scope.size)
        ]
        dtype, device = _widest(chain(*running.values())), self._scope.device
        table = torch.empty(sum(lengths), dtype=dtype, device=device)
        parts = table.split(lengths)
        if own:
            parts[self._scope.rank].copy_(_row(own, device))
        self._scope.world.all_gather(None, [[part] for part in parts])

        rows = table.split([sizes[numbers] for numbers, *_ in ordered])
        places = sorted(range(len(ordered)), key=lambda place: ordered[place][2])
        observed = (rows[place] for place in places)
        for numbers, run in groupby((ordered[place] for place in places), itemgetter(0)):
            row, counters = torch.cat(running[numbers]), _counters(layers[numbers])
            momenta = [momentum for _, momentum, _ in run]
            before = int(counters[0]) if counters and None in momenta else 0
            for count, momentum in enumerate(momenta, before + 1):
                blend(row, next(observed), 1 / count if momentum is None else momentum)
            _put(running[numbers], row)
            add_each(counters, len(momenta))

    def forget(self) -> None:
        """Drop what was recorded, and take back the batches that it was counted as."""
        counted = self._tracked_before.keys() & chain(*(numbers for numbers, *_ in self._waves))
        if counted:
            counters = _counters(_layers(self._modules, counted))
            copy_each(counters, [self._tracked_before[number] for number in counted])
        self._tracked_before, self._waves, self._kind, self._values = {}, [], None, []


def average(scope: Scope, modules: Mapping[int, Any], offers: Gathered[tuple[int, ...]]) -> None:
    """Give each layer the mean over the ranks that offer its statistics. This is a collective."""
    givers: Counter[int] = Counter()
    for ranks, numbers in zip(offers.senders, offers.values, strict=True):
        givers.update(dict.fromkeys(numbers, len(ranks)))
    own = set(offers.by_rank().get(scope.rank, ()))
    for count in sorted(set(givers.values())):
        chosen = sorted(number for number in givers if givers[number] == count)
        layers = _layers(modules, chosen)
        running, counters = _statistics(layers), _counters(layers)
        is_given = [number in own for number in chosen for _ in range(2)]
        given = [
            t if yes else torch.zeros_like(t) for t, yes in zip(running, is_given, strict=True)
        ]
        row = _row(given, scope.device).to(_widest(running))
        scope.world.all_reduce(None, row, row)
        _put(running, row.div_(count))
        if counters:
            most = torch.stack([counter.to(scope.device) for counter in counters])
            scope.world.all_reduce(None, most, most, "max")
            copy_each(counters, most.unbind())


class Snapshot:
    """These layers' running statistics as they are now, in two tensors."""

    def __init__(self, layers: Sequence[Any], device: torch.device) -> None:
        tracked = [layer for layer in layers if layer.running_mean is not None]
        self._running, self._counters = _statistics(tracked), _counters(tracked)
        if self._running:
            self._row = _row(self._running, device)
        if self._counters:
            self._counts = torch.stack([counter.to(device) for counter in self._counters])

    def restore(self) -> None:
        if self._running:
            _put(self._running, self._row)
        if self._counters:
            copy_each(self._counters, self._counts.unbind())


def _layers(modules: Mapping[int, Any], numbers: Iterable[int]) -> list[Any]:
    return [modules[number] for number in numbers]


def _statistics(layers: Sequence[Any]) -> list[Tensor]:
    # Through `.data`, as torch's kernel in effect does: an earlier pass may have saved them.
    return [tensor.data for layer in layers for tensor in (layer.running_mean, layer.running_var)]


def _counters(layers: Sequence[Any]) -> list[Tensor]:
    return [count.data for layer in layers if (count := layer.num_batches_tracked) is not None]


def _widest(tensors: Iterable[Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, {tensor.dtype for tensor in tensors}, torch.float32)


def _row(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.cat([t if t.device == device else t.to(device) for t in tensors])


def _put(tensors: Sequence[Tensor], row: Tensor) -> None:
    copy_each(tensors, row.split([tensor.numel() for tensor in tensors]))
