"""The transport for ranks on one host: a small arena that all of them map.

Data moves in rounds. Each rank writes its slot, all meet at a barrier, and each reads the slots.
Rounds use the arena's two sides in turn, so one barrier a round is enough: by the time that a
side is written again, every rank has passed the barrier that follows its reading.

Two ranks also trade slots each time, so that each writes where it has last read. That memory is
in its own cache by then, which halves the traffic between cores that share none.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from abreast.comm.fingerprint import STAMP_BYTES, check
from abreast.comm.transport import Combiner, Op, Transport, copy_scaled, fold
from abreast.comm.transport.barrier import BYTES_PER_RANK, Barrier
from abreast.order.plan import share

_HEADER = struct.Struct(f"<{STAMP_BYTES}sQ")
_ARENA_BYTES = 16 * 2**20
_LARGEST_SLOT = 2**20  # What is written and read in one round stays in the cache.
_LARGEST_BUCKET = 512 * 2**10
_SLICED_FROM = 64 * 2**10


class Layout:
    """Where things are in the arena: semaphores, then each side's headers, then its slots.

    `headers` and `slots` have an entry for each turn. Rounds go through the turns in a circle.
    """

    def __init__(self, ranks: int) -> None:
        self.slot_bytes = max(1, min(_LARGEST_SLOT, _ARENA_BYTES // (2 * ranks)) // 4096) * 4096
        start = ranks * BYTES_PER_RANK
        self.headers = [start, start + ranks * _HEADER.size]
        start = -(-(start + 2 * ranks * _HEADER.size) // 4096) * 4096
        self.slots = [
            [start + (side * ranks + rank) * self.slot_bytes for rank in range(ranks)]
            for side in range(2)
        ]
        if ranks == 2:
            self.headers *= 2
            self.slots += [side[::-1] for side in self.slots]
        self.size = start + 2 * ranks * self.slot_bytes


class SharedMemory(Transport):
    name = "shm"
    is_private = True

    def __init__(
        self, memory: mmap.mmap, rank: int, size: int, spin: bool, keep_waiting: Callable[[], None]
    ) -> None:
        self._memory, self.rank, self._size = memory, rank, size
        self.order, self._layout = range(size), Layout(size)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.bucket_bytes = min(self._layout.slot_bytes, _LARGEST_BUCKET)
        self._meet = Barrier(memory, rank, size, spin, keep_waiting).wait
        self._turn = 0
        self._slots = lru_cache(maxsize=512)(self._make_slots)
        self._slices = lru_cache(maxsize=32)(self._make_slices)
        self._rows = lru_cache(maxsize=64)(self._make_rows)

    def exchange(
        self, stamp: bytes, payload: bytes | memoryview, dst: int | None
    ) -> tuple[list[bytes], list[bytes]]:
        memory, step = self._memory, self._layout.slot_bytes
        data = memoryview(payload)
        self._put(data[:step])
        stamps, lengths = self._first_round(stamp, len(data))
        longest = max(lengths)
        if longest <= step and dst is None:  # The same as below, for what every step sends.
            lengths[self.rank], starts = 0, self._layout.slots[self._turn]
            return stamps, [memory[s : s + n] for s, n in zip(starts, lengths, strict=True)]
        lengths[self.rank] = 0
        if dst is not None and dst != self.rank:
            lengths = [0] * self._size
        parts = [
            [memory[start : start + min(length, step)]]
            for start, length in zip(self._layout.slots[self._turn], lengths, strict=True)
        ]
        for done in range(step, longest, step):
            self._put(data[done : done + step])
            self._meet()
            for rank, start in enumerate(self._layout.slots[self._turn]):
                if lengths[rank] > done:
                    parts[rank].append(memory[start : start + min(lengths[rank] - done, step)])
        return stamps, [b"".join(pieces) for pieces in parts]

    def reduce(
        self, stamp: bytes | None, source: Tensor, target: Tensor, op: Op, scale: float
    ) -> list[bytes]:
        step = self._layout.slot_bytes // source.itemsize
        if source.numel() <= step:
            return self._reduce_round(stamp, source, target, op, scale)
        sources = source.view(-1).split(step)
        targets = sources if target is source else target.view(-1).split(step)
        stamps = self._reduce_round(stamp, sources[0], targets[0], op, scale)
        for chunk, out in zip(sources[1:], targets[1:], strict=True):
            self._reduce_round(None, chunk, out, op, scale)
        return stamps

    def combine(
        self, rows: Sequence[Tensor], counts: tuple[int, ...], target: Tensor, function: Combiner
    ) -> None:
        step = self._layout.slot_bytes // target.itemsize // max(counts)
        for out, *chunks in zip(*(_split(row, step) for row in (target, *rows)), strict=True):
            turn = self._next_turn()
            own, slices, result = self._rows(turn, target.dtype, len(out), counts)
            for slot, chunk in zip(own, chunks, strict=True):
                slot.copy_(chunk)
            self._meet()
            function(slices)
            self._meet()
            out.copy_(result)

    def spread(self, stamp: bytes | None, parts: Sequence[Sequence[Tensor]]) -> None:
        sizes = tuple([tuple([tensor.nbytes for tensor in tensors]) for tensors in parts])
        for moves in _plan_spread(sizes, self._layout.slot_bytes):
            self._next_turn()
            slots = self._layout.slots[self._turn]
            for number, start, offset, length in moves[self.rank]:
                own = parts[self.rank][number].data_ptr() + start
                ctypes.memmove(self._base + slots[self.rank] + offset, own, length)
            if stamp is None:
                self._meet()
            else:
                self._first_round(stamp, 0)
                stamp = None
            for sender, theirs in enumerate(moves):
                for number, start, offset, length in theirs if sender != self.rank else ():
                    own = parts[sender][number].data_ptr() + start
                    ctypes.memmove(own, self._base + slots[sender] + offset, length)

    def _reduce_round(
        self, stamp: bytes | None, source: Tensor, target: Tensor, op: Op, scale: float
    ) -> list[bytes]:
        turn = self._next_turn()
        slots, size = self._slots(turn, source.dtype, source.shape), source.nbytes
        copy_scaled(source, scale, slots[self.rank])
        if self._size == 2 and size >= _SLICED_FROM:
            # Reading back a slot that the other core is reading too is slow, so keep a copy.
            copy_scaled(source, scale, target)
            slots = [slots[0], target] if self.rank else [target, slots[1]]
        if stamp is None:
            stamps: list[bytes] = []
            self._meet()
        else:
            stamps, _ = self._first_round(stamp, 0)

        if self._size == 2 or size < _SLICED_FROM:
            fold(slots, op, target)
        else:
            # Each rank reduces one slice into rank 0's slot, so the work does not grow with N.
            slices = self._slices(turn, source.dtype, source.shape)
            fold(slices, op, slices[0])
            self._meet()
            target.copy_(slots[0])
        return stamps

    def _next_turn(self) -> int:
        self._turn = (self._turn + 1) % len(self._layout.slots)
        return self._turn

    def _put(self, data: memoryview) -> None:
        self._next_turn()
        start = self._layout.slots[self._turn][self.rank]
        self._memory[start : start + len(data)] = data

    def _first_round(self, stamp: bytes, length: int) -> tuple[list[bytes], list[int]]:
        start = self._layout.headers[self._turn]
        own = start + self.rank * _HEADER.size
        self._memory[own : own + _HEADER.size] = header = _HEADER.pack(stamp, length)
        self._meet()
        headers = self._memory[start : start + self._size * _HEADER.size]
        if headers == header * self._size:
            return [stamp] * self._size, [length] * self._size
        stamps, lengths = map(list, zip(*_HEADER.iter_unpack(headers), strict=True))
        check((stamp, 1) for stamp in stamps)
        return stamps, lengths

    def _make_slots(self, turn: int, dtype: torch.dtype, shape: torch.Size) -> list[Tensor]:
        # Made under inference mode, they could never be written outside it.
        with torch.inference_mode(False):
            count = self._layout.slot_bytes // dtype.itemsize
            slots = (
                torch.frombuffer(self._memory, dtype=dtype, count=count, offset=start)
                for start in self._layout.slots[turn]
            )
            return [slot[: shape.numel()].view(shape) for slot in slots]

    def _make_slices(self, turn: int, dtype: torch.dtype, shape: torch.Size) -> list[Tensor]:
        own = share(shape.numel(), rank=self.rank, ranks=self._size)
        with torch.inference_mode(False):
            return [slot.view(-1)[own.start : own.stop] for slot in self._slots(turn, dtype, shape)]

    def _make_rows(
        self, turn: int, dtype: torch.dtype, length: int, counts: tuple[int, ...]
    ) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Return this rank's rows, its slice of all ranks' rows, and the first row of all."""
        own = share(length, rank=self.rank, ranks=self._size)
        with torch.inference_mode(False):
            slots = self._slots(turn, dtype, torch.Size([max(counts), length]))
            rows = [list(slot[:count]) for slot, count in zip(slots, counts, strict=True)]
            everyones = [row for theirs in rows for row in theirs]
            return rows[self.rank], [row[own.start : own.stop] for row in everyones], everyones[0]


def _split(row: Tensor, step: int) -> Sequence[Tensor]:
    return row.split(step) if len(row) > step else (row,)


_Move = tuple[int, int, int, int]
"""Which of a rank's tensors, from which byte of it, to which byte of the slot, and how many."""


@lru_cache(maxsize=16)
def _plan_spread(sizes: tuple[tuple[int, ...], ...], slot_bytes: int) -> list[list[list[_Move]]]:
    """Return, for each round and each rank, the moves that fill its slot."""
    rounds = -(-max(map(sum, sizes)) // slot_bytes) or 1
    plan: list[list[list[_Move]]] = [[[] for _ in sizes] for _ in range(rounds)]
    for rank, theirs in enumerate(sizes):
        position = 0
        for number, size in enumerate(theirs):
            start = 0
            while start < size:
                turn, offset = divmod(position, slot_bytes)
                length = min(size - start, slot_bytes - offset)
                plan[turn][rank].append((number, start, offset, length))
                start, position = start + length, position + length
    return plan
