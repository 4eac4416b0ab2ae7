"""Decide which rank updates which elements. Every rank works it out alike, with no message."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

ALIGNMENT = 64
"""Kernels round their vectorised body and their last few elements differently. Cuts at
multiples of this leave every element in the part where it would be in the whole tensor."""


class Shard(NamedTuple):
    """The elements of one parameter that a rank updates, counted as they lie in memory."""

    rank: int
    start: int
    stop: int


class Size(NamedTuple):
    elements: int
    itemsize: int
    may_be_cut: bool

    @property
    def nbytes(self) -> int:
        return self.elements * self.itemsize


def divide(sizes: Sequence[Size], loads: Sequence[int]) -> list[list[Shard]]:
    """Return each parameter's cuts, which even out the bytes of ranks that carry `loads` so far.

    Those that may be cut are laid end to end, and each rank takes one stretch. So it handles
    1/N of the tensors too, and all but two of them whole.

    >>> small, large = divide([Size(100, 4, True), Size(900, 4, True)], [0, 0])
    >>> small
    [Shard(rank=0, start=0, stop=100)]
    >>> large
    [Shard(rank=0, start=0, stop=384), Shard(rank=1, start=384, stop=900)]
    """
    loads, cuts = list(loads), dict[int, list[Shard]]()
    for number, size in sorted(enumerate(sizes), key=lambda item: -item[1].nbytes):
        if not (size.may_be_cut and size.elements):
            rank = loads.index(min(loads))
            cuts[number] = [Shard(rank, 0, size.elements)]
            loads[rank] += size.nbytes

    line = [(number, size) for number, size in enumerate(sizes) if number not in cuts]
    level = _level(loads, sum(size.nbytes for _, size in line))
    ends, offset = list(accumulate(max(level - load, 0) for load in loads)), 0
    for number, size in line:
        stops = [_nearest_stop(end - offset, size) for end in ends]
        stretches = map(Shard, range(len(loads)), [0, *stops], stops)
        cuts[number] = [cut for cut in stretches if cut.start < cut.stop]
        offset += size.nbytes
    return [cuts[number] for number in range(len(sizes))]


def _level(loads: list[int], amount: int) -> int:
    """Return how high the lowest loads come when `amount` is poured over them all."""
    totals = accumulate(sorted(loads))
    return min(-(-(total + amount) // ranks) for ranks, total in enumerate(totals, 1))


def _nearest_stop(nbytes: int, size: Size) -> int:
    if nbytes >= size.nbytes:
        return size.elements
    return min(max(round(nbytes / size.itemsize / ALIGNMENT), 0) * ALIGNMENT, size.elements)
