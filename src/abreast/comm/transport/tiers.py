"""The transport for many hosts or many ranks, made of small circles of the other two kinds.

Tensors are reduced inside each host, and then between the hosts' leaders, so that they cross a
link once for each host. Stamps and notes go up a tree of hosts and come down again, and equal ones
are joined on the way, so what a rank sends for them does not grow with the size of the job.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from abreast.comm.codec import from_raw, raw
from abreast.comm.fingerprint import STAMP_BYTES, check, neutral
from abreast.comm.transport import Combiner, Op, Run, Transport, copy_scaled, join
from abreast.comm.transport.distributed import spread_by_gathering
from abreast.order.plan import share

WIDEST = 8
"""The most hosts in one circle."""

_BYTES_A_HOST = 2**20  # A ring cuts a tensor into a part for each host, which must not be tiny.
_RUN = struct.Struct(f"<I{STAMP_BYTES}sQd")


class Circle(NamedTuple):
    """Ranks that exchange directly. The first speaks for them in the next circle up."""

    transport: Transport
    is_top: bool


def circles_of(leaders: Sequence[int]) -> Iterator[list[int]]:
    """Yield the circles of a tree over `leaders`, the top one last. None is in more than two.

    >>> list(circles_of(range(11)))
    [[1, 2], [3, 4], [5, 6], [0, 1, 3, 5, 7, 8, 9, 10]]
    """
    head, rest = leaders[0], leaders[1:]
    shares = (share(len(rest), rank=branch, ranks=WIDEST - 1) for branch in range(WIDEST - 1))
    branches = [rest[own.start : own.stop] for own in shares if own]
    for branch in branches:
        yield from circles_of(branch)
    if branches:
        yield [head, *(branch[0] for branch in branches)]


class Tiers(Transport):
    """`hosts` lists the ranks that share memory, and `local` connects this rank's, if it has any.

    `connect` returns a transport among some hosts' first ranks. Without `surveys`, this one
    takes no stamps, and needs no tree.
    """

    is_private = False
    bucket_bytes = 25 * 2**20

    def __init__(
        self,
        rank: int,
        hosts: Sequence[Sequence[int]],
        local: Transport | None,
        connect: Callable[[list[int]], Transport],
        *,
        surveys: bool = True,
    ) -> None:
        self.rank, self._local = rank, local
        order = [member for host in hosts for member in host]
        self.order = range(len(order)) if order == sorted(order) else order
        self.name = "shm+torch" if len(hosts) < len(order) else "torch"
        leaders = [host[0] for host in hosts]
        self._stretch_bytes = _BYTES_A_HOST * len(hosts)
        self._circles = [Circle(local, False)] if local else []
        tree = list(circles_of(leaders)) if surveys else []
        self._circles += [Circle(connect(ranks), not ranks[0]) for ranks in tree if rank in ranks]
        self._leaders: Transport | None = None
        if rank in leaders:
            self._leaders = self._circles[-1].transport if len(tree) == 1 else connect(leaders)

    def survey(self, stamp: bytes, payload: bytes, amount: float) -> list[Run]:
        runs = [Run(1, stamp, payload, amount)]
        for transport, is_top in self._circles:
            own = _pack(runs)
            parts = _exchange(transport, own, None if is_top else 0)
            parts[transport.rank] = own
            runs = join(run for part in parts for run in _unpack(part))
        for transport, is_top in reversed(self._circles):
            if not is_top:
                leaders = _exchange(transport, b"" if transport.rank else _pack(runs), None)[0]
                runs = list(_unpack(leaders)) if transport.rank else runs
        check((run.stamp, run.length) for run in runs)
        return runs

    def exchange(
        self, stamp: bytes, payload: bytes | memoryview, dst: int | None
    ) -> tuple[list[bytes], list[bytes]]:
        runs = self.survey(stamp, bytes(payload), 0.0)
        payloads = [b""] * len(self.order)
        if dst in (None, self.rank):
            everyones = (run.payload for run in runs for _ in range(run.length))
            for rank, theirs in zip(self.order, everyones, strict=True):
                payloads[rank] = b"" if rank == self.rank else theirs
        return [run.stamp for run in runs], payloads

    def reduce(
        self, stamp: bytes | None, source: Tensor, target: Tensor, op: Op, scale: float
    ) -> list[bytes]:
        stamps = [] if stamp is None else [run.stamp for run in self.survey(stamp, b"", 0.0)]
        if self._local:
            self._local.reduce(None, source, target, op, scale)
        else:
            copy_scaled(source, scale, target)
        if self._leaders:
            self._leaders.reduce(None, target, target, op, 1.0)
        self._hand_down(target)
        return stamps

    def start_sum(self, row: Tensor) -> Callable[[], object]:
        # In stretches, so that the link carries one while the host adds up the next.
        stretches, crossings = row.view(-1).split(self._stretch_bytes // row.itemsize), []
        for stretch in stretches:
            if self._local:
                self._local.reduce(None, stretch, stretch, "sum", 1.0)
            crossings.append(self._leaders.start_sum(stretch) if self._leaders else None)

        def end() -> None:
            for stretch, cross in zip(stretches, crossings, strict=True):
                if cross:
                    cross()
                self._hand_down(stretch)

        return end

    def combine(
        self, rows: Sequence[Tensor], counts: tuple[int, ...], target: Tensor, function: Combiner
    ) -> None:
        step = max(self.bucket_bytes // target.itemsize // sum(counts), 1)
        for out, *chunks in zip(*(row.split(step) for row in (target, *rows)), strict=True):
            own = b"".join(map(raw, chunks))
            parts = _exchange(self, own, None)
            parts[self.rank] = own
            table = from_raw(b"".join(parts), target.dtype, (sum(counts), len(out)))
            function(list(table))
            out.copy_(table[0])

    def spread(self, stamp: bytes | None, parts: Sequence[Sequence[Tensor]]) -> None:
        if stamp is not None:
            self.survey(stamp, b"", 0.0)
        spread_by_gathering(parts, self.rank, self._all_gather)

    def _hand_down(self, tensor: Tensor) -> None:
        if self._local:
            self._local.spread(None, [[] if place else [tensor] for place in self._local.order])

    def _all_gather(self, rows: list[Tensor], own: Tensor) -> None:
        table = own.new_zeros((len(rows), len(own)))
        table[self.rank] = own
        self.reduce(None, table, table, "sum", 1.0)
        for row, theirs in zip(rows, table, strict=True):
            row.copy_(theirs)


def _exchange(transport: Transport, payload: bytes, dst: int | None) -> list[bytes]:
    return transport.exchange(neutral(len(transport.order)), payload, dst)[1]


def _pack(runs: list[Run]) -> bytes:
    return b"".join(
        part
        for length, stamp, payload, amount in runs
        for part in (_RUN.pack(length, stamp, len(payload), amount), payload)
    )


def _unpack(data: bytes) -> Iterator[Run]:
    end = 0
    while end < len(data):
        length, stamp, size, amount = _RUN.unpack_from(data, end)
        end += _RUN.size + size
        yield Run(length, stamp, data[end - size : end], amount)
