"""Bring a rank from its environment to a working channel, and take it down again at exit."""

from __future__ import annotations

import atexit
import os
import secrets
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from abreast.cluster.cores import affinity, cpu_quota
from abreast.cluster.detect import detect
from abreast.cluster.placement import Placement
from abreast.comm.accelerator import Accelerator
from abreast.comm.carriers import Carriers
from abreast.comm.channel import Channel
from abreast.comm.device import backend_for, choose_device, identify
from abreast.comm.fingerprint import Call
from abreast.comm.meeting import Meeting, listen_for
from abreast.comm.watch.diagnosis import Sighting, StackTap, see_from_outside
from abreast.comm.watch.pulse import Pulse
from abreast.comm.watch.watchdog import Watchdog
from abreast.errors import ConfigError, RankFailed, group_ranks, rank_table, warn
from abreast.launch import link
from abreast.scope import Scope

_INIT = Call("abreast.init()")


class _Card(NamedTuple):
    """What a rank tells the others of itself."""

    size: int
    host: str
    namespaces: str
    pid: int
    tap: str | None
    cpus: list[int]
    quota: float | None
    transport: str


class Connection:
    """This process among the others. A world of one opens no socket and starts no thread."""

    def __init__(
        self,
        *,
        device: torch.device | None,
        transport: str,
        timeout: float,
        backend: str | None = None,
    ) -> None:
        adopted = dist.is_available() and dist.is_initialized()
        placement = _existing_group() if adopted else detect(os.environ)
        for message in placement.warnings:
            warn(message)
        self.rank, self.size = placement.rank, placement.size
        self.local_rank, self.local_size, self.is_local_main = 0, 1, True
        self.cores = _share_of_cores(sorted(affinity()), cpu_quota(), [])
        """The cores that fall to this rank. Below 1 if ranks outnumber them."""
        self.store: dist.Store | None = None
        self.watchdog: Watchdog | None = None
        self.transport = "torch" if transport == "torch" else "shm"
        self._owns_group = False
        self._carriers: Carriers | None = None
        if self.size == 1:
            self.channel = Channel(Scope(), choose_device(device, 0))
            return

        link.tell("joining")
        group: Any = dist.group.WORLD
        given = os.fsencode(os.environ.get(link.SECRET, "").strip())
        meeting = Meeting(placement, timeout, group.get_group_store() if adopted else None, given)
        self.store, self._tap = meeting.store, StackTap()
        self._cards = [_Card(*card) for card in meeting.gather(self._card(transport))]
        self._place(placement)
        device = choose_device(device, self.local_rank)
        # One from the environment is better: one sent through the store is only as safe as that.
        secret = given or meeting.gather(secrets.token_hex(32))[0].encode()
        pulse = Pulse()
        self.watchdog = self._watch(meeting, placement, pulse, secret, timeout)
        meeting.keep_waiting = pulse.keep_waiting
        self._pid = os.getpid()
        atexit.register(self._close)
        link.tell("joined")

        self._carriers = Carriers(meeting, pulse, self._hosts(), spin=self.cores >= 1)
        with pulse.waiting_in(_INIT):
            carrier = self._carriers.main()
            is_native = self._start_default_group(meeting, device, backend, adopted)
            accelerator = Accelerator(device) if is_native else None
            lane = accelerator or self._carriers.lane()
        self.transport = carrier.name
        self.channel = Channel(
            Scope(),
            device,
            rank=self.rank,
            size=self.size,
            transport=carrier,
            pulse=pulse,
            secret=secret,
            lane=lane,
            accelerator=accelerator,
        )

    def _card(self, transport: str) -> _Card:
        namespaces = ""
        with suppress(OSError):
            namespaces = os.readlink("/proc/self/ns/net") + os.readlink("/proc/self/ns/pid")
        host, tap, cpus = socket.gethostname(), self._tap.path, sorted(affinity())
        return _Card(self.size, host, namespaces, os.getpid(), tap, cpus, cpu_quota(), transport)

    def _place(self, placement: Placement) -> None:
        sizes = {rank: f"size {card.size}" for rank, card in enumerate(self._cards)}
        if len(set(sizes.values())) > 1:
            raise ConfigError(f"the ranks were told different sizes:\n{rank_table(sizes)}")
        own = self._cards[self.rank]
        local = [rank for rank, card in enumerate(self._cards) if card.host == own.host]
        self.local_rank = local.index(self.rank)
        # Not by the launcher's local rank: with --virtual-local-rank, torchrun gives all 0.
        self.is_local_main = self.local_rank == 0
        self.local_size = placement.local_size or len(local)
        if placement.local_rank is not None:
            self.local_rank = placement.local_rank
        others = [self._cards[rank] for rank in local if rank != self.rank]
        self.cores = _share_of_cores(own.cpus, own.quota, others)

    def _is_near(self, rank: int) -> bool:
        own, other = self._cards[self.rank], self._cards[rank]
        return (own.host, own.namespaces) == (other.host, other.namespaces)

    def _look_at(self, rank: int) -> Sighting:
        card = self._cards[rank]
        return see_from_outside(card.pid if self._is_near(rank) else None, card.tap)

    def _watch(
        self, meeting: Meeting, placement: Placement, pulse: Pulse, secret: bytes, timeout: float
    ) -> Watchdog:
        host = placement.address or os.environ.get("MASTER_ADDR") or self._cards[0].host
        if all(map(self._is_near, range(self.size))):
            host = "127.0.0.1"
            # Left to itself, gloo listens on whatever address the host's name has.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        listener = listen_for(host, 0) if self.rank == 0 else None
        port = meeting.gather(listener and listener.getsockname()[1])[0]
        try:
            return Watchdog(
                pulse,
                rank=self.rank,
                size=self.size,
                address=(host, port),
                listener=listener,
                secret=secret,
                timeout=timeout,
                look_at=self._look_at,
            )
        except OSError as error:
            message = (
                f"rank 0 cannot be reached at {host}:{port} during `abreast.init()` ({error})."
            )
            raise RankFailed(message, 0) from None

    def _hosts(self) -> list[list[int]]:
        """Return the ranks that should share memory."""
        wanted = {card.transport for card in self._cards}
        if "torch" in wanted:
            return [[rank] for rank in range(self.size)]
        if "shm" in wanted:  # Containers on one machine may have names of their own.
            return [list(range(self.size))]
        return list(group_ranks(dict(enumerate(card.host for card in self._cards))).values())

    def _start_default_group(
        self, meeting: Meeting, device: torch.device, backend: str | None, adopted: bool
    ) -> bool:
        """Return whether that group can reduce tensors on `device`."""
        native = backend_for(device)
        # NCCL needs a GPU for each rank. Ranks that share one go through the host.
        hardware = meeting.gather(native and f"{socket.gethostname()} {identify(device)}")
        distinct = all(hardware) and len(set(hardware)) == self.size
        if not adopted:
            dist.init_process_group(
                backend or (f"cpu:gloo,{device.type}:{native}" if distinct else "gloo"),
                store=dist.PrefixStore("default", meeting.store),
                rank=self.rank,
                world_size=self.size,
                timeout=timedelta(seconds=meeting.patience),
            )
            self._owns_group = True
        return distinct and str(native) in dist.get_backend()

    def _close(self) -> None:
        if os.getpid() != self._pid:
            return
        assert self.watchdog is not None
        healthy = not self.watchdog.has_failed and hasattr(self, "channel")
        if healthy and not isinstance(getattr(sys, "last_value", None), SystemExit):
            # Ranks with no piece may still wait at the end of a loop that this one left. After
            # a call to exit, though, the better thing for them to hear is that this rank has gone.
            with suppress(Exception):
                self.channel.scope.settle()
        self.watchdog.close()
        if self._carriers is not None:
            self._carriers.close()
        if healthy and self._owns_group and dist.is_initialized():
            dist.destroy_process_group()


def _existing_group() -> Placement:
    return Placement(
        "an existing group", dist.get_rank(), dist.get_world_size(), None, None, None, None
    )


def _share_of_cores(cpus: list[int], quota: float | None, others: list[_Card]) -> float:
    """Ranks that are pinned to cores of their own still draw on one quota."""
    share = len(cpus) / (1 + sum(not set(cpus).isdisjoint(card.cpus) for card in others))
    if quota is None:
        return share
    return min(share, quota / (1 + sum(card.quota == quota for card in others)))
