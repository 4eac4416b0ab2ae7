"""Bring numbers from an accelerator to the host without waiting for the work queued on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from abreast.runtime.device import is_accelerator


@cache
def runs_ahead(device: torch.device) -> bool:
    """Say whether the host runs ahead of `device`, so that reading a value there stalls it."""
    return is_accelerator(device)


def progress_of(device: torch.device) -> Callable[[], bool]:
    """Return a function that says whether `device` is through with what is queued on it now."""
    if not is_accelerator(device):
        return lambda: True
    return torch.accelerator.current_stream(device).record_event().query


class Readback:
    """Queues the copy of some tensors of no dimensions. Call `get` a step or two later."""

    def __init__(self, numbers: Sequence[Tensor]) -> None:
        places: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for place, number in enumerate(numbers):
            places.setdefault((number.device, number.dtype), []).append(place)
        self._length = len(numbers)
        self._copies: list[tuple[list[int], Tensor, torch.Event | None]] = []
        for members in places.values():
            row = torch.stack([numbers[place] for place in members])
            self._copies.append((members, *_copy(row)))

    def is_empty(self) -> bool:
        return not self._length

    def has_arrived(self) -> bool:
        return all(event is None or event.query() for _, _, event in self._copies)

    def get(self) -> list[Any]:
        """Return the numbers. This waits for their copies, and for nothing queued since."""
        values: list[Any] = [None] * self._length
        for members, copy, event in self._copies:
            if event is not None:
                event.synchronize()
            for place, value in zip(members, copy.tolist(), strict=True):
                values[place] = value
        return values


def _copy(row: Tensor) -> tuple[Tensor, torch.Event | None]:
    if row.is_cpu or not runs_ahead(row.device):
        return row, None
    copy = torch.empty_like(row, device="cpu", pin_memory=True).copy_(row, non_blocking=True)
    return copy, torch.accelerator.current_stream(row.device).record_event()
