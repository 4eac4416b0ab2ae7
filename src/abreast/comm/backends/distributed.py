"""The backends that stand on `torch.distributed`: gloo on hosts, NCCL and its like on devices."""

from __future__ import annotations

import ctypes
import struct
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from abreast.comm import fingerprint
from abreast.comm.backends import (
    POLL_SECONDS,
    Backend,
    DirectBackend,
    Message,
    Op,
    Parts,
    any_flag,
    copy_scaled,
    fold,
)
from abreast.comm.backends.stream import Stream
from abreast.comm.codec import as_bytes, from_raw, raw
from abreast.comm.watchdog.heartbeat import Heartbeat
from abreast.runtime.readback import progress_of
from abreast.runtime.torch_private import copy_each

# Every round opens with one frame from each rank. Its size never varies, since gloo aborts or
# returns garbage when ranks gather different sizes.
_INLINE_BYTES = 970
_FRAME = struct.Struct(f"<{fingerprint.BYTES}sQd{_INLINE_BYTES}s")
_GATHERED_BYTES = 64 * 2**20
_MOST_PADDING = 1 / 16
_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
# The watchdog decides how long is too long. It knows who is late, and gloo does not.
_FOREVER = timedelta(days=20)
_POLL = timedelta(seconds=POLL_SECONDS)


class LinkBroke(Exception):
    """torch.distributed lost a connection. The watchdog can usually tell why."""


class Distributed(Backend):
    """Fits lists of tensors of any sizes to four of torch's collectives."""

    device: torch.device
    alignment = 1
    """It is quickest on rows of a multiple of this many bytes."""

    @abstractmethod
    def _all_reduce(self, tensor: Tensor, op: Any) -> None: ...

    @abstractmethod
    def _broadcast(self, tensor: Tensor, src: int) -> None: ...

    @abstractmethod
    def _all_gather(self, table: Tensor, own: Tensor) -> None: ...

    @abstractmethod
    def _all_to_all(self, received: Tensor, sent: Tensor, *lengths: list[int]) -> None: ...

    def reduce(self, source: Tensor, target: Tensor, op: Op, scale: float) -> None:
        copy_scaled(source, scale, target)
        # A backend's MIN or MAX would lose a NaN.
        is_nan = target.isnan() if op != "sum" and target.is_floating_point() else None
        self._all_reduce(target, _OPS[op])
        if is_nan is not None:
            self._all_reduce(is_nan.view(torch.uint8), _OPS["max"])
            target.masked_fill_(is_nan, torch.nan)

    def all_gather(self, parts: Parts) -> None:
        most = max(_GATHERED_BYTES // sum(map(bool, parts)), 4096)
        # In equal portions: a short last one would be uneven, and take a broadcast from each rank.
        longest = max(sum(tensor.nbytes for tensor in theirs) for theirs in parts)
        step = _round_up(longest // (longest // most + 1) + 1, 4096)
        for portions in zip_longest(*(_portions(theirs, step) for theirs in parts), fillvalue=()):
            lengths = [sum(map(len, pieces)) for pieces in portions]
            if max(lengths) * self.size <= sum(lengths) * (1 + _MOST_PADDING):
                width = _round_up(max(lengths), self.alignment)
                table = self._empty(self.size * width).view(self.size, -1)
                own = self._join(portions[self.rank], width)
                self._all_gather(table, own)
                self._split(list(table), portions)
                continue
            rows = [
                self._join(pieces, n, copy=r == self.rank)
                for r, (pieces, n) in enumerate(zip(portions, lengths, strict=True))
            ]
            for src, row in enumerate(rows):
                if len(row):
                    self._broadcast(row, src)
            self._split(rows, portions)

    def all_to_all(self, sends: Parts, receives: Parts) -> None:
        outgoing, incoming = (
            [[] if r == self.rank else list(map(as_bytes, theirs)) for r, theirs in enumerate(side)]
            for side in (sends, receives)
        )
        sent, expected = ([sum(map(len, row)) for row in side] for side in (outgoing, incoming))
        received = self._empty(sum(expected))
        self._all_to_all(received, self._join(list(chain(*outgoing)), sum(sent)), expected, sent)
        self._split(received.split(expected), incoming)

    def _empty(self, length: int) -> Tensor:
        return torch.empty(length, dtype=torch.uint8, device=self.device)

    def _join(self, pieces: Sequence[Tensor], length: int, *, copy: bool = True) -> Tensor:
        """Return one row of `length` bytes for the pieces, and with `copy`, put them in it."""
        if len(pieces) == 1 and len(pieces[0]) == length:
            return pieces[0]
        row = self._empty(length)
        if copy and pieces:
            torch.cat(list(pieces), out=row[: sum(map(len, pieces))])
        return row

    def _split(self, rows: Sequence[Tensor], portions: Parts) -> None:
        """Copy the other ranks' rows into their pieces."""
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for rank, (row, pieces) in enumerate(zip(rows, portions, strict=True)):
            if rank != self.rank and pieces and row is not pieces[0]:
                lengths = list(map(len, pieces))
                targets += pieces
                sources += row[: sum(lengths)].split(lengths)
        if targets:
            copy_each(targets, sources)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _portions(tensors: Sequence[Tensor], step: int) -> Iterator[list[Tensor]]:
    """Cut tensors into lists of rows of bytes, each list but the last of `step` bytes in all."""
    portion, room = [], step
    for row in map(as_bytes, tensors):
        while len(row):
            portion.append(row[:room])
            row, room = row[room:], room - len(portion[-1])
            if not room:
                yield portion
                portion, room = [], step
    if portion:
        yield portion


class Accelerator(Distributed, Stream):
    """Collectives that stay on the device, through torch's default group.

    None of them makes the host wait. They are queued on the backend's stream, and the current
    stream waits for that one.
    """

    name = "torch"
    alignment = 16

    def __init__(self, device: torch.device, heartbeat: Heartbeat) -> None:
        Distributed.__init__(self, dist.get_rank(), dist.get_world_size())
        Stream.__init__(self)
        self.device, self._heartbeat = device, heartbeat
        self._pending: list[Any] = []

    def carries(self, device: torch.device) -> bool:
        return device == self.device

    def start(self, row: Tensor) -> None:
        self._heartbeat.queue(_never)
        self._pending.append(work := dist.all_reduce(row, async_op=True))
        self._heartbeat.queue(work.is_completed)

    def wait(self) -> None:
        pending, self._pending = self._pending, []
        self._queue(lambda: [work.wait() for work in pending])

    def table_of(self, row: Tensor) -> Tensor:
        """Return every rank's row, one under the other."""
        table = row.new_empty(self.size, len(row))
        self._all_gather(table, row)
        return table

    def _all_reduce(self, tensor: Tensor, op: Any) -> None:
        self._queue(dist.all_reduce, tensor, op)

    def _broadcast(self, tensor: Tensor, src: int) -> None:
        self._queue(dist.broadcast, tensor, src)

    def _all_gather(self, table: Tensor, own: Tensor) -> None:
        self._queue(all_gather_into_one, table.view(-1), own)

    def _all_to_all(self, received: Tensor, sent: Tensor, *lengths: list[int]) -> None:
        self._queue(dist.all_to_all_single, received, sent, *lengths)

    def _queue(self, collective: Callable[..., object], *arguments: Any) -> None:
        self._heartbeat.queue(_never)  # The call itself blocks when the device's queue is full.
        collective(*arguments)
        self._heartbeat.queue(progress_of(self.device))


def _never() -> bool:
    return False


# Later releases of torch renamed it.
all_gather_into_one = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Gloo(Distributed, DirectBackend):
    """Uses a group of its own, so that its calls never pair up with another library's."""

    name = "torch"
    device = torch.device("cpu")
    inline_bytes = _INLINE_BYTES

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        keep_waiting: Callable[[], None],
    ) -> None:
        super().__init__(rank, size)
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._keep_waiting = keep_waiting
        self._unfinished: list[Any] = []
        self._frame, self._frames = bytearray(_FRAME.size), bytearray(size * _FRAME.size)
        self._sent = torch.frombuffer(self._frame, dtype=torch.uint8)
        self._received = torch.frombuffer(self._frames, dtype=torch.uint8).view(size, -1)

    def exchange_headers(
        self, own: bytes, payload: bytes, amount: float
    ) -> tuple[list[Message], list[int]]:
        _FRAME.pack_into(self._frame, 0, own, len(payload), amount, payload[:_INLINE_BYTES])
        self._all_gather(self._received, self._sent)
        frames = list(_FRAME.iter_unpack(self._frames))
        messages = [Message(1, theirs, data[:n], amount) for theirs, n, amount, data in frames]
        return messages, [length for _, length, _, _ in frames]

    def all_reduce(self, own: bytes, source: Tensor, target: Tensor, op: Op, scale: float) -> bool:
        if source.nbytes > _INLINE_BYTES:
            return super().all_reduce(own, source, target, op, scale)
        payload = raw(source if scale == 1 else source * scale).tobytes()
        messages = self.exchange(own, payload, 0.0, None)
        fold([from_raw(m.payload, source.dtype, source.shape) for m in messages], op, target)
        return any_flag(messages)

    def start_sum(self, row: Tensor) -> Callable[[], object]:
        return self._start(self._group.allreduce, [row], options=dist.AllreduceOptions())

    def close(self) -> None:
        """End gloo's threads: one that frees a tensor as Python shuts down aborts it."""
        if self._unfinished:
            self._abandon()
        del self._group

    def _all_reduce(self, tensor: Tensor, op: Any) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = op
        self._start(self._group.allreduce, [tensor], options=options)()

    def _broadcast(self, tensor: Tensor, src: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = src
        self._start(self._group.broadcast, [tensor], options=options)()

    def _all_gather(self, table: Tensor, own: Tensor) -> None:
        options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined,unused-ignore]
        self._start(self._group.allgather, [list(table)], [own], options=options)()

    def _all_to_all(self, received: Tensor, sent: Tensor, *lengths: list[int]) -> None:
        options = dist.AllToAllOptions()  # type: ignore[attr-defined,unused-ignore]
        self._start(self._group.alltoall_base, received, sent, *lengths, options=options)()

    def _start(
        self, collective: Callable[..., Any], *tensors: Any, options: Any
    ) -> Callable[[], None]:
        options.timeout = _FOREVER
        self._unfinished.append(work := collective(*tensors, options))
        return partial(self._finish, work)

    def _finish(self, work: Any) -> None:
        try:
            while not _has_ended(work):
                self._keep_waiting()
        except BaseException:
            self._abandon()
            raise
        self._unfinished.remove(work)

    def _abandon(self) -> None:
        # The group's destructor waits for its work, and this may never end. Keep it from
        # running, or the process could not exit.
        for abandoned in (self._group, *self._unfinished):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(abandoned))


def _has_ended(work: Any) -> bool:
    try:
        return bool(work.wait(_POLL))
    except RuntimeError:
        # A poll that timed out and a failure look alike. Only one is still there afterwards.
        if not work.is_completed():
            return False
    try:
        return bool(work.wait())
    except RuntimeError as error:
        raise LinkBroke(str(error).splitlines()[0]) from error
