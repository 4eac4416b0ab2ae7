"""Copy many small tensors between devices in a few large transfers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

BUFFER_BYTES = 10 * 2**20


def copy_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[torch.device], *, buffer_bytes: int = BUFFER_BYTES
) -> list[list[Tensor]]:
    """Return, for each device, copies of all `tensors` there. Autograd does not see the copying.

    Each keeps its dtype, layout and memory format, and may be changed in place by itself.
    """
    if not devices:
        return []
    rows = [list(tensors) for _ in devices]
    for bucket in _buckets(tensors, buffer_bytes):
        members = [tensors[position].detach() for position in bucket]
        alone = len(members) == 1
        buffer = members[0] if alone else torch.cat([member.view(-1) for member in members])
        for row, device in zip(rows, devices, strict=True):
            arrived = buffer.to(device, copy=True)
            copies = [arrived] if alone else _unpack(arrived, members)
            for position, copy in zip(bucket, copies, strict=True):
                row[position] = copy
    return rows


def move_coalesced(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return `tensors` on `device`, detached. Those already there share their storage."""
    (copies,) = copy_coalesced([tensor for tensor in tensors if tensor.device != device], [device])
    arrivals = iter(copies)
    return [tensor.detach() if tensor.device == device else next(arrivals) for tensor in tensors]


def _buckets(tensors: Sequence[Tensor], limit: int) -> Iterator[list[int]]:
    """Group the positions of tensors that can share a buffer of at most `limit` bytes."""
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    for position, tensor in enumerate(tensors):
        if not _packs(tensor) or tensor.nbytes >= limit:
            yield [position]
            continue
        kind = tensor.device, tensor.dtype
        bucket, used = filling.get(kind, ([], 0))
        if used + tensor.nbytes > limit:
            yield bucket
            bucket, used = [], 0
        bucket.append(position)
        filling[kind] = bucket, used + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


def _packs(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_quantized
        and tensor.is_contiguous()
    )


def _unpack(buffer: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = buffer.split([tensor.numel() for tensor in like])
    # `.data` gives each piece a version counter of its own. As plain views, an update of one
    # (BatchNorm's statistics) would make autograd refuse all the others (its weights).
    return [piece.view(tensor.shape).data for piece, tensor in zip(pieces, like, strict=True)]
