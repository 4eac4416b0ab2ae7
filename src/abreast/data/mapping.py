"""`map` and `imap`: apply a function to each item once, on some rank, and keep the order."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from itertools import islice
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from abreast.comm import objects
from abreast.comm.fingerprint import Call
from abreast.comm.objects import check_rank
from abreast.comm.scope import Scope
from abreast.data.joining import join, rows_of
from abreast.data.listings import listings_in, require_one_order
from abreast.data.loader import Loader, same_order
from abreast.data.progress import Progress
from abreast.data.seeding import Seeds
from abreast.errors import ConfigError, call_site, whole_number
from abreast.order.seeds import Purpose, derive
from abreast.pieces import Piece
from abreast.runtime.randomness import Snapshot, seed_all

# How far `imap` runs ahead, for each rank.
_BATCHES_AHEAD = 4
_ITEMS_AHEAD = 32
_CLAIM_SECONDS = 0.002
_SAME_ITEMS = "Every rank must pass the same items."

_Numbered = list[tuple[Any, Any]]
"""Each result with its place, and with `rows_of` it if it is a loader's."""


class Mapper:
    """`store` holds the counter from which ranks claim items."""

    def __init__(self, scope: Scope, store: dist.Store | None, seeds: Seeds) -> None:
        self._scope, self._store, self._seeds = scope, store, seeds

    def map(
        self,
        fn: Callable[[Any], Any],
        items: Any,
        seed: int | None,
        dst: int | None,
        pad: float | None,
    ) -> Any:
        results = list(self._results("world.map(fn, items)", fn, items, seed, dst, bounded=False))
        if dst is not None and dst != self._scope.rank:
            return None
        if isinstance(items, Loader) and results:
            return join(results, pad)
        return [result for result, _ in results]

    def imap(
        self, fn: Callable[[Any], Any], items: Any, seed: int | None, dst: int | None
    ) -> Iterator[Any]:
        results = self._results("world.imap(fn, items)", fn, items, seed, dst, bounded=True)
        return (result for result, _ in results)

    def _results(
        self,
        name: str,
        fn: Callable[[Any], Any],
        items: Any,
        seed: int | None,
        dst: int | None,
        bounded: bool,
    ) -> Iterator[Any]:
        scope = self._scope
        scope.enter(name)
        if dst is not None:
            name = f"{name[:-1]}, dst={check_rank(scope, 'dst', dst)})"
        if isinstance(items, (DataLoader, Set, Mapping)) or not (
            isinstance(items, Iterable) or hasattr(items, "__getitem__")
        ):
            raise ConfigError(
                f"{name} at {call_site()} cannot take a {type(items).__name__}. It takes "
                "`world.loader(dataset, batch_size)`, or a list or the like, in the same order "
                "on every rank."
            )
        seed = self._seeds.draw() if seed is None else whole_number("seed", seed, least=0)
        if isinstance(items, Loader):
            window = _BATCHES_AHEAD * scope.size if bounded else sys.maxsize
            rounds = self._over_loader(name, fn, items, window, seed)
        else:
            window = _ITEMS_AHEAD * scope.size if bounded else sys.maxsize
            rounds = self._over_items(name, fn, items, window, seed)
        return self._in_order(name, rounds, dst)

    def _in_order(
        self, name: str, rounds: Iterator[tuple[Call, _Numbered]], dst: int | None
    ) -> Iterator[Any]:
        for call, own in rounds:
            objects.rehearse(self._scope, call, own)
            reports = objects.gather(self._scope.world, call, own, dst)
            numbered = sorted((pair for theirs in reports for pair in theirs), key=lambda p: p[0])
            yield from (result for _, result in numbered)
            self._scope.enter(name)

    def _apply(self, fn: Callable[[Any], Any], item: Any, seed: int, size: int | None) -> Any:
        scope = self._scope
        seed_all(seed, scope.device)
        with scope.by_itself(size):
            result = fn(item)
        scope.heartbeat.work += 1
        return result

    def _over_loader(
        self, name: str, fn: Callable[[Any], Any], loader: Loader, window: int, seed: int
    ) -> Iterator[tuple[Call, _Numbered]]:
        with closing(loader.read_for_map(name, seed)) as batches:
            count = window
            while count == window:
                own, count, digest = [], 0, 0
                with self._scope.serving():
                    for count, dealt in enumerate(islice(batches, window), 1):
                        digest = derive(digest, dealt.digest or 0)
                        own += self._over_pieces(fn, dealt.pieces, count)
                yield same_order(name, digest), own

    def _over_pieces(
        self, fn: Callable[[Any], Any], pieces: Sequence[Piece], batch: int
    ) -> _Numbered:
        own: _Numbered = []
        with Snapshot(self._scope.device), torch.no_grad():
            for piece in pieces:
                result = self._apply(fn, piece.data, piece.seed, piece.size)
                own.append(((batch, piece.number), (result, rows_of(result, piece))))
        return own

    def _over_items(
        self, name: str, fn: Callable[[Any], Any], items: Any, window: int, seed: int
    ) -> Iterator[tuple[Call, _Numbered]]:
        scope, done = self._scope, 0
        with closing(Progress(scope, None, "items")) as progress:
            for start, numbers, content in _windows(items, window):
                length = len(items) if content is items else start + len(numbers)
                call = Call(name, (("len(items)", str(length)),), _SAME_ITEMS)
                is_new = scope.size > 1 and (content is not items or not start)
                gathered = scope.world.agree(call, (seed, listings_in(content) if is_new else {}))
                require_one_order(name, gathered.select(itemgetter(1)))
                key = derive(gathered.values[0][0], Purpose.MAP)
                progress.begin("map", done, length if content is items else None)
                counter, own = f"map/{scope.heartbeat.entered}", []
                with Snapshot(scope.device), scope.serving():
                    for place in self._claim(call, counter, len(numbers)):
                        item = content[numbers[place]]
                        result = self._apply(fn, item, derive(key, start + place), None)
                        own.append((place, (result, None)))
                        # Items are claimed in order, so the earlier ones are done or under way.
                        more = start + place + 1 - done
                        progress.advance(more, more)
                        done += more
                yield call, own
                if scope.rank == 0 and scope.size > 1 and self._store is not None:
                    self._store.delete_key(counter)

    def _claim(self, call: Call, counter: str, total: int) -> Iterator[int]:
        """Yield the places that fall to this rank, which takes the next whenever it is free."""
        scope = self._scope
        if scope.size == 1 or self._store is None:
            yield from range(total)
            return
        amount = 1
        while True:
            with scope.heartbeat.asking_rank_0(call):
                stop = self._store.add(counter, amount)
            started = time.monotonic()
            yield from range(stop - amount, min(stop, total))
            if stop >= total:
                return
            # A claim is a round trip, so take more at once of items that are quicker than that.
            is_quick = time.monotonic() - started < _CLAIM_SECONDS
            fair = (total - stop) // (4 * scope.size)
            amount = max(1, min(2 * amount if is_quick else amount // 2, fair))


def _windows(items: Any, window: int) -> Iterator[tuple[int, range, Sequence[Any]]]:
    """Yield the number of each window's first item, and which items of what it consists of."""
    if hasattr(items, "__getitem__") and hasattr(items, "__len__") and not _is_stream(items):
        for start in range(0, len(items) or 1, window):
            yield start, range(start, min(start + window, len(items))), items
        return
    stream, start = iter(items), 0
    while True:
        content = list(islice(stream, window))
        yield start, range(len(content)), content
        if len(content) < window:
            return
        start += window


def _is_stream(items: Any) -> bool:
    # A pandas column is indexed by label, not by position.
    return isinstance(items, torch.utils.data.IterableDataset) or hasattr(items, "iloc")
