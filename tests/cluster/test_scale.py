"""Count what start-up and the watchdog send among 1,024 ranks, simulated in this process."""

import socket
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch.distributed as dist

import abreast
from abreast.cluster.placement import Placement
from abreast.comm.rendezvous import store as rendezvous
from abreast.comm.rendezvous.roster import Card, Roster
from abreast.comm.rendezvous.sockets import allow_sockets, listen_for
from abreast.comm.watchdog import TICK
from abreast.comm.watchdog.diagnosis import see_from_outside
from abreast.comm.watchdog.hub import Hub
from abreast.comm.watchdog.messages import JsonSocket

RANKS = 1024
PER_HOST = 8
NEWS = threading.Condition()


class CountedStore:
    """One rank's view of torch's store. `tally` counts what passes."""

    def __init__(self, store, tally):
        self.store, self.tally = store, tally

    def under(prefix, parent):
        return CountedStore(dist.PrefixStore(prefix, parent.store), parent.tally)

    def __getattr__(self, name):
        def request(*arguments):
            result = getattr(self.store, name)(*arguments)
            self.tally["requests"] += 1
            if name in ("set", "multi_set") and self.tally["rank"] == 0:
                with NEWS:
                    NEWS.notify_all()
            self.tally["bytes"] += len(repr((arguments, result))) if "multi" in name else 0
            return result

        return request


def start_up(monkeypatch, size, host_of, absent=()):
    """Return each rank's roster or error, and its tally."""
    store, tallies = dist.HashStore(), defaultdict(Counter)

    def pause(seconds):
        # A thousand threads share one GIL, so the others look again only once rank 0 has written.
        tally = tallies[threading.get_ident()]
        tally["pauses"] += 1
        with NEWS:
            NEWS.wait(2 if tally["rank"] else 0.1)

    counted = SimpleNamespace(PrefixStore=CountedStore.under, DistError=dist.DistError)
    monkeypatch.setattr(rendezvous, "dist", counted)
    monkeypatch.setattr(rendezvous, "time", SimpleNamespace(sleep=pause, monotonic=time.monotonic))
    monkeypatch.setattr(rendezvous, "TICK", 20)
    monkeypatch.setattr(rendezvous, "_LEAST_PATIENCE", 1 if absent else 100)
    ranks = [rank for rank in range(size) if rank not in absent]
    all_have_a_thread = threading.Barrier(len(ranks))

    def arrive(rank):
        all_have_a_thread.wait()
        tally = tallies[threading.get_ident()]
        tally["rank"] = rank
        placement = Placement("a test", rank, size, rank % PER_HOST, PER_HOST, "host0", 29500)
        card = Card(size, f"host{host_of(rank)}", "", rank, None, [0, 1], None, "auto")
        try:
            met = rendezvous.Rendezvous(placement, 1, CountedStore(store, tally), b"")
            roster = Roster(met, card)
            leader = min(roster.local)
            assert (met.first(rank), met.take(rank, leader)) == (1, leader)
            return roster, tally
        except abreast.Stalled as error:
            return error, tally

    with ThreadPoolExecutor(size) as pool:
        return zip(*pool.map(arrive, ranks), strict=True)


def test_what_a_rank_sends_and_gets_at_start_up_does_not_grow(monkeypatch):
    _, few = start_up(monkeypatch, 16, lambda rank: rank // PER_HOST)
    rosters, many = start_up(monkeypatch, RANKS, lambda rank: rank // PER_HOST)

    hosts = [list(range(first, first + PER_HOST)) for first in range(0, RANKS, PER_HOST)]
    assert all(roster.hosts == hosts for roster in rosters)
    assert [list(roster.local) for roster in rosters[::PER_HOST]] == hosts
    rounds = 3
    for tally in many[1:]:
        assert tally["requests"] - 2 * tally["pauses"] <= 4 + 3 * rounds
        assert tally["bytes"] < 1.1 * few[1]["bytes"]  # The numbers have more digits.
    assert many[0]["requests"] - 3 * many[0]["pauses"] <= (RANKS + 2) * rounds
    assert many[0]["bytes"] / RANKS < 1.2 * few[0]["bytes"] / 16


def test_ranks_may_be_dealt_to_unequal_hosts_in_turn(monkeypatch):
    rosters, _ = start_up(monkeypatch, 7, lambda rank: rank % 3)
    assert all(roster.hosts == [[0, 3, 6], [1, 4], [2, 5]] for roster in rosters)
    assert list(rosters[4].local) == [1, 4]


def test_missing_ranks_are_all_named_but_not_all_asked_for_at_each_look(monkeypatch, capfd):
    errors, tallies = start_up(monkeypatch, RANKS, lambda rank: 0, absent=range(2, RANKS))
    for text in (*map(str, errors), capfd.readouterr().err):
        assert "ranks 2-1023 did not arrive" in text
        assert "meet at host0:29500" in text
    assert tallies[0]["requests"] - 3 * tallies[0]["pauses"] <= 2 * RANKS + 2


@pytest.fixture
def watched(monkeypatch):
    """A real hub, a wire to it for each rank, and a count of what the hub sends, by kind."""
    sent, send = Counter(), JsonSocket.send

    def counted(wire, kind, **fields):
        sent[kind] += threading.current_thread().name == "abreast hub"
        send(wire, kind, **fields)

    monkeypatch.setattr(JsonSocket, "send", counted)
    allow_sockets(RANKS)
    listener = listen_for("127.0.0.1", 0)
    hub = Hub(listener, RANKS, "word", lambda rank: see_from_outside(None, None), print)
    wires = []
    for rank in range(RANKS):
        wires.append(JsonSocket(socket.create_connection(listener.getsockname())))
        wires[-1].send("hello", rank=rank, password="word")
    yield wires, sent
    for wire in wires:
        with closing(wire.raw):
            wire.send("gone", message="", after=0)
    hub.close(30)


def hear(wire, kind):
    while not (found := [message for message in wire.receive() if message["kind"] == kind]):
        time.sleep(0.001)
    return found[-1]


def test_the_watchdog_sends_one_beat_a_tick_to_each_rank_even_as_half_fall_silent(watched):
    wires, sent = watched
    for wire in wires:
        wire.send("beat", progress=1)
    while hear(wires[-1], "beat")["progress"] < RANKS:
        pass
    start, before = time.monotonic(), sent["beat"]

    first, *later = alive = wires[: RANKS // 2]
    first.send("diagnosis")
    for wire in alive:
        hear(wire, "look")
        wire.send("sighting", sighting=["waiting", "waiting in world.sum(x)"])
    answers = [hear(first, "diagnosis")]
    for wire in later:
        wire.send("diagnosis")
    answers += [hear(wire, "diagnosis") for wire in later]
    for wire in alive:
        wire.send("stalled", message="time is up")
    verdicts = [hear(wire, "verdict") for wire in wires]

    seconds = time.monotonic() - start
    assert "ranks 0-511 are waiting for ranks 512-1023" in answers[0]["text"]
    assert sum(answer["speak"] for answer in answers) == 1
    assert {verdict["message"] for verdict in verdicts} == {"time is up"}
    assert sent["beat"] - before <= RANKS * (2 + seconds / TICK)
    assert sent["look"] <= RANKS * (1 + seconds)
    assert (sent["diagnosis"], sent["verdict"]) == (len(alive), RANKS)
