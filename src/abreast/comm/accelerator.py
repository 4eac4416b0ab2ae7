"""Collectives that stay on the device, through torch's default group: NCCL and its like.

None of them makes the host wait. They are queued on the backend's stream, and the current stream
waits for that one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from abreast.comm.lane import Lane
from abreast.comm.transport import Op, copy_scaled
from abreast.comm.transport.distributed import all_reduce, spread_by_gathering


class Accelerator(Lane):
    bucket_bytes = 25 * 2**20

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._works: list[Any] = []

    def carries(self, device: torch.device) -> bool:
        return device == self._device

    def start(self, row: Tensor) -> None:
        self._works.append(dist.all_reduce(row, async_op=True))

    def finish(self) -> None:
        works, self._works = self._works, []
        for work in works:
            work.wait()

    def reduce(self, source: Tensor, target: Tensor, op: Op, scale: float) -> None:
        copy_scaled(source, scale, target)
        all_reduce(target, op, dist.all_reduce)

    def spread(self, parts: Sequence[Sequence[Tensor]]) -> None:
        spread_by_gathering(parts, dist.get_rank(), dist.all_gather)
