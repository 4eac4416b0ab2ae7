"""Cut a batch into pieces, and deal the pieces to ranks.

Nothing here communicates or keeps state: every rank can work out every other rank's share.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple


class Cut(NamedTuple):
    """Rows `start` to `stop` of a batch. `number` counts the batch's forward passes."""

    number: int
    start: int
    stop: int


def share(size: int, *, rank: int, ranks: int) -> range:
    """Return the run of `size` things that `rank` takes.

    Each goes to exactly one rank. Shares differ in length by at most one, and the longer ones
    come first, so rank 0 has something whenever any rank does.

    >>> [list(share(5, rank=rank, ranks=3)) for rank in range(3)]
    [[0, 1], [2, 3], [4]]
    """
    # No padding: a repeated sample would count twice in the gradient.
    each, extra = divmod(size, ranks)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def count_passes(size: int, micro_batch_size: int | None) -> int:
    """Return how many forward passes one process would make over a batch of `size` samples."""
    return -(-size // (micro_batch_size or size or 1))


@lru_cache(maxsize=64)
def deal(size: int, micro_batch_size: int | None, *, rank: int, ranks: int) -> tuple[Cut, ...]:
    """Return the pieces that `rank` takes of a batch of `size` samples.

    >>> deal(5, None, rank=1, ranks=2)
    (Cut(number=0, start=3, stop=5),)
    >>> deal(5, 2, rank=1, ranks=2)
    (Cut(number=2, start=4, stop=5),)
    """
    if micro_batch_size is None:
        rows = share(size, rank=rank, ranks=ranks)
        return (Cut(0, rows.start, rows.stop),) if rows else ()
    return tuple(
        Cut(number, number * micro_batch_size, min((number + 1) * micro_batch_size, size))
        for number in share(count_passes(size, micro_batch_size), rank=rank, ranks=ranks)
    )
