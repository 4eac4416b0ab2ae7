"""A run's checkpoints: which is the newest, and how one comes and goes in a single step.

A folder has a checkpoint's name only while it is whole. Before and after, its name has one of
three prefixes, which tells the next job what to do with it if this one is killed.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from abreast.checkpoint import layout
from abreast.checkpoint.layout import Damaged
from abreast.checkpoint.lock import Lock
from abreast.errors import CheckpointError, ConfigError, warn

_NEW, _REPLACED, _RETIRED = ".abreast-new-", ".abreast-replaced-", ".abreast-retired-"
_UNNAMED = re.compile(r"save-([0-9]{6,})(-step-[0-9]+)?")
_NAME = re.compile(r"[^\W_][\w .,=+@-]*")
_LONGEST_NAME = 200  # Bytes. With a prefix, it must fit a file system's 255.
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT)


def check_name(what: str, name: object) -> str:
    """Return a name that is safe for a file or a folder, and cannot leave the directory."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME:
        raise ConfigError(
            f"{name!r} cannot name {what}. A name is a string, not a path, of at most "
            f"{_LONGEST_NAME} bytes: a letter or a digit, then those, spaces and any of _.,=+@-"
        )
    return name


def is_unnamed(name: str) -> bool:
    return _UNNAMED.fullmatch(name) is not None


class Directory:
    """Only rank 0 has one, and only one thread uses it at a time."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, Lock(path)
        self._damaged: set[Path] = set()
        self._is_known = False
        """Whether this job has looked at the checkpoints that were here before it."""

    def open(self) -> None:
        """Claim the directory. One that can only be read is good for restoring."""
        try:
            self._claim()
        except OSError as error:
            if error.errno not in _READ_ONLY or not os.access(self.path, os.R_OK | os.X_OK):
                reason = "it is a file" if error.errno == errno.EEXIST else error.strerror
                raise CheckpointError(f"{self.path} cannot hold checkpoints: {reason}.") from None

    def close(self) -> None:
        self._lock.release()

    def find(self, name: str | None) -> tuple[Path, list[str]] | None:
        """Return a verified checkpoint and its entries, or None if there never was one."""
        self.open()
        self._is_known = True
        candidates = self._unnamed() if name is None else self._named(name)
        problems: list[str] = []
        for folder in candidates:
            try:
                entries = layout.verify(folder)
            except Damaged as damage:
                self._damaged.add(folder)
                problems.append(f"\n  {folder.name}: {damage}")
                continue
            if problems:
                warn(f"restoring {folder}, because what is newer is damaged:{''.join(problems)}")
            return folder, entries
        if problems:
            what = "every checkpoint" if name is None else f"the checkpoint {name!r}"
            raise CheckpointError(
                f"{what} in {self.path} is damaged:{''.join(problems)}\n\n"
                "Put back a copy, or move what is damaged away to start afresh."
            )
        return None

    def plan(self, name: str | None, step: int | None) -> Path:
        """Return where the next checkpoint goes."""
        self._claim()
        if name is not None:
            self._require_ours(self.path / name)
            return self.path / name
        earlier = self._unnamed()
        if earlier and not self._is_known:
            warn(
                f"{self.path} holds checkpoints of an earlier run, and this one saves there "
                "without having restored, so `keep` will delete them. Call `restore()` to go on "
                "from them, or use another directory."
            )
        self._is_known = True
        serial = _serial(earlier[0]) + 1 if earlier else 1
        return self.path / (f"save-{serial:06}" + ("" if step is None else f"-step-{step}"))

    def publish(
        self, target: Path, entries: Mapping[str, Any], *, step: int | None, ranks: int
    ) -> None:
        """Make `target` whole and durable. After an error or a kill, all is as it was."""
        new, replaced = self.path / (_NEW + target.name), self.path / (_REPLACED + target.name)
        try:
            layout.write(new, entries, step=step, ranks=ranks)
            if target.exists():
                target.rename(replaced)
            new.rename(target)
            layout.sync_folder(self.path)
        finally:
            with suppress(OSError):  # It is tried again when the directory is next claimed.
                self._tidy()

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep` unnamed checkpoints that are ours and not damaged."""
        ours = [f for f in self._unnamed() if f not in self._damaged and _is_ours(f)]
        for folder in ours[keep:]:
            try:
                self._discard(folder.rename(self.path / (_RETIRED + folder.name)))
            except OSError as error:
                warn(f"the old checkpoint {folder} cannot be deleted: {error.strerror}.")

    def _claim(self) -> None:
        if not self._lock.is_held():
            missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            for folder in missing:
                layout.sync_folder(folder.parent)
            self._lock.acquire()
            self._tidy()

    def _unnamed(self) -> list[Path]:
        """The newest first, by serial number: clocks jump, and a rollback takes steps back."""
        return sorted(
            (f for f in self.path.iterdir() if is_unnamed(f.name)), key=_serial, reverse=True
        )

    def _named(self, name: str) -> list[Path]:
        # The second is there if a kill came between two renames and nobody could tidy since.
        folders = self.path / name, self.path / (_REPLACED + name)
        return [folder for folder in folders if os.path.lexists(folder)][:1]

    def _require_ours(self, target: Path) -> None:
        if os.path.lexists(target) and not _is_ours(target):
            raise CheckpointError(
                f"{target} is in the way: it is not a checkpoint that this release can tell for "
                "its own, so it is not replaced. Move it, or save under another name."
            )

    def _tidy(self) -> None:
        """Finish or undo whatever was under way."""
        for folder in list(self.path.iterdir()):
            if folder.name.startswith(_NEW):
                shutil.rmtree(folder)
            elif folder.name.startswith(_RETIRED):
                self._discard(folder)
            elif folder.name.startswith(_REPLACED):
                name = folder.name.removeprefix(_REPLACED)
                if (self.path / name).exists():
                    self._discard(folder.rename(self.path / (_RETIRED + name)))
                else:
                    folder.rename(self.path / name)

    def _discard(self, retired: Path) -> None:
        """Delete the files that we wrote, the manifest last, and set aside any others."""
        with suppress(Damaged, CheckpointError):
            for name in (*layout.listed_files(retired), layout.MANIFEST):
                (retired / name).unlink(missing_ok=True)
        if not any(retired.iterdir()):
            retired.rmdir()
            return
        name = retired.name.removeprefix(_RETIRED)
        places = (self.path / f"{name}.leftovers-{number}" for number in count(1))
        retired.rename(next(place for place in places if not os.path.lexists(place)))


def _serial(folder: Path) -> int:
    return int(folder.name.split("-")[1])


def _is_ours(folder: Path) -> bool:
    try:
        return not folder.is_symlink() and bool(layout.listed_files(folder))
    except (Damaged, CheckpointError):
        return False
