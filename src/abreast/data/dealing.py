"""Say which rows of a batch are this rank's, and make its pieces of them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from abreast.data.balance import Speeds
from abreast.data.collating import Collated
from abreast.order import costs
from abreast.order.costs import Lengths
from abreast.order.plan import Cut, count_passes, deal, share
from abreast.order.seeds import derive
from abreast.pieces import Piece

_Item = TypeVar("_Item")


class Dealt(NamedTuple):
    """One batch, with this rank's pieces loaded."""

    size: int
    passes: int
    pieces: Sequence[Piece]
    indices: list[Any] | None
    position: int
    """Where the next batch begins."""
    bookmark: Any = None
    digest: int | None = None
    """Sums up the samples, where ranks could see different ones."""
    leader: int = 0
    samples: int = 0
    may_drop: bool | None = None
    """Whether `collate_fn` drops samples, if this rank knows. `size` still counts those."""
    is_ragged: bool = False
    cost: int = 0
    """Both as in `Loop`."""


class Hand(NamedTuple):
    """What one rank takes of one batch."""

    cuts: Sequence[Cut]
    passes: int
    order: list[int] | None = None
    """The batch's rows as the cuts count them, if it was sorted."""
    is_ragged: bool = False
    cost: int = 0

    def pick(self, rows: Sequence[_Item], cut: Cut) -> Sequence[_Item]:
        """Return what `cut` holds, of something with an entry for each row of the batch."""
        if self.order is None:
            return rows[cut.start : cut.stop]
        return [rows[row] for row in self.order[cut.start : cut.stop]]

    def first_row(self, cut: Cut) -> int:
        return cut.start if self.order is None else self.order[cut.start]


class Dealer(NamedTuple):
    rank: int
    ranks: int
    micro_batch_size: int | None
    max_tokens: int | None = None
    whole: bool = False
    """For `map`: forward passes go to the ranks in turn, and none is divided or sorted."""

    in_step: bool = False
    """For a sharded model, where ranks take their pieces in step, and so get as many each."""
    in_turn: bool = False
    """Micro-batches go round the ranks, so that their gradients reach their owners in order."""

    @property
    def is_shared(self) -> bool:
        """Whether a batch is one forward pass, of which each rank has a part."""
        return self.micro_batch_size is None and self.max_tokens is None and not self.whole

    def hand(self, batch: int, size: int, lengths: Lengths | None, speeds: Speeds | None) -> Hand:
        """Deal the pass's batch of number `batch`."""
        rank, ranks, most_rows = self.rank, self.ranks, self.micro_batch_size
        is_in_turn = self.in_turn and not self.is_shared
        if lengths is None and speeds is None and not (self.whole or is_in_turn):
            return Hand(
                deal(size, most_rows, rank=rank, ranks=ranks), count_passes(size, most_rows)
            )
        if lengths is None:
            cuts = deal(size, most_rows, rank=0, ranks=1)
            _, starts, stops = map(list, zip(*cuts, strict=True))
            order, spent = None, np.subtract(stops, starts).tolist()
        else:
            cut = costs.in_order if self.whole else costs.by_length
            order, starts, stops, spent = cut(lengths, self.max_tokens, most_rows)
        passes = len(starts)
        if self.whole:
            own = range((rank - batch * passes) % ranks, passes, ranks)
            return Hand([Cut(k, starts[k], stops[k]) for k in own], passes)
        if self.in_step and not self.is_shared:
            own = (
                range(rank, passes, ranks) if is_in_turn else share(passes, rank=rank, ranks=ranks)
            )
            cuts = tuple([Cut(k, starts[k], stops[k]) for k in own])
            return Hand(cuts, passes, order, cost=sum(spent[k] for k in own))
        edges = costs.runs(spent, speeds or (1.0,) * ranks)
        first, last = edges[rank : rank + 2]
        return Hand(
            list(map(Cut, range(first, last), starts[first:last], stops[first:last])),
            passes,
            order,
            len({stop - start for start, stop in pairwise(edges)}) > 1,
            sum(spent[first:last]),
        )

    def assemble(
        self, key: int, start: int, indices: list[Any], hand: Hand, data: Sequence[Collated]
    ) -> Dealt:
        """Return the batch that begins at position `start`, given what the hand's cuts hold."""
        size, shared = len(indices), self.is_shared
        holders = range(min(size, self.ranks)) if shared else (self.rank,)
        pieces, may_drop = [], None
        for cut, loaded in zip(hand.cuts, data, strict=True):
            own = hand.pick(indices, cut)
            if loaded.dropped:
                own = [index for row, index in enumerate(own) if row not in loaded.dropped]
            offset, seed = cut.start if shared else 0, derive(key, start + hand.first_row(cut))
            pieces.append(Piece(loaded.data, len(own), cut.number, offset, holders, own, seed))
            if not may_drop and loaded.may_drop is not None:
                may_drop = loaded.may_drop
        return Dealt(
            size,
            hand.passes,
            pieces,
            indices,
            start + size,
            may_drop=may_drop,
            is_ragged=hand.is_ragged,
            cost=hand.cost,
        )
