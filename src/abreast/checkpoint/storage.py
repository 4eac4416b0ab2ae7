"""What a directory needs of the place under it: folders that come and go in a single step."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from itertools import count
from typing import Protocol

from abreast.checkpoint.manifest import manifest_of
from abreast.checkpoint.places import Place

NEW, RETIRED = ".abreast-new-", ".abreast-retired-"
_UNNAMED = re.compile(r"save-([0-9]{6,})(-step-[0-9]+)?")


class Claim(Protocol):
    """Keeps a second job out."""

    def is_held(self) -> bool: ...

    def acquire(self, heir_to: str | None = None) -> None:
        """Raise if a job that lives has it, unless that is the process `heir_to`."""

    def release(self) -> None: ...


class Storage(ABC):
    """Reading needs no claim and changes nothing. A kill between any two operations is safe."""

    path: Place
    lock: Claim

    @abstractmethod
    def open(self) -> None:
        """Raise unless checkpoints could be kept here, or some are here to be read."""

    @abstractmethod
    def prepare(self) -> None:
        """Make it ready to be claimed."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return what is in it, but for drafts and what is being deleted."""

    @abstractmethod
    def find(self, name: str) -> Place | None:
        """Return the folder that stands for this name now."""

    @abstractmethod
    def identity(self, folder: Place) -> object:
        """Return what changes when a folder is replaced, and None once it has gone."""

    @abstractmethod
    def begin(self, name: str) -> Place:
        """Return an empty folder right under `path`, for the files of this checkpoint."""

    @abstractmethod
    def commit(self, name: str, draft: Place) -> bool:
        """Put that folder, now with its manifest, in place. Say whether nothing is left to tidy."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete the files that the manifest lists, and set any others aside."""

    @abstractmethod
    def tidy(self) -> None:
        """Finish or undo whatever was under way."""

    def free_name(self, stem: str) -> str:
        taken = set(self.names())
        return next(name for number in count(1) if (name := f"{stem}-{number}") not in taken)


def is_unnamed(name: str) -> bool:
    return _UNNAMED.fullmatch(name) is not None


def serial_of(name: str) -> int:
    return int(name.split("-")[1])


def makes_needless(successor: Place, replaced: Place) -> bool:
    """A checkpoint takes the place only of its own run's, and never NaN that of numbers."""
    new, old = manifest_of(successor), manifest_of(replaced)
    if new is None or old is None or not old.is_of(new.label.run, new.names):
        return False
    return new.label.finite is not False or old.label.finite is False
