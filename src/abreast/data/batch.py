"""A batch, and the loop over this rank's pieces of it, which drives a step."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Generator, Hashable, Iterator
from functools import partial, reduce
from typing import Any, NoReturn

import torch
from torch import Tensor

from abreast.comm import objects
from abreast.comm.fingerprint import Call
from abreast.errors import AbreastError, ConfigError, call_site
from abreast.nested import flatten
from abreast.order.seeds import Purpose, derive
from abreast.pieces import Loop, Piece
from abreast.runtime.introspection import is_breaking, is_unpacking
from abreast.runtime.randomness import Snapshot, seed_all
from abreast.step.step import Step
from abreast.step.stepper import Stepper

_TOTAL, _GATHER = Call("batch.total(fn)"), Call("batch.gather(fn)")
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
        self, stepper: Stepper, loop: Loop, indices: list[Any] | None, on_done: Callable[[], None]
    ) -> None:
        self._stepper, self._scope = stepper, stepper.scope
        self._loop, self._indices, self._on_done = loop, indices, on_done
        self._loops = 0
        self._visited: Piece | None = None
        """The piece that the function of `gather` or `total` has."""

    @property
    def size(self) -> int:
        """The number of samples in the whole batch, on all ranks together."""
        return self._loop.size

    @property
    def indices(self) -> list[Any] | None:
        """The whole batch's indices, equal on all ranks. None for `world.batches`."""
        return self._indices

    @property
    def offset(self) -> int:
        """The current piece's first row in its forward pass, and so in `world.concat`."""
        return self._piece("offset").offset

    @property
    def piece_size(self) -> int:
        """The number of samples in the current piece."""
        return self._piece("piece_size").size

    @property
    def piece_number(self) -> int:
        """Which of the batch's forward passes the current piece belongs to, from 0."""
        return self._piece("piece_number").number

    def gather(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Return `fn(piece)` for all ranks' pieces, in order. Call it before the loop."""
        return self._gather(_GATHER, fn)

    def total(self, fn: Callable[[Any], Any]) -> Any:
        """Return the sum of `fn(piece)` over the whole batch. Call it before the loop."""
        # Piece by piece rather than rank by rank, so that rounding does not depend on N.
        values = [flatten(value, sort_keys=True) for value in self._gather(_TOTAL, fn)]
        columns = zip(*(leaves for leaves, _ in values), strict=True)
        return values[0][1].rebuild(reduce(operator.add, map(_countable, c)) for c in columns)

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        if is_unpacking(caller):
            raise ConfigError(f"the batch at {call_site()} cannot be unpacked. {_NEEDS_THE_LOOP}")
        return self._run((caller.f_code.co_filename, caller.f_code.co_firstlineno, caller.f_lasti))

    def __getitem__(self, key: object) -> NoReturn:
        raise ConfigError(f"the batch at {call_site()} cannot be indexed. {_NEEDS_THE_LOOP}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a batch has no attribute {name!r}. {_NEEDS_THE_LOOP}")

    def __repr__(self) -> str:
        return f"<Batch of {self.size} samples, {len(self._loop.pieces)} pieces on this rank>"

    def _piece(self, name: str) -> Piece:
        piece = self._visited or (self._scope.piece if self._scope.loop is self._loop else None)
        if piece is None:
            raise ConfigError(
                f"batch.{name} at {call_site()} belongs to a piece: read it in `for ... in batch`."
            )
        return piece

    def _gather(self, call: Call, fn: Callable[[Any], Any]) -> list[Any]:
        scope, own = self._scope, []
        group = scope.enter(call.name)
        try:
            with Snapshot(scope.device), torch.no_grad(), scope.serving():
                for piece in self._loop.pieces:
                    self._visited = piece
                    seed_all(derive(piece.seed, Purpose.MAP), scope.device)
                    with scope.by_itself(piece.size):
                        own.append((piece.number, fn(piece.data)))
        finally:
            self._visited = None
        numbered = [pair for part in objects.all_gather(group, call, own) for pair in part]
        return [value for _, value in sorted(numbered, key=operator.itemgetter(0))]

    def _run(self, line: Hashable) -> Generator[Any, None, None]:
        loop, device, events, repeat = (
            self._loop,
            self._scope.device,
            self._stepper.events,
            self._loops,
        )
        step, common, is_through = self._stepper.begin(loop, line), Snapshot(device), False
        try:
            if events.loop_began:
                events.loop_began.emit(loop)
            for piece in loop.pieces:
                step.piece(piece)
                seed_all(derive(piece.seed, repeat) if repeat else piece.seed, device)
                if events.piece_began:
                    events.piece_began.emit(loop)
                yield piece.data
            is_through = True
        finally:
            common.restore()
            if not is_through:
                self._leave(step, by_break=is_breaking(sys._getframe().f_back))
        if step.end():
            self._loops += 1
            self._on_done()
            if events.loop_done:
                events.loop_done.emit(loop, step.has_gradient)

    def _leave(self, step: Step, by_break: bool) -> None:
        """Python is dropping the loop, and would only print an error raised now: keep it."""
        scope = self._scope
        step.abort()
        scope.unfinished = partial(step.report_leaving, call_site())
        if by_break:
            try:
                scope.settle()
            except AbreastError as error:
                scope.unfinished = partial(_raise, error)


def _raise(error: Exception) -> None:
    raise error


def _countable(leaf: Any) -> Any:
    return leaf.long() if isinstance(leaf, Tensor) and leaf.dtype == torch.bool else leaf
