"""The three things that a transport does for CPU memory. Everything else is built on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

Op = Literal["sum", "min", "max"]
Combiner = Callable[[list[Tensor]], object]
"""Works element by element, so on any slice of the rows, and leaves its result in the first."""

POLL_SECONDS = 0.05
"""A transport that has to wait calls its `keep_waiting` this often, which raises to end it."""

_COMBINE: dict[Op, Callable[..., Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Transport(Protocol):
    """Calls with a stamp raise `Disagreement` on all ranks if the stamps do not fit.

    That holds even when one rank is in `exchange` and another in `reduce`.
    """

    name: str
    is_private: bool
    """Whether only this user's processes can write to it."""
    bucket_bytes: int
    """Up to this size, one `reduce` of many tensors beats one for each."""

    def exchange(
        self, stamp: bytes, payload: bytes | memoryview, dst: int | None
    ) -> tuple[list[bytes], list[bytes]]:
        """Return every rank's stamp and payload. Payloads may differ in length.

        A rank's own payload comes back empty, as all do on ranks other than `dst`.
        """

    def reduce(
        self, stamp: bytes | None, source: Tensor, target: Tensor, op: Op, scale: float
    ) -> list[bytes]:
        """Fill `target` with `op` over every rank's `scale * source`, and return the stamps.

        Both are contiguous, and may be one tensor. Every rank gets the same bits. Without a
        stamp, the ranks have agreed on this call before.
        """

    def combine(
        self, rows: Sequence[Tensor], counts: tuple[int, ...], target: Tensor, function: Combiner
    ) -> None:
        """Fill `target` with `function` of all ranks' rows, in rank order.

        Rank r brings `counts[r]` rows of `target`'s length, and `target` may be one of them. The
        ranks have agreed on this call before.
        """


def fold(parts: Sequence[Tensor], op: Op, out: Tensor) -> None:
    """Combine two or more tensors from left to right. `out` may be the first of them."""
    combine = _COMBINE[op]
    combine(parts[0], parts[1], out=out)
    for part in parts[2:]:
        combine(out, part, out=out)


def copy_scaled(source: Tensor, scale: float, out: Tensor) -> None:
    if scale != 1:
        torch.mul(source, scale, out=out)
    elif out is not source:
        out.copy_(source)
