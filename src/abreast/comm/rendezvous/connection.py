"""Bring a rank from its environment to a working group, and take it down again at exit."""

from __future__ import annotations

import atexit
import os
import secrets
import socket
import sys
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from abreast.cluster.cores import affinity, available_cores
from abreast.cluster.detect import detect
from abreast.cluster.network import choose_interface, is_loopback
from abreast.cluster.pinning import pin_rank
from abreast.cluster.placement import Placement
from abreast.comm.fingerprint import Call
from abreast.comm.group import Group
from abreast.comm.rendezvous.counter import Counters, FileCounter
from abreast.comm.rendezvous.default_group import DefaultGroup
from abreast.comm.rendezvous.roster import Roster, own_card, share_of_cores
from abreast.comm.rendezvous.sockets import listen_for
from abreast.comm.rendezvous.store import Rendezvous
from abreast.comm.rendezvous.wiring import Wiring
from abreast.comm.scope import Scope
from abreast.comm.watchdog.diagnosis import Sighting, StackTap, see_from_outside
from abreast.comm.watchdog.heartbeat import Heartbeat
from abreast.comm.watchdog.standstill import watch_alone
from abreast.comm.watchdog.thread import Watchdog
from abreast.errors import RankFailed, warn
from abreast.launch import link
from abreast.runtime.device import choose_device

_INIT = Call("abreast.init()")


class Connection:
    """This process among the others. A world of one opens no socket."""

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
        self.cores: float = available_cores()
        """The cores that fall to this rank. Below 1 if ranks outnumber them."""
        self.store: dist.Store | None = None
        self.counters: Counters | None = None
        self.watchdog: Watchdog | None = None
        self.transport = "torch" if transport == "torch" else "shm"
        self.is_compiled = False
        """Whether sums through shared memory take the compiled path."""
        self._wiring: Wiring | None = None
        if self.size == 1:
            self.scope = Scope(Group(), choose_device(device, 0))
            return

        link.tell("joining")
        default: Any = dist.group.WORLD
        given = os.fsencode(os.environ.get(link.SECRET, "").strip())
        rendezvous = Rendezvous(
            placement, timeout, default.get_group_store() if adopted else None, given
        )
        self.store, self._tap = rendezvous.store, StackTap()
        self.counters = FileCounter(rendezvous.files.counter) if rendezvous.files else self.store
        self._roster = Roster(rendezvous, own_card(self.size, self._tap.path, transport))
        device = self._place(placement, device)
        # One from the environment is better: one sent through the store is only as safe as that.
        secret = given or rendezvous.first(secrets.token_hex(32)).encode()
        host, heartbeat = self._find_network(rendezvous, placement), Heartbeat()
        self.watchdog = self._start_watchdog(rendezvous, host, heartbeat, secret, timeout)
        rendezvous.keep_waiting = heartbeat.keep_waiting
        self._default_group = DefaultGroup(heartbeat)
        self._pid = os.getpid()
        atexit.register(self._close)
        link.tell("joined")

        roster = self._roster
        self._wiring = Wiring(
            rendezvous, heartbeat, roster.hosts, self.cores >= 1, roster.all_have_compiled
        )
        with heartbeat.waiting_in(_INIT):
            host_backend = self._wiring.main()
            accelerator = self._default_group.start(rendezvous, self.size, device, backend)
            stream = None if accelerator else self._wiring.stream()
        self.transport = host_backend.name
        self.is_compiled = roster.all_have_compiled and "shm" in self.transport
        group = Group(
            host_backend, heartbeat=heartbeat, secret=secret, stream=stream, accelerator=accelerator
        )
        self.scope = Scope(group, device)

    def watch(self, timeout: float, *, is_given: bool) -> None:
        """Watch over a World from here on. Only a timeout that `init` was given replaces ours."""
        if self.watchdog is None:
            watch_alone(self.scope.heartbeat, timeout)
        elif is_given:
            self.watchdog.timeout = timeout

    def _place(self, placement: Placement, device: torch.device | None) -> torch.device:
        """Take this rank's place on its host: a number, a device and cores."""
        local = self._roster.local
        position = list(local).index(self.rank)
        # Not by the launcher's local rank: with --virtual-local-rank, torchrun gives all 0.
        self.is_local_main = position == 0
        self.local_rank = position if placement.local_rank is None else placement.local_rank
        self.local_size = placement.local_size or len(local)
        device = choose_device(device, self.local_rank)
        pin_rank(position, [card.cpus for card in local.values()], device.type)
        self.cores = min(share_of_cores(self._roster.own, list(local.values())), len(affinity()))
        return device

    def _look_at(self, rank: int) -> Sighting:
        card = self._roster.local.get(rank)
        if card is None or not card.is_near(self._roster.own):
            return see_from_outside(None, None)
        return see_from_outside(card.pid, card.tap)

    def _find_network(self, rendezvous: Rendezvous, placement: Placement) -> str:
        """Return rank 0's address, and tell gloo which interface leads there."""
        interface: str | None
        if self._roster.all_are_near:
            host, interface = "127.0.0.1", socket.if_indextoname(1)
        else:
            host = placement.address or os.environ.get("MASTER_ADDR") or self._roster.main_host
            interface = choose_interface(host, rendezvous.first)
        if interface and not os.environ.get("GLOO_SOCKET_IFNAME"):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        return host

    def _start_watchdog(
        self, rendezvous: Rendezvous, host: str, heartbeat: Heartbeat, secret: bytes, timeout: float
    ) -> Watchdog:
        # Rank 0 may know its host as localhost, and the others by its name.
        outward = rendezvous.first(None if is_loopback(host) else host)
        listener = listen_for(outward or host, 0) if self.rank == 0 else None
        port = rendezvous.first(listener and listener.getsockname()[1])
        try:
            return Watchdog(
                heartbeat,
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

    def _close(self) -> None:
        if os.getpid() != self._pid:
            return
        assert self.watchdog is not None
        healthy = not self.watchdog.has_failed and hasattr(self, "scope")
        if healthy and not isinstance(getattr(sys, "last_value", None), SystemExit):
            # Ranks with no piece may still wait at the end of a loop that this one left. After
            # a call to exit, though, the better thing for them to hear is that this rank has gone.
            with suppress(Exception):
                self.scope.settle()
        self.watchdog.close()
        if self._wiring is not None:
            self._wiring.close()
        self._default_group.close(is_healthy=healthy)


def _existing_group() -> Placement:
    return Placement(
        "an existing group", dist.get_rank(), dist.get_world_size(), None, None, None, None
    )
