"""Count the messages of a step's bookkeeping among simulated ranks, which are threads."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from abreast.comm.backends import Message
from abreast.comm.backends.hierarchy import Hierarchy
from abreast.comm.fingerprint import Call
from abreast.comm.group import Group


class Room:
    """Where the members of one node leave their messages."""

    def __init__(self, size):
        self.slots, self.barrier = [b""] * size, threading.Barrier(size, timeout=120)


class Counting:
    """Counts a message for each other member that a payload goes to."""

    def __init__(self, room, rank, tally):
        self.room, self.rank, self.size, self.tally = room, rank, len(room.slots), tally

    def exchange(self, fingerprint, payload, amount, dst):
        receivers = self.size - 1 if dst is None else dst != self.rank
        self.tally.update(
            messages=receivers * bool(payload), bytes=receivers * len(payload), rounds=1
        )
        self.room.slots[self.rank] = payload
        self.room.barrier.wait()
        payloads = list(self.room.slots) if dst in (None, self.rank) else [b""] * self.size
        self.room.barrier.wait()
        return [Message(1, fingerprint, theirs, amount) for theirs in payloads]


def end_a_loop(size, report=lambda rank: {"held": tuple(range(100))}):
    """Return each rank's tally, and the reports that the last one got. Hosts have 8 ranks."""
    hosts, rooms = [range(first, first + 8) for first in range(0, size, 8)], {}

    def rank_main(rank):
        tally = Counter()

        def among(ranks):
            room = rooms.setdefault(tuple(ranks), Room(len(ranks)))
            return Counting(room, ranks.index(rank), tally)

        group = Group(Hierarchy(rank, hosts, among(hosts[rank // 8]), among))
        return tally, group.agree_looking_on(Call("the end"), report(rank), rank)

    with ThreadPoolExecutor(size) as pool:
        tallies, reports = zip(*pool.map(rank_main, range(size)), strict=True)
    assert {theirs.total for theirs in reports} == {sum(range(size))}
    return tallies, reports[-1]


@pytest.mark.parametrize("size", [64, 1024])
def test_a_ranks_messages_have_one_bound_at_any_size(size):
    tallies, reports = end_a_loop(size)
    assert (reports.senders, reports.values) == ([range(size)], [{"held": tuple(range(100))}])
    # Up and down three nodes at most: its host's, the one that it leads, and the one above.
    assert max(tally["rounds"] for tally in tallies) <= 6
    assert max(tally["messages"] for tally in tallies) <= 3 * 7
    # And each is as short as one rank's own report.
    assert all(tally["bytes"] == tally["messages"] * tallies[-1]["bytes"] for tally in tallies)
    assert tallies[-1]["messages"] == 1


@pytest.mark.parametrize("odd", [0, 77])
def test_one_rank_with_news_adds_two_messages_at_most(odd):
    _, reports = end_a_loop(128, lambda rank: {"news": True} if rank == odd else {})
    assert reports.select(lambda report: report.get("news")).by_rank() == {odd: True}
    assert len(reports.values) <= 3
