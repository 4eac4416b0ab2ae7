"""Cut a batch by the lengths of its samples, and deal micro-batches by what they cost.

A micro-batch costs its rows times its longest row. Neither the cut nor the numbering depends on
the number of ranks. Each rank takes a contiguous run of numbers, as the fixed tree needs.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Lengths = npt.NDArray[np.int64]

_MOST_HALVED = 64
_GOLDEN = 0x9E3779B9
_BISECTIONS = 14


class MicroBatches(NamedTuple):
    """Number k holds the batch's rows `order[starts[k] : stops[k]]`."""

    order: list[int] | None
    """None for the batch's own."""
    starts: list[int]
    stops: list[int]
    costs: list[int]


def by_length(lengths: Lengths, max_tokens: int | None, most_rows: int | None) -> MicroBatches:
    """Sort by length, and fill each micro-batch as far as both limits allow.

    >>> by_length(np.array([2, 9, 3, 4, 2]), 8, None)
    MicroBatches(order=[1, 3, 2, 0, 4], starts=[0, 1, 3], stops=[1, 3, 5], costs=[9, 8, 4])
    """
    size, widths = len(lengths), np.maximum(lengths, 1)
    order = np.argsort(-widths, kind="stable")
    widths = widths[order]
    fitting = np.full(size, size) if max_tokens is None else np.maximum(max_tokens // widths, 1)
    ends = np.minimum(np.arange(size) + np.minimum(fitting, most_rows or size), size).tolist()
    edges, edge = [0], 0
    while edge < size:
        edges.append(edge := ends[edge])
    bounds = np.array(edges)
    starts, stops = bounds[:-1], bounds[1:]
    costs = (stops - starts) * widths[starts]
    mixed = _mix(costs)
    return MicroBatches(order.tolist(), *(row[mixed].tolist() for row in (starts, stops, costs)))


def in_order(lengths: Lengths, max_tokens: int | None, most_rows: int | None) -> MicroBatches:
    """Keep to the same limits without sorting.

    >>> in_order(np.array([2, 9, 3, 4, 2]), 8, None).stops
    [1, 2, 4, 5]
    """
    starts, costs, longest = [0], [0], 0
    for row, width in enumerate(np.maximum(lengths, 1).tolist()):
        rows, longest = row + 1 - starts[-1], max(longest, width)
        if rows > (most_rows or rows) or (rows > 1 and max_tokens and rows * longest > max_tokens):
            starts.append(row)
            costs.append(0)
            rows, longest = 1, width
        costs[-1] = rows * longest
    return MicroBatches(None, starts, [*starts[1:], len(lengths)], costs)


def _mix(costs: Lengths) -> list[int] | npt.NDArray[np.intp]:
    """Return an order in which any run has its share of dear and cheap, of long and short."""
    if len(costs) <= _MOST_HALVED:
        return _halve(np.argsort(-costs, kind="stable").tolist(), costs.tolist())
    # Multiples of the golden ratio spread neighbours evenly, which is enough among so many.
    return np.argsort(np.arange(len(costs), dtype=np.uint32) * np.uint32(_GOLDEN))


def _halve(dearest_first: list[int], costs: list[int]) -> list[int]:
    """Part them into two halves of near-equal cost, and each half likewise."""
    if len(dearest_first) <= 2:
        return dearest_first
    halves: tuple[list[int], list[int]] = [], []
    lead = 0
    for number in dearest_first:
        halves[lead > 0].append(number)
        lead += -costs[number] if lead > 0 else costs[number]
    return _halve(halves[0], costs) + _halve(halves[1], costs)


def runs(costs: Sequence[int], speeds: Sequence[float]) -> list[int]:
    """Return the edges of one run for each rank, such that the last to finish does so early.

    Every rank gets a micro-batch while there are enough, or its speed would stay unknown.

    >>> runs([9, 2, 2, 2, 2], [1, 1, 1]), runs([1] * 6, [1, 0.5])
    ([0, 1, 3, 5], [0, 4, 6])
    """
    count, ranks = len(costs), len(speeds)
    if count <= ranks or ranks == 1:
        return [*(min(rank, count) for rank in range(ranks)), count]
    so_far = list(accumulate(costs, initial=0))

    def fill(time: float) -> list[int]:
        edges = [0]
        for latest, speed in enumerate(speeds, count - ranks + 1):
            start = edges[-1]
            reach = bisect_right(so_far, so_far[start] + time * speed, start) - 1
            edges.append(min(max(reach, start + 1), latest))
        return edges

    short, enough = 0.0, so_far[-1] / sum(speeds) + (max(costs) + 1) / min(speeds)
    for _ in range(_BISECTIONS):
        time = (short + enough) / 2
        if fill(time)[-1] == count:
            enough = time
        else:
            short = time
    return fill(enough)
