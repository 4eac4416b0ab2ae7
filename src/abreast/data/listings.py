"""Notice that ranks have listed their files, or other items, in different orders.

`os.listdir`, `glob` and sets promise no order, and an index then means another item on each rank.
Nothing here loads a sample or runs other code of the user's than `len`.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from abreast.comm.codec import is_plain
from abreast.comm.gathered import Gathered
from abreast.data.generators import attributes, reachable
from abreast.data.source import length_of
from abreast.errors import OutOfStep, call_site, rank_table

_MOST_COMPARED = 4096
_MOST_SORTED = 100_000
_MOST_LISTS = 16

Listings = dict[tuple[int, int], tuple[int, str]]
"""For each list: what it holds, and then a digest of its order and how it begins."""

_ADVICE = """\
Each index must mean the same item on every rank, or some items are lost and others repeated.
Give every rank all of them, in a fixed order:

    files = sorted(os.listdir(folder))"""


def listings_in(dataset: Any) -> Listings:
    """Sum up the lists that decide which item an index of `dataset` means."""
    things = [dataset] if _is_list(dataset) else list(reachable(dataset)) or [dataset]
    lengths = {length_of(x) for x in things if x is dataset or isinstance(x, Dataset)}
    found: Listings = {}
    for candidate in _lists(things):
        size = len(candidate)
        if len(found) == _MOST_LISTS:
            break
        if size < 2:
            continue
        if size in lengths and (names := _names(candidate[:: -(-size // _MOST_COMPARED)])):
            found[size, len(found)] = _order(names)
        elif size <= _MOST_SORTED and (keys := _keys(candidate, candidate is dataset)):
            # These may rightly differ between ranks, but not in their order alone.
            found[size, _order(sorted(keys))[0]] = _order(keys)
    return found


def require_one_order(name: str, listings: Gathered[Listings]) -> None:
    for key in listings.values[0] if listings.values[1:] else ():
        if len({theirs[key] for theirs in listings.values if key in theirs}) > 1:
            orders = {r: theirs[key] for r, theirs in listings.by_rank().items() if key in theirs}
            table = rank_table(
                {
                    r: f"{start}, ... (checksum {digest:08x})"
                    for r, (digest, start) in orders.items()
                }
            )
            raise OutOfStep(
                f"the ranks list different items, or list them in different orders, in {name} at "
                f"{call_site()}.\n\n{table}\n\n{_ADVICE}"
            )


def _is_list(thing: Any) -> bool:
    return type(thing) in (list, tuple)


def _lists(things: list[Any]) -> Iterator[Any]:
    for thing in things:
        if _is_list(thing) or (type(thing) in (Tensor, np.ndarray) and thing.ndim):
            yield thing
        elif isinstance(thing, TensorDataset):
            yield from attributes(thing).get("tensors", ())
        else:
            arrays = (x for x in attributes(thing).values() if type(x) is np.ndarray)
            yield from (x for x in arrays if x.ndim == 1 and x.dtype.kind in "OU")


def _path(item: Any) -> str | None:
    """Return the item's text, or that of its first field that has one."""
    fields = item.values() if type(item) is dict else item[:4] if _is_list(item) else (item,)
    return next((str(x) for x in fields if isinstance(x, (str, os.PathLike))), None)


def _names(items: Any) -> list[str]:
    """Without their folders, which may differ by host. Empty unless every item has a name."""
    names = []
    for item in () if isinstance(items, Tensor) else items:
        if (path := _path(item)) is None:
            return []
        names.append(path.rstrip("/").rpartition("/")[2])
    return names


def _keys(items: Any, is_dataset: bool) -> list[str]:
    """Return something short for each of a list of files or numbers, or each row of a tensor."""
    if isinstance(items, Tensor) and not (is_plain(items) and items.is_cpu):
        return []
    if isinstance(items, Tensor) or (isinstance(items, np.ndarray) and items.dtype.kind in "iuf"):
        if 0 in items.shape or len(items) > _MOST_COMPARED:
            return []
        middle = (slice(None), *(length // 2 for length in items.shape[1:]))
        return list(map(str, items[middle].tolist()))
    if is_dataset and all(type(item) in (int, float) for item in items):
        return list(map(str, items))
    path = _path(items[0])
    return _names(items) if path and (os.path.splitext(path)[1] or os.sep in path) else []


def _order(keys: Sequence[str]) -> tuple[int, str]:
    digest = zlib.crc32("\0".join(keys).encode(errors="replace"))
    return digest, ", ".join(key[:24] for key in keys[:3])
