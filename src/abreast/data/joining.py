"""Join what the function of a `map` has returned for each piece."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from operator import is_
from typing import Any

from abreast.comm import rows
from abreast.errors import ConfigError, call_site, group_ranks
from abreast.nested import Structure, flatten
from abreast.pieces import Piece

_NAME = "world.map(fn, loader)"


def rows_of(result: Any, piece: Piece) -> int:
    """Return the length that a list with one entry for each sample has, or -1 if there is none.

    There is none in the piece's own `[x, y]`, even if it has two samples.
    """
    is_pieces = type(result) is type(piece.data) is list and all(map(is_, result, piece.data))
    return -1 if is_pieces and _may_be_columns(result) else piece.size


def join(results: list[tuple[Any, int]], pad: float | None) -> Any:
    """Each result comes with `rows_of` it."""
    by_sample = _lists_by_sample(results)
    parts = [rows.split(result, _NAME, 0, whole=by_sample) for result, _ in results]
    structure = parts[0][1]
    paths = structure.paths("fn(piece)")

    def complain(path: str, found: Mapping[int, str], advice: str) -> ConfigError:
        kinds = list(group_ranks(found).items())[:4]
        table = "\n".join(f"  piece {places[0]}: {text}" for text, places in kinds)
        return ConfigError(f"{_NAME} at {call_site()} cannot join {path}.\n\n{table}\n\n{advice}")

    outlines = {place: ", ".join(theirs.paths("x")) for place, (_, theirs) in enumerate(parts)}
    if len(set(outlines.values())) > 1:
        raise complain("its results", outlines, "fn must return the same structure every time.")
    columns = zip(*(leaves for leaves, _ in parts), strict=True)
    return structure.rebuild(
        rows.join(column, path, 0, pad, complain)
        for column, path in zip(columns, paths, strict=True)
    )


def _lists_by_sample(results: list[tuple[Any, int]]) -> set[int]:
    """Return the ids of the lists that have one entry for each sample, in every piece."""
    found = [dict(_lists(flatten(result)[1], size, ())) for result, size in results]
    ids = set()
    for path in found[0]:
        if not all(path in theirs for theirs in found):
            continue
        if all(_may_be_columns(theirs[path]) for theirs in found):
            size = results[0][1]
            raise ConfigError(
                f"{_NAME} at {call_site()} cannot tell how to join a list of {size} tensors with "
                f"{size} rows each, for a piece of {size} samples. If each is one sample's, return "
                "`torch.stack(tensors)`. If each has a row for every sample, return "
                "`tuple(tensors)`."
            )
        ids |= {id(theirs[path]) for theirs in found}
    return ids


def _lists(structure: Structure, size: int, path: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    if isinstance(structure.original, list) and len(structure.keys) == size:
        yield path, structure.original
        return
    for key, child in zip(structure.keys, structure.children, strict=True):
        yield from _lists(child, size, (*path, key))


def _may_be_columns(entries: list[Any]) -> bool:
    return all(tuple(getattr(entry, "shape", ()))[:1] == (len(entries),) for entry in entries)
