"""Write to one directory, one checkpoint at a time, in the background or not."""

from __future__ import annotations

import errno
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from abreast.checkpoint import layout
from abreast.checkpoint.directory import Directory, More
from abreast.checkpoint.finite import are_finite
from abreast.checkpoint.layout import Label
from abreast.checkpoint.places import Place
from abreast.errors import CheckpointError


class Job(NamedTuple):
    name: str | None
    entries: Mapping[str, Any]
    parameters: Sequence[Tensor]
    """Those among the entries that must be finite too, if the label is to say so."""
    label: Label
    keep: int | None
    slices: More | None = None


class Writer:
    """`failures` has, for each directory, why its last write failed, until that is told."""

    def __init__(self, path: Place, failures: dict[Place, str]) -> None:
        self.directory, self._failures = Directory(path), failures
        self._thread: threading.Thread | None = None
        self._written: Place | None = None

    def open(self) -> None:
        """Make the directory if it is missing. One that can only be read is good for restoring."""
        path = self.directory.path
        try:
            self.directory.storage.open()
        except OSError as error:
            reason = "it is a file" if error.errno == errno.EEXIST else error.strerror
            raise CheckpointError(f"{path} cannot hold checkpoints: {reason}.") from None

    def claim(self, *, must_be_writable: bool) -> None:
        """Take the directory ahead of the first save, to learn early if that would fail."""
        self.join()
        try:
            self.directory.claim()
        except (OSError, CheckpointError) as error:
            if must_be_writable or isinstance(error, CheckpointError):
                self._fail(None, error)

    def write(self, job: Job) -> Place:
        """Return the checkpoint's folder once it is durable."""
        self.finish()
        self._run(job)
        return self.result()

    def result(self) -> Place:
        """Return the folder of the last write once it is durable, or raise."""
        self.finish()
        assert self._written is not None
        return self._written

    def is_busy(self) -> bool:
        return (thread := self._thread) is not None and thread.is_alive()

    def start(self, job: Job) -> None:
        """Write in the background."""
        self.join()
        # No daemon, so that Python waits for it even where it runs no exit functions.
        self._thread = threading.Thread(
            target=self._run, args=[job], name="abreast checkpoint", daemon=False
        )
        self._thread.start()

    def join(self) -> None:
        """Wait for the write under way. Any thread may."""
        if (thread := self._thread) is not None and thread.is_alive():
            thread.join()

    def finish(self) -> None:
        """Wait for the write under way, and raise if the last one failed."""
        self.join()
        if (failure := self._failures.pop(self.directory.path, None)) is not None:
            raise CheckpointError(failure)

    def _run(self, job: Job) -> None:
        try:
            target = self.directory.plan(job.name, job.label.step)
            label = job.label._replace(finite=job.label.finite and are_finite(job.parameters))
            self.directory.publish(target, job.entries, label, job.slices)
        except Exception as error:
            self._fail(job.label.step, error)
            return
        self._written = target
        if job.name is None and job.keep is not None:
            names = job.entries.keys() - {layout.OWN}
            with suppress(OSError):  # The checkpoint stands, and the next one prunes.
                self.directory.prune(label.run, names, job.keep, rescues=label.rescue)

    def _fail(self, step: int | None, error: Exception) -> None:
        path, which = self.directory.path, "" if step is None else f" of step {step}"
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        self._failures[path] = (
            str(error)
            if isinstance(error, CheckpointError)
            else f"rank 0 could not write the checkpoint{which} in {path}: {reason}. The earlier "
            "checkpoints are intact. The directory must be writable, with room for one more "
            "checkpoint than it keeps."
        )
