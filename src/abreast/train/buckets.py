"""Sum gradients over ranks: large ones where they lie, small ones packed together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from abreast.comm.channel import Channel
from abreast.comm.transport import Combiner, Op
from abreast.torch_private import copy_each


class Slot(NamedTuple):
    """What decides how one parameter's gradient travels."""

    number: int
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    is_contiguous: bool


def _slot(number: int, tensor: Tensor) -> tuple[Any, ...]:
    """Return a `Slot`'s fields. Every step looks its plan up by these, and a tuple is quicker."""
    return number, tensor.dtype, tensor.device, tensor.shape, tensor.is_contiguous()


class _Bucket(NamedTuple):
    numbers: list[int]
    row: Tensor | None
    """Where they are packed, or None for one gradient that is reduced in place."""
    views: list[Tensor]


class Buckets:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        # A few, since a GAN's models, or experts that are not always used, take turns.
        self._plans = lru_cache(maxsize=16)(self._make_plans)
        self._packed: tuple[tuple[int, ...], list[tuple[_Bucket, ...]]] | None = None
        self._scratch: dict[tuple[torch.dtype, torch.device, int], Tensor] = {}

    def pack(self, parameters: Mapping[int, Tensor], gradients: dict[int, Tensor]) -> list[Tensor]:
        """Return tensors that hold all of these dense gradients: one, if they fit in a bucket.

        That one is then ready for the next `reduce`, if it is of the same numbers.
        """
        plans, members = self._plans_for(parameters, gradients), list(gradients.values())
        if len(plans) != 1 or (bucket := plans[0][0]).row is None:
            return members
        copy_each(bucket.views, members)
        self._packed = tuple(gradients), plans
        return [bucket.row]

    def forget(self) -> None:
        self._packed = None

    def reduce(
        self,
        parameters: Mapping[int, Tensor],
        gradients: dict[int, Tensor],
        scale: float = 1.0,
        op: Op = "sum",
    ) -> None:
        """Replace each dense gradient by `op` over every rank's `scale` times its own.

        All ranks pass the same numbers in the same order, and have just made sure of that.
        """
        channel = self._channel
        packed, self._packed = self._packed, None
        ready = packed[1] if packed and packed[0] == tuple(gradients) else None
        for (bucket,) in ready or self._plans_for(parameters, gradients):
            if bucket.row is None:
                (number,) = bucket.numbers
                gradients[number] = gradient = gradients[number].contiguous()
                real = _real(gradient)
                channel.reduce(None, real, real, op, scale)
            else:
                members = [gradients[number] for number in bucket.numbers]
                if not ready:
                    copy_each(bucket.views, members)
                channel.reduce(None, bucket.row, bucket.row, op, scale)
                copy_each(members, bucket.views)

    def combine(
        self,
        parts: Sequence[Mapping[int, Tensor]],
        counts: tuple[int, ...],
        total: dict[int, Tensor],
        function: Combiner,
    ) -> None:
        """Fill `total`, which may be the first of this rank's `parts`, as `Channel.combine` does.

        The gradients are contiguous.
        """
        slots = tuple([_slot(number, gradient) for number, gradient in total.items()])
        for buckets in self._plans(slots, len(parts) or 1):
            numbers, packed, views = buckets[0]
            if packed is None:
                target, *rows = (_real(part[numbers[0]]).view(-1) for part in (total, *parts))
                self._channel.combine(rows, counts, target, function)
                continue
            rows = []
            for bucket, part in zip(buckets, parts, strict=False):
                copy_each(bucket.views, [part[number] for number in numbers])
                rows.append(cast(Tensor, bucket.row))
            self._channel.combine(rows, counts, packed, function)
            copy_each([total[number] for number in numbers], views)

    def _plans_for(
        self, parameters: Mapping[int, Tensor], numbers: Iterable[int]
    ) -> list[tuple[_Bucket, ...]]:
        return self._plans(tuple([_slot(number, parameters[number]) for number in numbers]), 1)

    def _make_plans(self, fields: tuple[Any, ...], parts: int) -> list[tuple[_Bucket, ...]]:
        """Return each bucket once for each of `parts`, which pack into different memory."""
        slots = tuple(map(Slot._make, fields))
        return list(zip(*(self._make_plan(slots, part) for part in range(parts)), strict=True))

    def _make_plan(self, slots: tuple[Slot, ...], index: int) -> list[_Bucket]:
        groups = list(_group(slots, self._channel.bucket_bytes))
        packed = [group for group in groups if group[1:] or not group[0].is_contiguous]
        plan = []
        # Buckets travel one after the other, so one scratch tensor serves all of a dtype.
        for group in sorted(packed, key=_count, reverse=True):
            key = group[0].dtype, group[0].device, index
            if key not in self._scratch or len(self._scratch[key]) < _count(group):
                self._scratch[key] = torch.empty(_count(group), dtype=key[0], device=key[1])
            row = self._scratch[key][: _count(group)]
            parts = row.split([slot.shape.numel() for slot in group])
            views = [part.view(slot.shape) for part, slot in zip(parts, group, strict=True)]
            plan.append(_Bucket([slot.number for slot in group], _real(row).view(-1), views))
        return plan + [_Bucket([g[0].number], None, []) for g in groups if g not in packed]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _count(group: list[Slot]) -> int:
    return sum(slot.shape.numel() for slot in group)


def _group(slots: tuple[Slot, ...], most_bytes: int) -> Iterator[list[Slot]]:
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[Slot], int]] = {}
    for slot in slots:
        size = slot.shape.numel() * slot.dtype.itemsize
        if size >= most_bytes // 2:  # Packing it would cost more than a call of its own.
            yield [slot]
            continue
        group, taken = filling.get((slot.dtype, slot.device), ([], 0))
        if taken + size > most_bytes:
            yield group
            group, taken = [], 0
        group.append(slot)
        filling[slot.dtype, slot.device] = group, taken + size
    yield from (group for group, _ in filling.values())
