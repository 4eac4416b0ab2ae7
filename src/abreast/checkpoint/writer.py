"""Write to one directory, one checkpoint at a time, in the background or not."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from abreast.checkpoint.directory import Directory
from abreast.errors import CheckpointError


class Job(NamedTuple):
    name: str | None
    entries: Mapping[str, Any]
    step: int | None
    ranks: int
    keep: int | None


class Writer:
    def __init__(self, path: Path) -> None:
        self.directory = Directory(path)
        self._thread: threading.Thread | None = None
        self._failure: str | None = None

    def write(self, job: Job, *, background: bool) -> Path:
        """Return where the checkpoint is, or will be. `finish` must have been called before."""
        try:
            target = self.directory.plan(job.name, job.step)
        except OSError as error:
            raise CheckpointError(self._explain(job, error)) from None
        if background:
            # No daemon, so that Python waits for it even where it runs no exit functions.
            self._thread = threading.Thread(
                target=self._run, args=(job, target), name="abreast checkpoint", daemon=False
            )
            self._thread.start()
        else:
            self._run(job, target)
            self.finish()
        return target

    def join(self) -> None:
        """Wait for the write under way. Any thread may."""
        if (thread := self._thread) is not None and thread.is_alive():
            thread.join()

    def finish(self) -> None:
        """Wait for the write under way, and raise if the last one failed."""
        self.join()
        if (failure := self.take_failure()) is not None:
            raise CheckpointError(failure)

    def take_failure(self) -> str | None:
        """Say once why the last write failed, if it is known by now that it did."""
        if (failure := self._failure) is not None:
            self._failure = None
        return failure

    def _run(self, job: Job, target: Path) -> None:
        try:
            self.directory.publish(target, job.entries, step=job.step, ranks=job.ranks)
            if job.name is None and job.keep is not None:
                self.directory.prune(job.keep)
        except Exception as error:
            self._failure = self._explain(job, error)

    def _explain(self, job: Job, error: Exception) -> str:
        which = "" if job.step is None else f" of step {job.step}"
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        return (
            f"rank 0 could not write the checkpoint{which} in {self.directory.path}: {reason}. "
            "The earlier checkpoints are intact. The directory must be writable, with room for "
            "one more checkpoint than it keeps."
        )
