"""`abreast.init()` with no launcher, with plain variables, and beside torch's own group."""

import os
import random
import threading
import time
import warnings
from datetime import timedelta
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import abreast
from abreast import session, settings
from abreast.cluster.topology import read_cores
from abreast.comm.rendezvous import roster, sockets, wiring
from abreast.launch import link, private_files
from harness import both_transports, failure, launch


def leave_supervision(*also):
    """Keep the address and the ranks that the supervisor gave, as a plain launcher would."""
    for name in ("ABREAST_LINK", link.SECRET, "LOCAL_RANK", "LOCAL_WORLD_SIZE", *also):
        del os.environ[name]


def unsupervised(function, *also):
    def work():
        with mock.patch.dict(os.environ):
            leave_supervision(*also)
            return function()

    return work


def test_without_a_launcher_there_is_no_socket_and_one_more_thread():
    def work():
        before = psutil.Process().net_connections("all")
        world = abreast.init()
        assert psutil.Process().net_connections("all") == before
        assert (threading.active_count(), dist.is_initialized()) == (2, False)
        return world.rank, world.size, world.local_size, world.is_main, world.sum(3)

    alone = unsupervised(work, "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    assert launch(alone, n=1) == [(0, 1, 1, True, 3)]


def describe():
    world = abreast.init()
    theirs = torch.tensor(world.rank + 1)
    dist.all_reduce(theirs)
    places = world.rank, world.size, world.local_rank, world.local_size
    return *places, world.transport, world.sum(world.rank + 1), theirs.item()


def adopt():
    port = int(os.environ["MASTER_PORT"])
    rank, listener = int(os.environ["RANK"]), None
    if rank == 0:
        listener = sockets.listen_for("127.0.0.1", port).detach()
    store = dist.TCPStore("127.0.0.1", port, 3, rank == 0, master_listen_fd=listener)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    group = dist.group.WORLD
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    description = describe()
    assert dist.group.WORLD is group
    return description


@both_transports
@pytest.mark.parametrize("start", ["supervised", "plain", "adopted"])
def test_ranks_find_each_other_and_the_default_group_is_up(start, transport):
    work = {"supervised": describe, "plain": unsupervised(describe), "adopted": unsupervised(adopt)}
    results = launch(work[start], n=3, transport=transport)
    assert results == [(rank, 3, rank, 3, transport, 6, 6) for rank in range(3)]


@pytest.mark.parametrize("then_ours", [False, True])
def test_a_supervised_script_can_start_torchs_group_by_itself(then_ours):
    def work():
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(()))
        return abreast.init().sum(total).item() if then_ours else total.item()

    assert launch(work, n=2) == [4 if then_ours else 2] * 2


def test_without_private_files_supervised_ranks_meet_on_loopback(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    assert launch(describe, n=2) == [(rank, 2, rank, 2, "shm", 3, 3) for rank in range(2)]


def test_each_claim_is_made_once_and_takes_no_room():
    def work():
        world, counters = abreast.init(), session.connected().counters
        claims = []
        for key in ("a longer key", "b"):
            claims.append(world.concat(torch.tensor([counters.add(key, 1) for _ in range(2000)])))
        room = sum(os.fstat(descriptor).st_size for descriptor in private_files.inherited())
        return [sorted(each.tolist()) for each in claims], room < 20_000

    assert launch(work, n=3) == [([list(range(1, 6001))] * 2, True)] * 3


def test_a_second_call_returns_the_same_world_unless_it_conflicts():
    def work():
        world = abreast.init(seed=1, timeout=100)
        assert abreast.init() is world
        assert abreast.init(seed=1, device="cpu", timeout=timedelta(seconds=100)) is world
        for name, value in {"seed": 2, "bitwise": True, "timeout": 5, "device": "meta"}.items():
            with pytest.raises(abreast.ConfigError, match=name):
                abreast.init(**{name: value})
        return world.sum(1)

    assert launch(work, n=2) == [2, 2]


@pytest.mark.parametrize("seed", [None, 7])
def test_all_ranks_are_seeded_alike(seed):
    def work():
        torch.manual_seed(100 + int(os.environ["RANK"]))
        return (
            abreast.init(seed=seed).seed,
            torch.rand(()).item(),
            np.random.rand(),
            random.random(),
        )

    first, second = launch(work, n=2)
    expected = 100 if seed is None else seed
    draw = torch.rand((), generator=torch.Generator().manual_seed(expected)).item()
    assert first == second
    assert first[:2] == (expected, draw)


def test_different_seeds_are_refused():
    error = failure(lambda: abreast.init(seed=int(os.environ["RANK"])), n=2)
    assert isinstance(error, abreast.OutOfStep)
    assert "same seed" in str(error)


def test_bad_arguments_name_their_cause():
    def work():
        bad = [("seed", -1), ("seed", 1.5), ("seed", 2**64), ("bitwise", "yes")]
        for name, value in [*bad, ("timeout", 0), ("timeout", "soon"), ("device", "gpu0?")]:
            with pytest.raises(abreast.ConfigError, match=name):
                abreast.init(**{name: value})
        return abreast.init().size

    assert launch(work, n=1) == [1]


def test_two_processes_that_claim_one_rank_are_told_so():
    def work():
        if os.environ["RANK"] == "2":
            os.environ["RANK"] = os.environ["LOCAL_RANK"] = "1"
        abreast.init()

    assert "several processes claim to be rank 1" in str(failure(work, n=3))


@pytest.mark.parametrize(
    ("typed", "meant"), [("SHM", "shm"), (" Torch\r", "torch"), ("'shm'", "shm"), ("  ", "auto")]
)
def test_the_transport_is_read_as_people_type_it(monkeypatch, typed, meant):
    monkeypatch.setenv("ABREAST_TRANSPORT", typed)
    assert settings.transport() == meant


@pytest.mark.parametrize(
    ("typed", "meant"),
    [(" 600 ", 600), ("1.5", 1.5), ("90 S", 90), ("30m", 1800), ("2 h", 7200), ("", 1800)],
)
def test_the_timeout_is_read_as_people_type_it(monkeypatch, typed, meant):
    monkeypatch.setenv("ABREAST_TIMEOUT", typed)
    assert settings.timeout(None) == meant


@pytest.mark.parametrize("typed", ["0", "-1", "nan", "1,5", "500ms", "mpi"])
def test_a_setting_that_makes_no_sense_is_named(monkeypatch, typed):
    monkeypatch.setenv("ABREAST_TIMEOUT", typed)
    monkeypatch.setenv("ABREAST_TRANSPORT", typed)
    with pytest.raises(abreast.ConfigError, match=f"ABREAST_TIMEOUT='{typed}'"):
        settings.timeout(None)
    with pytest.raises(abreast.ConfigError, match=f"ABREAST_TRANSPORT='{typed}'"):
        settings.transport()


@pytest.mark.parametrize(
    ("pinned", "cpus", "quota", "workers", "threads"),
    [
        (False, 16, 8.0, 0, 2),
        (True, 4, 8.0, 0, 2),
        (True, 4, None, 0, 4),
        (False, 16, None, 1, 3),
        (False, 2, None, 0, 1),
    ],
)
def test_each_of_four_ranks_takes_its_share_of_the_cores(pinned, cpus, quota, workers, threads):
    def work():
        first = cpus * int(os.environ["RANK"]) if pinned else 0
        torch.set_num_threads(64)
        with (
            mock.patch("os.sched_getaffinity", lambda _: set(range(first, first + cpus))),
            mock.patch("abreast.cluster.cores.cpu_quota", lambda: quota),
            mock.patch.object(roster, "cpu_quota", lambda: quota),
            mock.patch.object(wiring, "SharedMemory", wraps=wiring.SharedMemory) as made,
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            abreast.init().loader(list(range(8)), 4, num_workers=workers)
        return torch.get_num_threads(), made.call_args.args[3]

    spins = cpus > 2
    assert (
        launch(work, n=4, env={"OMP_NUM_THREADS": "", "ABREAST_PIN": "off"})
        == [(threads, spins)] * 4
    )


def test_pinned_ranks_share_out_the_cores():
    def work():
        abreast.init()
        return os.sched_getaffinity(0)

    allowed = os.sched_getaffinity(0)
    if len(read_cores(allowed)) < 2:
        pytest.skip("one core cannot be shared out")
    first, second = launch(work, n=2, env={"ABREAST_PIN": "on"})
    assert (first | second, first & second) == (allowed, set())


def test_a_rank_beyond_the_size_that_rank_0_knows_is_told_so():
    def work():
        if os.environ["RANK"] == "1":
            os.environ.update(RANK="2", WORLD_SIZE="3")
        abreast.init()

    assert "rank 2 was told of 3 ranks, but rank 0 on this host of 2" in str(failure(work, n=2))


def test_the_users_thread_count_wins():
    def work():
        torch.set_num_threads(3)  # As importing torch would have, after this fork.
        abreast.init()
        return torch.get_num_threads()

    assert launch(work, n=2, env={"OMP_NUM_THREADS": "3"}) == [3, 3]


def test_a_rank_that_waits_long_does_not_burn_a_core():
    def work():
        world = abreast.init()
        start = time.process_time()
        time.sleep(1 if world.is_main else 0)
        world.barrier()
        return time.process_time() - start

    assert max(launch(work, n=2)) < 0.5
