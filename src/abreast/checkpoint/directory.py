"""A directory of checkpoints: what the next one is called, which are kept, and whose they are."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from abreast.checkpoint import layout
from abreast.checkpoint.bucket import storage_at
from abreast.checkpoint.manifest import Label, manifest_of
from abreast.checkpoint.places import Place
from abreast.checkpoint.storage import is_unnamed, serial_of
from abreast.errors import CheckpointError, ConfigError, warn

_NAME = re.compile(r"[^\W_][\w .,=+@-]*")
_LONGEST_NAME = 200  # Bytes. With a prefix, it must fit a file system's 255.


More = Callable[[Place], Mapping[str, Any]]
"""Has further files written into a draft, by any rank, and returns what the manifest must list."""


class StillInUse(CheckpointError):
    """A draft is given up while other ranks may yet write to it, so a later claim removes it."""


def check_name(what: str, name: object) -> str:
    """Return a name that is safe for a file or a folder, and cannot leave the directory."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME:
        raise ConfigError(
            f"{name!r} cannot name {what}. A name is a string, not a path, of at most "
            f"{_LONGEST_NAME} bytes: a letter or a digit, then those, spaces and any of _.,=+@-"
        )
    return name


class Directory:
    """Only rank 0 has one, and only one thread uses it at a time.

    Reading it takes no lock and changes nothing. A job claims it before it writes. A checkpoint
    comes by `plan`, `begin`, files that any rank writes, and `commit` or `abandon`.
    """

    def __init__(self, path: Place) -> None:
        self.path, self.storage = path, storage_at(path)
        self.damaged: set[Place] = set()
        self.not_finite: set[Place] = set()
        """What a restore has found out about checkpoints, and their manifests do not say."""
        self._is_tidy = False

    def claim(self, heir_to: str | None = None) -> None:
        """`heir_to` is a process of this job that has failed, and whose claim need not run out."""
        if not self.storage.lock.is_held():
            self.storage.prepare()
            self.storage.lock.acquire(heir_to)
            self._is_tidy = False
        self._tidy()

    def close(self) -> None:
        self.storage.lock.release()

    def candidates(self, name: str | None) -> list[Place]:
        """Return the checkpoint of this name, or else the unnamed ones, the newest first."""
        if name is None:
            return self._unnamed()
        return [] if (found := self.storage.find(name)) is None else [found]

    def plan(self, name: str | None, step: int | None) -> Place:
        """Return where the next checkpoint goes."""
        self.claim()
        if name is not None:
            self._require_ours(name)
            return self.path / name
        earlier = self._unnamed()
        serial = serial_of(earlier[0].name) + 1 if earlier else 1
        return self.path / (f"save-{serial:06}" + ("" if step is None else f"-step-{step}"))

    def begin(self, target: Place) -> Place:
        """Return the draft: an empty folder in the directory, for the files of `target`."""
        self._is_tidy = False
        return self.storage.begin(target.name)

    def commit(self, target: Place, draft: Place, files: Mapping[str, Any], label: Label) -> None:
        """Make `target` whole and durable, of a draft in which all `files` are durable."""
        if not self.storage.lock.is_held():
            raise CheckpointError(
                f"another job has taken over {self.path}, so {target.name} is not saved."
            )
        layout.finish(draft, files, label)
        self._is_tidy = self.storage.commit(target.name, draft)
        self.abandon()

    def abandon(self) -> None:
        """Remove what is left of a draft. If that fails, the next `claim` tries again."""
        with suppress(OSError):
            if not self._is_tidy and self.storage.lock.is_held():
                self._tidy()

    def publish(
        self, target: Place, entries: Mapping[str, Any], label: Label, more: More | None = None
    ) -> None:
        """Write a checkpoint. An error or a kill costs no earlier one."""
        try:
            draft = self.begin(target)
            others = more(draft) if more else {}
            self.commit(target, draft, {**layout.write(draft, entries), **others}, label)
        except StillInUse:
            raise
        except BaseException:
            self.abandon()
            raise

    def prune(self, run: str, names: Collection[str], keep: int, *, rescues: bool = False) -> None:
        """Delete this run's unnamed checkpoints, but for `keep` and the newest finite one.

        Rescue checkpoints are counted apart from the others.
        """
        has_finite, kept = False, 0
        for folder in self._unnamed():
            manifest = manifest_of(folder)
            if manifest is None or folder in self.damaged or not manifest.is_of(run, names):
                continue
            if manifest.label.rescue != rescues or manifest.label.keep not in (None, keep):
                continue
            is_finite = manifest.label.finite is not False and folder not in self.not_finite
            # Until a finite one is found, one that may be finite stays. After that, one that is
            # not has been overtaken, and must not take a good one's place.
            if (is_finite and kept < keep) if has_finite else (is_finite or kept < keep):
                kept += 1
                has_finite |= manifest.label.finite is True
                continue
            try:
                self.storage.delete(folder.name)
            except OSError as error:
                self._is_tidy = False
                warn(f"the old checkpoint {folder} cannot be deleted: {error.strerror}.")

    def _unnamed(self) -> list[Place]:
        """The newest first, by serial number: clocks jump, and a rollback takes steps back."""
        names = sorted(filter(is_unnamed, self.storage.names()), key=serial_of, reverse=True)
        return [self.path / name for name in names]

    def _require_ours(self, name: str) -> None:
        if (found := self.storage.find(name)) is not None and manifest_of(found) is None:
            raise CheckpointError(
                f"{found} is in the way: it is not a checkpoint that this release can tell for "
                "its own, so it is not replaced. Move it, or save under another name."
            )

    def _tidy(self) -> None:
        if not self._is_tidy:
            self.storage.tidy()
            self._is_tidy = True
