"""What a loader needs of the thing that it reads, and how batches are dealt to ranks."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from abreast.data.collating import Collated
from abreast.errors import ConfigError, call_site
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
    may_drop: bool | None = None
    """Whether `collate_fn` drops samples, if this rank knows. `size` still counts those."""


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
        self,
        key: int,
        start: int,
        indices: list[Any],
        cuts: Sequence[Cut],
        data: Sequence[Collated],
    ) -> Dealt:
        """Return the batch that begins at position `start`, given what `cuts` hold."""
        size = len(indices)
        shared = self.micro_batch_size is None and not self.whole
        holders = range(min(size, self.ranks)) if shared else (self.rank,)
        pieces, may_drop = [], None
        for cut, loaded in zip(cuts, data, strict=True):
            own = indices[cut.start : cut.stop]
            if loaded.dropped:
                own = [index for row, index in enumerate(own) if row not in loaded.dropped]
            offset, seed = cut.start if shared else 0, derive(key, start + cut.start)
            pieces.append(Piece(loaded.data, len(own), cut.number, offset, holders, own, seed))
            if not may_drop and loaded.may_drop is not None:
                may_drop = loaded.may_drop
        passes = count_passes(size, self.micro_batch_size)
        return Dealt(size, passes, pieces, indices, start + size, may_drop=may_drop)


class Source(Protocol):
    dataset: Any
    batch_size: int | None
    """None where the batches' sizes are not known beforehand."""
    may_differ: bool
    """Whether the user's code decides the order, so that ranks must compare their batches."""
    may_drop: bool
    """Whether a `collate_fn` of the user's could make pieces smaller than they were dealt."""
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


def yes_or_no(name: str, value: Any) -> bool:
    """Return an argument as a bool. A string such as "False" would count as true."""
    if not (value is None or isinstance(value, (int, np.bool_))) or value not in (None, 0, 1):
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def length_of(collection: Any) -> int | None:
    try:
        return len(collection)
    except (TypeError, NotImplementedError):
        return None


def batches_in(samples: int | None, batch_size: int, drop_last: bool) -> int | None:
    if samples is None:
        return None
    return samples // batch_size if drop_last else -(-samples // batch_size)


def no_whole_batch(samples: int, batch_size: int) -> ConfigError:
    return ConfigError(
        f"the loader at {call_site()} has no batch: drop_last=True leaves out all {samples} "
        f"samples, since batch_size={batch_size} counts those of all ranks together. Lower "
        "batch_size, or leave out drop_last."
    )


def is_stateful(thing: Any) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def forward_epoch(epoch: int, *things: Any) -> None:
    for thing in things:
        if callable(getattr(thing, "set_epoch", None)):
            thing.set_epoch(epoch)
