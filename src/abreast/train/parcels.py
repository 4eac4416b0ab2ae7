"""Send gradients over a lane, in parcels that can leave while the backward pass goes on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.comm.channel import Channel
from abreast.comm.lane import Lane
from abreast.torch_private import copy_each

FIRST_BYTES = 2**20
"""The first parcel is small, so that the link is soon busy."""


class Item(NamedTuple):
    """One parameter's gradient."""

    number: int
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    wire: torch.dtype
    """The dtype in which it travels and is summed."""
    start: int = 0
    """Its first element's place in the parcel."""


Parcel = tuple[Item, ...]
Plan = tuple[Parcel, ...]


def plan_for(
    lane: Lane,
    parameters: Mapping[int, Tensor],
    numbers: Iterable[int],
    wires: Mapping[int, torch.dtype],
) -> Plan:
    """Return the parcels for those of `numbers` that `lane` carries, last parameters first.

    An element's place in a parcel decides the order of its sum. So the plan depends on nothing
    but the parameters, and a run that resumes rounds as one that never stopped.
    """
    fields = [
        (n, p.shape, p.stride(), p.dtype, p.device, wires.get(n))
        for n in numbers
        if lane.carries((p := parameters[n]).device)
    ]
    return _plan(tuple(fields), min(FIRST_BYTES, lane.bucket_bytes), lane.bucket_bytes)


@lru_cache(maxsize=16)
def _plan(fields: tuple[tuple[Any, ...], ...], first_bytes: int, most_bytes: int) -> Plan:
    plan: list[Parcel] = []
    filling: dict[object, tuple[list[Item], int]] = {}
    for item in (Item(*field) for field in reversed(fields)):
        # The strides that autograd gives a gradient: the parameter's, unless it has gaps.
        model = torch.empty_strided(item.shape, item.stride, device="meta")
        wire = item.wire if item.wire and not item.dtype.is_complex else item.dtype
        kind = item.dtype, item.device, wire
        items, size = filling.pop(kind, ([], 0))
        stride, start = torch.empty_like(model).stride(), size // wire.itemsize
        items.append(item._replace(stride=stride, wire=wire, start=start))
        size += item.shape.numel() * wire.itemsize
        if size >= (most_bytes if plan else first_bytes):
            plan.append(tuple(items))
        else:
            filling[kind] = items, size
    return (*plan, *(tuple(items) for items, _ in filling.values()))


def may_overflow(plan: Plan) -> bool:
    """Say whether a sum that is not yet divided by its count could leave a parcel's range."""
    return any(torch.float16 in (parcel[0].wire, parcel[0].dtype) for parcel in plan)


class Shipment:
    """The sum of one gradient over ranks. Every rank must start all of its parcels."""

    def __init__(self, channel: Channel, plan: Plan) -> None:
        self._channel, self.plan = channel, plan
        self.started = 0
        self._rows: list[tuple[Tensor, list[Tensor]]] = []
        """Each with a view of it for each item."""

    @torch.no_grad()
    def start(self, gradients: Mapping[int, Tensor | None], scale: float, until: int) -> None:
        """Send `scale` times copies of `gradients` in the parcels before number `until`."""
        assert self._channel.lane is not None
        for parcel in self.plan[self.started : until]:
            first, last = parcel[0], parcel[-1]
            row = torch.empty(
                last.start + last.shape.numel(), dtype=first.wire, device=first.device
            )
            views = _views(parcel, row)
            targets, sources = [], []
            for item, view in zip(parcel, views, strict=True):
                gradient = gradients.get(item.number)
                if gradient is None or gradient.shape != item.shape or gradient.dtype != item.dtype:
                    view.zero_()
                else:
                    targets.append(view)
                    sources.append(gradient.to_dense() if gradient.is_sparse else gradient)
            if targets:
                copy_each(
                    targets, [s.resolve_conj() for s in sources] if row.is_complex() else sources
                )
            if targets and scale != 1:
                row.mul_(scale)
            self._rows.append((row, views))
            self.started += 1
            self._channel.lane.start(torch.view_as_real(row) if row.is_complex() else row)

    def finish(self, divisor: float | Tensor = 1) -> dict[int, Tensor]:
        """Wait for the sums, and return them over `divisor`. They are views of the parcels."""
        self._channel.finish_lane()
        sums: dict[int, Tensor] = {}
        for parcel in self.plan:
            row, views = self._rows.pop(0)
            if row.dtype != parcel[0].dtype:
                views = _views(parcel, row := row.to(parcel[0].dtype))
            divide(row, divisor)
            sums.update(zip([item.number for item in parcel], views, strict=True))
        return sums


def divide(tensor: Tensor, divisor: float | Tensor) -> Tensor:
    """Divide in place."""
    if isinstance(divisor, Tensor):
        return tensor.div_(divisor.to(tensor.device))
    return tensor if divisor == 1 else tensor.div_(divisor)


def _views(parcel: Parcel, row: Tensor) -> list[Tensor]:
    # Through `.data`, since autograd refuses `p.grad += decay * p` on what it knows as views.
    return [row.as_strided(item.shape, item.stride, item.start).data for item in parcel]
