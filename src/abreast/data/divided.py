"""Make batches of data that the user has already divided by rank."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DistributedSampler

from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.data.balance import Speeds
from abreast.data.dealing import Dealer, Dealt
from abreast.data.sizes import Guess, Guesser, require_certainty
from abreast.data.source import Place, forward_epoch
from abreast.data.stream import Stream, check_trust
from abreast.errors import ConfigError, whole_number
from abreast.order.seeds import Purpose, derive
from abreast.pieces import Piece

_NEXT = Call("`for batch in world.batches(...)`")


class DividedSource:
    """Its position counts batches, since the ranks' samples have no common order."""

    batch_size: int | None = None
    may_differ = may_drop = reads_ahead = False
    prefetched = 0
    lengths: str | None = None

    def __init__(
        self,
        scope: Scope,
        iterable: Iterable[Any],
        accumulate: int,
        size: Callable[[Any], int] | None,
        trust_state_dict: bool,
        epochs_told: WeakKeyDictionary[Any, int],
    ) -> None:
        """`epochs_told` has the last epoch that earlier sources told a `DistributedSampler`."""
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise ConfigError(f"world.batches takes an iterable, not a {type(iterable).__name__}.")
        self._scope, self._iterable, self._size = scope, iterable, size
        self._guess = Guesser(iterable, self.own_batch_size())
        self._accumulate = whole_number("accumulate", accumulate, least=1)
        self._is_trusted = check_trust(iterable, trust_state_dict)
        self._epoch, self._told = 0, (iterable, getattr(iterable, "sampler", None))
        self.orderers: Sequence[Any] = (*self._told, getattr(iterable, "batch_sampler", None))
        self._epochs_told, self._epochs_before = epochs_told, 0
        sampler = self._told[1]
        if isinstance(sampler, DistributedSampler) and epochs_told.get(sampler) == sampler.epoch:
            self._epoch, self._epochs_before = sampler.epoch, sampler.epoch + 1
        self.dataset = getattr(iterable, "dataset", iterable)

    def identity(self) -> dict[str, Any]:
        return {"order": "divided", "ranks": self._scope.size, "accumulate": self._accumulate}

    def own_batch_size(self) -> int | None:
        """Return that of the user's loader on this rank, if it says."""
        owners = self._iterable, getattr(self._iterable, "batch_sampler", None)
        sizes = (getattr(owner, "batch_size", None) for owner in owners)
        return next((size for size in sizes if type(size) is int), None)

    def count_batches(self) -> int | None:
        return None

    def is_through(self, position: int) -> bool:
        return False

    def read(
        self, place: Place, dealer: Dealer, speeds: Iterator[Speeds | None]
    ) -> Generator[Dealt, None, None]:
        self._forward_epoch(place.epoch)
        rank, position = dealer.rank, place.position
        skipped: list[int] = []
        stream = Stream(
            self._iterable,
            derive(place.key(Purpose.SOURCE), rank),
            position * self._accumulate,
            place.bookmark and place.bookmark[rank],
            self._scope.device,
            lambda item: skipped.append(self._measure(item).size),
        )
        samples = place.samples or 0
        if position and not place.bookmark:
            samples = self._check_replay(place, sum(skipped))
        while True:
            taken = stream.take(self._accumulate)
            guesses = list(map(self._measure, taken))
            items = [(x, guess.size) for x, guess in zip(taken, guesses, strict=True) if guess.size]
            report = (
                bool(taken),
                guesses,
                stream.bookmark() if self._is_trusted else None,
            )
            reports = self._scope.world.agree(_NEXT, report).by_rank().values()
            alive, measured, bookmarks = zip(*reports, strict=True)
            if not any(alive):
                return
            require_certainty(dict(enumerate(measured)))
            sizes = [[guess.size for guess in theirs if guess.size] for theirs in measured]
            position += 1
            samples += sum(map(sum, sizes))
            passes = max(map(len, sizes))
            pieces = []
            for number, (item, size) in enumerate(items):
                holders = [r for r, theirs in enumerate(sizes) if len(theirs) > number]
                offset = sum(sizes[r][number] for r in holders if r < rank)
                seed = derive(place.key(Purpose.LOOP), position, number, rank)
                pieces.append(Piece(item, size, number, offset, holders, None, seed))
            if passes:
                yield Dealt(
                    sum(map(sum, sizes)),
                    passes,
                    pieces,
                    None,
                    position,
                    bookmark=list(bookmarks) if any(b is not None for b in bookmarks) else None,
                    leader=[len(theirs) for theirs in sizes].index(passes),
                    samples=samples,
                )

    def _measure(self, item: Any) -> Guess:
        if self._size is None:
            return self._guess(item)
        return Guess(whole_number("size(item)", self._size(item), least=0), (), True, True)

    def _check_replay(self, place: Place, own: int) -> int:
        """Return how many samples all ranks have skipped, if those are the ones that were done."""
        skipped = round(self._scope.world.agree(_NEXT, amount=own).total)
        if place.samples not in (None, skipped):
            raise ConfigError(
                f"world.batches was saved after {place.position} batches that held "
                f"{place.samples} samples, but now they hold {skipped}, so going on would skip or "
                "repeat some. Give your loader the batch size and the data that it had, or leave "
                "it out of the state to start its epoch afresh."
            )
        return skipped

    def _forward_epoch(self, epoch: int) -> None:
        """Tell a `DistributedSampler` and its like of the epoch, unless the user does."""
        epoch += self._epochs_before
        for thing in self._told:
            if getattr(thing, "epoch", self._epoch) == self._epoch:
                forward_epoch(epoch, thing)
                if isinstance(thing, DistributedSampler):
                    self._epochs_told[thing] = epoch
        self._epoch = epoch
