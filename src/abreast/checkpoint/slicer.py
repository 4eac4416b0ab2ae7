"""What a saver does on each rank for the part of its state that is divided among the ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from abreast.checkpoint import layout, slices
from abreast.checkpoint.finite import are_finite, is_finite
from abreast.checkpoint.places import Place
from abreast.checkpoint.slice_writer import SliceJob, SliceWriters
from abreast.checkpoint.staging import Stage
from abreast.checkpoint.state import State
from abreast.checkpoint.writer import Writer
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.comm.turns import run_on_main
from abreast.model.replicate import is_distributed_tensor
from abreast.shard.slices import local


class Slicer:
    """Only rank 0 passes a `writer`. The methods that take a `call` are collectives."""

    def __init__(self, scope: Scope, writers: SliceWriters, state: State) -> None:
        self._scope, self._writers, self._state = scope, writers, state
        self._stage = Stage()
        self._staged: SliceJob | None = None
        self._never_finite: set[int] = set()

    def examine(self) -> None:
        """Note the parameters that are not finite to begin with, such as a mask."""
        self._never_finite = {id(p) for p in self._sharded() if not is_finite(local(p))}

    def take(
        self,
        call: Call,
        directory: Place,
        writer: Writer | None,
        states: dict[str, Any],
        copy: bool,
    ) -> SliceJob | None:
        """Take this rank's slices out of `states`. With `copy`, they wait for `start_staged`."""
        self._writers.settle(call, directory, writer)
        if copy:
            self._staged = None
        if not slices.is_divided(list((self._state.things() or {}).values())):
            return None
        watched = (local(p) for p in self._sharded() if id(p) not in self._never_finite)
        if (sliced := slices.extract(self._scope, call, states, are_finite(watched))) is None:
            return None
        run_on_main(self._scope, call, lambda: writer.finish() if writer else None)
        states[layout.OWN]["slices"] = sliced.listing
        if copy:
            sliced = sliced._replace(own=self._stage.prepare(sliced.own, copy=True).entries)
        job = self._writers.job_for(call, directory, sliced)
        if copy:
            self._staged = job
        return job

    def start_staged(self) -> None:
        """Call it on every rank as rank 0 starts to write. This sends no message."""
        if (job := self._staged) is not None:
            self._staged = None
            self._writers.start(job)

    def write_now(self, call: Call, job: SliceJob, writer: Writer | None) -> Any:
        """Join in the write that rank 0 has started, and return its folder once it is durable."""
        self._writers.start(job)
        self._writers.settle(call, job.directory, writer)
        return run_on_main(self._scope, call, lambda: writer and writer.result())

    def release(self) -> None:
        self._stage.release()

    def _sharded(self) -> Iterable[Tensor]:
        return filter(is_distributed_tensor, self._state.parameters())
