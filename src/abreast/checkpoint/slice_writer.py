"""Let each rank write its own slices into the checkpoint that rank 0 is writing.

This goes on in threads, which can make no collective. So they talk through small files in a folder
beside the checkpoints: rank 0 names the draft there, and each other rank leaves a receipt for its
file. Rank 0 commits only when it has every receipt.
"""

from __future__ import annotations

import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from abreast import settings
from abreast.checkpoint import layout
from abreast.checkpoint.directory import StillInUse
from abreast.checkpoint.manifest import slices_file
from abreast.checkpoint.places import Place
from abreast.checkpoint.slices import Slices, shape_of
from abreast.checkpoint.storage import NEW
from abreast.checkpoint.writer import Job, Writer
from abreast.comm import objects
from abreast.comm.codec import as_bytes
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.errors import CheckpointError, name_ranks
from abreast.runtime.introspection import before_thread_pools_end
from abreast.runtime.log import say
from abreast.shard.weight_files import DTYPES, write_weights

_DRAFT = "draft"
_SECONDS_AFTER_A_LOSS = 3.0
"""A rank that has raised still ends its write, if that is quick."""
_LONGEST_PAUSE = 0.5

Files = dict[str, dict[str, Any]]


class SliceWriters:
    """Those of a World. Each directory has at most one `SliceJob` under way."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._pid = scope, os.getpid()
        self._under_way: dict[Place, SliceJob] = {}
        self._shared: set[Place] = set()
        """The directories in which all ranks can write."""

    def job_for(self, call: Call, directory: Place, sliced: Slices) -> SliceJob:
        """A collective. No write may be under way in the directory."""
        scope = self._scope
        token = objects.broadcast(scope.world, call, secrets.token_hex(8))
        mailbox = _Mailbox(directory, token)
        if directory not in self._shared and _all_can_write(scope, call, mailbox):
            if not self._shared:
                before_thread_pools_end(self.join)
            self._shared.add(directory)
        if directory in self._shared:
            return SliceJob(
                scope, mailbox, {scope.rank: sliced.own}, range(1, scope.size), sliced.is_finite
            )
        return SliceJob(scope, mailbox, _gather(scope, sliced), range(0), sliced.is_finite)

    def start(self, job: SliceJob) -> None:
        """Call it on every rank, as rank 0 starts the write. This sends no message."""
        self._under_way[job.directory] = job
        job.start()

    def settle(self, call: Call, directory: Place, writer: Writer | None) -> None:
        """Wait until all ranks have written their slices, or failed. This is a collective."""
        if not self._scope.alone and (job := self._under_way.get(directory)) is not None:
            with self._scope.heartbeat.patiently():
                job.settle(call, writer)
            del self._under_way[directory]

    def join(self) -> None:
        for job in list(self._under_way.values()) if os.getpid() == self._pid else ():
            job.join()


class SliceJob:
    """One rank's part in one checkpoint. It writes the files of the ranks in `slices`, and the
    `helpers` write their own."""

    def __init__(
        self,
        scope: Scope,
        mailbox: _Mailbox,
        slices: dict[int, dict[str, Tensor]],
        helpers: range,
        is_finite: bool,
    ) -> None:
        self.directory, self._is_finite = mailbox.directory, is_finite
        self._rank, self._world, self._heartbeat = scope.rank, scope.world, scope.heartbeat
        self._mailbox, self._slices, self._helpers = mailbox, slices, helpers
        self._thread: threading.Thread | None = None
        self._known: dict[str, Any] = {}
        """The messages that this rank has posted, read, or heard of in `settle`."""

    def add_to(self, job: Job) -> Job:
        """On rank 0, return the writer's job with the slices."""
        label = job.label._replace(finite=job.label.finite and self._is_finite)
        return job._replace(label=label, slices=self._write_on_main)

    def _write_on_main(self, draft: Place) -> Files:
        """Return all files of slices, once they are durable."""
        if self._helpers:
            self._mailbox.open()
            self._post(_DRAFT, draft.name)
        receipts = {rank: self._write(draft, rank) for rank in list(self._slices)}
        for rank in self._helpers:
            receipts[rank] = self._await(str(rank), self._helpers[rank - 1 :])
        self._mailbox.clear()
        if failures := {rank: r["failure"] for rank, r in receipts.items() if "failure" in r}:
            raise CheckpointError(
                f"{name_ranks(failures)} could not write to a checkpoint in "
                f"{self.directory}: {next(iter(failures.values()))}. The earlier "
                "checkpoints are intact."
            )
        return {slices_file(rank): receipt for rank, receipt in receipts.items()}

    def start(self) -> None:
        if self._rank in self._helpers:
            self._thread = threading.Thread(target=self._help, name="abreast slices", daemon=False)
            self._thread.start()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def settle(self, call: Call, writer: Writer | None) -> None:
        """Say again through the group what the files should have said. They may have failed to."""
        if not self._helpers:
            return
        while writer is not None and writer.is_busy() and _DRAFT not in self._known:
            time.sleep(0.001)
        self._known[_DRAFT] = objects.broadcast(self._world, call, self._known.get(_DRAFT))
        self.join()
        receipts = objects.gather(self._world, call, self._known.get(str(self._rank)), 0)
        self._known.update((str(rank), receipt) for rank, receipt in enumerate(receipts))

    def _help(self) -> None:
        try:
            if (name := self._await(_DRAFT, [0])) is not None:
                self._post(str(self._rank), self._write(self.directory / name, self._rank))
        except (OSError, StillInUse) as error:
            self._known.setdefault(str(self._rank), {"failure": _reason(error)})
            if self._heartbeat.verdict is None:
                say(f"rank {self._rank} cannot reach {self.directory}: {_reason(error)}.")

    def _write(self, draft: Place, rank: int) -> dict[str, Any]:
        path, slices = draft / slices_file(rank), self._slices.pop(rank)
        try:
            slices = {key: t if t.dtype in DTYPES else _bytes(t) for key, t in slices.items()}
            fill = partial(write_weights, outline=slices, values=iter(slices.values()))
            return layout.write_file(path, fill)
        except Exception as error:
            with suppress(OSError):  # On a full disk, this makes room for the receipt.
                path.unlink()
            return {"failure": _reason(error)}

    def _post(self, name: str, message: Any) -> None:
        self._known[name] = message
        self._mailbox.post(name, message)

    def _await(self, name: str, ranks: Collection[int]) -> Any:
        """Return a message, unless one of the `ranks` that are still awaited has failed."""
        pause, deadline = 0.001, time.monotonic() + settings.timeout(None)
        while name not in self._known:
            if (message := self._mailbox.read(name)) is not None:
                return message
            verdict = self._heartbeat.verdict
            if verdict is not None and verdict.culprit in (None, *ranks):
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_LOSS)
            if time.monotonic() > deadline:
                raise StillInUse(
                    f"the last checkpoint in {self.directory} is not saved, because rank "
                    f"{min(ranks)} did not write its part. The earlier checkpoints are intact."
                )
            time.sleep(pause := min(1.3 * pause, _LONGEST_PAUSE))
        return self._known[name]


class _Mailbox:
    """A hidden folder, which the next job removes if this one is killed."""

    def __init__(self, directory: Place, token: str) -> None:
        self.directory, self._folder = directory, directory / f"{NEW}.mail-{token}"

    def open(self) -> None:
        if isinstance(self._folder, Path):
            self._folder.mkdir()

    def post(self, name: str, message: Any) -> None:
        (self._folder / name).write_bytes(json.dumps([message]).encode())

    def read(self, name: str) -> Any:
        """Return None unless the message is there, and whole."""
        with suppress(FileNotFoundError, ValueError):
            # NFS remembers that a name was missing, until its folder is listed.
            for folder in (self.directory, self._folder):
                if isinstance(folder, Path):
                    os.listdir(folder)
            return json.loads((self._folder / name).read_bytes())[0]
        return None

    def clear(self) -> None:
        with suppress(OSError):
            for file in self._folder.iterdir():
                file.unlink()
            self._folder.rmdir()


def _all_can_write(scope: Scope, call: Call, mailbox: _Mailbox) -> bool:
    def everywhere(attempt: Callable[[], bool]) -> bool:
        try:
            succeeded = attempt()
        except OSError:
            succeeded = False
        return all(scope.world.agree(call, succeeded).values)

    def post() -> bool:
        mailbox.post(str(scope.rank), True)
        return True

    def invite() -> bool:
        mailbox.open()
        return post()

    if scope.size == 1:
        return False
    is_shared = everywhere(invite if scope.rank == 0 else lambda: True) and everywhere(
        lambda: scope.rank == 0 or (bool(mailbox.read("0")) and post())
    )
    if scope.rank == 0:
        mailbox.clear()
    return is_shared


def _gather(scope: Scope, sliced: Slices) -> dict[int, dict[str, Tensor]]:
    """Return all ranks' slices on rank 0."""
    gathered = {0: sliced.own} if scope.rank == 0 else {}
    for rank in range(1, scope.size):
        theirs: Mapping[str, Tensor] = sliced.own if rank == scope.rank else {}
        if scope.rank == 0:
            theirs = gathered[rank] = {
                str(number): torch.empty(shape_of(listed["box"]), dtype=dtype, device="cpu")
                for listed in sliced.listing["files"][slices_file(rank)]
                for number in listed["numbers"][:1]
                for dtype in [sliced.listing["tensors"][number]["dtype"]]
            }
        rows = [_bytes(tensor.cpu()) for tensor in theirs.values()]
        nothing = [[torch.empty(0, dtype=torch.uint8, device="cpu")]] * scope.size
        sends, receives = nothing.copy(), nothing.copy()
        if scope.rank == rank:
            sends[0] = rows
        elif scope.rank == 0:
            receives[rank] = rows
        scope.world.all_to_all(None, sends, receives)
    return gathered


def _bytes(tensor: Tensor) -> Tensor:
    return as_bytes(tensor.contiguous())


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
