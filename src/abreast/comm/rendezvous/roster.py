"""What a rank knows of the others: all about those on its host, and where the rest are."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, NamedTuple

from abreast.cluster.cores import affinity, cpu_quota
from abreast.comm.backends import compiled
from abreast.comm.rendezvous.store import Rendezvous
from abreast.errors import ConfigError, group_ranks, rank_table


class Card(NamedTuple):
    """What a rank tells of itself."""

    size: int
    host: str
    namespaces: str
    pid: int
    tap: str | None
    cpus: list[int]
    quota: float | None
    transport: str
    has_compiled: bool = False

    def is_near(self, other: Card) -> bool:
        """Whether the two share a loopback interface and process numbers."""
        return (self.host, self.namespaces) == (other.host, other.namespaces)


def own_card(size: int, tap: str | None, transport: str) -> Card:
    namespaces = ""
    with suppress(OSError):
        namespaces = os.readlink("/proc/self/ns/net") + os.readlink("/proc/self/ns/pid")
    host, cpus = socket.gethostname(), sorted(affinity())
    return Card(
        size,
        host,
        namespaces,
        os.getpid(),
        tap,
        cpus,
        cpu_quota(),
        transport,
        compiled.load() is not None,
    )


class Roster:
    """Every rank makes one at the same time."""

    def __init__(self, rendezvous: Rendezvous, own: Card) -> None:
        common, local = rendezvous.ask(own, lambda cards: _introduce([Card(*c) for c in cards]))
        self.own = own
        self.local = {rank: Card(*card) for rank, card in local}
        """The ranks on this host, in order."""
        self.main_host: str = common["main_host"]
        self.all_are_near: bool = common["all_are_near"]
        self.all_have_compiled: bool = common["all_have_compiled"]
        order = iter(common["order"] or range(rendezvous.size))
        self.hosts = [list(islice(order, n)) for n, times in common["runs"] for _ in range(times)]
        """All ranks, in the groups that should share memory."""


def share_of_cores(own: Card, local: list[Card]) -> float:
    """Ranks that are pinned to cores of their own still draw on one quota."""
    share = len(own.cpus) / sum(not set(own.cpus).isdisjoint(card.cpus) for card in local)
    if own.quota is None:
        return share
    return min(share, own.quota / sum(card.quota == own.quota for card in local))


def _introduce(cards: list[Card]) -> list[Any]:
    sizes = {rank: f"size {card.size}" for rank, card in enumerate(cards)}
    if len(set(sizes.values())) > 1:
        raise ConfigError(f"the ranks were told different sizes:\n{rank_table(sizes)}")
    hosts = group_ranks({rank: card.host for rank, card in enumerate(cards)})
    groups, wanted = list(hosts.values()), {card.transport for card in cards}
    if "torch" in wanted:
        groups = [[rank] for rank in range(len(cards))]
    elif "shm" in wanted:  # Containers on one machine may have names of their own.
        groups = [list(range(len(cards)))]
    order = [rank for group in groups for rank in group]
    common = {
        "main_host": cards[0].host,
        "all_are_near": all(map(cards[0].is_near, cards)),
        "all_have_compiled": all(card.has_compiled for card in cards),
        # A few numbers at any size, where the launcher fills one host after another.
        "runs": [(n, len(list(same))) for n, same in groupby(map(len, groups))],
        "order": None if order == sorted(order) else order,
    }
    return [(common, [(rank, cards[rank]) for rank in hosts[card.host]]) for card in cards]
