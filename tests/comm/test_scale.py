"""Count the messages of a step's bookkeeping among simulated ranks, which are threads."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from abreast.comm.channel import Channel
from abreast.comm.fingerprint import Call
from abreast.comm.transport import Transport
from abreast.comm.transport.tiers import Tiers
from abreast.scope import Scope


class Room:
    """Where the members of one circle leave their messages."""

    def __init__(self, size):
        self.slots, self.barrier = [b""] * size, threading.Barrier(size, timeout=120)


class Counting(Transport):
    """Counts a message for each other member that a payload goes to."""

    def __init__(self, room, rank, tally):
        self.room, self.rank, self.order, self.tally = room, rank, range(len(room.slots)), tally

    def exchange(self, stamp, payload, dst):
        receivers = len(self.order) - 1 if dst is None else dst != self.rank
        self.tally.update(
            messages=receivers * bool(payload), bytes=receivers * len(payload), rounds=1
        )
        self.room.slots[self.rank] = payload
        self.room.barrier.wait()
        payloads = list(self.room.slots) if dst in (None, self.rank) else [b""] * len(self.order)
        self.room.barrier.wait()
        return [stamp], payloads


def end_a_loop(size, note=lambda rank: {"held": tuple(range(100))}):
    """Return each rank's tally, and the notes that the last one got. Hosts have 8 ranks."""
    hosts, rooms = [range(first, first + 8) for first in range(0, size, 8)], {}

    def rank_main(rank):
        tally = Counter()

        def among(ranks):
            room = rooms.setdefault(tuple(ranks), Room(len(ranks)))
            return Counting(room, ranks.index(rank), tally)

        tiers = Tiers(rank, hosts, among(hosts[rank // 8]), among)
        channel = Channel(Scope(), torch.device("cpu"), rank=rank, size=size, transport=tiers)
        return tally, channel.close_loop(Call("the end"), note(rank), rank)

    with ThreadPoolExecutor(size) as pool:
        tallies, notes = zip(*pool.map(rank_main, range(size)), strict=True)
    assert {theirs.total for theirs in notes} == {sum(range(size))}
    return tallies, notes[-1]


@pytest.mark.parametrize("size", [64, 1024])
def test_a_ranks_messages_have_one_bound_at_any_size(size):
    tallies, notes = end_a_loop(size)
    assert notes.groups == [(range(size), {"held": tuple(range(100))})]
    # Up and down three circles at most: its host's, the one that it leads, and the one above.
    assert max(tally["rounds"] for tally in tallies) <= 6
    assert max(tally["messages"] for tally in tallies) <= 3 * 7
    # And each is as short as one rank's own note.
    assert all(tally["bytes"] == tally["messages"] * tallies[-1]["bytes"] for tally in tallies)
    assert tallies[-1]["messages"] == 1


@pytest.mark.parametrize("odd", [0, 77])
def test_one_rank_with_news_adds_two_runs_at_most(odd):
    _, notes = end_a_loop(128, lambda rank: {"news": True} if rank == odd else {})
    assert notes.about("news").by_rank() == {odd: True}
    assert len(notes.groups) <= 3
