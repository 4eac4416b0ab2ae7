"""Checkpoints under a URL, where nothing is renamed: the manifest comes last, and is the commit.

An empty object beside a folder marks it while it is written or deleted. That tells our unfinished
work from a damaged checkpoint or somebody's files, and shows in one listing.
"""

from __future__ import annotations

import secrets
from collections.abc import Collection
from contextlib import suppress

from abreast.checkpoint.disk import Disk
from abreast.checkpoint.lease import Lease
from abreast.checkpoint.manifest import MANIFEST, manifest_of
from abreast.checkpoint.places import Place, Url
from abreast.checkpoint.storage import NEW, RETIRED, Storage, makes_needless
from abreast.runtime.log import say

_OPEN = ".abreast-open-"


def storage_at(place: Place) -> Storage:
    return Bucket(place) if isinstance(place, Url) else Disk(place)


class Bucket(Storage):
    path: Url

    def __init__(self, path: Url) -> None:
        self.path, self.lock = path, Lease(path)

    def open(self) -> None:
        # A bucket that does not exist lists like a prefix that is empty.
        if not self._listing():
            (trial := self.path / f"{_OPEN}.trial-{secrets.token_hex(8)}").write_bytes(b"")
            trial.unlink()

    def prepare(self) -> None:
        pass

    def names(self) -> list[str]:
        listing = self._listing()
        return [name for name in listing if name[0] != "." and self._stands(name, listing)]

    def find(self, name: str) -> Url | None:
        listing, before = self._listing(), None
        while listing != before:  # A job may be moving it from the one folder to the other.
            if NEW + name in listing and manifest_of(new := self.path / (NEW + name)):
                return new
            if self._stands(name, listing):
                return self.path / name
            listing, before = self._listing(), listing
        return None

    def identity(self, folder: Place) -> object:
        if not self._stands(folder.name, self._listing()):
            return None
        with suppress(FileNotFoundError):
            return (folder / MANIFEST).read_bytes()
        return None if folder.name.startswith(NEW) else b""

    def begin(self, name: str) -> Url:
        if name in self._listing():  # That one stands until its successor is whole.
            return self.path / (NEW + name)
        (self.path / (_OPEN + name)).write_bytes(b"")
        return self.path / name

    def commit(self, name: str, draft: Place) -> bool:
        if draft.name != name:
            self._replace(name)
            return True
        with suppress(OSError):  # With its manifest, the checkpoint stands in any case.
            (self.path / (_OPEN + name)).unlink()
            return True
        return False

    def delete(self, name: str) -> None:
        folder, marker = self.path / name, self.path / (RETIRED + name)
        marker.write_bytes(b"")
        if manifest := manifest_of(folder):
            for file in (*manifest.files, MANIFEST):
                (folder / file).unlink()
        if others := folder.files():
            aside = self.path / self.free_name(f"{name}.leftovers")
            for file in others:
                (folder / file).copy_to(aside / file)
                (folder / file).unlink()
        folder.rmdir()
        marker.unlink()

    def tidy(self) -> None:
        listing = self._listing()
        for name in _marked(_OPEN, listing):
            if manifest_of(self.path / name) is None:
                _clear(self.path / name)
            (self.path / (_OPEN + name)).unlink()
        for name in _marked(RETIRED, listing):
            self.delete(name)
        for name in _marked(NEW, listing):
            self._replace(name)

    def _listing(self) -> set[str]:
        return {found.name for found in self.path.iterdir()}

    def _stands(self, name: str, listing: Collection[str]) -> bool:
        if name not in listing or RETIRED + name in listing:
            return False
        return _OPEN + name not in listing or manifest_of(self.path / name) is not None

    def _replace(self, name: str) -> None:
        """Copy the successor into place, if it is whole. Until that is done, readers take it."""
        new, target = self.path / (NEW + name), self.path / name
        if (manifest := manifest_of(new)) and manifest != (old := manifest_of(target)):
            if old and not makes_needless(new, target):
                self._copy(target, aside := self.free_name(f"{name}.earlier"))
                say(f"the earlier checkpoint {name!r} is kept as {self.path / aside}.")
            self.delete(name)
            self._copy(new, name)
        _clear(new)

    def _copy(self, source: Url, name: str) -> None:
        (marker := self.path / (_OPEN + name)).write_bytes(b"")
        for file in sorted(source.files(), key=MANIFEST.__eq__):
            (source / file).copy_to(self.path / name / file)
        marker.unlink()


def _marked(prefix: str, listing: Collection[str]) -> list[str]:
    return [
        name.removeprefix(prefix) for name in listing if name.startswith(prefix) and name != prefix
    ]


def _clear(folder: Url) -> None:
    for file in sorted(folder.files(), key=MANIFEST.__ne__):
        (folder / file).unlink()
    folder.rmdir()
