"""How a batch is divided, as the loader tells the layers below it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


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


class Loop(NamedTuple):
    """What one run of `for ... in batch` goes over."""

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
