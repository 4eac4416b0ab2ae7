"""How a batch is divided, as the loader tells the layers below it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol


class Piece(NamedTuple):
    """One rank's part of one forward pass."""

    data: Any
    size: int
    number: int
    """Which of the batch's forward passes it belongs to."""
    offset: int
    """Its first row in that pass."""
    ranks: Sequence[int]
    """Those that hold a piece of that pass, this one included."""
    indices: Sequence[Any] | None
    seed: int


class Timer(Protocol):
    """Measures the ranks' speeds. Its readings travel in the step reports."""

    def start(self) -> None: ...

    def stop(self, cost: int) -> float:
        """Return this rank's reading, or 0 for none."""

    def update(self, measured: Mapping[int, float]) -> None:
        """Take in all readings, by rank."""


class Loop(NamedTuple):
    """What one run of `for ... in batch` goes over."""

    step: int
    size: int
    """The samples in the whole batch."""
    passes: int
    micro_batch_size: int | None
    """None if the ranks share the forward passes. It is 1 if only `max_tokens` limits them."""
    pieces: Sequence[Piece]
    """This rank's."""
    dealt: bool
    """Whether abreast dealt the samples, rather than the user."""
    leader: int
    """The lowest rank that has a piece of every forward pass that is shared."""
    is_ragged: bool = False
    """Whether ranks have unequal numbers of micro-batches by cost, or since some were dropped."""
    cost: int = 0
    """That of this rank's pieces, where they were dealt by it."""
    timer: Timer | None = None
