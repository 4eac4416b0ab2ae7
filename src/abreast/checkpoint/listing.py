"""Say which checkpoints a directory holds. This takes no claim, and needs no torch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from abreast.checkpoint.bucket import storage_at
from abreast.checkpoint.manifest import (
    MANIFEST,
    OWN,
    SUFFIX,
    Damaged,
    Manifest,
    read_manifest,
    unreadable,
    verify,
)
from abreast.checkpoint.places import Place, Url
from abreast.checkpoint.storage import is_unnamed, serial_of
from abreast.errors import CheckpointError


class Listed(NamedTuple):
    name: str
    manifest: Manifest | None
    problem: str = ""

    @property
    def kind(self) -> str:
        if self.manifest is not None and self.manifest.label.rescue:
            return "rescue"
        return "regular" if is_unnamed(self.name) else "named"


def list_checkpoints(place: Place, *, verifies: bool) -> Iterator[Listed]:
    """The unnamed ones from old to new, then the named. `place` may be one checkpoint's folder."""
    names = (storage := storage_at(place)).names()
    if MANIFEST in names and _seems_ours(place):
        yield _examine(place, place.name, verifies)
        return
    if isinstance(place, Url):  # Or each of the user's own objects would cost a request.
        names = list({*names} & {*place.folders()})
    unnamed = sorted(filter(is_unnamed, names), key=serial_of)
    for name in (*unnamed, *sorted({*names} - {*unnamed})):
        listed = _examine(place / name, name, verifies)
        if not listed.problem:
            yield listed
            continue
        is_ours = listed.manifest or is_unnamed(name) or _seems_ours(place / name)
        # A job may have pruned or replaced it meanwhile.
        if is_ours and (folder := storage.find(name)) is not None:
            yield _examine(folder, name, verifies)


def _examine(folder: Place, name: str, verifies: bool) -> Listed:
    manifest = None
    try:
        manifest = read_manifest(folder)
        for file_name, listed in manifest.files.items() if verifies else ():
            try:
                with (folder / file_name).open("rb") as file:
                    verify(file_name, file, listed)
            except OSError as error:
                raise unreadable(folder / file_name, error) from None
    except Damaged as damage:
        return Listed(name, manifest, f"damaged: {damage}")
    except CheckpointError as error:
        return Listed(name, manifest, str(error))
    return Listed(name, manifest)


def _seems_ours(folder: Place) -> bool:
    try:
        with (folder / (OWN + SUFFIX)).open("rb"):
            return True
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
