"""The few things that a transport does for CPU memory. Everything else is built on them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from abreast.comm.fingerprint import is_alike

Op = Literal["sum", "min", "max"]
Combiner = Callable[[list[Tensor]], object]
"""Works element by element, so on any slice of the rows, and leaves its result in the first."""

POLL_SECONDS = 0.05
"""A transport that has to wait calls its `keep_waiting` this often, which raises to end it."""

_AMOUNT = struct.Struct("<d")
_COMBINE: dict[Op, Callable[..., Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Run(NamedTuple):
    """Ranks that are neighbours in a transport's `order`, and that sent the same."""

    length: int
    stamp: bytes
    payload: bytes
    amount: float
    """The sum of theirs."""


class Transport(Protocol):
    """Calls with a stamp raise `Disagreement` on all ranks if the stamps do not fit.

    That holds even when the ranks are in different methods. Stamps come back at least once each.
    """

    name: str
    rank: int
    order: Sequence[int]
    """All ranks, from 0, with those that are near each other side by side."""
    is_private: bool
    """Whether only this user's processes can write to it."""
    bucket_bytes: int
    """Up to this size, one `reduce` of many tensors beats one for each."""

    def exchange(
        self, stamp: bytes, payload: bytes | memoryview, dst: int | None
    ) -> tuple[list[bytes], list[bytes]]:
        """Return the stamps, and every rank's payload. Payloads may differ in length.

        A rank's own payload comes back empty, as all do on ranks other than `dst`.
        """

    def survey(self, stamp: bytes, payload: bytes, amount: float) -> list[Run]:
        """Return what all ranks sent, in `order`. What comes with another stamp may be left out."""
        own = _AMOUNT.pack(amount) + payload
        stamps, sent = self.exchange(stamp, own, None)
        sent[self.rank] = own
        if sent.count(own) == stamps.count(stamp) == len(sent):
            return [Run(len(sent), stamp, payload, amount * len(sent))]
        return join(
            Run(1, theirs, data[_AMOUNT.size :], _AMOUNT.unpack_from(data)[0])
            if is_alike(theirs, stamp)
            else Run(1, theirs, b"", 0.0)
            for theirs, data in zip(stamps, sent, strict=True)
        )

    def reduce(
        self, stamp: bytes | None, source: Tensor, target: Tensor, op: Op, scale: float
    ) -> list[bytes]:
        """Fill `target` with `op` over every rank's `scale * source`, and return the stamps.

        Both are contiguous, and may be one tensor. Every rank gets the same bits. Without a
        stamp, the ranks have agreed on this call before.
        """

    def start_sum(self, row: Tensor) -> Callable[[], object]:
        """Begin to replace `row` by its sum over ranks, and return the function that ends that.

        All ranks begin and end their sums in one order.
        """
        return partial(self.reduce, None, row, row, "sum", 1.0)

    def combine(
        self, rows: Sequence[Tensor], counts: tuple[int, ...], target: Tensor, function: Combiner
    ) -> None:
        """Fill `target` with `function` of all ranks' rows, in rank order.

        Rank r brings `counts[r]` rows of `target`'s length, and `target` may be one of them. The
        ranks have agreed on this call before.
        """

    def spread(self, stamp: bytes | None, parts: Sequence[Sequence[Tensor]]) -> None:
        """Copy, for each rank r, its tensors `parts[r]` into the same tensors on all the others.

        They are contiguous. Without a stamp, the ranks have agreed on this call before.
        """


def join(runs: Iterable[Run]) -> list[Run]:
    """Make one run of neighbours that sent the same."""
    joined: list[Run] = []
    for run in runs:
        if joined and joined[-1][1:3] == run[1:3]:
            last = joined.pop()
            run = Run(last.length + run.length, run.stamp, run.payload, last.amount + run.amount)
        joined.append(run)
    return joined


def fold(parts: Sequence[Tensor], op: Op, out: Tensor) -> None:
    """Combine two or more tensors from left to right. `out` may be one of the first two."""
    combine = _COMBINE[op]
    combine(parts[0], parts[1], out=out)
    for part in parts[2:]:
        combine(out, part, out=out)


def copy_scaled(source: Tensor, scale: float, out: Tensor) -> None:
    if scale != 1:
        torch.mul(source, _factor(scale, source.dtype), out=out)
    elif out is not source:
        out.copy_(source)


@lru_cache(maxsize=8)
def _factor(scale: float, dtype: torch.dtype) -> Tensor | float:
    """torch makes a tensor of a number at each call, which takes longer than a small product."""
    if dtype not in (torch.float32, torch.float64):  # These multiply in more than their precision.
        return scale
    with torch.inference_mode(False):
        return torch.tensor(scale, dtype=dtype, device="cpu")
