"""A directory of checkpoints: how one comes and goes in a single step, and whose it is.

A folder has a checkpoint's name only while it is whole. Before and after, its name has one of
three prefixes, which tells the next job what to do with it if this one is killed.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from abreast.checkpoint import layout
from abreast.checkpoint.layout import Damaged, Label, Manifest
from abreast.checkpoint.lock import Lock
from abreast.errors import CheckpointError, ConfigError, warn
from abreast.runtime.log import say

_NEW, _REPLACED, _RETIRED = ".abreast-new-", ".abreast-replaced-", ".abreast-retired-"
_UNNAMED = re.compile(r"save-([0-9]{6,})(-step-[0-9]+)?")
_NAME = re.compile(r"[^\W_][\w .,=+@-]*")
_LONGEST_NAME = 200  # Bytes. With a prefix, it must fit a file system's 255.
# What says nothing of a file system: another job tidies, or the disk is in trouble just now.
_PASSING = (errno.ENOENT, errno.ESTALE, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)
# A Path has only one of the slashes left.
_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+:/")


def check_path(directory: object) -> str:
    path = os.fspath(directory) if isinstance(directory, (str, os.PathLike)) else None
    if not isinstance(path, str) or not path.strip():
        raise ConfigError(f"directory must be a path, such as 'runs/a', not {directory!r}.")
    if url := _URL.match(path):
        raise ConfigError(
            f"directory must be a path, and {url[0]}/... is a URL. Save to a disk or a mounted "
            "file system, as in world.checkpointer('runs/a', state), and copy from there."
        )
    return path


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
    """Only rank 0 has one, and only one thread uses it at a time.

    Reading it takes no lock and changes nothing. A job claims it before it writes.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, Lock(path)
        self.damaged: set[Path] = set()
        self.not_finite: set[Path] = set()
        """What a restore has found out about checkpoints, and their manifests do not say."""

    def make(self) -> None:
        missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            layout.sync_folder(folder.parent)

    def claim(self) -> None:
        if not self._lock.is_held():
            self.make()
            self.require_renames()
            self._lock.acquire()
            self._tidy()

    def has_checkpoints(self) -> bool:
        return any(os.path.exists(folder / layout.MANIFEST) for folder in self.path.iterdir())

    def require_renames(self) -> None:
        """Raise if a folder can be written here but not renamed, as on a mounted bucket."""
        before, after = (self.path / f"{_NEW}trial-{secrets.token_hex(8)}" for _ in range(2))
        is_written = False
        try:
            before.mkdir()
            (before / "file").write_bytes(b"trial")  # gcsfuse renames a folder that is empty.
            is_written = True
            os.rename(before, after)
        except OSError as error:
            if is_written and error.errno not in _PASSING:
                raise CheckpointError(
                    f"{self.path} cannot hold checkpoints: its file system does not rename folders "
                    f"({error.strerror}), which is how a checkpoint appears whole or not at all. "
                    "Mounted buckets often cannot (Mountpoint for S3; gcsfuse, unless the bucket "
                    "has a hierarchical namespace). Save to a disk or a network file system, as "
                    "in world.checkpointer('runs/a', state), and copy from there."
                ) from None
        finally:
            for folder in (before, after):
                shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        self._lock.release()

    def candidates(self, name: str | None) -> list[Path]:
        """Return the checkpoint of this name, or else the unnamed ones, the newest first."""
        try:
            return self._unnamed() if name is None else self._named(name)
        except FileNotFoundError:
            return []

    def plan(self, name: str | None, step: int | None) -> Path:
        """Return where the next checkpoint goes."""
        self.claim()
        if name is not None:
            self._require_ours(self.path / name)
            return self.path / name
        earlier = self._unnamed()
        serial = _serial(earlier[0]) + 1 if earlier else 1
        return self.path / (f"save-{serial:06}" + ("" if step is None else f"-step-{step}"))

    def publish(self, target: Path, entries: Mapping[str, Any], label: Label) -> None:
        """Make `target` whole and durable. After an error or a kill, all is as it was."""
        new, replaced = self.path / (_NEW + target.name), self.path / (_REPLACED + target.name)
        try:
            layout.write(new, entries, label)
            if target.exists():
                target.rename(replaced)
            new.rename(target)
            layout.sync_folder(self.path)
        finally:
            with suppress(OSError):  # It is tried again when the directory is next claimed.
                self._tidy()

    def prune(self, run: str, names: Collection[str], keep: int) -> None:
        """Delete this run's unnamed checkpoints, but for `keep` and the newest finite one."""
        has_finite, kept = False, 0
        for folder in self._unnamed():
            manifest = _manifest_of(folder)
            if manifest is None or folder in self.damaged or not manifest.is_of(run, names):
                continue
            if manifest.label.keep not in (None, keep):
                continue
            is_finite = manifest.label.finite is not False and folder not in self.not_finite
            # Until a finite one is found, one that may be finite stays. After that, one that is
            # not has been overtaken, and must not take a good one's place.
            if (is_finite and kept < keep) if has_finite else (is_finite or kept < keep):
                kept += 1
                has_finite |= manifest.label.finite is True
                continue
            try:
                self._discard(folder.rename(self.path / (_RETIRED + folder.name)))
            except OSError as error:
                warn(f"the old checkpoint {folder} cannot be deleted: {error.strerror}.")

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
        if os.path.lexists(target) and _manifest_of(target) is None:
            raise CheckpointError(
                f"{target} is in the way: it is not a checkpoint that this release can tell for "
                "its own, so it is not replaced. Move it, or save under another name."
            )

    def _tidy(self) -> None:
        """Finish or undo whatever was under way."""
        for folder in list(self.path.iterdir()):
            if folder.name.startswith(_NEW):
                with suppress(FileNotFoundError):  # Another job's trial, which it has removed.
                    shutil.rmtree(folder)
            elif folder.name.startswith(_RETIRED):
                self._discard(folder)
            elif folder.name.startswith(_REPLACED):
                name = folder.name.removeprefix(_REPLACED)
                if not (self.path / name).exists():
                    folder.rename(self.path / name)
                elif _makes_needless(self.path / name, folder):
                    self._discard(folder.rename(self.path / (_RETIRED + name)))
                else:
                    aside = folder.rename(self._free_name(f"{name}.earlier"))
                    say(f"the earlier checkpoint {name!r} is kept as {aside}.")

    def _discard(self, retired: Path) -> None:
        """Delete the files that we wrote, the manifest last, and set aside any others."""
        with suppress(Damaged, CheckpointError):
            for name in (*layout.read_manifest(retired).files, layout.MANIFEST):
                (retired / name).unlink(missing_ok=True)
        if not any(retired.iterdir()):
            retired.rmdir()
            return
        retired.rename(self._free_name(retired.name.removeprefix(_RETIRED) + ".leftovers"))

    def _free_name(self, stem: str) -> Path:
        places = (self.path / f"{stem}-{number}" for number in count(1))
        return next(place for place in places if not os.path.lexists(place))


def _serial(folder: Path) -> int:
    return int(folder.name.split("-")[1])


def _manifest_of(folder: Path) -> Manifest | None:
    """Return None unless this release can tell the folder for a checkpoint."""
    try:
        return None if folder.is_symlink() else layout.read_manifest(folder)
    except (Damaged, CheckpointError):
        return None


def _makes_needless(successor: Path, replaced: Path) -> bool:
    """A checkpoint takes the place only of its own run's, and never NaN that of numbers."""
    new, old = _manifest_of(successor), _manifest_of(replaced)
    if new is None or old is None or not old.is_of(new.label.run, new.names):
        return False
    return new.label.finite is not False or old.label.finite is False
