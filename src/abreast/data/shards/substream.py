"""A sub-stream: the samples that feed one micro-batch of every batch, and a place among them.

There is a fixed number of them, so what each gives does not depend on who runs it. A place is a
few numbers, from which the same samples follow as if reading had never stopped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from abreast.data.shards.stream import Mixture, ShardedStream
from abreast.errors import ConfigError, DataError, call_site
from abreast.order.permutation import shuffled
from abreast.order.seeds import Purpose, derive


class Reading(NamedTuple):
    """How one sub-stream is read."""

    number: int
    of: int
    shuffle: bool
    is_endless: bool
    rank: int
    seed: Callable[[int], None]
    """Seeds all that `read` may draw from."""


def open_substream(
    stream: ShardedStream, reading: Reading, key: int, place: Any
) -> SubStream | MixedSubStream:
    """`place` is None at the start. No shard is opened until a sample is asked for."""
    if isinstance(stream, Mixture):
        return MixedSubStream(stream, reading, key, place)
    return SubStream(stream, reading, key, place)


class SubStream:
    """Reads the shards that are dealt to it, one after the other, block by block."""

    def __init__(self, stream: ShardedStream, reading: Reading, key: int, place: Any) -> None:
        self._stream, self._reading, self._key = stream, reading, key
        self._buffer = stream.buffer if reading.shuffle else 0
        # Its epoch, how many of its shards are through, and how many samples of the next.
        self._epoch, self._turn, self._offset, self._used = map(int, place or (0, 0, 0, 0))
        self._block: list[Any] = []
        """What is left of the block, the next sample last. `_used` counts the rest."""
        self._block_start = (self._epoch, self._turn, self._offset)
        self._samples: Iterator[Any] | None = None
        self._empty: set[int] = set()
        """The shards that have had no sample, since the last that had."""

    def place(self) -> list[int]:
        start = self._block_start if self._used else (self._epoch, self._turn, self._offset)
        return [*start, self._used]

    def take(self, most: int, key: int) -> list[Any]:
        """Return the next samples. There are fewer than `most` only if it has run dry."""
        samples: list[Any] = []
        while len(samples) < most and (self._block or self._refill(most - len(samples))):
            samples.append(self._block.pop())
            self._used = self._used + 1 if self._block else 0
        return samples

    def _refill(self, wanted: int) -> bool:
        while True:
            self._block_start = (self._epoch, self._turn, self._offset)
            block = self._read_on(self._buffer or wanted)
            if self._used and len(block) <= self._used:
                raise DataError(
                    f"rank {self._reading.rank} cannot find its saved place, since the shards "
                    "give fewer samples than they did. Give them the content that they had."
                )
            if block or not self._reading.is_endless:
                break
            if len(self._empty) == len(self._stream.shards):
                raise ConfigError(
                    f"the loader at {call_site()} cannot reach its steps, since `read` gives no "
                    f"sample from any of its shards: {self._stream.describe()}."
                )
            self._epoch, self._turn = self._epoch + 1, 0
        if self._buffer:
            key = derive(self._key, Purpose.SAMPLER, self._reading.number, *self._block_start)
            block = [block[index] for index in shuffled(len(block), key, 0, len(block))]
        self._block = block[self._used :][::-1]
        return bool(block)

    def _read_on(self, most: int) -> list[Any]:
        """Return the next samples of this epoch, in the order of their shards."""
        samples: list[Any] = []
        while len(samples) < most and (dealt := self._dealt()):
            shard, first, stride = dealt
            if self._samples is None:
                self._samples = self._open(shard)
            for sample in self._samples:
                if self._offset % stride == first:
                    samples.append(sample)
                self._offset += 1
                if len(samples) == most:
                    break
            else:
                self._empty.add(shard)
                if self._offset:
                    self._empty.clear()
                self._samples, self._turn, self._offset = None, self._turn + 1, 0
        return samples

    def _dealt(self) -> tuple[int, int, int] | None:
        """Return the shard whose turn it is, and the first and the stride of our samples in it."""
        shards, of = len(self._stream.shards), self._reading.of
        # Seats move on, or the shards of a seat that has more would be seen less often, for good.
        seat = (self._reading.number + self._epoch) % of
        if shards < of:
            position, first = seat % shards, seat // shards
            stride, is_through = len(range(position, of, shards)), self._turn > 0
        else:
            position, first = seat + self._turn * of, 0
            stride, is_through = 1, position >= shards
        if is_through:
            return None
        if self._reading.shuffle:
            key = derive(self._key, Purpose.SHUFFLE, self._epoch)
            (position,) = shuffled(shards, key, position, position + 1)
        return position, first, stride

    def _open(self, shard: int) -> Iterator[Any]:
        key = derive(self._key, Purpose.SAMPLE, self._epoch, shard)
        return _samples_of(self._stream, shard, self._reading, key, self._offset)


def _samples_of(
    stream: ShardedStream, shard: int, reading: Reading, key: int, skipped: int
) -> Iterator[Any]:
    """Each sample's random numbers depend on its position, since sub-streams take turns."""
    count = 0
    try:
        reading.seed(derive(key))
        for sample in stream.read(stream.shards[shard]):
            count += 1
            if count > skipped:
                yield sample
            reading.seed(derive(key, count))
    except Exception as error:
        raise DataError(
            f"rank {reading.rank} cannot read {stream.name(shard)}"
            + (f" beyond its first {count} samples" if count else "")
            + f": {type(error).__name__}: {error}"
        ) from error
    if count < skipped:
        raise DataError(
            f"rank {reading.rank} cannot find its saved place, after {skipped} samples of "
            f"{stream.name(shard)}, which now has {count}. Give it the content that it had."
        )


class MixedSubStream:
    """Draws each sample from its sub-stream of one of the mixed streams."""

    def __init__(self, mixture: Mixture, reading: Reading, key: int, place: Any) -> None:
        self._weights = np.array(mixture.weights, np.float64)
        self._parts = [
            open_substream(stream, reading, derive(key, Purpose.SOURCE, k), place and place[k])
            for k, stream in enumerate(mixture.streams)
        ]

    def place(self) -> list[Any]:
        return [part.place() for part in self._parts]

    def take(self, most: int, key: int) -> list[Any]:
        """`key` decides the draws. Those that fall on a stream that has run dry are made anew."""
        samples: list[Any] = []
        weights = self._weights.copy()
        while len(samples) < most and weights.any():
            key = derive(key, Purpose.SOURCE)
            points = [derive(key, row) >> 11 for row in range(most - len(samples))]
            bounds = np.cumsum(weights)
            draws = np.searchsorted(bounds / bounds[-1] * 2.0**53, points, side="right").tolist()
            taken = {}
            for k in sorted(set(draws)):
                taken[k] = self._parts[k].take(draws.count(k), derive(key, Purpose.SOURCE, k))[::-1]
                weights[k] *= len(taken[k]) == draws.count(k)
            samples += [taken[k].pop() for k in draws if taken[k]]
        return samples
