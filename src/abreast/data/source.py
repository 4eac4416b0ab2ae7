"""What a loader needs of the thing that it reads."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from abreast.data.balance import Speeds
from abreast.data.dealing import Dealer, Dealt
from abreast.errors import ConfigError, call_site
from abreast.order.seeds import Purpose, derive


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
    prefetched: int
    """At most how many batches are dealt before they are read."""
    lengths: str | None
    """Sums up the samples' lengths, if batches are cut by them."""
    orderers: Sequence[Any]
    """The user's objects that decide the order: samplers, or a stream."""

    def identity(self) -> dict[str, Any]:
        """Return what must be the same for a saved place to mean the same samples."""

    def count_batches(self) -> int | None:
        """Return how many batches an epoch has, if that can be known."""

    def is_through(self, position: int) -> bool:
        """Say whether the epoch is known to have no batch from `position` on."""

    def read(
        self, place: Place, dealer: Dealer, speeds: Iterator[Speeds | None]
    ) -> Generator[Dealt, None, None]:
        """Yield the rest of one epoch. Take one of `speeds` to deal each batch."""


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
