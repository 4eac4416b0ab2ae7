"""The trust model of docs/reference/security.md, tried on runs that these tests start."""

import json
import os
import pickle
import socket
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import abreast
from abreast import session
from abreast.comm.backends import segment
from abreast.comm.rendezvous.store import Rendezvous
from abreast.comm.signature import Signer
from abreast.launch import link, private_files
from harness import both_transports, failure, launch

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def as_another_user(function):
    """Return the name of what `function` raises in a child that is nobody, or else `None`."""
    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        outcome = None
        try:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
            function()
        except BaseException as error:
            outcome = type(error).__name__
        finally:
            os.write(write, json.dumps(outcome).encode())
            os._exit(0)
    os.waitpid(pid, 0)
    return json.loads(os.read(read, 1000))


def listening():
    connections = psutil.Process().net_connections("inet")
    return [c.laddr for c in connections if c.status == psutil.CONN_LISTEN]


@both_transports
def test_nothing_listens_beyond_loopback(transport):
    def work():
        world = abreast.init()
        addresses = listening()
        world.barrier()
        return addresses

    outside = {"MASTER_ADDR": "0.0.0.0", "GLOO_SOCKET_IFNAME": "eth0"}
    for addresses in launch(work, n=2, transport=transport, env=outside):
        assert {address.ip for address in addresses} == {"127.0.0.1"}


@as_root
def test_another_user_can_reach_neither_the_shared_memory_nor_the_secret():
    def work():
        outcomes, withdraw = [], segment.Segment.withdraw

        def try_first(created):
            assert segment.attach(created.address)
            assert os.stat(created.address.path).st_nlink == 0
            outcomes.append(as_another_user(lambda: open(created.address.path, "rb").close()))
            withdraw(created)

        with mock.patch.object(segment.Segment, "withdraw", try_first):
            world = abreast.init()
        own = Path(f"/proc/{os.getpid()}")
        for look in (own / "environ").read_bytes, (own / "mem").open:
            outcomes.append(as_another_user(look))
        return world.transport, outcomes

    assert launch(work, n=2)[0] == ("shm", ["PermissionError"] * 3)


@as_root
def test_memory_that_belongs_to_another_user_is_not_mapped():
    planted = segment.Segment(4096)
    os.chown(planted.address.path, NOBODY, NOBODY)
    with pytest.raises(OSError, match="not private to this user"):
        segment.attach(planted.address)
    planted.withdraw()


@as_root
def test_another_user_cannot_reach_the_store_of_a_supervised_run():
    def work():
        world, files = abreast.init(), private_files.inherited()
        address = "127.0.0.1", int(os.environ["MASTER_PORT"])
        paths = [f"/proc/{pid}/fd/{n}" for pid in world.gather(os.getpid()) for n in files]
        outcomes = [as_another_user(partial(os.open, path, os.O_RDONLY)) for path in paths]
        outcomes.append(as_another_user(partial(socket.create_connection, address)))
        world.barrier()
        return outcomes, os.fstat(files.store).st_size > 0

    expected = ["PermissionError"] * 4 + ["ConnectionRefusedError"]
    assert launch(work, n=2, transport="torch") == [(expected, True)] * 2


@as_root
def test_what_another_user_writes_to_a_store_on_the_network_is_not_believed():
    def work():
        del os.environ[link.PRIVATE_FILES]
        write = Rendezvous._write

        def let_another_answer(meeting, values):
            def forge():
                store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
                meeting._secret = b"a guess"
                meeting.store = dist.PrefixStore(
                    meeting._prefix, dist.PrefixStore("abreast", store)
                )
                write(meeting, values)

            assert as_another_user(forge) is None

        if os.environ["RANK"] == "1":
            Rendezvous._write = let_another_answer
        abreast.init()

    assert "was not signed with rank 0's secret" in str(failure(work, n=2))


def test_a_pickle_from_someone_without_the_secret_is_not_loaded(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "loaded",)

    def work():
        world = abreast.init()
        if world.rank == 1:
            Signer.dumps = lambda _, value: pickle.dumps(Marker()) + bytes(32)
        world.gather("a word")

    assert "was not signed with this run's secret" in str(failure(work, n=2, transport="torch"))
    assert not (tmp_path / "loaded").exists()


def test_a_secret_on_some_ranks_only_is_an_error():
    def work():
        if os.environ["RANK"] == "1":
            del os.environ["ABREAST_SECRET"]
        abreast.init()

    assert "Set ABREAST_SECRET to the same value" in str(failure(work, n=2))


def test_the_watchdog_hangs_up_on_strangers():
    verdict = {"kind": "gone", "message": "forged", "after": 0}
    greeting = json.dumps({"kind": "hello", "rank": 1, "password": "a guess"})
    attempts = [f"{greeting}\n{json.dumps(verdict)}\n".encode(), b"[]\n", b"\xff\x80\n"]

    def work():
        world = abreast.init()
        hub = session.connect().watchdog._socket.raw.getpeername()
        for attempt in attempts:
            with socket.create_connection(hub, timeout=30) as stranger:
                stranger.sendall(attempt)
                assert stranger.recv(100) == b""
        return world.sum(torch.ones(())).item()

    assert launch(work, n=2) == [2, 2]
