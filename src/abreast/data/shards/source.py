"""Run a rank's sub-streams, here or in its workers, and make batches of all ranks' pieces."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.data.balance import Speeds
from abreast.data.collating import Collated, Collator
from abreast.data.dealing import Dealer, Dealt
from abreast.data.generators import OwnGenerators, among, attributes, reachable
from abreast.data.shards.stream import Mixture, ShardedStream
from abreast.data.shards.substream import MixedSubStream, Reading, SubStream, open_substream
from abreast.data.source import Place
from abreast.data.workers import Workers, loading_device
from abreast.errors import warn
from abreast.order.plan import Cut, count_passes, deal
from abreast.order.seeds import Purpose, derive
from abreast.pieces import Piece
from abreast.runtime.randomness import Snapshot, seed_all
from abreast.runtime.torch_private import outside_any_worker


class _Start(NamedTuple):
    """Where a rank's sub-streams begin."""

    rank: int
    is_endless: bool
    places: Sequence[tuple[Cut, Any]]


class _Order(NamedTuple):
    """Asks a worker for the next piece of each of its sub-streams."""

    reading: int
    """Tells apart iterations that are under way at once."""
    batch: int
    sample_key: int
    collate_key: int
    start: _Start | None


class _Read(NamedTuple):
    number: int
    size: int
    place: Any
    collated: Collated


class _Reader:
    """Works here or in a worker."""

    def __init__(
        self,
        stream: ShardedStream,
        substreams: int,
        shuffle: bool,
        collate: Callable[[list[Any]], Any] | None,
        device: torch.device,
    ) -> None:
        self._stream, self._substreams, self._shuffle = stream, substreams, shuffle
        self._collator, self._device = Collator(collate), device
        self.running: dict[int, dict[Cut, SubStream | MixedSubStream]] = {}

    @cached_property
    def _own(self) -> OwnGenerators:
        """The generators that `read` and `collate_fn` keep."""
        reads = [part.read for part in self._stream.parts()]
        things = list(reachable(*reads, self._collator.collate))
        # These decide which file a shard of a shuffled Hugging Face dataset is.
        theirs = (x for x in things if type(x).__module__.startswith("datasets."))
        spared = {id(value) for thing in theirs for value in attributes(thing).values()}
        return OwnGenerators(among(thing for thing in things if id(thing) not in spared))

    def _seed(self, seed: int) -> None:
        seed_all(seed, self._device)
        if self._own:
            self._own.seed(seed)

    def __getitem__(self, order: _Order) -> list[_Read]:
        if order.start is not None:
            self._begin(order, order.start)
        pieces = []
        with Snapshot(self._device), self._own:
            for cut, substream in self.running[order.reading].items():
                key = derive(order.collate_key, order.batch, cut.number)
                # Libraries that see a worker divide their shard once more, and samples are lost.
                with outside_any_worker():
                    samples = substream.take(cut.stop - cut.start, derive(key, Purpose.SOURCE))
                self._seed(key)
                collated = self._collator(samples, self._seed, key) if samples else Collated(None)
                pieces.append(_Read(cut.number, len(samples), substream.place(), collated))
        return pieces

    def _begin(self, order: _Order, start: _Start) -> None:
        places = start.places
        if worker := get_worker_info():
            places = places[worker.id :: worker.num_workers]
            self.running.clear()  # It serves one iteration at a time.
        how = (self._substreams, self._shuffle, start.is_endless, start.rank, self._seed)
        self.running[order.reading] = {
            cut: open_substream(self._stream, Reading(cut.number, *how), order.sample_key, place)
            for cut, place in places
        }


class ShardedSource:
    """Its bookmark holds the batches done, and each sub-stream's place."""

    may_differ = may_drop = reads_ahead = False
    prefetched = 0
    lengths: str | None = None
    orderers: Sequence[Any] = ()

    def __init__(
        self,
        scope: Scope,
        stream: ShardedStream,
        batch_size: int,
        micro_batch_size: int,
        *,
        shuffle: bool,
        is_endless: bool,
        collate: Callable[[list[Any]], Any] | None,
        options: dict[str, Any],
    ) -> None:
        self.dataset: Any = stream
        self.batch_size: int | None = batch_size
        self._scope, self._is_endless = scope, is_endless
        self._sizes = batch_size, micro_batch_size
        self._substreams = count_passes(batch_size, micro_batch_size)
        self._identity = {
            "order": "shuffled shards" if shuffle else "shards",
            "shards": stream.describe(),
            "sub-streams (batch_size / micro_batch_size)": self._substreams,
            "buffer": ", ".join(str(part.buffer * shuffle) for part in stream.parts()),
        }
        weights = str(stream.weights) if isinstance(stream, Mixture) else "none"
        self._next = Call("next(loader)", (("weights", weights),))
        device = loading_device(scope.device, options)
        self._reader = _Reader(stream, self._substreams, shuffle, collate, device)
        self._workers = Workers(self._reader, stream, options)
        self._readings = count()
        fewest = min(len(part.shards) for part in stream.parts())
        if fewest < self._substreams and scope.rank == 0:
            warn(
                f"a batch has {self._substreams} micro-batches, and the number of shards is only "
                f"{fewest}, so each shard is read up to {-(-self._substreams // fewest)} times in "
                f"an epoch. To have it read once, use {self._substreams} shards or more."
            )

    def identity(self) -> dict[str, Any]:
        return dict(self._identity)

    def count_batches(self) -> int | None:
        return None

    def is_through(self, position: int) -> bool:
        return False

    def read(
        self, place: Place, dealer: Dealer, speeds: Iterator[Speeds | None]
    ) -> Generator[Dealt, None, None]:
        done, places = place.bookmark or (0, [None] * self._substreams)
        key, position = place.key(Purpose.LOOP), place.position
        with closing(self._load(place, dealer, done, places)) as loaded:
            for batch, own in enumerate(loaded, done + 1):
                report = [(x.size, x.size - len(x.collated.dropped), x.place) for x in own]
                reports = self._scope.world.agree(self._next, report).by_rank()
                sizes, kept, places = zip(*(x for of in reports.values() for x in of), strict=True)
                if not any(sizes):
                    return
                pieces = []
                for number, size, _, (data, dropped, *_) in own:
                    start = position + sum(sizes[:number])
                    rows = [start + row for row in range(size) if row not in dropped]
                    if rows:  # The fixed tree needs numbers without a gap.
                        before, seed = sum(map(bool, kept[:number])), derive(key, start)
                        pieces.append(Piece(data, len(rows), before, 0, (dealer.rank,), rows, seed))
                start, position = position, position + sum(sizes)
                counts = [sum(bool(size) for _, size, _ in of) for of in reports.values()]
                if any(counts):
                    yield Dealt(
                        sum(kept),
                        sum(counts),
                        pieces,
                        list(range(start, position)),
                        position,
                        bookmark=[batch, list(places)],
                        leader=list(map(bool, counts)).index(True),
                        is_ragged=not all(kept) and len(set(counts)) > 1,
                    )

    def _load(
        self, place: Place, dealer: Dealer, done: int, places: Sequence[Any]
    ) -> Generator[list[_Read], None, None]:
        """Yield this rank's pieces of each batch, without end."""
        cuts = deal(*self._sizes, rank=dealer.rank, ranks=dealer.ranks)
        is_endless = self._is_endless and not dealer.whole
        start = _Start(dealer.rank, is_endless, [(cut, places[cut.number]) for cut in cuts])
        reading, workers = next(self._readings), self._workers.count or 1
        keys = place.key(Purpose.SAMPLE), place.key(Purpose.COLLATE)
        # torch gives orders to its workers in turn, so each gets one for every batch.
        orders = (
            _Order(reading, batch, *keys, start if batch == done else None)
            for batch in count(done)
            for _ in range(workers)
        )
        try:
            with closing(self._workers.load(orders)) as loaded:
                while True:
                    pieces = [piece for theirs in islice(loaded, workers) for piece in theirs]
                    yield sorted(pieces, key=lambda piece: piece.number)
        finally:
            self._reader.running.pop(reading, None)
