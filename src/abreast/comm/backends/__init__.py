"""The few things that a backend does. `Group` builds every collective on them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from abreast.comm import codec, fingerprint
from abreast.order.plan import share

Op = Literal["sum", "min", "max"]
Parts = Sequence[Sequence[Tensor]]
"""For each rank, some contiguous tensors. The ranks agree on their sizes in bytes."""

POLL_SECONDS = 0.05
"""A backend that has to wait calls its `keep_waiting` this often, which raises to end the wait."""

_COMBINE: dict[Op, Callable[..., Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Order(NamedTuple):
    """A fixed order of additions, for a sum to which a rank may bring several terms or none."""

    counts: tuple[int, ...]
    """How many terms each rank brings."""
    combine: Callable[[list[Tensor]], object]
    """Takes the same slice of all terms in rank order, and leaves their sum in the first."""


class Message(NamedTuple):
    """What some ranks sent in a round: one rank, or neighbours in `order` that sent the same."""

    senders: int
    fingerprint: bytes
    payload: bytes
    amount: float
    """The sum of theirs."""


class Backend(ABC):
    """Calls with a fingerprint raise `Disagreement` on all ranks if the fingerprints do not fit,
    even if the ranks are in different methods. The ranks must have agreed on any other call."""

    name: str
    is_private = False
    """Whether only this user's processes can write to it."""
    bucket_bytes = 25 * 2**20
    """Up to this size, one `all_reduce` of many tensors beats one for each."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.order: Sequence[int] = range(size)
        """All ranks, with those that are near each other side by side."""

    @abstractmethod
    def reduce(self, source: Tensor, target: Tensor, op: Op, scale: float) -> None:
        """Fill `target` with `op` over every rank's `scale * source`, with the same bits on all.

        Both are contiguous, and may be one tensor.
        """

    @abstractmethod
    def all_gather(self, parts: Parts) -> None:
        """Copy, for each rank r, its tensors `parts[r]` into the same tensors on all the others."""

    @abstractmethod
    def all_to_all(self, sends: Parts, receives: Parts) -> None:
        """Fill `receives[r]` with what rank r has in `sends` for this rank, for all other ranks."""

    def start_sum(self, row: Tensor) -> Callable[[], object]:
        """Begin to replace `row` by its sum over ranks, and return the function that ends that."""
        return partial(self.reduce, row, row, "sum", 1.0)

    def reduce_scatter(self, terms: Sequence[Tensor], target: Tensor, order: Order) -> list[Tensor]:
        """Cut `target` into a slice for each rank, and fill this rank's with the sum of all terms.

        Return the slices. They are rows of the terms' length, and `target` may be the first term.
        """
        lengths = [len(share(len(target), rank=r, ranks=self.size)) for r in range(self.size)]
        slices, cut = list(target.split(lengths)), [term.split(lengths) for term in terms]
        sends = [[theirs[rank] for theirs in cut] for rank in range(self.size)]
        receives = [
            sends[rank] if rank == self.rank else list(target.new_empty(n, lengths[self.rank]))
            for rank, n in enumerate(order.counts)
        ]
        self.all_to_all(sends, receives)
        order.combine(rows := list(chain(*receives)))
        slices[self.rank].copy_(rows[0])
        return slices

    def reduce_in_order(self, terms: Sequence[Tensor], target: Tensor, order: Order) -> None:
        """Fill all of `target`, on every rank, as `reduce_scatter` fills a slice."""
        for stretch, *own in stretches([target, *terms], self.bucket_bytes // max(order.counts)):
            self.all_gather([[part] for part in self.reduce_scatter(own, stretch, order)])


class HostBackend(Backend):
    """One for CPU memory. These carry the rounds, in which ranks compare fingerprints."""

    @abstractmethod
    def agree(self, own: bytes, payload: bytes, amount: float) -> list[Message]:
        """Send a fingerprint, some bytes and a number. Return what all ranks sent, in `order`."""

    def all_reduce(self, own: bytes, source: Tensor, target: Tensor, op: Op, scale: float) -> bool:
        """Do `agree` and `reduce`. Return whether any fingerprint has its flag set."""
        is_flagged = any_flag(self.agree(own, b"", 0.0))
        self.reduce(source, target, op, scale)
        return is_flagged


class DirectBackend(HostBackend):
    """One in which every rank reaches every other."""

    inline_bytes: int
    """A payload of up to this size travels beside its fingerprint."""

    @abstractmethod
    def exchange_headers(
        self, own: bytes, payload: bytes, amount: float
    ) -> tuple[list[Message], list[int]]:
        """Return each rank's message, without its payload if that is not inline, and its length."""

    def exchange(self, own: bytes, payload: bytes, amount: float, dst: int | None) -> list[Message]:
        """Return each rank's message. With `dst`, long payloads go to that rank alone."""
        return self.complete(*self.exchange_headers(own, payload, amount), payload, dst)

    def complete(
        self, messages: list[Message], lengths: list[int], payload: bytes, dst: int | None
    ) -> list[Message]:
        """Check the fingerprints, and fetch the payloads that were not inline."""
        fingerprint.check((message.fingerprint, 1) for message in messages)
        if max(lengths) <= self.inline_bytes:
            return messages
        parts: list[list[Tensor]] = [[] for _ in lengths]
        for rank, length in enumerate(lengths):
            if length > self.inline_bytes and rank == self.rank:
                parts[rank] = [codec.from_raw(payload, torch.uint8, (length,))]
            elif length > self.inline_bytes and dst in (None, self.rank):
                parts[rank] = [torch.empty(length, dtype=torch.uint8, device="cpu")]
        if dst is None:
            self.all_gather(parts)
        else:
            self.all_to_all(only(dst, parts[self.rank], self.size), parts)
        return [
            message._replace(payload=codec.raw(theirs[0]).tobytes()) if theirs else message
            for message, theirs in zip(messages, parts, strict=True)
        ]

    def agree(self, own: bytes, payload: bytes, amount: float) -> list[Message]:
        return merge(self.exchange(own, payload, amount, None))


def only(rank: int, tensors: Sequence[Tensor], size: int) -> Parts:
    """Return the parts in which `rank` has `tensors`, and the other ranks nothing."""
    return [tensors if other == rank else () for other in range(size)]


def merge(messages: Iterable[Message]) -> list[Message]:
    """Make one message of neighbours that sent the same."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1][1:3] == message[1:3]:
            last = merged.pop()
            senders, amount = last.senders + message.senders, last.amount + message.amount
            message = Message(senders, message.fingerprint, message.payload, amount)
        merged.append(message)
    return merged


def any_flag(messages: Iterable[Message]) -> bool:
    return any(fingerprint.flag(message.fingerprint) for message in messages)


def stretches(rows: Sequence[Tensor], most_bytes: int) -> Iterable[Sequence[Tensor]]:
    """Cut rows of one length at the same places, and yield each stretch of them all."""
    step = max(most_bytes // rows[0].itemsize, 1)
    if rows[0].numel() <= step:
        return [rows]
    return zip(*(row.view(-1).split(step) for row in rows), strict=True)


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
