"""The backend for many hosts or many ranks, made of small groups of the other two kinds.

Tensors move inside each host, and between the hosts' first ranks, its *leaders*, so that they
cross a link once for each host. Rounds go up a tree of hosts and come down again. Equal messages
are merged on the way, so what a rank sends for a round does not grow with the size of the job.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.comm import fingerprint
from abreast.comm.backends import (
    DirectBackend,
    HostBackend,
    Message,
    Op,
    Parts,
    copy_scaled,
    merge,
    only,
    stretches,
)
from abreast.order.plan import share

WIDEST = 8
"""The most hosts in one node of the tree."""

_BYTES_A_HOST = 2**20  # A ring cuts a tensor into a part for each host, which must not be tiny.
_MESSAGE = struct.Struct(f"<I{fingerprint.BYTES}sQd")


class _Node(NamedTuple):
    """Ranks that exchange directly. The first speaks for them in the node above."""

    backend: DirectBackend
    is_root: bool


def nodes_of(leaders: Sequence[int]) -> Iterator[list[int]]:
    """Yield the nodes of a tree over `leaders`, the root last. No leader is in more than two.

    >>> list(nodes_of(range(11)))
    [[1, 2], [3, 4], [5, 6], [0, 1, 3, 5, 7, 8, 9, 10]]
    """
    head, rest = leaders[0], leaders[1:]
    shares = (share(len(rest), rank=branch, ranks=WIDEST - 1) for branch in range(WIDEST - 1))
    branches = [rest[own.start : own.stop] for own in shares if own]
    for branch in branches:
        yield from nodes_of(branch)
    if branches:
        yield [head, *(branch[0] for branch in branches)]


class Hierarchy(HostBackend):
    """`hosts` lists the ranks that share memory, and `local` connects this rank's, if it has any.

    `connect` returns a backend among some leaders. Without `has_rounds`, it needs no tree.
    """

    def __init__(
        self,
        rank: int,
        hosts: Sequence[Sequence[int]],
        local: DirectBackend | None,
        connect: Callable[[list[int]], DirectBackend],
        *,
        has_rounds: bool = True,
    ) -> None:
        order = [member for host in hosts for member in host]
        super().__init__(rank, len(order))
        if order != sorted(order):
            self.order = order
        self.name = "shm+torch" if len(hosts) < self.size else "torch"
        self._hosts, self._local = hosts, local
        self._host = next(host for host in hosts if rank in host)
        leaders = [host[0] for host in hosts]
        self._nodes = [_Node(local, False)] if local else []
        tree = list(nodes_of(leaders)) if has_rounds else []
        self._nodes += [_Node(connect(ranks), not ranks[0]) for ranks in tree if rank in ranks]
        self._leaders: DirectBackend | None = None
        if rank in leaders:
            self._leaders = self._nodes[-1].backend if len(tree) == 1 else connect(leaders)

    def agree(self, own: bytes, payload: bytes, amount: float) -> list[Message]:
        messages = [Message(1, own, payload, amount)]
        for backend, is_root in self._nodes:
            parts = _exchange(backend, _pack(messages), None if is_root else 0)
            if is_root or backend.rank == 0:
                messages = merge(message for part in parts for message in _unpack(part))
        for backend, is_root in reversed(self._nodes):
            if not is_root:
                first = _exchange(backend, b"" if backend.rank else _pack(messages), None)[0]
                messages = list(_unpack(first)) if backend.rank else messages
        fingerprint.check((message.fingerprint, message.senders) for message in messages)
        return messages

    def reduce(self, source: Tensor, target: Tensor, op: Op, scale: float) -> None:
        if self._local:
            self._local.reduce(source, target, op, scale)
        else:
            copy_scaled(source, scale, target)
        if self._leaders:
            self._leaders.reduce(target, target, op, 1.0)
        self._hand_down([target])

    def start_sum(self, row: Tensor) -> Callable[[], object]:
        # In stretches, so that the link carries one while the host adds up the next.
        pending = []
        for (stretch,) in stretches([row], _BYTES_A_HOST * len(self._hosts)):
            if self._local:
                self._local.reduce(stretch, stretch, "sum", 1.0)
            pending.append((stretch, self._leaders.start_sum(stretch) if self._leaders else None))

        def end() -> None:
            for stretch, wait in pending:
                if wait:
                    wait()
                self._hand_down([stretch])

        return end

    def all_gather(self, parts: Parts) -> None:
        if self._local:
            self._local.all_gather([parts[rank] for rank in self._host])
        by_host = [[tensor for rank in host for tensor in parts[rank]] for host in self._hosts]
        if self._leaders:
            self._leaders.all_gather(by_host)
        elsewhere = (
            own for own, host in zip(by_host, self._hosts, strict=True) if host is not self._host
        )
        self._hand_down([tensor for theirs in elsewhere for tensor in theirs])

    def all_to_all(self, sends: Parts, receives: Parts) -> None:
        """What leaves a host goes to its leader, on to the other host's, and down from there."""
        local, host = self._local, self._host
        remote = [rank for rank in self.order if rank not in host]
        outgoing, incoming = {self.rank: sends}, {self.rank: receives}
        if local:
            local.all_to_all([sends[r] for r in host], [receives[r] for r in host])
            sizes = [
                [sum(t.nbytes for t in theirs) for theirs in side] for side in (sends, receives)
            ]
            announced = _exchange(local, json.dumps(sizes).encode(), 0)
            for member, theirs in (
                zip(host[1:], announced[1:], strict=True) if self._leaders else ()
            ):
                outgoing[member], incoming[member] = (
                    [[] if rank in host else [_buffer(n)] for rank, n in enumerate(side)]
                    for side in json.loads(theirs)
                )

        def between_leader_and(members: dict[int, Parts]) -> tuple[Parts, Parts]:
            """Return the leader's side of that traffic, and a member's."""
            assert local is not None
            rows = [
                [t for r in remote for t in members[m][r]] if m in members else [] for m in host
            ]
            nothing = only(0, (), local.size)
            return (
                (rows, nothing)
                if self._leaders
                else (nothing, only(0, rows[local.rank], local.size))
            )

        if local:
            local.all_to_all(*reversed(between_leader_and(outgoing)))
        if self._leaders:
            self._leaders.all_to_all(
                [[t for m in host for r in other for t in outgoing[m][r]] for other in self._hosts],
                [[t for r in other for m in host for t in incoming[m][r]] for other in self._hosts],
            )
        if local:
            local.all_to_all(*between_leader_and(incoming))

    def _hand_down(self, tensors: Sequence[Tensor]) -> None:
        if self._local:
            self._local.all_gather(only(0, tensors, self._local.size))


def _buffer(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu")


def _exchange(backend: DirectBackend, payload: bytes, dst: int | None) -> list[bytes]:
    messages = backend.exchange(fingerprint.neutral(backend.size), payload, 0.0, dst)
    return [message.payload for message in messages]


def _pack(messages: list[Message]) -> bytes:
    return b"".join(
        part
        for senders, theirs, payload, amount in messages
        for part in (_MESSAGE.pack(senders, theirs, len(payload), amount), payload)
    )


def _unpack(data: bytes) -> Iterator[Message]:
    end = 0
    while end < len(data):
        senders, theirs, size, amount = _MESSAGE.unpack_from(data, end)
        end += _MESSAGE.size + size
        yield Message(senders, theirs, data[end - size : end], amount)
