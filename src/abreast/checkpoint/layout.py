"""Write and read one checkpoint's folder, as docs/checkpoint-format.md lays it out.

Whatever version 1 wrote must open in every later release: add to this, and change nothing.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import torch

from abreast.errors import CheckpointError

FORMAT = "abreast-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
SUFFIX = ".pt"
OWN = "_abreast"
"""The entry that abreast adds. No name of the user's begins with an underscore."""

EARLIEST_RUN = "unmarked"
"""The run of every checkpoint whose manifest names none."""

_FILE_NAME = re.compile(r"[^/\0]+\.pt")
_BLOCK = 2**20


class Damaged(Exception):
    """A folder is not the whole checkpoint that was written. The message says how."""


class Label(NamedTuple):
    """What a manifest says of its checkpoint, apart from the files."""

    step: int | None = None
    ranks: int = 1
    run: str = EARLIEST_RUN
    finite: bool | None = None
    """Whether the parameters are, if that is known."""
    keep: int | str | None = None
    """If set, only a checkpointer with this `keep` may prune it. "all" stands for None."""


class Manifest(NamedTuple):
    files: dict[str, dict[str, Any]]
    """The size and the checksum of each."""
    label: Label

    @property
    def names(self) -> list[str]:
        """Those of the user's entries."""
        return [name.removesuffix(SUFFIX) for name in self.files if name != OWN + SUFFIX]

    def is_of(self, run: str, names: Collection[str]) -> bool:
        """Say whether it belongs to this run, and has just these entries."""
        return self.label.run == run and set(self.names) == set(names)


def write(folder: Path, entries: Mapping[str, Any], label: Label) -> None:
    """Make `folder`, and return once it and all that is in it are on the disk."""
    folder.mkdir()
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "torch": str(torch.__version__),
        **label._asdict(),
        "files": {
            name + SUFFIX: _write_entry(folder / (name + SUFFIX), state)
            for name, state in entries.items()
        },
    }
    with open(folder / MANIFEST, "x", encoding="ascii") as file:
        file.write(json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
    sync_folder(folder)


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` last through a power cut."""
    if not hasattr(os, "O_DIRECTORY"):  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no such step.
            raise
    finally:
        os.close(descriptor)


def read_manifest(folder: Path) -> Manifest:
    """Return the manifest, without opening the files that it lists."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise _unreadable(folder / MANIFEST, error) from None
    except ValueError:
        raise Damaged(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(f"{MANIFEST} is not that of an abreast checkpoint")
    claimed, version = manifest.pop("checksum", None), manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        newer = f"format version {version}, which is newer than this release's {VERSION}"
        if claimed == _checksum({**manifest, "version": VERSION}):
            raise Damaged(f"{MANIFEST} was changed to claim {newer}")
        raise CheckpointError(f"{folder} has {newer}. Upgrade abreast to restore it.")
    if claimed != _checksum(manifest):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    files = manifest.get("files")
    if not isinstance(files, dict) or OWN + SUFFIX not in files:
        raise Damaged(f"{MANIFEST} does not list the checkpoint's files")
    for name, listed in files.items():
        if not _FILE_NAME.fullmatch(name) or not isinstance(listed, dict):
            raise Damaged(f"{MANIFEST} lists {name!r}, which is no file of a checkpoint")
    return Manifest(
        files, Label(**{key: manifest[key] for key in Label._fields if key in manifest})
    )


def read(folder: Path, manifest: Manifest, names: Collection[str]) -> dict[str, Any]:
    """Check every byte against the manifest, and return these entries and `OWN`, on the CPU.

    No code in a file is run. All files are opened first, so that a job that prunes or replaces
    the checkpoint meanwhile takes nothing away.
    """
    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        try:
            for name in manifest.files:
                files[name] = stack.enter_context(open(folder / name, "rb"))
            for name, file in files.items():
                _verify(name, file, manifest.files[name])
        except OSError as error:
            raise _unreadable(folder / name, error) from None
        return {key: _load(folder / (key + SUFFIX), files[key + SUFFIX]) for key in (*names, OWN)}


def _verify(name: str, file: IO[bytes], listed: Mapping[str, Any]) -> None:
    if (size := os.fstat(file.fileno()).st_size) != listed.get("bytes"):
        raise Damaged(f"{name} has {size} bytes instead of {listed.get('bytes')}")
    digest = hashlib.sha256()
    while block := file.read(_BLOCK):
        digest.update(block)
    if digest.hexdigest() != listed.get("sha256"):
        raise Damaged(f"{name} does not match its checksum")


def _load(path: Path, file: IO[bytes]) -> Any:
    try:
        file.seek(0)
        # Not mapped: an optimizer keeps the tensors that it is given, and `keep` deletes the file.
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except Exception as error:
        raise CheckpointError(
            f"{path} is whole, but torch.load(weights_only=True) does not read it. If it was "
            "saved after torch.serialization.add_safe_globals, make the same call before restoring."
        ) from error


def _checksum(manifest: Mapping[str, Any]) -> str:
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode("ascii")).hexdigest()


def _unreadable(path: Path, error: OSError) -> Exception:
    if isinstance(error, PermissionError):  # No reason to go back to an older checkpoint.
        return CheckpointError(f"{path} cannot be read: {error.strerror}.")
    if isinstance(error, FileNotFoundError):
        return Damaged(f"{path.name} is missing")
    return Damaged(f"{path.name} cannot be read ({error.strerror})")


def _write_entry(path: Path, state: Any) -> dict[str, Any]:
    with open(path, "xb") as file:
        sink = _Sink(file)
        torch.save(state, cast("IO[bytes]", sink))
        if sink.error is not None:
            raise sink.error
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "sha256": sink.digest.hexdigest()}


class _Sink:
    """Sums up what goes to a file. It keeps an error for later, since torch would garble it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.digest = file, hashlib.sha256()
        self.error: BaseException | None = None

    def write(self, data: memoryview) -> int:
        if self.error is None:
            try:
                self._file.write(data)
                self.digest.update(data)
            except BaseException as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        pass
