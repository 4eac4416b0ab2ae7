"""A rank's slice of a sharded tensor: a run of its rows, cut as `torch.chunk` cuts them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.model.replicate import is_distributed_tensor
from abreast.runtime.torch_private import distribute_like

# What torch's optimizers keep as one plain number, also beside a parameter that is a scalar.
_NUMBERS = "step", "mu_product", "eta", "mu"


def rows_of(rows: int, rank: int, ranks: int) -> slice:
    """Return the rows that `rank` holds.

    >>> [list(range(5)[rows_of(5, rank, 4)]) for rank in range(4)]
    [[0, 1], [2, 3], [4], []]
    """
    each = -(-rows // ranks)
    return slice(min(rank * each, rows), min((rank + 1) * each, rows))


def local(distributed: Any) -> Tensor:
    """Return what this rank holds of a DTensor. Writing to it changes the DTensor."""
    with torch.no_grad():
        own: Tensor = distributed.to_local()
        return own.detach()


def is_by_rows(distributed: Any, ranks: int) -> bool:
    """Say whether each of `ranks` ranks holds its `rows_of` a DTensor."""
    from torch.distributed.tensor import Shard

    is_in_order: bool = distributed.device_mesh.mesh.tolist() == list(range(ranks))
    return is_in_order and distributed.placements == (Shard(0),)


def region(distributed: Any) -> tuple[slice, ...] | None:
    """Return where this rank's slice lies in a DTensor, or None if that is no plain box."""
    from torch.distributed.tensor import Replicate, Shard

    mesh, box = distributed.device_mesh, [slice(0, length) for length in distributed.shape]
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    for place, ranks, placement in zip(coordinate, mesh.shape, distributed.placements, strict=True):
        if type(placement) is Shard:
            outer = box[placement.dim]
            inner = rows_of(outer.stop - outer.start, place, ranks)
            box[placement.dim] = slice(outer.start + inner.start, outer.start + inner.stop)
        elif type(placement) is not Replicate:
            return None
    return tuple(box)


def divide_like(distributed: Any, whole: Tensor) -> Tensor:
    """Return a whole tensor, which every rank has, divided as `distributed` is."""
    box = region(distributed)
    assert box is not None
    own = whole.detach()[box]
    own = own.to(distributed.device, copy=True, memory_format=torch.contiguous_format)
    return distribute_like(distributed, own)


def divide_state(optimizer: Optimizer) -> None:
    """Make DTensors of the whole tensors that an optimizer has been given for sharded weights."""
    parameter: Any
    for parameter, state in getattr(optimizer, "state", {}).items():
        for key, value in state.items() if is_distributed_tensor(parameter) else ():
            if not isinstance(value, Tensor) or is_distributed_tensor(value) or key in _NUMBERS:
                continue
            if value.shape == parameter.shape:
                state[key] = divide_like(parameter, value)
            elif value.ndim:  # Such as a number for each row. Every rank keeps all of it.
                value = value.to(parameter.device)
                state[key] = type(parameter).from_local(value, parameter.device_mesh)
