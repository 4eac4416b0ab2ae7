"""Choose and connect what carries CPU data: shared memory, gloo, or both in tiers."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from abreast.comm.lane import HostLane
from abreast.comm.meeting import Meeting
from abreast.comm.transport import Transport, barrier, segment
from abreast.comm.transport.distributed import Gloo
from abreast.comm.transport.shared import Layout, SharedMemory
from abreast.comm.transport.tiers import WIDEST, Tiers
from abreast.comm.watch.pulse import Pulse
from abreast.errors import warn


class Carriers:
    """`hosts` lists the ranks that should share memory. With `spin`, each has a core to wait on."""

    def __init__(
        self, meeting: Meeting, pulse: Pulse, hosts: Sequence[Sequence[int]], spin: bool
    ) -> None:
        self._meeting, self._pulse, self._hosts, self._spin = meeting, pulse, hosts, spin
        self._groups: list[Gloo] = []
        self._lane: HostLane | None = None

    def main(self) -> Transport:
        return self._connect("main", self._pulse.keep_waiting)

    def lane(self) -> HostLane | None:
        """On one host there is none: with no network to wait for, it would only take a core."""
        if len(self._hosts) > 1:
            self._lane = HostLane(partial(self._connect, "lane"), self._pulse)
        return self._lane

    def close(self) -> None:
        if self._lane is not None:
            self._lane.close()
        for group in self._groups:
            group.close()

    def _connect(self, purpose: str, keep_waiting: Callable[[], None]) -> Transport:
        meeting, rank, is_main = self._meeting, self._meeting.rank, purpose == "main"

        def among(ranks: list[int]) -> Transport:
            store = dist.PrefixStore(f"{purpose}/{ranks[0]}+{len(ranks)}", meeting.store)
            patience = timedelta(seconds=meeting.patience)
            self._groups.append(Gloo(store, ranks.index(rank), len(ranks), patience, keep_waiting))
            return self._groups[-1]

        local: Transport | None = None
        if len(self._hosts) < meeting.size:
            host = next(host for host in self._hosts if rank in host)
            try:
                if memory := _map_arena(meeting, host):
                    spin = self._spin and is_main
                    local = SharedMemory(memory, host.index(rank), len(host), spin, keep_waiting)
            except OSError as error:
                self._hosts = [[other] for other in range(meeting.size)]
                if rank == 0:
                    warn(f"shared memory cannot be used ({error}). Using gloo, which is slower.")
        if local and len(self._hosts) == 1:
            return local
        if len(self._hosts) == meeting.size <= WIDEST:
            return among(list(range(meeting.size)))
        return Tiers(rank, self._hosts, local, among, surveys=is_main)


def _map_arena(meeting: Meeting, host: Sequence[int]) -> mmap.mmap | None:
    """Return the memory of this rank's host, if it has company. A failure raises on all ranks."""
    created, memory, problem = None, None, None
    try:
        if meeting.rank == host[0] and host[1:]:
            created = segment.Segment(Layout(len(host)).size)
            barrier.prepare(segment.attach(created.address), len(host))
    except OSError as error:
        problem = str(error)
    address = meeting.take(created.address if created and not problem else None, host[0])
    try:
        memory = address and segment.attach(segment.Address(*address))
    except OSError as error:
        problem = f"rank {meeting.rank} cannot map rank {host[0]}'s: {error}"
    problem = meeting.first(problem)
    if created:
        created.withdraw()
    if problem:
        raise OSError(problem)
    return memory
