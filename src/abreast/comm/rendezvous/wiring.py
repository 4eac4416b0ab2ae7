"""Choose and connect what carries CPU data: shared memory, gloo, or a hierarchy of both."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from abreast.comm.backends import DirectBackend, HostBackend, barrier, compiled, segment
from abreast.comm.backends.distributed import Gloo
from abreast.comm.backends.hierarchy import WIDEST, Hierarchy
from abreast.comm.backends.shared import Layout, SharedMemory
from abreast.comm.backends.stream import HostStream
from abreast.comm.rendezvous.store import Rendezvous
from abreast.comm.watchdog.heartbeat import Heartbeat
from abreast.errors import warn


class Wiring:
    """`hosts` lists the ranks that should share memory. With `spin`, each has a core to wait on."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        heartbeat: Heartbeat,
        hosts: Sequence[Sequence[int]],
        spin: bool,
        is_compiled: bool,
    ) -> None:
        self._rendezvous, self._heartbeat, self._hosts = rendezvous, heartbeat, hosts
        self._spin, self._compiled = spin, compiled.load() if is_compiled else None
        self._groups: list[Gloo] = []
        self._stream: HostStream | None = None

    def main(self) -> HostBackend:
        return self._connect("main", self._heartbeat.keep_waiting)

    def stream(self) -> HostStream | None:
        """On one host there is none: with no network to wait for, it would only take a core."""
        if len(self._hosts) > 1:
            self._stream = HostStream(partial(self._connect, "stream"), self._heartbeat)
        return self._stream

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        for group in self._groups:
            group.close()

    def _connect(self, purpose: str, keep_waiting: Callable[[], None]) -> HostBackend:
        rendezvous, rank, is_main = self._rendezvous, self._rendezvous.rank, purpose == "main"

        def among(ranks: list[int]) -> DirectBackend:
            store = dist.PrefixStore(f"{purpose}/{ranks[0]}+{len(ranks)}", rendezvous.store)
            patience = timedelta(seconds=rendezvous.patience)
            self._groups.append(Gloo(store, ranks.index(rank), len(ranks), patience, keep_waiting))
            return self._groups[-1]

        local: DirectBackend | None = None
        if len(self._hosts) < rendezvous.size:
            host = next(host for host in self._hosts if rank in host)
            try:
                if memory := _map_arena(rendezvous, host):
                    place, spin = (host.index(rank), len(host)), self._spin and is_main
                    local = SharedMemory(memory, *place, spin, keep_waiting, self._compiled)
            except OSError as error:
                self._hosts = [[other] for other in range(rendezvous.size)]
                if rank == 0:
                    warn(f"shared memory cannot be used ({error}). Using gloo, which is slower.")
        if local and len(self._hosts) == 1:
            return local
        if len(self._hosts) == rendezvous.size <= WIDEST:
            return among(list(range(rendezvous.size)))
        return Hierarchy(rank, self._hosts, local, among, has_rounds=is_main)


def _map_arena(rendezvous: Rendezvous, host: Sequence[int]) -> mmap.mmap | None:
    """Return the memory of this rank's host, if others are on it. A failure raises on all ranks."""
    created, memory, problem = None, None, None
    try:
        if rendezvous.rank == host[0] and host[1:]:
            created = segment.Segment(Layout(len(host)).size)
            barrier.prepare(segment.attach(created.address), len(host))
    except OSError as error:
        problem = str(error)
    address = rendezvous.take(created.address if created and not problem else None, host[0])
    try:
        memory = address and segment.attach(segment.Address(*address))
    except OSError as error:
        problem = f"rank {rendezvous.rank} cannot map rank {host[0]}'s: {error}"
    problem = rendezvous.first(problem)
    if created:
        created.withdraw()
    if problem:
        raise OSError(problem)
    return memory
