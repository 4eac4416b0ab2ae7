"""A block: parameters that are gathered together, and how they lie in the rows that travel.

A *table* has a row for each rank, with that rank's slice of each parameter, padded to one length.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.comm.codec import as_bytes
from abreast.grad.layout import Gradients
from abreast.shard.slices import local, rows_of


class Slot(NamedTuple):
    parameter: Tensor
    """The DTensor."""
    dtype: torch.dtype
    gathered_dtype: torch.dtype
    is_whole: bool
    """Whether every rank holds all of it, as of a scalar. Then it is never gathered."""
    shape: tuple[int, ...]
    """That of this rank's slice."""
    length: int
    """The elements that it takes up in a row."""

    @classmethod
    def of(
        cls, parameter: Tensor, dtype: torch.dtype | None, is_whole: bool, rank: int, ranks: int
    ) -> Slot:
        shape, length = tuple(parameter.shape), parameter.numel()
        if not is_whole:
            own = rows_of(shape[0], rank, ranks)
            length = rows_of(shape[0], 0, ranks).stop * prod(shape[1:])
            shape = own.stop - own.start, *shape[1:]
        gathered = dtype if dtype and parameter.is_floating_point() else parameter.dtype
        return cls(parameter, parameter.dtype, gathered, is_whole, shape, length)


class Block:
    """`slots` are by the parameter's number, in the order in which FSDP lays them out."""

    def __init__(
        self, number: int, slots: Mapping[int, Slot], is_root: bool, device: torch.device
    ) -> None:
        self.number, self.slots, self.is_root, self._device = number, slots, is_root, device
        self._sliced = [slot for slot in slots.values() if not slot.is_whole]
        self.row_bytes = sum(s.length * s.gathered_dtype.itemsize for s in self._sliced)

    def weights(self, rank: int, ranks: int) -> Tensor:
        """Return a table of bytes in which this rank's row is filled, as FSDP would fill it."""
        table = torch.empty(ranks, self.row_bytes, dtype=torch.uint8, device=self._device)
        row, start = table[rank], 0
        for slot in self._sliced:
            own = as_bytes(local(slot.parameter).to(slot.gathered_dtype))
            stop = start + slot.length * slot.gathered_dtype.itemsize
            row[start : start + len(own)].copy_(own)
            if start + len(own) < stop:
                row[start + len(own) : stop].zero_()
            start = stop
        return table

    def empty_row(self, numbers: Sequence[int], dtype: torch.dtype) -> Tensor:
        length = sum(self.slots[number].length for number in numbers)
        return torch.empty(length, dtype=dtype, device=self._device)

    def pack(self, gradients: Gradients, dtype: torch.dtype, scale: float, ranks: int) -> Tensor:
        """Return a table of `scale` times these whole gradients."""
        lengths = [self.slots[number].length for number in gradients]
        table = torch.empty(ranks, sum(lengths), dtype=dtype, device=self._device)
        # A product is rounded to its factors' dtype, so a narrower gradient is widened first.
        ahead = scale if all(g.dtype == dtype for g in gradients.values()) else 1.0
        for (number, gradient), columns in zip(
            gradients.items(), table.split(lengths, 1), strict=True
        ):
            length = self.slots[number].length
            if self.slots[number].is_whole:
                _put(columns, gradient.reshape(-1).expand(ranks, -1), ahead)
                continue
            if gradient.numel() == ranks * length:
                _put(columns, gradient.reshape(ranks, length), ahead)
                continue
            row = gradient.reshape(-1)
            full, rest = divmod(len(row), length)
            _put(columns[:full], row[: full * length].view(full, length), ahead)
            if full < ranks:
                columns[full:].zero_()
                _put(columns[full, :rest], row[full * length :], ahead)
        return table if ahead == scale else table.mul_(scale)

    def unpack(self, numbers: Sequence[int], row: Tensor) -> Gradients:
        """Return this rank's slice of each gradient, as views of its row."""
        gradients, start = {}, 0
        for number in numbers:
            slot = self.slots[number]
            # Through `.data`, so that each has a version of its own.
            gradients[number] = row[start : start + prod(slot.shape)].view(slot.shape).data
            start += slot.length
        return gradients


def _put(target: Tensor, source: Tensor, scale: float) -> None:
    if scale == 1:
        target.copy_(source)
    else:
        torch.mul(source, scale, out=target)
