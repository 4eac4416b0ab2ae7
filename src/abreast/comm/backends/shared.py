"""The backend for ranks on one host: a small arena that all of them map.

Data moves in turns. Each rank writes its slot, all meet at a barrier, and each reads the slots.
Turns use the arena's two sides alternately, so one barrier a turn is enough: by the time that a
side is written again, every rank has passed the barrier that follows its reading.

Two ranks also trade slots each time, so that each writes where it has last read. That memory is
in its own cache by then, which halves the traffic between cores that share none.

`exchange.c` does the waiting, and sums of float32 and float64, where it has been compiled.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from abreast.comm import fingerprint
from abreast.comm.backends import (
    DirectBackend,
    Message,
    Op,
    Order,
    Parts,
    copy_scaled,
    fold,
    merge,
    stretches,
)
from abreast.comm.backends.barrier import BYTES_PER_RANK, Barrier
from abreast.comm.codec import is_finite
from abreast.order.plan import share

# `exchange.c` knows these too.
_HEADER = struct.Struct(f"<{fingerprint.BYTES}s?xQQd")
"""A fingerprint, whether this rank's data is not finite, the lengths of its payload and of its
attachment, and its amount: one cache line."""
FLAGGED, NOT_FINITE_HERE, NOT_FINITE, _DISAGREEMENT = 1, 2, 4, 8
"""The bits of a sum's outcome."""
_SLICED_FROM = 64 * 2**10
_COMPILED_DTYPES = (torch.float32, torch.float64)

_ARENA_BYTES = 16 * 2**20
_LARGEST_SLOT = 2**20  # What is written and read in one turn stays in the cache.
_LARGEST_BUCKET = 512 * 2**10
_ATTACHED_BYTES = 2**20  # Of all ranks together, since each reads them all.


class Layout:
    """Where things are in the arena: semaphores, then each side's headers, then its slots.

    `headers` and `slots` have an entry for each turn, and the turns go round in a cycle.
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


class SharedMemory(DirectBackend):
    """With `spin`, each rank has a core to wait on. `compiled` is the module of `exchange.c`, on
    all ranks or on none."""

    name = "shm"
    is_private = True

    def __init__(
        self,
        memory: mmap.mmap,
        rank: int,
        size: int,
        spin: bool,
        keep_waiting: Callable[[], None],
        compiled: Any = None,
    ) -> None:
        super().__init__(rank, size)
        self._memory, self._layout = memory, (layout := Layout(size))
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.bucket_bytes = min(layout.slot_bytes, _LARGEST_BUCKET)
        self.attachment_bytes = min(layout.slot_bytes // 2, _ATTACHED_BYTES // size // 64 * 64)
        """A round's slot has room for this much of an attachment, and then for its payload."""
        self.inline_bytes = layout.slot_bytes - self.attachment_bytes
        self._attached, self._scale = (False, 0), 1.0
        self._arrived: list[tuple[Any, ...]] = []
        """The last round's headers, or one of them if all were equal."""

        places = layout.headers[0], layout.slots[0][0], layout.slot_bytes
        self._state = array("q", [0, self._base, rank, size, spin, *places])
        """The turn, and then what the compiled code must know of the arena."""
        self.compiled, self._keep_waiting = compiled, keep_waiting
        self._address = self._state.buffer_info()[0]
        self._barrier: Callable[[], None] = Barrier(memory, rank, size, spin, keep_waiting).wait
        if compiled:
            self._barrier = partial(compiled.wait, self._address, keep_waiting)
        self._views = lru_cache(maxsize=64)(self._view)
        self._slots = lru_cache(maxsize=512)(self._make_slots)
        self._slices = lru_cache(maxsize=32)(self._make_slices)
        self._terms = lru_cache(maxsize=64)(self._make_terms)

    # Rounds

    def agree(self, own: bytes, payload: bytes, amount: float) -> list[Message]:
        if len(payload) > self.inline_bytes:
            return super().agree(own, payload, amount)
        turn = self._send(own, payload, amount)
        if len(self._arrived) == 1:  # As in a steady step, whose payloads are equal too.
            memory, first, length = self._memory, self.attachment_bytes, len(payload)
            for start in self._layout.slots[turn]:
                if memory[start + first : start + first + length] != payload:
                    break
            else:
                return [Message(self.size, own, payload, amount * self.size)]
        return merge(self.complete(*self._receive(turn), payload, None))

    def exchange_headers(
        self, own: bytes, payload: bytes, amount: float
    ) -> tuple[list[Message], list[int]]:
        return self._receive(self._send(own, payload, amount))

    def _send(self, own: bytes, payload: bytes, amount: float) -> int:
        turn, length = self._next_turn(), len(payload)
        if length <= self.inline_bytes:
            start = self._layout.slots[turn][self.rank] + self.attachment_bytes
            self._memory[start : start + length] = payload
        (is_bad, attached), self._attached = self._attached, (False, 0)
        self._meet(turn, (own, is_bad, length, attached, amount))
        return turn

    def _receive(self, turn: int) -> tuple[list[Message], list[int]]:
        messages, headers = [], self._arrived * (self.size // len(self._arrived))
        for start, (theirs, _, length, _, amount) in zip(
            self._layout.slots[turn], headers, strict=True
        ):
            start += self.attachment_bytes
            stop = start + length if length <= self.inline_bytes else start
            messages.append(Message(1, theirs, self._memory[start:stop], amount))
        return messages, [header[2] for header in headers]

    def _meet(self, turn: int, fields: tuple[Any, ...]) -> None:
        """Pass the barrier with this header, and read the others'."""
        memory, start, size = self._memory, self._layout.headers[turn], _HEADER.size
        own = start + self.rank * size
        memory[own : own + size] = header = _HEADER.pack(*fields)
        self._barrier()
        headers = memory[start : start + self.size * size]
        is_uniform = headers == header * self.size
        self._arrived = [fields] if is_uniform else list(_HEADER.iter_unpack(headers))

    # Attachments: a small sum that needs no barrier beyond the round's

    def adds_in_place(self, dtype: torch.dtype) -> bool:
        """Say whether many tensors of this dtype are attached as quickly as one row of them."""
        return self.compiled is not None and dtype in _COMPILED_DTYPES

    def attach(self, tensors: Sequence[Tensor], scale: float, check: bool) -> None:
        """Send `scale` times these with the next round. With `check`, look for NaN and inf."""
        turn, is_bad = (self._state[0] + 1) % len(self._layout.slots), False
        start = end = self._layout.slots[turn][self.rank]
        is_compiled, item = self.adds_in_place(tensors[0].dtype), tensors[0].itemsize
        for tensor in tensors:
            if is_compiled:
                place = self._base + end
                is_bad |= self.compiled.copy_scaled(
                    place, tensor.data_ptr(), tensor.nbytes, item, scale
                )
            else:
                copy_scaled(tensor, scale, self._views(end, tensor.dtype, len(tensor)))
                is_bad |= check and not is_finite(tensor)
            end += tensor.nbytes
        self._attached, self._scale = (is_bad, end - start), scale

    def sum_attached(self, targets: Sequence[Tensor], order: Order | None) -> int | None:
        """Replace `targets`, the first term that was attached, by the sum. Return the outcome.

        Return None unless every rank attached its terms, and nothing has overwritten them since.
        """
        turn, arrived, outcome, first = self._state[0], self._arrived, 0, targets[0]
        sizes = [target.nbytes for target in targets]
        for rank, count in enumerate((1,) * len(arrived) if order is None else order.counts):
            _, is_bad, length, attached, _ = arrived[rank % len(arrived)]
            if attached != count * sum(sizes) or length > self.inline_bytes:
                return None
            if is_bad:
                outcome |= NOT_FINITE | NOT_FINITE_HERE * (rank == self.rank % len(arrived))
        if order is not None:
            terms = [t.clone() for t in self._terms(turn, first.dtype, len(first), order.counts)[0]]
            order.combine(terms)
            first.copy_(terms[0])
        elif self.adds_in_place(first.dtype):
            start, item = 0, first.itemsize
            for target, size in zip(targets, sizes, strict=True):
                self.compiled.add_slots(
                    self._address, target.data_ptr(), start, size, item, self._scale, outcome
                )
                start += size
        else:
            fold(self._slots(turn, first.dtype, first.shape), "sum", first)
        return outcome

    # Collectives

    def all_reduce(self, own: bytes, source: Tensor, target: Tensor, op: Op, scale: float) -> bool:
        if not (self.compiled and op == "sum" and source.dtype in _COMPILED_DTYPES):
            return bool(self._reduce_in_python(own, source, target, op, scale, False) & FLAGGED)
        start = source.data_ptr()
        outcome: int = self.compiled.sum(
            self._address, self._keep_waiting, own, start,
            start if target is source else target.data_ptr(), source.nbytes, source.itemsize, scale,
        )  # fmt: skip
        if outcome & _DISAGREEMENT:
            raise fingerprint.Disagreement
        return outcome & FLAGGED != 0

    def reduce(self, source: Tensor, target: Tensor, op: Op, scale: float) -> None:
        self.checked_reduce(source, target, op, scale, False)

    def checked_reduce(
        self, source: Tensor, target: Tensor, op: Op, scale: float, check: bool
    ) -> int:
        """Do `reduce`, and return the outcome. With `check`, look for NaN and inf on the way."""
        if not (op == "sum" and self.adds_in_place(source.dtype)):
            return self._reduce_in_python(None, source, target, op, scale, check)
        rest = source.data_ptr(), target.data_ptr(), source.nbytes, source.itemsize, scale
        return int(self.compiled.sum(self._address, self._keep_waiting, None, *rest))

    def _reduce_in_python(
        self, own: bytes | None, source: Tensor, target: Tensor, op: Op, scale: float, check: bool
    ) -> int:
        is_bad, outcome = check and not is_finite(source), 0
        header = (own or b"", is_bad, 0, 0, 0.0) if own or check else None
        for rows in stretches(
            [source] if target is source else [source, target], self._layout.slot_bytes
        ):
            outcome |= self._reduce_stretch(header, rows[0], rows[-1], op, scale)
            header = None
        return outcome | NOT_FINITE_HERE * is_bad

    def _reduce_stretch(
        self, header: tuple[Any, ...] | None, source: Tensor, target: Tensor, op: Op, scale: float
    ) -> int:
        turn, outcome = self._next_turn(), 0
        slots, size = self._slots(turn, source.dtype, source.shape), source.nbytes
        copy_scaled(source, scale, slots[self.rank])
        if header is None:
            self._barrier()
        else:
            self._meet(turn, header)
            if header[0] and len(self._arrived) > 1:
                fingerprint.check((theirs[0], 1) for theirs in self._arrived)
            for theirs, is_bad, *_ in self._arrived:
                outcome |= FLAGGED * bool(theirs and fingerprint.flag(theirs)) | NOT_FINITE * is_bad

        if self.size == 2 and size >= _SLICED_FROM:
            # Reading back a slot that the other core is reading too is slow.
            copy_scaled(source, scale, target)
            fold([slots[0], target] if self.rank else [target, slots[1]], op, target)
        elif size < _SLICED_FROM:
            fold(slots, op, target)
        else:
            # Each rank reduces one slice into rank 0's slot, so the work does not grow with N.
            slices = self._slices(turn, source.dtype, source.shape)
            fold(slices, op, slices[0])
            self._barrier()
            target.copy_(slots[0])
        return outcome

    def reduce_in_order(self, terms: Sequence[Tensor], target: Tensor, order: Order) -> None:
        first = sum(order.counts[: self.rank])
        for out, *own in stretches([target, *terms], self._layout.slot_bytes // max(order.counts)):
            rows, slices = self._terms(self._next_turn(), target.dtype, len(out), order.counts)
            for row, term in zip(rows[first:], own, strict=False):
                row.copy_(term)
            self._barrier()
            order.combine(slices)
            self._barrier()
            out.copy_(rows[0])

    def all_gather(self, parts: Parts) -> None:
        sizes = tuple([tuple([tensor.nbytes for tensor in tensors]) for tensors in parts])
        for moves in _schedule(sizes, self._layout.slot_bytes):
            slots = self._layout.slots[self._next_turn()]
            self._write(slots[self.rank], parts[self.rank], moves[self.rank])
            self._barrier()
            for sender, theirs in enumerate(moves):
                if sender != self.rank:
                    self._read(slots[sender], parts[sender], theirs)

    def all_to_all(self, sends: Parts, receives: Parts) -> None:
        room = self._layout.slot_bytes // self.size  # A slot has a section for each receiver.
        outgoing, incoming = (
            _schedule(
                tuple(
                    tuple(t.nbytes for t in theirs if r != self.rank)
                    for r, theirs in enumerate(side)
                ),
                room,
            )
            for side in (sends, receives)
        )
        number, most = 0, 1
        while number < most:
            slots = self._layout.slots[turn := self._next_turn()]
            for receiver, moves in enumerate(outgoing[number] if number < len(outgoing) else ()):
                self._write(slots[self.rank] + receiver * room, sends[receiver], moves)
            self._meet(turn, (b"", False, len(outgoing), 0, 0.0))
            for sender, moves in enumerate(incoming[number] if number < len(incoming) else ()):
                self._read(slots[sender] + self.rank * room, receives[sender], moves)
            number, most = number + 1, max(header[2] for header in self._arrived)

    # The arena

    def _next_turn(self) -> int:
        turn = self._state[0] = (self._state[0] + 1) % len(self._layout.slots)
        return turn

    def _write(self, place: int, tensors: Sequence[Tensor], moves: list[_Move]) -> None:
        for number, start, offset, length in moves:
            ctypes.memmove(self._base + place + offset, tensors[number].data_ptr() + start, length)

    def _read(self, place: int, tensors: Sequence[Tensor], moves: list[_Move]) -> None:
        for number, start, offset, length in moves:
            ctypes.memmove(tensors[number].data_ptr() + start, self._base + place + offset, length)

    def _view(self, start: int, dtype: torch.dtype, length: int) -> Tensor:
        # Made under inference mode, it could never be written outside it.
        with torch.inference_mode(False):
            return torch.frombuffer(self._memory, dtype=dtype, count=length or 1, offset=start)[
                :length
            ]

    def _make_slots(self, turn: int, dtype: torch.dtype, shape: torch.Size) -> list[Tensor]:
        with torch.inference_mode(False):
            return [
                self._view(s, dtype, shape.numel()).view(shape) for s in self._layout.slots[turn]
            ]

    def _make_slices(self, turn: int, dtype: torch.dtype, shape: torch.Size) -> list[Tensor]:
        return self._make_terms(turn, dtype, shape.numel(), (1,) * self.size)[1]

    def _make_terms(
        self, turn: int, dtype: torch.dtype, length: int, counts: tuple[int, ...]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the rows of all ranks in their slots, and this rank's slice of each."""
        own = share(length, rank=self.rank, ranks=self.size)
        with torch.inference_mode(False):
            rows = [
                self._view(start + number * length * dtype.itemsize, dtype, length)
                for start, count in zip(self._layout.slots[turn], counts, strict=True)
                for number in range(count)
            ]
            return rows, [row[own.start : own.stop] for row in rows]


_Move = tuple[int, int, int, int]
"""Which of a rank's tensors, from which byte of it, to which byte of the room, and how many."""


@lru_cache(maxsize=16)
def _schedule(sizes: tuple[tuple[int, ...], ...], room: int) -> list[list[list[_Move]]]:
    """Return, for each turn and each rank, the moves that fill `room` bytes with its tensors."""
    turns: list[list[list[_Move]]] = [
        [[] for _ in sizes] for _ in range(-(-max(map(sum, sizes)) // room))
    ]
    for rank, theirs in enumerate(sizes):
        position = 0
        for number, size in enumerate(theirs):
            start = 0
            while start < size:
                turn, offset = divmod(position, room)
                length = min(size - start, room - offset)
                turns[turn][rank].append((number, start, offset, length))
                start, position = start + length, position + length
    return turns
