"""A batch, and the loop over this rank's pieces of it."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable, Generator, Iterator
from functools import partial, reduce
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from abreast.answers import Notes
from abreast.comm.channel import Channel
from abreast.comm.fingerprint import Call
from abreast.data.source import Dealt
from abreast.errors import AbreastError, ConfigError, call_site, name_ranks
from abreast.events import Events
from abreast.nested import flatten
from abreast.order.seeds import Purpose, derive
from abreast.randomness import Snapshot, seed_all
from abreast.scope import Loop

_END = Call("the end of `for ... in batch`")
_TOTAL = Call("batch.total(fn)")
_UNPACKING = ("UNPACK_SEQUENCE", "UNPACK_EX")
_DISCARDING = ("POP_TOP", "POP_ITER")
_NEEDS_THE_LOOP = """\
A batch holds this rank's pieces, which may be none or several. Loop over it:

    for batch in loader:
        for x, y in batch:
            loss_fn(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()"""


class Batch:
    """One step's samples. Loop over it for this rank's part: zero or more pieces."""

    def __init__(
        self,
        channel: Channel,
        events: Events,
        dealt: Dealt,
        *,
        step: int,
        micro_batch_size: int | None,
        on_done: Callable[[], None],
    ) -> None:
        self._channel, self._events, self._dealt = channel, events, dealt
        self._step, self._micro_batch_size, self._on_done = step, micro_batch_size, on_done
        self._loops = 0
        self._loop: Loop | None = None

    @property
    def size(self) -> int:
        """The number of samples in the whole batch, on all ranks together."""
        return self._dealt.size

    @property
    def indices(self) -> list[Any] | None:
        """The whole batch's indices, equal on all ranks. None for `world.batches`."""
        return self._dealt.indices

    @property
    def offset(self) -> int:
        """The current piece's first row in its forward pass, and so in `world.concat`."""
        if self._loop is None or self._loop.piece is None:
            raise ConfigError(
                f"batch.offset at {call_site()} belongs to a piece: read it in `for ... in batch`."
            )
        return self._loop.piece.offset

    def total(self, fn: Callable[[Any], Any]) -> Any:
        """Return the sum of `fn(piece)` over the whole batch. Call it before the loop."""
        channel = self._channel
        channel.enter(_TOTAL.name)
        own = []
        with Snapshot(channel.device), torch.no_grad():
            for piece in self._dealt.pieces:
                seed_all(derive(piece.seed, Purpose.MAP), channel.device)
                with channel.scope.by_itself(piece.size):
                    own.append(fn(piece.data))
        # Piece by piece rather than rank by rank, so that rounding does not depend on N.
        values = [flatten(v, sort_keys=True) for part in channel.gather(_TOTAL, own) for v in part]
        columns = zip(*(leaves for leaves, _ in values), strict=True)
        return values[0][1].rebuild(reduce(operator.add, map(_countable, c)) for c in columns)

    def __iter__(self) -> Iterator[Any]:
        # Unpacking would even work by luck where a rank has as many pieces as there are names.
        if _is_at(sys._getframe(1), _UNPACKING):
            raise ConfigError(f"the batch at {call_site()} cannot be unpacked. {_NEEDS_THE_LOOP}")
        return self._run()

    def __getitem__(self, key: object) -> NoReturn:
        raise ConfigError(f"the batch at {call_site()} cannot be indexed. {_NEEDS_THE_LOOP}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a batch has no attribute {name!r}. {_NEEDS_THE_LOOP}")

    def __repr__(self) -> str:
        return f"<Batch of {self.size} samples, {len(self._dealt.pieces)} pieces on this rank>"

    def _run(self) -> Generator[Any, None, None]:
        channel, events, dealt = self._channel, self._events, self._dealt
        scope = channel.scope
        channel.enter("for ... in another_batch: ...")
        loop = Loop(
            self._step,
            dealt.size,
            dealt.passes,
            self._micro_batch_size,
            dealt.pieces,
            dealt.indices is not None,
            dealt.leader,
        )
        try:
            events.loop_began.emit(loop)
        except BaseException:
            events.loop_left.emit(loop)
            raise
        repeat, rows, common = self._loops, scope.rows, Snapshot(channel.device)
        scope.loop = self._loop = loop
        is_through = False
        try:
            for piece in dealt.pieces:
                loop.piece, scope.rows = piece, piece.size
                seed_all(derive(piece.seed, repeat) if repeat else piece.seed, channel.device)
                events.piece_began.emit(loop)
                yield piece.data
                events.piece_ended.emit(loop)
                channel.pulse.work += 1
            is_through = True
        finally:
            scope.loop = self._loop = loop.piece = None
            scope.rows = rows
            common.restore()
            if not is_through:
                self._leave(loop, by_break=_is_at(sys._getframe().f_back, _DISCARDING))
        self._end(loop)

    def _end(self, loop: Loop) -> None:
        try:
            self._events.loop_closing.emit(loop)
            loop.note["effect"] = loop.has_effect
            notes = self._channel.close_loop(_END, loop.note, loop.count)
            if not notes.about("left"):
                self._events.loop_ended.emit(loop, notes)
                self._loops += 1
                self._channel.scope.gradients += any(notes.about("effect").values())
                self._on_done()
                self._events.loop_done.emit(loop)
                return
        except BaseException:
            self._events.loop_left.emit(loop)
            raise
        self._events.loop_left.emit(loop)
        _refuse_a_loss(notes)

    def _leave(self, loop: Loop, by_break: bool) -> None:
        """Python is dropping the loop, and would only print an error raised now: keep it."""
        scope = self._channel.scope
        self._events.loop_left.emit(loop)
        scope.unfinished = partial(self._end_early, loop, call_site())
        # After a `break`, tell the ranks that wait at the loop's end. Otherwise this may be an
        # exception on its way out, which is the better thing for them to hear of.
        if by_break:
            try:
                scope.settle()
            except AbreastError as error:
                scope.unfinished = partial(_raise, error)

    def _end_early(self, loop: Loop, site: str) -> None:
        notes = self._channel.close_loop(_END, {"left": site, "effect": loop.has_effect})
        if not loop.refused:
            _refuse_a_loss(notes)


def _is_at(frame: FrameType | None, instructions: tuple[str, ...]) -> bool:
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in instructions


def _raise(error: Exception) -> None:
    raise error


def _refuse_a_loss(notes: Notes) -> None:
    if any(notes.about("effect").values()):
        left = notes.about("left").by_rank()
        raise ConfigError(
            f"{name_ranks(left)} left `for ... in batch` early, near {next(iter(left.values()))}, "
            "after a backward pass. Gradients are combined when that loop ends, so this batch's "
            "are lost. Use `continue` to skip a piece, and leave from the outer loop:\n\n"
            "    for batch in loader:\n"
            "        for x, y in batch:\n"
            "            ...\n"
            "        if finished:\n"
            "            break"
        )


def _countable(leaf: Any) -> Any:
    return leaf.long() if isinstance(leaf, Tensor) and leaf.dtype == torch.bool else leaf
