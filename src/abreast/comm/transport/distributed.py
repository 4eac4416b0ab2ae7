"""The transport that stands on `torch.distributed`, which reaches across hosts."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from abreast.comm.codec import flat, from_raw, raw
from abreast.comm.fingerprint import STAMP_BYTES, check
from abreast.comm.transport import POLL_SECONDS, Combiner, Op, Transport, copy_scaled, fold
from abreast.torch_private import copy_each

# Every call opens with one frame from each rank. Its size never varies, since gloo aborts or
# returns garbage when ranks gather different sizes. Short payloads travel inside it.
_INLINE_BYTES = 982
_FRAME = struct.Struct(f"<{STAMP_BYTES}sQ{_INLINE_BYTES}s")
_GATHERED_BYTES = 64 * 2**20
_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
# The watchdog decides how long is too long. It knows who is late, and gloo does not.
_FOREVER = timedelta(days=20)
_POLL = timedelta(seconds=POLL_SECONDS)


class LinkBroke(Exception):
    """torch.distributed lost a connection. The watchdog can usually tell why."""


def all_reduce(tensor: Tensor, op: Op, run: Callable[[Tensor, Any], object]) -> None:
    """Reduce in place through `run`, and keep a NaN that a backend's MIN or MAX would lose."""
    if op == "sum" or not tensor.is_floating_point():
        run(tensor, _OPS[op])
        return
    is_nan = tensor.isnan().to(torch.uint8)
    run(tensor, _OPS[op])
    run(is_nan, _OPS["max"])
    tensor.masked_fill_(is_nan.bool(), torch.nan)


def spread_by_gathering(
    parts: Sequence[Sequence[Tensor]], rank: int, run: Callable[[list[Tensor], Tensor], object]
) -> None:
    """Do `Transport.spread` on any device, by all-gathers through `run` of a bounded size."""
    rows = [[flat(t.detach()).view(torch.uint8) for t in tensors] for tensors in parts]
    step = max(_GATHERED_BYTES // len(parts), 4096)
    for portions in zip_longest(*(_portions(theirs, step) for theirs in rows), fillvalue=()):
        lengths = [[len(piece) for piece in pieces] for pieces in portions]
        some = next(piece for pieces in portions for piece in pieces)
        table = list(some.new_empty((len(parts), max(map(sum, lengths)))))
        cut = [row[: sum(own)].split(own) for row, own in zip(table, lengths, strict=True)]
        if portions[rank]:
            copy_each(cut[rank], portions[rank])
        run(table, table[rank].clone())
        for sender, pieces in enumerate(portions):
            if pieces and sender != rank:
                copy_each(pieces, cut[sender])


def _portions(rows: Sequence[Tensor], step: int) -> Iterator[list[Tensor]]:
    """Cut rows into lists of slices, each list of `step` elements in all but the last."""
    portion, room = [], step
    for row in rows:
        while len(row):
            portion.append(row[:room])
            row, room = row[room:], room - len(portion[-1])
            if not room:
                yield portion
                portion, room = [], step
    if portion:
        yield portion


class Gloo(Transport):
    """Uses a group of its own, so that its calls never pair up with another library's."""

    name = "torch"
    is_private = False
    bucket_bytes = 25 * 2**20

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        keep_waiting: Callable[[], None],
    ) -> None:
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.rank, self._size, self._keep_waiting = rank, size, keep_waiting
        self.order = range(size)
        self._unfinished: list[Any] = []
        self._frame, self._frames = bytearray(_FRAME.size), bytearray(size * _FRAME.size)
        self._sent = torch.frombuffer(self._frame, dtype=torch.uint8)
        self._received = list(torch.frombuffer(self._frames, dtype=torch.uint8).chunk(size))

    def exchange(
        self, stamp: bytes, payload: bytes | memoryview, dst: int | None
    ) -> tuple[list[bytes], list[bytes]]:
        stamps, lengths, payloads = self._open(stamp, payload)
        for sender, length in enumerate(lengths):
            if length > _INLINE_BYTES and sender != dst:
                if sender == self.rank:
                    buffer = from_raw(payload, torch.uint8, (length,))
                else:
                    buffer = torch.empty(length, dtype=torch.uint8, device="cpu")
                self._broadcast(buffer, sender)
                if sender != self.rank and dst in (None, self.rank):
                    payloads[sender] = raw(buffer).tobytes()
        payloads[self.rank] = b""
        return stamps, payloads if dst in (None, self.rank) else [b""] * self._size

    def reduce(
        self, stamp: bytes | None, source: Tensor, target: Tensor, op: Op, scale: float
    ) -> list[bytes]:
        stamps: list[bytes] = []
        if stamp is not None and source.nbytes <= _INLINE_BYTES:
            stamps, _, payloads = self._open(stamp, raw(source if scale == 1 else source * scale))
            fold([from_raw(data, source.dtype, source.shape) for data in payloads], op, target)
            return stamps
        if stamp is not None:
            stamps, _, _ = self._open(stamp, b"")
        copy_scaled(source, scale, target)
        all_reduce(target, op, self._all_reduce)
        return stamps

    def start_sum(self, row: Tensor) -> Callable[[], object]:
        return self._start(self._group.allreduce, [row], options=dist.AllreduceOptions())

    def combine(
        self, rows: Sequence[Tensor], counts: tuple[int, ...], target: Tensor, function: Combiner
    ) -> None:
        step = max(self.bucket_bytes // target.itemsize // sum(counts), 1)
        for out, *chunks in zip(*(row.split(step) for row in (target, *rows)), strict=True):
            table = out.new_empty((sum(counts), len(out)))
            for sender, theirs in enumerate(table.split(list(counts))):
                if sender == self.rank and chunks:
                    torch.stack(chunks, out=theirs)
                if theirs.numel():
                    self._broadcast(theirs, sender)
            function(list(table))
            out.copy_(table[0])

    def spread(self, stamp: bytes | None, parts: Sequence[Sequence[Tensor]]) -> None:
        if stamp is not None:
            self._open(stamp, b"")
        spread_by_gathering(parts, self.rank, self._all_gather)

    def close(self) -> None:
        """End gloo's threads: one that frees a tensor as Python shuts down aborts it."""
        if self._unfinished:
            self._abandon()
        del self._group

    def _broadcast(self, tensor: Tensor, sender: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = sender
        self._run(self._group.broadcast, [tensor], options=options)

    def _open(
        self, stamp: bytes, payload: bytes | memoryview
    ) -> tuple[list[bytes], list[int], list[bytes]]:
        _FRAME.pack_into(self._frame, 0, stamp, len(payload), bytes(payload[:_INLINE_BYTES]))
        self._all_gather(self._received, self._sent)
        frames = list(_FRAME.iter_unpack(self._frames))
        stamps = [stamp for stamp, _, _ in frames]
        check((stamp, 1) for stamp in stamps)
        return stamps, [n for _, n, _ in frames], [data[:n] for _, n, data in frames]

    def _all_gather(self, rows: list[Tensor], own: Tensor) -> None:
        options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined,unused-ignore]
        self._run(self._group.allgather, [rows], [own], options=options)

    def _all_reduce(self, tensor: Tensor, op: Any) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = op
        self._run(self._group.allreduce, [tensor], options=options)

    def _run(self, collective: Callable[..., Any], *tensors: Any, options: Any) -> None:
        self._start(collective, *tensors, options=options)()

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
