"""Lay gradients out in buckets: rows of numbers, each of which is summed by one collective."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.comm.group import Group
from abreast.runtime.torch_private import copy_each, zero_each

Gradients = dict[int, Tensor]
"""By the parameter's number."""

FIRST_BYTES = 2**20
"""The first bucket on a stream is small, so that the link is soon busy."""


class Slot(NamedTuple):
    """Where one parameter's gradient lies in its bucket."""

    number: int
    shape: torch.Size
    stride: tuple[int, ...]
    start: int


class Packed(NamedTuple):
    """A bucket with numbers in it."""

    row: Tensor
    """Of real numbers, as backends want them."""
    views: list[Tensor]


class Bucket(NamedTuple):
    slots: tuple[Slot, ...]
    length: int
    dtype: torch.dtype
    reduce_dtype: torch.dtype
    """The one in which it travels and is summed."""
    device: torch.device

    def pack(self, gradients: Mapping[int, Tensor | None], *, in_place: bool = False) -> Packed:
        """Return a copy of the gradients, with zeros for those that are missing.

        With `in_place`, a gradient that has the bucket to itself is not copied.
        """
        slots = self.slots
        if in_place and len(slots) == 1 and (own := gradients.get(slots[0].number)) is not None:
            is_ready = own.dtype == self.reduce_dtype and not own.is_sparse
            if is_ready and own.stride() == slots[0].stride:
                return Packed(_real(own.as_strided((self.length,), (1,))), [own])
        row = torch.empty(self.length, dtype=self.reduce_dtype, device=self.device)
        views, targets, sources, missing = self._views(row), [], [], []
        for slot, view in zip(slots, views, strict=True):
            gradient = gradients.get(slot.number)
            # A forecast may be of a shape that the parameter no longer has.
            if gradient is None or gradient.shape != slot.shape:
                missing.append(view)
                continue
            if gradient.is_sparse or gradient.requires_grad or gradient.is_conj():
                gradient = gradient.detach().to_dense().resolve_conj()
            targets.append(view)
            sources.append(gradient)
        if targets:
            copy_each(targets, sources)
        if missing:
            zero_each(missing)
        return Packed(_real(row), views)

    def unpack(self, packed: Packed, divisor: float | Tensor, into: Gradients) -> None:
        """Put each gradient over `divisor` in `into`. They are views of the bucket."""
        row, views = packed
        if self.reduce_dtype != self.dtype:
            views = self._views(row := row.to(self.dtype))
        if isinstance(divisor, Tensor) or divisor != 1:
            divide(row, divisor)
        for slot, view in zip(self.slots, views, strict=True):
            into[slot.number] = view

    def _views(self, row: Tensor) -> list[Tensor]:
        # Through `.data`, since autograd refuses `p.grad += decay * p` on what it knows as views.
        return [row.as_strided(shape, stride, start).data for _, shape, stride, start in self.slots]


class Layout(NamedTuple):
    streamed: tuple[Bucket, ...]
    """Those that travel as copies on the communication stream, last parameters first."""
    direct: tuple[Bucket, ...]
    """Those that are summed one by one. A large gradient has its own, and stays where it lies."""
    digest: int
    """Of the shapes, strides and dtypes, which must be the same on all ranks."""
    nbytes: int
    is_on_cpu: bool


def layout_of(
    group: Group,
    parameters: Mapping[int, Tensor],
    numbers: Iterable[int],
    reduce_dtypes: Mapping[int, torch.dtype],
    *,
    is_ordered: bool,
) -> Layout:
    """Return the buckets for these parameters' gradients.

    An element's place in a bucket can decide the order of its sum. So the layout depends on
    nothing but the parameters, and a run that resumes rounds as one that never stopped. Only
    the order in which the buckets leave is learnt from earlier steps, and that changes no sum.
    """
    fields = [
        (n, (p := parameters[n]).shape, p.stride(), p.dtype, p.device, reduce_dtypes.get(n))
        for n in numbers
    ]
    return _layout(group, tuple(fields), is_ordered)


@lru_cache(maxsize=16)  # A GAN's models, or experts that are not always used, take turns.
def _layout(group: Group, fields: tuple[tuple[Any, ...], ...], is_ordered: bool) -> Layout:
    stream = None if is_ordered else group.stream
    total = sum(shape.numel() * dtype.itemsize for _, shape, _, dtype, _, _ in fields)
    buckets: dict[bool, list[Bucket]] = {True: [], False: []}
    filling: dict[tuple[bool, torch.dtype, torch.dtype, torch.device], tuple[list[Slot], int]] = {}
    for number, shape, stride, dtype, device, wanted in reversed(fields):
        is_streamed = stream is not None and stream.carries(device)
        most = stream.bucket_bytes if stream and is_streamed else group.bucket_bytes
        if is_ordered:
            reduce_dtype = wide(dtype)
        else:
            reduce_dtype = wanted if wanted and is_streamed and not dtype.is_complex else dtype
        stride = _dense(shape, stride)
        kind = is_streamed, dtype, reduce_dtype, device
        # Packing a large one would cost more than a call of its own.
        is_alone = not is_streamed and total > most and shape.numel() * dtype.itemsize >= most // 2
        slots, start = ([], 0) if is_alone else filling.pop(kind, ([], 0))
        slots.append(Slot(number, shape, stride, start))
        length = start + shape.numel()
        if is_streamed and not buckets[True]:
            most = min(most, FIRST_BYTES)
        if is_alone or length * reduce_dtype.itemsize >= most:
            buckets[is_streamed].append(Bucket(tuple(slots), length, *kind[1:]))
        else:
            filling[kind] = slots, length
    for kind, (slots, length) in filling.items():
        buckets[kind[0]].append(Bucket(tuple(slots), length, *kind[1:]))
    digest = zlib.crc32(repr([field[:4] for field in fields]).encode())
    is_on_cpu = all(field[4].type == "cpu" for field in fields)
    return Layout(tuple(buckets[True]), tuple(buckets[False]), digest, total, is_on_cpu)


def one_bucket_each(gradients: Gradients) -> tuple[Bucket, ...]:
    """Return a bucket for each dtype and device of these dense gradients, whatever its size."""
    return _by_kind(
        tuple([(n, g.shape, g.stride(), g.dtype, g.device) for n, g in gradients.items()])
    )


@lru_cache(maxsize=256)
def _by_kind(fields: tuple[tuple[Any, ...], ...]) -> tuple[Bucket, ...]:
    slots: dict[tuple[torch.dtype, torch.device], list[Slot]] = {}
    lengths: dict[tuple[torch.dtype, torch.device], int] = {}
    for number, shape, stride, dtype, device in fields:
        start = lengths.get(kind := (dtype, device), 0)
        slots.setdefault(kind, []).append(Slot(number, shape, _dense(shape, stride), start))
        lengths[kind] = start + shape.numel()
    return tuple(Bucket(tuple(slots[kind]), lengths[kind], kind[0], *kind) for kind in slots)


def _dense(shape: torch.Size, stride: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides that autograd gives a gradient: the parameter's, unless it has gaps."""
    return torch.empty_like(torch.empty_strided(shape, stride, device="meta")).stride()


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for a sum in fixed order. Counts times 16-bit gradients would overflow."""
    return torch.float32 if dtype.itemsize == 2 else dtype


def may_overflow(buckets: Iterable[Bucket]) -> bool:
    """Say whether a sum that is not yet divided by its count could leave a bucket's range."""
    return any(torch.float16 in (bucket.dtype, bucket.reduce_dtype) for bucket in buckets)


def divide(tensor: Tensor, divisor: float | Tensor) -> Tensor:
    """Divide in place."""
    if isinstance(divisor, Tensor):
        return tensor.div_(divisor.to(tensor.device))
    return tensor if divisor == 1 else tensor.div_(divisor)


def _real(row: Tensor) -> Tensor:
    return torch.view_as_real(row).view(-1) if row.is_complex() else row
