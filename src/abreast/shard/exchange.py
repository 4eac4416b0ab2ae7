"""Move weights to the ranks that need a block, and gradients to the ranks that own them.

Every transfer takes all ranks, but each goes its own way: it may have fewer pieces, skip a block,
or generate fewer tokens. So in a round each rank says what it wants, or that it only waits. All
make the most urgent transfer, and whoever has not been served asks again. In a steady step the
`Routine` takes the place of those rounds.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from abreast.comm.fingerprint import Call
from abreast.comm.group import Group
from abreast.grad.layout import wide
from abreast.runtime import readback
from abreast.shard.block import Block
from abreast.shard.routine import Routine, Transfer
from abreast.shard.sums import Leaf, Sums

_CALL = Call("a pass through a sharded model")


class Wait(IntEnum):
    """A rank that waits serves the others, until none wants a transfer or waits for less."""

    COLLECTIVE = 1
    PIECE = 2
    END = 3


class _Request(NamedTuple):
    transfer: Transfer | None = None
    urgency: tuple[int, int] = (0, 0)
    """The lowest goes first. That lets a rank that is behind catch up with the others."""
    leaf: Leaf | None = None
    setting: int | None = None
    """Tells which blocks this rank has, if it is in a step that may follow the routine."""
    wait: Wait | None = None
    has_strayed: bool = False
    used: tuple[int, ...] = ()
    """At the end, the parameters for which this rank has had a gradient."""


class Exchange:
    def __init__(self, group: Group, device: torch.device) -> None:
        self._group = group
        self.blocks: WeakValueDictionary[int, Block] = WeakValueDictionary()
        self.sums = Sums()
        self.is_open = False
        """Whether all ranks are in a stretch of the program in which they serve each other."""
        self._held: Mapping[int, Block] = {}
        """The routine may name a block that the user has dropped meanwhile."""
        self._setting: int | None = None
        self._routine, self._disagreements = Routine(), group.heartbeat.disagreements
        self._has_strayed = self._is_in_a_round = False
        self._stream = torch.Stream(device) if readback.runs_ahead(device) else None
        self._in_flight: Tensor | None = None
        group.before_round.append(self._before_round)

    def open(self, *, is_routine: bool) -> None:
        self._stray()
        # By items: a dropped model may be collected between a key and the look-up of its block.
        self.is_open, self._held = True, dict(self.blocks.items())
        self._setting = hash(tuple(self._held)) if is_routine else None

    def close(self) -> None:
        """Talks to no other rank. They may still need this one, until it has waited for `END`."""
        self.is_open, self._setting = False, None

    def gather(self, block: Block, table: Tensor, is_backward: bool) -> None:
        """Fill the other ranks' rows of a table of bytes."""
        urgency = (1, -2 * block.number - 3) if is_backward else (0, block.number)
        self._ask(_Request(Transfer(block.number), urgency, None, self._setting), table)

    def reduce(
        self, block: Block, numbers: tuple[int, ...], table: Tensor, leaf: Leaf | None
    ) -> None:
        """Give each row of a table of gradients to its owner's sums."""
        self.join()
        transfer, urgency = Transfer(block.number, numbers), (1, -2 * block.number)
        self._ask(_Request(transfer, urgency, leaf, self._setting), table)
        self._in_flight = table if self._stream else None

    def wait(self, wait: Wait, used: tuple[int, ...] = ()) -> set[int]:
        """Serve the other ranks. Return the `used` of all."""
        self._stray()
        while True:
            request = _Request(None, (0, 0), None, self._setting, wait, self._has_strayed, used)
            requests = self._round(request)
            if self._serve(requests, None, None) is not None:
                continue
            distinct = set(requests.values())
            self._routine.end_series(not all(request.has_strayed for request in distinct))
            self._has_strayed = False
            least = min(request.wait or Wait.END for request in distinct)
            if least > Wait.COLLECTIVE:
                with self._aside():
                    self.sums.end_pieces()
            if least == wait:
                if wait == Wait.END:
                    self._held = {}
                return {number for request in distinct for number in request.used}

    def join(self) -> None:
        """Let what is queued on the device from now on see the sums. The host does not wait."""
        if self._stream is not None:
            torch.accelerator.current_stream().wait_stream(self._stream)
            self._in_flight = None

    def _ask(self, request: _Request, table: Tensor) -> None:
        ahead = self._routine.ahead
        if ahead and ahead[0] == request.transfer:
            self._follow(table)
            return
        self._stray()
        while self._serve(self._round(request), request.transfer, table) != request.transfer:
            # The routine that this opened is that of another rank.
            self._stray()

    def _follow(self, table: Tensor | None) -> None:
        everyone = dict.fromkeys(range(self._group.size))
        self._make(self._routine.ahead.popleft(), table, everyone)

    def _stray(self) -> None:
        """Make the rest of the routine for the other ranks' sake."""
        while self._routine.ahead:
            self._has_strayed = True
            self._follow(None)

    def _before_round(self) -> None:
        """Another collective is coming, which a rank that still wants a block could not reach."""
        if self._is_in_a_round:
            return
        if self.is_open:
            self.wait(Wait.COLLECTIVE)
        elif self._routine.ahead:  # The step has been aborted.
            self._stray()
            self.sums = Sums()

    def _round(self, request: _Request) -> dict[int, _Request]:
        group = self._group
        if self._disagreements != group.heartbeat.disagreements:
            self._routine, self._disagreements = Routine(), group.heartbeat.disagreements
        self._is_in_a_round = True
        try:
            return group.agree_looking_on(_CALL, request, 0.0).by_rank()
        finally:
            self._is_in_a_round = False

    def _serve(
        self, requests: Mapping[int, _Request], own: Transfer | None, table: Tensor | None
    ) -> Transfer | None:
        """Make the most urgent transfer, if any is wanted, and return it."""
        wanted = {rank: request for rank, request in requests.items() if request.transfer}
        if not wanted:
            return None
        first = min(wanted.values(), key=lambda request: request.urgency)
        transfer = first.transfer
        assert transfer is not None
        senders = {rank: r.leaf for rank, r in wanted.items() if r.transfer == transfer}
        self._make(transfer, table if transfer == own else None, senders)
        settings = {request.setting for request in requests.values()}
        self._routine.record(transfer, first.setting if len(settings) == 1 else None)
        if own is None:
            self._stray()
        return transfer

    def _make(
        self, transfer: Transfer, table: Tensor | None, senders: Mapping[int, Leaf | None]
    ) -> None:
        group, block = self._group, self.blocks[transfer.block]
        if not transfer.numbers and table is not None:  # FSDP has chosen the stream.
            group.all_gather(None, [[row] for row in table])
            return
        with self._aside():
            if transfer.numbers:
                self._sum(block, transfer.numbers, table, senders)
            else:
                group.all_gather(None, [[row] for row in block.weights(group.rank, group.size)])

    def _sum(
        self,
        block: Block,
        numbers: tuple[int, ...],
        table: Tensor | None,
        senders: Mapping[int, Leaf | None],
    ) -> None:
        group, rank, leaves = self._group, self._group.rank, list(senders.values())
        dtype = travel_dtype(block.slots[numbers[0]].dtype, is_ordered=leaves[0] is not None)
        sends: list[list[Tensor]] = [[]] * group.size
        if table is not None:
            sends = [[row] for row in table]
        elif rank in senders:
            sends = [[block.empty_row(numbers, dtype).zero_()]] * group.size
        rows = {sender: block.empty_row(numbers, dtype) for sender in senders if sender != rank}
        if rank in senders:
            # A row that is kept would keep its whole table alive.
            is_kept = leaves[0] is not None or not rows or (min(senders) == rank and len(rows) > 1)
            rows[rank] = sends[rank][0].clone() if is_kept and group.size > 1 else sends[rank][0]
            sends[rank] = [rows[rank]]
        group.all_to_all(None, sends, [[rows[r]] if r in rows else [] for r in range(group.size)])
        # All ranks add up a scalar's gradient, so for the same bits, more than two go in order.
        order = sorted(rows) if len(rows) > 2 else list(rows)
        self.sums.add(block, numbers, [rows[r] for r in order], [senders[r] for r in order])

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """On a device, work on a stream of our own, while the backward pass goes on."""
        with torch.inference_mode(False), torch.no_grad():
            if self._stream is None:
                yield
                return
            self._stream.wait_stream(torch.accelerator.current_stream())
            with self._stream:
                yield


def travel_dtype(dtype: torch.dtype, *, is_ordered: bool) -> torch.dtype:
    """Return the dtype in which a parameter's gradients are summed. Counts overflow float16."""
    return wide(dtype) if is_ordered or dtype == torch.float16 else dtype
