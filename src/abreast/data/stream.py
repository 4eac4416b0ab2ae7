"""Read an `IterableDataset`: every rank reads all of it, and keeps its share."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from abreast.comm.codec import is_plain, raw
from abreast.data.balance import Speeds
from abreast.data.carried import Carried
from abreast.data.collating import Collated, Collator
from abreast.data.dealing import Dealer, Dealt, Hand
from abreast.data.lengths import measure
from abreast.data.source import (
    Place,
    batches_in,
    forward_epoch,
    is_stateful,
    length_of,
    no_whole_batch,
    yes_or_no,
)
from abreast.data.workers import Workers, loading_device
from abreast.errors import ConfigError
from abreast.nested import flatten
from abreast.order.seeds import Purpose, derive
from abreast.runtime.randomness import Snapshot, seed_all


class Stream:
    """An iterable whose every item draws random numbers that depend on its position alone.

    It starts at `position`: from `bookmark` if there is one, else by skipping. `on_skip` sees
    each item that is skipped.
    """

    def __init__(
        self,
        iterable: Any,
        key: int,
        position: int,
        bookmark: Any,
        device: torch.device,
        on_skip: Callable[[Any], None] | None = None,
    ) -> None:
        self._iterable, self._device = iterable, device
        self._key, self.position = key, 0
        if bookmark is not None:
            self._iterable.load_state_dict(copy.deepcopy(bookmark))
            self.position = position
        with Snapshot(self._device):
            seed_all(derive(key), device)
            self._items = iter(iterable)
        while self.position < position and (items := self.take(min(position - self.position, 64))):
            if on_skip is not None:
                for item in items:
                    on_skip(item)

    def take(self, most: int) -> list[Any]:
        items: list[Any] = []
        with Snapshot(self._device):
            for _ in range(most):
                seed_all(derive(self._key, self.position), self._device)
                try:
                    items.append(next(self._items))
                except StopIteration:
                    break
                self.position += 1
        return items

    def bookmark(self) -> Any:
        return copy.deepcopy(self._iterable.state_dict())


def check_trust(stream: Any, trust_state_dict: bool) -> bool:
    if yes_or_no("trust_state_dict", trust_state_dict) and not is_stateful(stream):
        raise ConfigError(
            f"trust_state_dict=True needs a stream with `state_dict` and `load_state_dict`, and "
            f"this {type(stream).__name__} is none. Leave it out."
        )
    return trust_state_dict


class _Order(NamedTuple):
    """Asks for the next batch. Number 0 opens the stream."""

    number: int
    place: Place
    dealer: Dealer
    speeds: Speeds | None
    reading: int
    """Tells apart iterations that are under way at once."""
    carried: dict[str, Any]


class _Read(NamedTuple):
    """A batch, or with no `size`, the end of the stream."""

    start: int = 0
    size: int = 0
    hand: Hand = Hand((), 0)
    data: Sequence[Collated] = ()
    bookmark: Any = None
    digest: int | None = None
    carried: dict[str, Any] | None = None


class _Reader:
    """Reads batches, here or in a worker."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        drop_last: bool,
        collate: Callable[[list[Any]], Any] | None,
        length: Callable[[Any], Any] | None,
        device: torch.device,
        is_trusted: bool,
    ) -> None:
        self._dataset, self._batch_size, self._drop_last = dataset, batch_size, drop_last
        self._length, self._is_trusted = length, is_trusted
        self._collator, self._device = Collator(collate), device
        self.streams: dict[int, Stream] = {}
        self.carried: Carried | None = None
        """Set if a worker keeps its stream from epoch to epoch, out of a checkpoint's sight."""

    def __getitem__(self, order: _Order) -> _Read | None:
        place = order.place
        if order.number == 0:
            if self.carried is not None:
                self.carried.put(order.carried)
            with Snapshot(self._device):
                seed_all(place.key(Purpose.SAMPLER), self._device)
                forward_epoch(place.epoch, self._dataset)
            self.streams[order.reading] = Stream(
                self._dataset,
                place.key(Purpose.SAMPLE),
                place.position,
                place.bookmark,
                self._device,
            )
        stream = self.streams.get(order.reading)
        samples = stream.take(self._batch_size) if stream else []
        if stream is None:
            return None
        # Once the stream has begun, so that an epoch which is broken off leaves its mark too.
        is_over = len(samples) < (self._batch_size if self._drop_last else 1)
        carried = self.carried.take() if self.carried and (is_over or not order.number) else None
        if is_over:
            del self.streams[order.reading]
            if samples and stream.position == len(samples):
                raise no_whole_batch(len(samples), self._batch_size)
            return _Read(carried=carried)
        start, digest, data = stream.position - len(samples), _digest(samples), []
        seed = partial(seed_all, device=self._device)
        with Snapshot(self._device):
            lengths = None
            if self._length is not None:
                seed(derive(place.key(Purpose.COLLATE), start, 0))
                lengths = measure(self._length, samples, start)
                digest = zlib.crc32(lengths.tobytes(), digest)
            hand = order.dealer.hand(order.number, len(samples), lengths, order.speeds)
            for cut in hand.cuts:
                key = derive(place.key(Purpose.COLLATE), start + hand.first_row(cut))
                data.append(self._collator(list(hand.pick(samples, cut)), seed, key))
        bookmark = stream.bookmark() if self._is_trusted else None
        return _Read(start, len(samples), hand, data, bookmark, digest, carried)


def _digest(samples: list[Any]) -> int:
    """Sum up a batch by its ends: enough to notice a stream that shards itself."""
    digest = len(samples)
    for leaf in flatten((samples[0], samples[-1]))[0]:
        if isinstance(leaf, Tensor):
            digest = zlib.crc32(raw(leaf), digest) if is_plain(leaf) else digest
        elif isinstance(leaf, (str, bytes, int, float)):
            digest = zlib.crc32(ascii(leaf).encode(), digest)
        elif hasattr(leaf, "tobytes") and getattr(leaf, "dtype", None) != np.dtype(object):
            digest = zlib.crc32(leaf.tobytes(), digest)
    return digest


class StreamSource:
    may_differ = True
    reads_ahead = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        drop_last: bool,
        collate: Callable[[list[Any]], Any] | None,
        lengths: Callable[[Any], Any] | None,
        options: dict[str, Any],
        device: torch.device,
        trust_state_dict: bool,
    ) -> None:
        self.dataset, self._drop_last = dataset, drop_last
        self.orderers: Sequence[Any] = (dataset,)
        self.batch_size: int | None = batch_size
        self.may_drop = collate not in (None, default_collate)
        device = loading_device(device, options)
        self._reader = _Reader(
            dataset,
            batch_size,
            drop_last,
            collate,
            lengths,
            device,
            check_trust(dataset, trust_state_dict),
        )
        # A stream cannot be divided without being read, and one that divides itself among
        # workers would give an order that depends on their number. So one worker reads it.
        one = {"num_workers": min(options.get("num_workers", 0), 1)}
        self._workers = Workers(self._reader, dataset, options | one)
        self._readings, self.prefetched = count(), self._workers.prefetched
        self.lengths = None if lengths is None else "a function"
        if options.get("persistent_workers"):
            self._reader.carried = Carried(dataset)

    def identity(self) -> dict[str, Any]:
        return {"length": length_of(self.dataset), "order": "stream"}

    def count_batches(self) -> int | None:
        return batches_in(length_of(self.dataset), self.batch_size or 1, self._drop_last)

    def is_through(self, position: int) -> bool:
        return False

    def read(
        self, place: Place, dealer: Dealer, speeds: Iterator[Speeds | None]
    ) -> Generator[Dealt, None, None]:
        reading, key = next(self._readings), place.key(Purpose.LOOP)
        carried = self._reader.carried
        state = carried.take() if carried else {}
        orders = (
            _Order(n, place, dealer, next(speeds), reading, {} if n else state) for n in count()
        )
        try:
            with closing(self._workers.load(orders)) as loaded:
                for batch in loaded:
                    start, size, hand, data, bookmark, digest, theirs = batch
                    if carried and theirs is not None:
                        carried.put(theirs)
                    if not size:
                        return
                    dealt = dealer.assemble(
                        key, start, list(range(start, start + size)), hand, data
                    )
                    yield dealt._replace(bookmark=bookmark, digest=digest)
        finally:
            self._reader.streams.pop(reading, None)
