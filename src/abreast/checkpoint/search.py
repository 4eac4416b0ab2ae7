"""Find and read the checkpoint that a restore takes, in a directory that a job may be writing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from abreast.checkpoint import layout
from abreast.checkpoint.directory import Directory
from abreast.checkpoint.manifest import Damaged, Manifest, read_manifest
from abreast.checkpoint.places import Place
from abreast.errors import CheckpointError, warn

_ATTEMPTS = 20
_MOST_REASONS = 10


class Found(NamedTuple):
    folder: Place
    manifest: Manifest
    entries: dict[str, Any]


class _Overtaken(Exception):
    """The job that has the directory took a checkpoint away as it was being opened."""


def find(
    directory: Directory,
    name: str | None,
    names: Collection[str],
    is_finite: Callable[[dict[str, Any]], bool],
    damaged: Sequence[tuple[Manifest, str]] = (),
) -> Found | None:
    """Return the named checkpoint, or else the newest whole and finite one with these entries.

    Return None if there never was one. `is_finite` judges those whose manifest does not say.
    `damaged` has those in whose slices the ranks have found a fault, and what it is.
    """
    for _ in range(_ATTEMPTS):
        try:
            return _search(directory, name, names, is_finite, damaged)
        except _Overtaken:
            continue
        except OSError as error:
            raise CheckpointError(f"{directory.path} cannot be read: {error.strerror}.") from None
    raise CheckpointError(f"the checkpoints in {directory.path} change faster than they open.")


def _search(
    directory: Directory,
    name: str | None,
    names: Collection[str],
    is_finite: Callable[[dict[str, Any]], bool],
    damaged: Sequence[tuple[Manifest, str]],
) -> Found | None:
    reasons: dict[Place, str] = {}
    lacking = []
    for folder in directory.candidates(name):
        before = directory.storage.identity(folder)
        try:
            manifest = read_manifest(folder)
            if fault := next((how for known, how in damaged if known == manifest), None):
                raise Damaged(fault)
            finite = True if name is not None else manifest.label.finite
            if missing := [key for key in names if key not in manifest.names]:
                reasons[folder] = f"it has no entry for {missing}, only for {manifest.names}"
                lacking.append(folder)
                continue
            if finite is not False:
                entries = layout.read(folder, manifest, names)
                if finite or is_finite(entries):
                    if reasons:
                        warn(f"restoring {folder}, and not what is newer:{_listed(reasons)}")
                    return Found(folder, manifest, entries)
            reasons[folder] = "its parameters are not finite"
            directory.not_finite.add(folder)
        except Damaged as damage:
            if before is None or directory.storage.identity(folder) != before:
                raise _Overtaken from None
            reasons[folder] = str(damage)
            directory.damaged.add(folder)
    if not reasons:
        return None
    if len(lacking) == len(reasons):
        raise CheckpointError(
            f"{lacking[0]} {reasons[lacking[0]].removeprefix('it ')}. Nothing was changed. To "
            "start the rest afresh, restore with a checkpointer whose state leaves it out."
        )
    what = "every checkpoint" if name is None else f"the checkpoint {name!r}"
    how = "damaged" if directory.damaged >= reasons.keys() else "unfit to go on from"
    raise CheckpointError(
        f"{what} in {directory.path} is {how}:{_listed(reasons)}\n\n"
        "Put back a good copy, or move these away to start afresh."
    )


def _listed(reasons: dict[Place, str]) -> str:
    lines = [f"\n  {folder.name}: {reason}" for folder, reason in reasons.items()]
    if more := len(lines[_MOST_REASONS:]):
        lines[_MOST_REASONS:] = [f"\n  and {more} more"]
    return "".join(lines)
