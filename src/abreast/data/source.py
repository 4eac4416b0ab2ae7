"""What a loader needs of the thing that it reads, and how batches are dealt to ranks."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol

from abreast.order.plan import Cut, count_passes, deal
from abreast.order.seeds import Purpose, derive
from abreast.pieces import Piece


class Place(NamedTuple):
    """Where reading begins."""

    seed: int
    epoch: int
    position: int = 0
    bookmark: Any = None
    """The state of a stream whose `state_dict` is trusted."""
    samples: int | None = 0
    """For `world.batches`, whose position counts batches: how many samples those held."""
    first_epoch: int = 0
    """The epoch in which the seed was drawn. A drawn seed means the same in any."""
    variant: int = 0
    """Tells apart passes that have the same epoch, since they are only looks."""

    def key(self, purpose: Purpose) -> int:
        key = derive(self.seed, purpose, self.epoch - self.first_epoch)
        return derive(key, self.variant) if self.variant else key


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


class Dealer(NamedTuple):
    """Says which rows of a batch are this rank's."""

    rank: int
    ranks: int
    micro_batch_size: int | None
    whole: bool = False
    """For `map`: forward passes go to the ranks in turn, and none is divided."""

    def cuts(self, batch: int, size: int) -> Sequence[Cut]:
        if not self.whole:
            return deal(size, self.micro_batch_size, rank=self.rank, ranks=self.ranks)
        cuts = deal(size, self.micro_batch_size, rank=0, ranks=1)
        return [cut for cut in cuts if (batch * len(cuts) + cut.number) % self.ranks == self.rank]

    def assemble(
        self, key: int, start: int, indices: list[Any], cuts: Sequence[Cut], data: Sequence[Any]
    ) -> Dealt:
        """Return the batch that begins at position `start`, given what `cuts` hold."""
        size = len(indices)
        shared = self.micro_batch_size is None and not self.whole
        holders = range(min(size, self.ranks)) if shared else (self.rank,)
        pieces = [
            Piece(
                loaded,
                cut.stop - cut.start,
                cut.number,
                cut.start if shared else 0,
                holders,
                indices[cut.start : cut.stop],
                derive(key, start + cut.start),
            )
            for cut, loaded in zip(cuts, data, strict=True)
        ]
        return Dealt(size, count_passes(size, self.micro_batch_size), pieces, indices, start + size)


class Source(Protocol):
    dataset: Any
    batch_size: int | None
    """None where the batches' sizes are not known beforehand."""
    may_differ: bool
    """Whether the user's code decides the order, so that ranks must compare their batches."""
    reads_ahead: bool
    """Whether workers load before a batch is asked for, so that taking one early shows nowhere."""
    orderers: Sequence[Any]
    """The user's objects that decide the order: samplers, or a stream."""

    def identity(self) -> dict[str, Any]:
        """Return what must be the same for a saved place to mean the same samples."""

    def count_batches(self) -> int | None:
        """Return how many batches an epoch has, if that can be known."""

    def is_through(self, position: int) -> bool:
        """Say whether the epoch is known to have no batch from `position` on."""

    def read(self, place: Place, dealer: Dealer) -> Generator[Dealt, None, None]:
        """Yield the rest of one epoch."""


def length_of(collection: Any) -> int | None:
    try:
        return len(collection)
    except (TypeError, NotImplementedError):
        return None


def batches_in(samples: int | None, batch_size: int, drop_last: bool) -> int | None:
    if samples is None:
        return None
    return samples // batch_size if drop_last else -(-samples // batch_size)


def is_stateful(thing: Any) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def forward_epoch(epoch: int, *things: Any) -> None:
    for thing in things:
        if callable(getattr(thing, "set_epoch", None)):
            thing.set_epoch(epoch)
