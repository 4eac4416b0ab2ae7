"""`ShardedStream`: what the user says of a corpus. It reads nothing and keeps no place."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from numbers import Real
from typing import Any

from abreast.data.generators import attributes, reachable
from abreast.errors import ConfigError, call_site, whole_number
from abreast.nested import flatten

_NAMES = (str, bytes, os.PathLike)
_EXAMPLE = """\
    def read(path):
        with open(path, encoding="utf-8") as lines:
            yield from lines

    stream = abreast.ShardedStream(sorted(glob.glob("corpus/*.txt")), read)"""


class ShardedStream:
    """A corpus in shards, for `world.loader`. Each rank reads only those that feed its pieces.

    Args:
        shards: Paths, URLs or anything else, in the same order on every rank and in every run.
            Or a Hugging Face streaming dataset, which needs no `read`.
        read: Yields the samples of one shard: filtered, tokenised or packed as you like. They may
            depend on the shard and on random numbers, but not on what was read before.
        buffer: With `shuffle=True`, samples are shuffled in blocks of so many. A rank holds one
            block for each of its micro-batches.
    """

    __module__ = "abreast"

    def __init__(
        self,
        shards: Iterable[Any],
        read: Callable[[Any], Iterable[Any]] | None = None,
        *,
        buffer: int = 0,
    ) -> None:
        self.buffer = whole_number("buffer", buffer, least=0)
        if read is not None and not callable(read):
            raise _refuse(f"takes a function of a shard as `read`, not {read!r}:\n\n{_EXAMPLE}")
        self.shards: Sequence[Any]
        self.read: Callable[[Any], Iterable[Any]] = read or iter
        if callable(getattr(shards, "shard", None)) and hasattr(shards, "num_shards"):
            if attributes(shards).get("_distributed"):
                raise _refuse("divides the shards itself: leave out `split_dataset_by_node`.")
            self.shards = range(shards.num_shards)
            self.read = partial(_read_part, shards, self.read)
            self._names = _files_in(shards)
        else:
            self.shards = _listed(shards, read)
            self._names = list(map(_name, self.shards))

    @staticmethod
    def mix(streams: Iterable[ShardedStream], weights: Iterable[float]) -> ShardedStream:
        """Return a stream that takes each sample from one of `streams`, at random by `weights`."""
        return Mixture(streams, weights)

    def __iter__(self) -> Iterator[Any]:
        """Yield every sample, shard by shard, to have a look. A loader has an order of its own."""
        for shard in self.shards:
            yield from self.read(shard)

    def __repr__(self) -> str:
        return f"<ShardedStream of {self.describe()}>"

    def parts(self) -> list[ShardedStream]:
        """Return the streams that have shards: this one, or all that are mixed in it."""
        return [self]

    def describe(self) -> str:
        """Say which shards it has, so that other ones would be described otherwise."""
        digest = zlib.crc32(ascii(self._names).encode())
        first = f" from {self._names[0][-40:]}" if self._names and self._names[0] else ""
        return f"{len(self.shards)}{first} (checksum {digest:08x})"

    def name(self, index: int) -> str:
        """Name a shard for the user."""
        name = self._names[index] if len(self._names) == len(self.shards) else ""
        return f"shard {index} ({name[-300:]})" if name else f"shard {index}"


class Mixture(ShardedStream):
    def __init__(self, streams: Iterable[ShardedStream], weights: Iterable[float]) -> None:
        self.streams = [] if isinstance(streams, ShardedStream) else list(streams)
        if not self.streams or not all(isinstance(s, ShardedStream) for s in self.streams):
            raise _refuse("mixes a list of ShardedStreams, as in `mix([web, code], [3, 1])`.")
        given = weights.tolist() if hasattr(weights, "tolist") else weights
        self.weights = list(given) if isinstance(given, Iterable) else []
        is_sound = all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in self.weights)
        if len(self.weights) != len(self.streams) or not is_sound or not any(self.weights):
            raise _refuse(
                f"needs a weight for each of its {len(self.streams)} streams, none negative and "
                f"not all zero, but was given {weights!r}."
            )

    def __iter__(self) -> Iterator[Any]:
        for stream in self.streams:
            yield from stream

    def parts(self) -> list[ShardedStream]:
        return [part for stream in self.streams for part in stream.parts()]

    def describe(self) -> str:
        return f"a mix of [{'; '.join(stream.describe() for stream in self.streams)}]"


def _refuse(problem: str) -> ConfigError:
    return ConfigError(f"the ShardedStream at {call_site()} {problem}")


def _listed(shards: Any, read: Callable[[Any], Iterable[Any]] | None) -> Sequence[Any]:
    if hasattr(shards, "to_iterable_dataset"):
        raise _refuse("takes a streaming dataset: `dataset.to_iterable_dataset(num_shards=64)`.")
    if isinstance(shards, (*_NAMES, Mapping, Set)) or not isinstance(shards, Iterable):
        given = repr(shards) if isinstance(shards, _NAMES) else f"a {type(shards).__name__}"
        raise _refuse(f"takes a list of shards in a fixed order, not {given}:\n\n{_EXAMPLE}")
    listed = list(shards)
    if not listed:
        raise _refuse("was given no shards. Does your pattern match any file?")
    for shard in listed:
        if isinstance(shard, Iterator):
            raise _refuse(
                f"was given a {type(shard).__name__} as a shard, which can be read only once. "
                f"Give it what a shard is opened from:\n\n{_EXAMPLE}"
            )
        if read is None and (
            isinstance(shard, (*_NAMES, Mapping)) or not isinstance(shard, Iterable)
        ):
            raise _refuse(f"needs `read`, which yields the samples of a shard:\n\n{_EXAMPLE}")
    return listed


def _read_part(dataset: Any, read: Callable[[Any], Iterable[Any]], index: int) -> Iterable[Any]:
    return read(dataset.shard(num_shards=dataset.num_shards, index=index))


def _name(shard: Any) -> str:
    """Return the shard's text and numbers. A `repr` may hold an address, which no run repeats."""
    if isinstance(shard, list) and len(shard) > 8:  # The samples themselves, or many files.
        return f"{_name(shard[:2])}, ... {len(shard)} in all"
    if isinstance(shard, range):
        return repr(shard)
    fields = [shard] if isinstance(shard, _NAMES) else attributes(shard) or shard
    leaves = flatten(fields)[0]
    return ", ".join(str(leaf) for leaf in leaves if isinstance(leaf, (*_NAMES, Real)))


def _files_in(dataset: Any) -> list[str]:
    """Return the files that a Hugging Face dataset passes to its readers."""
    things = (attributes(thing).get("kwargs") for thing in reachable(dataset))
    lists = (x for kwargs in things if type(kwargs) is dict for x in kwargs.values())
    leaves = (leaf for x in lists if isinstance(x, list) for leaf in flatten(x)[0])
    return [str(leaf) for leaf in leaves if isinstance(leaf, _NAMES)]
