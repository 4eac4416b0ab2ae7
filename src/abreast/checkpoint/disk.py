"""Checkpoints on a file system: the commit is the renaming of a folder.

A folder has a checkpoint's name only while it is whole. Before and after, its name has one of
three prefixes, which tells the next job what to do with it if this one is killed.
"""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from abreast.checkpoint.lock import Lock
from abreast.checkpoint.manifest import MANIFEST, Damaged, read_manifest
from abreast.checkpoint.places import Place, sync_folder
from abreast.checkpoint.storage import NEW, RETIRED, Storage, makes_needless
from abreast.errors import CheckpointError
from abreast.runtime.log import say

_REPLACED = ".abreast-replaced-"
# What says nothing of a file system: another job tidies, or the disk is in trouble just now.
_PASSING = (errno.ENOENT, errno.ESTALE, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


class Disk(Storage):
    path: Path

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, Lock(path)

    def open(self) -> None:
        self._make()
        # One that has checkpoints may be for restoring alone. It is tried when it is claimed.
        if not any(os.path.exists(folder / MANIFEST) for folder in self.path.iterdir()):
            self._require_renames()

    def prepare(self) -> None:
        self._make()
        self._require_renames()

    def names(self) -> list[str]:
        with suppress(FileNotFoundError):
            return [name for name in os.listdir(self.path) if not name.startswith(".")]
        return []

    def find(self, name: str) -> Path | None:
        # The second is there if a kill came between two renames and nobody could tidy since.
        folders = self.path / name, self.path / (_REPLACED + name)
        return next(filter(os.path.lexists, folders), None)

    def identity(self, folder: Place) -> object:
        with suppress(FileNotFoundError):
            status = os.lstat(self.path / folder.name)
            return status.st_ino, status.st_ctime_ns
        return None

    def begin(self, name: str) -> Path:
        (new := self.path / (NEW + name)).mkdir()
        return new

    def commit(self, name: str, draft: Place) -> bool:
        if (target := self.path / name).exists():
            target.rename(self.path / (_REPLACED + name))
        (self.path / draft.name).rename(target)
        sync_folder(self.path)
        return False

    def delete(self, name: str) -> None:
        self._discard((self.path / name).rename(self.path / (RETIRED + name)))

    def tidy(self) -> None:
        for folder in list(self.path.iterdir()):
            if folder.name.startswith(NEW):
                with suppress(FileNotFoundError):  # Another job's trial, which it has removed.
                    shutil.rmtree(folder)
            elif folder.name.startswith(RETIRED):
                self._discard(folder)
            elif folder.name.startswith(_REPLACED):
                name = folder.name.removeprefix(_REPLACED)
                if not (self.path / name).exists():
                    folder.rename(self.path / name)
                elif makes_needless(self.path / name, folder):
                    self._discard(folder.rename(self.path / (RETIRED + name)))
                else:
                    aside = folder.rename(self.path / self.free_name(f"{name}.earlier"))
                    say(f"the earlier checkpoint {name!r} is kept as {aside}.")

    def _discard(self, retired: Path) -> None:
        """Delete the files that we wrote, the manifest last, and set aside any others."""
        with suppress(Damaged, CheckpointError):
            for name in (*read_manifest(retired).files, MANIFEST):
                (retired / name).unlink(missing_ok=True)
        if not any(retired.iterdir()):
            retired.rmdir()
            return
        stem = retired.name.removeprefix(RETIRED) + ".leftovers"
        retired.rename(self.path / self.free_name(stem))

    def _make(self) -> None:
        missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            sync_folder(folder.parent)

    def _require_renames(self) -> None:
        """Raise if a folder can be written here but not renamed, as on a mounted bucket."""
        before, after = (self.path / f"{NEW}trial-{secrets.token_hex(8)}" for _ in range(2))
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
                    "has a hierarchical namespace). Give the bucket's URL instead, as in "
                    "world.checkpointer('s3://bucket/runs/a', state)."
                ) from None
        finally:
            for folder in (before, after):
                shutil.rmtree(folder, ignore_errors=True)
