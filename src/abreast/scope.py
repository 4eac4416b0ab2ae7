"""Where the program is: in a loop over a batch, alone, or among all ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from abreast.errors import ConfigError, call_site


class Piece(NamedTuple):
    """One rank's part of one forward pass."""

    data: Any
    size: int
    number: int
    """Which of the batch's forward passes it belongs to."""
    offset: int
    """Its first row in that pass."""
    sharers: Sequence[int]
    """The ranks that hold a piece of that pass, this one included."""
    indices: Sequence[Any] | None
    seed: int


@dataclass
class Loop:
    """One run of `for ... in batch`."""

    step: int
    size: int
    """The samples in the whole batch."""
    passes: int
    micro_batch_size: int | None
    pieces: Sequence[Piece]
    """This rank's."""
    dealt: bool
    """Whether abreast dealt the samples, rather than the user."""
    leader: int
    """The lowest rank that has a piece of every forward pass that is shared."""
    piece: Piece | None = None
    has_effect: bool = False
    """Whether something has been computed that leaving early would lose."""
    refused: bool = False
    """Whether an error has already told the user what is wrong with this loop."""
    note: dict[str, Any] = field(default_factory=dict)
    """What this rank tells the others when the loop ends, by topic."""
    count: float = 0.0
    """The sum of this rank's `count=`. It is not in the note, which is best equal on all."""


class Scope:
    """The state that the layers share. World makes one and passes it down."""

    def __init__(self) -> None:
        self.loop: Loop | None = None
        self.alone = False
        """In `on_main` and in the function of a `map`, this rank acts as a world of one."""
        self.on_main = False
        self.rows: int | None = None
        """The samples in the piece at hand, in the loop or in `map`."""
        self.taking_turns = False
        """In `main_first`, where the other ranks are not."""
        self.batches = 0
        """The batches that all loaders have done together."""
        self.gradients = 0
        """The gradients made so far, in loops and outside them. It is the same on all ranks."""
        self.optimizer_steps = 0
        self.unit = 1.0
        """What one unit of this rank's backward pass is worth in the whole gradient."""
        self.crossed = False
        """Whether a gradient may flow between ranks in the coming backward pass."""
        self.unfinished: Callable[[], None] | None = None
        """Ends a loop that was left early. Python gives no chance to raise as that happens."""

    def settle(self) -> None:
        """End the last loop, if it was left early. This may wait for other ranks, or raise."""
        if self.unfinished is not None:
            finish, self.unfinished = self.unfinished, None
            finish()

    def refuse(self, message: str) -> ConfigError:
        """Return an error about the loop under way, which then needs no second one."""
        if self.loop is not None:
            self.loop.refused = True
        return ConfigError(message)

    def require_no_loop(self, call: str) -> None:
        """Raise unless `call`, which every rank must reach once, is outside the loop."""
        if self.loop is not None:
            raise self.refuse(
                f"{call} at {call_site()} is inside `for ... in batch`, which a rank may run "
                "any number of times, or never. Move it out:\n\n"
                "    for batch in loader:\n"
                "        for x, y in batch:\n"
                "            ...\n"
                f"        {call}"
            )
        self.settle()

    @contextmanager
    def by_itself(self, rows: int | None = None, *, on_main: bool = False) -> Iterator[None]:
        """Act as a world of one for the length of the block."""
        before = self.alone, self.on_main, self.rows
        counts = self.batches, self.gradients, self.optimizer_steps
        self.alone, self.on_main, self.rows = True, self.on_main or on_main, rows
        try:
            yield
            self.settle()
        finally:
            self.unfinished = None
            self.alone, self.on_main, self.rows = before
            self.batches, self.gradients, self.optimizer_steps = counts
