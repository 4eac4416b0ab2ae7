"""Write and read one checkpoint's folder, as docs/reference/checkpoint-format.md lays it out.

Whatever version 1 wrote must open in every later release: add to this, and change nothing.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import filterfalse
from tempfile import SpooledTemporaryFile
from typing import IO, Any, cast

import torch

from abreast.checkpoint import places
from abreast.checkpoint.manifest import OWN as OWN
from abreast.checkpoint.manifest import (
    SUFFIX,
    Manifest,
    holds_slices,
    unreadable,
    verify,
    write_manifest,
)
from abreast.checkpoint.manifest import Label as Label
from abreast.checkpoint.places import Place, Url
from abreast.errors import CheckpointError

_LARGEST_IN_MEMORY = 2**28  # Bytes of a download.


def write(folder: Place, entries: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Make a durable file of each entry, on any rank. Return what the manifest must list."""
    return {
        name + SUFFIX: write_file(folder / (name + SUFFIX), partial(torch.save, state))
        for name, state in entries.items()
    }


def finish(folder: Place, files: Mapping[str, Any], label: Label) -> None:
    write_manifest(folder, files, label, str(torch.__version__))


def read(folder: Place, manifest: Manifest, names: Collection[str]) -> dict[str, Any]:
    """Check every byte against the manifest, and return these entries and `OWN`, on the CPU.

    No code in a file is run. All files are opened first, so that on a disk, a job that prunes or
    replaces the checkpoint meanwhile takes nothing away.
    """
    wanted = {key + SUFFIX: key for key in (*names, OWN)}
    with ExitStack() as stack:
        files, entries = dict[str, IO[bytes]](), {}
        try:
            for name in filterfalse(holds_slices, manifest.files):  # All ranks check those.
                files[name] = stack.enter_context((folder / name).open("rb"))
            for name, file in files.items():
                with file, SpooledTemporaryFile(_LARGEST_IN_MEMORY) as spool:
                    copy = spool if isinstance(folder, Url) and name in wanted else None
                    verify(name, file, manifest.files[name], copy)
                    if name in wanted:
                        entries[wanted[name]] = _load(folder / name, copy or file)
        except OSError as error:
            raise unreadable(folder / name, error) from None
        return {key: entries[key] for key in wanted.values()}


def _load(path: Place, file: IO[bytes]) -> Any:
    try:
        file.seek(0)
        # Not mapped: an optimizer keeps the tensors that it is given, and `keep` deletes the file.
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except Exception as error:
        raise CheckpointError(
            f"{path} is whole, but torch.load(weights_only=True) does not read it. If it was "
            "saved after torch.serialization.add_safe_globals, make the same call before restoring."
        ) from error


def write_file(path: Place, fill: Callable[[IO[bytes]], None]) -> dict[str, Any]:
    """Make one durable file, and return its size and checksum."""
    with places.create(path) as file:
        sink = _Sink(file)
        fill(cast("IO[bytes]", sink))
        if sink.error is not None:
            raise sink.error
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
