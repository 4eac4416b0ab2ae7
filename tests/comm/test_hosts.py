"""Ranks that claim to be on several hosts, so that they reduce in tiers."""

import os
import socket
from unittest import mock

import pytest
import torch

import abreast
from harness import failure, launch
from tests.train.oracle import Job, in_one_process, on_ranks


def on_hosts(hosts, fn, *args):
    """Run `fn` on a rank that takes its host's name from `hosts`, a letter for each rank."""
    name = hosts[int(os.environ["RANK"])]
    with (
        mock.patch.object(socket, "gethostname", lambda: name),
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=socket.if_indextoname(1)),
    ):
        return fn(*args)


def across(hosts, fn, *args, run=launch):
    return run(on_hosts, hosts, fn, *args, n=len(hosts), transport="auto")


# Even and uneven hosts, ranks dealt round by round, and more hosts than one circle holds.
@pytest.mark.parametrize("hosts", ["aabb", "abb", "abab", "abcdefghii"])
def test_collectives_give_what_they_give_on_one_host(hosts):
    def work():
        world = abreast.init()
        own = torch.arange(300_000, dtype=torch.float64) * (world.rank + 1)
        nan = torch.tensor([torch.nan if world.rank == 1 else 1.0, world.rank])
        return (
            world.transport,
            torch.equal(world.sum(own), own / (world.rank + 1) * sum(range(world.size + 1))),
            str(world.max(nan).tolist()),
            world.gather("x" * 2000 * (world.rank % 2)),
            world.gather(world.rank, dst=1),
            world.concat(torch.full((world.rank,), world.rank)).tolist(),
            world.broadcast(world.rank, src=world.size - 1),
        )

    n = len(hosts)
    assert across(hosts, work) == [
        (
            "shm+torch",
            True,
            f"[nan, {n - 1.0}]",
            ["x" * 2000 * (other % 2) for other in range(n)],
            list(range(n)) if rank == 1 else None,
            [other for other in range(n) for _ in range(other)],
            n - 1,
        )
        for rank in range(n)
    ]


@pytest.mark.parametrize("hosts", ["aab", "aba"])
def test_a_rank_out_of_step_is_named_across_hosts(hosts):
    def work():
        world = abreast.init()
        world.sum(torch.ones(3 if world.rank == 2 else 2))

    error = across(hosts, work, run=failure)
    assert isinstance(error, abreast.OutOfStep)
    assert "ranks 0-1" in str(error) and "rank 2 " in str(error) and "(3,)" in str(error)


class Normalised(Job):
    def model(self):
        model = super().model()
        return model.insert(1, torch.nn.BatchNorm1d(6, eps=0.1).double())


@pytest.mark.parametrize("hosts", ["aab", "abab"])
def test_hosts_learn_what_one_process_learns(hosts):
    results = across(hosts, on_ranks, Normalised(), False)
    _, expected = in_one_process(Normalised(), results[0][1])
    torch.testing.assert_close(results, [results[0]] * len(hosts), rtol=0, atol=0)
    torch.testing.assert_close(dict(results[0][0]), dict(expected), rtol=0, atol=1e-11)


def test_bitwise_gives_the_same_bits_on_any_hosts():
    job = Normalised(samples=40, batch_size=14, micro_batch_size=2)
    (alone,) = launch(on_ranks, job, True, n=1)
    for hosts in ("aab", "abab"):
        torch.testing.assert_close(across(hosts, on_ranks, job, True)[-1], alone, rtol=0, atol=0)
