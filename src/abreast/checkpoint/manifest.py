"""The manifest, which makes a folder a checkpoint. It is read and checked without torch."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any, NamedTuple

from abreast.checkpoint import places
from abreast.checkpoint.places import Place, Unreachable
from abreast.errors import CheckpointError

FORMAT = "abreast-checkpoint"
VERSION = 2
"""That of a checkpoint with files of slices. Any other is written as version 1."""
MANIFEST = "manifest.json"
SUFFIX = ".pt"
OWN = "_abreast"
"""The entry that abreast adds. No name of the user's begins with an underscore."""

EARLIEST_RUN = "unmarked"
"""The run of every checkpoint whose manifest names none."""

_SLICES = re.compile(r"_slices-[0-9]+\.safetensors")
_FILE_NAME = re.compile(rf"[^/\0]+\.pt|{_SLICES.pattern}")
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
    rescue: bool = False
    """Whether it was written as the run failed. Only the newest of those is kept."""


class Manifest(NamedTuple):
    files: dict[str, dict[str, Any]]
    """The size and the checksum of each."""
    label: Label
    created: str = ""

    @property
    def names(self) -> list[str]:
        """Those of the user's entries."""
        files = (name for name in self.files if name != OWN + SUFFIX and not holds_slices(name))
        return [name.removesuffix(SUFFIX) for name in files]

    def is_of(self, run: str, names: Collection[str]) -> bool:
        """Say whether it belongs to this run, and has just these entries."""
        return self.label.run == run and set(self.names) == set(names)


def slices_file(rank: int) -> str:
    return f"_slices-{rank:05}.safetensors"


def holds_slices(file: str) -> bool:
    return _SLICES.fullmatch(file) is not None


def write_manifest(folder: Place, files: Mapping[str, Any], label: Label, torch: str) -> None:
    """Call it once all `files` are durable. `torch` is the version that wrote them."""
    manifest = {
        "format": FORMAT,
        "version": VERSION if any(map(holds_slices, files)) else 1,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "torch": torch,
        **label._asdict(),
        "files": files,
    }
    text = json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=2) + "\n"
    with places.create(folder / MANIFEST) as file:
        file.write(text.encode("ascii"))
    places.sync_folder(folder)


def read_manifest(folder: Place) -> Manifest:
    """Return the manifest, without opening the files that it lists."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise unreadable(folder / MANIFEST, error) from None
    except ValueError:
        raise Damaged(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(f"{MANIFEST} is not that of an abreast checkpoint")
    claimed, version = manifest.pop("checksum", None), manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        newer = f"format version {version}, which is newer than this release's {VERSION}"
        if any(claimed == _checksum({**manifest, "version": v + 1}) for v in range(VERSION)):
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
    label = Label(**{key: manifest[key] for key in Label._fields if key in manifest})
    return Manifest(files, label, str(manifest.get("created", "")))


def manifest_of(folder: Place) -> Manifest | None:
    """Return None unless this release can tell the folder for a checkpoint."""
    try:
        return None if isinstance(folder, Path) and folder.is_symlink() else read_manifest(folder)
    except (Damaged, CheckpointError):
        return None


def verify(name: str, file: IO[bytes], listed: Mapping[str, Any], copy: Any = None) -> None:
    """Read a file to its end, into the file `copy` if there is one, and raise if it is damaged."""
    digest, size = hashlib.sha256(), 0
    while block := file.read(_BLOCK):
        digest.update(block)
        size += len(block)
        if copy is not None:
            try:
                copy.write(block)
            except OSError as error:
                raise CheckpointError(
                    f"{name} cannot be downloaded to a temporary file: {error.strerror}. Set "
                    "TMPDIR to a folder with room for it."
                ) from None
    if size != listed.get("bytes"):
        raise Damaged(f"{name} has {size} bytes instead of {listed.get('bytes')}")
    if digest.hexdigest() != listed.get("sha256"):
        raise Damaged(f"{name} does not match its checksum")


def unreadable(path: Place, error: OSError) -> Exception:
    if isinstance(error, Unreachable):  # The file may well be whole.
        return error
    if isinstance(error, PermissionError):  # No reason to go back to an older checkpoint.
        return CheckpointError(f"{path} cannot be read: {error.strerror}.")
    if isinstance(error, FileNotFoundError):
        return Damaged(f"{path.name} is missing")
    return Damaged(f"{path.name} cannot be read ({error.strerror})")


def _checksum(manifest: Mapping[str, Any]) -> str:
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode("ascii")).hexdigest()
