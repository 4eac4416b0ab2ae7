"""Read a map-style dataset, in our order or in that of the user's sampler."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice, tee
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from abreast.data.balance import Speeds
from abreast.data.dealing import Dealer, Dealt, Hand
from abreast.data.fetching import Fetcher, Order
from abreast.data.lengths import LengthTable
from abreast.data.source import Place, batches_in, forward_epoch, length_of, no_whole_batch
from abreast.data.workers import Workers, loading_device
from abreast.order.permutation import shuffled
from abreast.order.seeds import Purpose, derive
from abreast.runtime.randomness import Snapshot, seed_all, with_own_numbers

_INDICES_AT_ONCE = 8192
_NO_CUT = (None,)


class IndexedSource:
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None,
        *,
        shuffle: bool,
        drop_last: bool,
        sampler: Iterable[Any] | None,
        batch_sampler: Iterable[Iterable[Any]] | None,
        collate: Callable[[list[Any]], Any] | None,
        lengths: Any,
        options: dict[str, Any],
        device: torch.device,
    ) -> None:
        self.dataset, self.batch_size, self._device = dataset, batch_size, device
        self._shuffle, self._drop_last = shuffle, drop_last
        self._sampler, self._batch_sampler = sampler, batch_sampler
        samplers = sampler, batch_sampler, getattr(batch_sampler, "sampler", None)
        self.orderers: Sequence[Any] = [thing for thing in samplers if thing is not None]
        self.may_differ = sampler is not None or batch_sampler is not None
        self.may_drop = collate not in (None, default_collate)
        self._fetcher = Fetcher(dataset, collate, loading_device(device, options))
        self._workers = Workers(self._fetcher, dataset, options)
        self.reads_ahead, self.prefetched = self._workers.count > 0, self._workers.prefetched
        self._table = None if lengths is None else LengthTable(lengths, length_of(dataset))
        self.lengths = None if self._table is None else f"checksum {self._table.digest:08x}"

    def identity(self) -> dict[str, Any]:
        order = "sampler" if self.may_differ else "shuffled" if self._shuffle else "in order"
        return {"length": length_of(self.dataset), "order": order}

    def count_batches(self) -> int | None:
        if self.batch_size is None:
            return length_of(self._batch_sampler)
        return batches_in(self._count_samples(), self.batch_size, self._drop_last)

    def is_through(self, position: int) -> bool:
        samples = self._count_samples()
        if samples is None or self.batch_size is None:
            return False
        return not batches_in(max(samples - position, 0), self.batch_size, self._drop_last)

    def _count_samples(self) -> int | None:
        return length_of(self.dataset if self._sampler is None else self._sampler)

    def read(
        self, place: Place, dealer: Dealer, speeds: Iterator[Speeds | None]
    ) -> Generator[Dealt, None, None]:
        with Snapshot(self._device):
            seed_all(place.key(Purpose.SAMPLER), self._device)
            forward_epoch(place.epoch, self.dataset, *self.orderers)
        self._fetcher.epoch = place.epoch
        if self._drop_last and 0 < (samples := self._count_samples() or 0) < (self.batch_size or 0):
            raise no_whole_batch(samples, self.batch_size or 0)
        # The workers run ahead through one copy of the plan, and we follow through the other.
        ahead, plan = tee(self._hands(place, dealer, speeds))
        keys = place.epoch, place.key(Purpose.SAMPLE), place.key(Purpose.COLLATE)
        # A batch of which this rank has nothing still takes a turn, or workers in search of a
        # piece could run through an endless sampler.
        orders = (
            cut and Order(*keys, hand.pick(positions, cut), hand.pick(indices, cut))
            for positions, indices, hand in ahead
            for cut in hand.cuts or _NO_CUT
        )
        key = place.key(Purpose.LOOP)
        with closing(self._workers.load(orders)) as loaded:
            for positions, indices, hand in plan:
                data = [next(loaded) for _ in hand.cuts or _NO_CUT][: len(hand.cuts)]
                dealt = dealer.assemble(key, positions.start, indices, hand, data)
                if self.may_differ:
                    dealt = dealt._replace(digest=zlib.crc32(repr(indices).encode()))
                yield dealt

    def _hands(
        self, place: Place, dealer: Dealer, speeds: Iterator[Speeds | None]
    ) -> Iterator[tuple[range, list[Any], Hand]]:
        for number, (start, indices) in enumerate(self._batches(place)):
            size, lengths = len(indices), None if self._table is None else self._table(indices)
            yield (
                range(start, start + size),
                indices,
                dealer.hand(number, size, lengths, next(speeds)),
            )

    def _batches(self, place: Place) -> Iterator[tuple[int, list[Any]]]:
        """Yield each batch's position and indices."""
        if not self.may_differ:
            yield from self._own_batches(place)
            return
        start, seed = 0, derive(place.key(Purpose.SAMPLER))
        for indices in with_own_numbers(self._sampled(), seed, self._device):
            skipped = max(place.position - start, 0)
            if indices[skipped:]:
                yield start + skipped, indices[skipped:]
            start += len(indices)

    def _sampled(self) -> Iterator[list[Any]]:
        if self._batch_sampler is not None:
            yield from ([_plain(index) for index in batch] for batch in self._batch_sampler)
            return
        assert self._sampler is not None
        stream = map(_plain, self._sampler)
        while indices := list(islice(stream, self.batch_size)):
            if len(indices) == self.batch_size or not self._drop_last:
                yield indices

    def _own_batches(self, place: Place) -> Iterator[tuple[int, list[Any]]]:
        size, step, key = len(self.dataset), self.batch_size, place.key(Purpose.SHUFFLE)
        assert step is not None
        stride = max(_INDICES_AT_ONCE // step, 1) * step
        for first in range(place.position, size, stride):
            last = min(first + stride, size)
            block = shuffled(size, key, first, last) if self._shuffle else list(range(first, last))
            for start in range(0, len(block), step):
                if start + step <= len(block) or not self._drop_last:
                    yield first + start, block[start : start + step]


def _plain(index: Any) -> Any:
    return index.tolist() if isinstance(index, (Tensor, np.generic)) and not index.ndim else index
