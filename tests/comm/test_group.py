"""Each collective of a `Group`: its result, and the bytes that it moves, on each backend."""

import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import abreast
from abreast.comm import objects
from abreast.comm.backends import Order, compiled
from abreast.comm.backends.distributed import Gloo
from abreast.comm.backends.shared import NOT_FINITE, NOT_FINITE_HERE, SharedMemory
from abreast.comm.fingerprint import Call
from abreast.comm.group import ALONE
from threads import every_backend, on_threads

CALL = Call("a test")


def numbers(rank, length, to=0):
    return torch.arange(length, dtype=torch.float32) % 97 + 100 * rank + 1000 * to


def try_all(group, length):
    rank, ranks = group.rank, range(group.size)
    own = numbers(rank, length)
    total = sum(numbers(r, length) for r in ranks)

    group.all_reduce(CALL, own, out := torch.empty(length), scale=2.0)
    assert torch.equal(out, 2 * total)
    part = group.reduce_scatter(CALL, [own.clone()], torch.empty(length))
    assert torch.equal(part, total.tensor_split(group.size)[rank])

    parts = [[numbers(r, length * r) * (r == rank), torch.tensor(r * (r == rank))] for r in ranks]
    group.all_gather(CALL, parts)
    assert all(torch.equal(a, numbers(r, length * r)) and b == r for r, (a, b) in enumerate(parts))

    sends = [[numbers(rank, length * ((rank + r) % 3), to=r)] for r in ranks]
    receives = [[torch.empty(length * ((rank + r) % 3))] for r in ranks]
    group.all_to_all(CALL, sends, receives)
    assert all(torch.equal(t, numbers(r, len(t), to=rank)) for r, (t,) in enumerate(receives))

    root = group.size - 1
    group.broadcast(CALL, [out.copy_(own)], root)
    assert torch.equal(out, numbers(root, length))
    group.gather(CALL, own, into := [torch.zeros(length) for _ in ranks], root)
    assert all(torch.equal(t, numbers(r, length) * (rank == root)) for r, t in enumerate(into))
    group.scatter(CALL, [numbers(root, length, to=r) for r in ranks], out, root)
    assert torch.equal(out, numbers(root, length, to=rank))

    counts = tuple((r + 2) % 3 for r in ranks)
    terms = [own + k for k in range(counts[rank])]
    order = Order(counts, lambda rows: [rows[0].mul_(2).add_(row) for row in rows[1:]])
    expected = [numbers(r, length) + k for r in ranks for k in range(counts[r])]
    order.combine(expected)
    if group.size > 1:
        group.all_reduce_in_order(terms, out, order)
        assert torch.equal(out, expected[0])


@every_backend
@pytest.mark.parametrize("n", [2, 3, 5])
def test_each_collective_gives_the_standard_result(backend, n):
    on_threads(lambda group: [try_all(group, k) for k in (1, 7, 300_001)], n=n, backend=backend)


def test_so_they_do_in_a_group_of_one():
    try_all(ALONE, 7)


@contextmanager
def counting():
    """Count the bytes that each thread reads from shared memory, and gets over the network."""
    counts = Counter()

    def counted(kind, method, way, amount):
        original = getattr(kind, method)

        def wrapper(self, *args):
            counts[threading.get_ident(), way] += amount(self, *args)
            return original(self, *args)

        return mock.patch.object(kind, method, wrapper)

    with (
        counted(SharedMemory, "_read", "memory", lambda _, a, b, moves: sum(m[3] for m in moves)),
        counted(Gloo, "_broadcast", "link", lambda self, t, src: t.nbytes * (src != self.rank)),
        counted(Gloo, "_all_gather", "link", lambda self, table, own: table.nbytes - own.nbytes),
        counted(Gloo, "_all_to_all", "link", lambda self, received, *_: received.nbytes),
        counted(
            Gloo, "_all_reduce", "link", lambda self, t, op: 2 * t.nbytes * (1 - 1 / self.size)
        ),
    ):
        yield counts


MB = 2**20
ROW = torch.zeros(MB // 4)
COLLECTIVES = {
    # Megabytes that each of four ranks must get, and that must enter each of two hosts.
    "broadcast": (lambda g: g.broadcast(CALL, [ROW.clone()], 1), [1, 0, 1, 1], [1, 0]),
    "gather": (lambda g: g.gather(CALL, ROW, list(ROW.repeat(4, 1)), 2), [0, 0, 3, 0], [2, 0]),
    "scatter": (lambda g: g.scatter(CALL, [ROW] * 4, ROW.clone(), 3), [1, 1, 1, 0], [2, 0]),
    "all_gather": (lambda g: g.all_gather(CALL, [[t] for t in ROW.repeat(4, 1)]), [3] * 4, [2, 2]),
    "all_to_all": (
        lambda g: g.all_to_all(CALL, [[ROW]] * 4, [[t] for t in ROW.repeat(4, 1)]), [3] * 4, [4, 4]
    ),
    "reduce_scatter": (
        lambda g: g.reduce_scatter(CALL, [ROW.repeat(4)], ROW.repeat(4)), [3] * 4, [4, 4]
    ),
    "an object's broadcast": (lambda g: objects.broadcast(g, CALL, ROW, 1), [1, 0, 1, 1], [1, 0]),
    "objects' gather": (lambda g: objects.gather(g, CALL, ROW, 2), [0, 0, 3, 0], [2, 0]),
    "objects' scatter": (lambda g: objects.scatter(g, CALL, [ROW] * 4, 3), [1, 1, 1, 0], [2, 0]),
}  # fmt: skip


@pytest.mark.parametrize("backend", ["python", "gloo", "hierarchy"])
def test_each_collective_moves_only_the_bytes_that_it_must(backend):
    def measure(group):
        got = {}
        for name, (collective, _, _) in COLLECTIVES.items():
            key = threading.get_ident(), "memory" if backend == "python" else "link"
            before = counts[key]
            collective(group)
            got[name] = round((counts[key] - before) / MB, 1)
        return got

    with counting() as counts:
        results = on_threads(measure, n=4, backend=backend)
    for name, (_, by_rank, by_host) in COLLECTIVES.items():
        expected = [*by_host, 0, 0] if backend == "hierarchy" else by_rank
        assert [got[name] for got in results] == expected, name


@pytest.mark.parametrize(
    ("backend", "expected"), [("gloo", [1.5] * 4), ("hierarchy", [1, 1, 0, 0])]
)
def test_a_sum_crosses_the_link_as_in_a_ring_of_hosts(backend, expected):
    def measure(group):
        group.all_reduce(CALL, ROW, ROW.clone())
        return round(counts[threading.get_ident(), "link"] / MB, 1)

    with counting() as counts:
        assert on_threads(measure, n=4, backend=backend) == expected


@every_backend
def test_ranks_in_different_collectives_raise_with_their_data_unused_and_can_go_on(backend):
    def work(group):
        own = torch.ones(100_000)
        with pytest.raises(abreast.OutOfStep, match="different calls"):
            if group.rank:
                group.all_reduce(Call("a sum"), own, own, scale=3.0)
            else:
                group.broadcast(Call("a broadcast"), [own])
        flag = group.all_reduce(CALL, own, own, flag=group.rank == 1)
        return flag, own.unique().tolist()

    assert on_threads(work, n=2, backend=backend) == [(True, [2.0])] * 2


@every_backend
def test_a_subgroup_works_while_the_others_look_on(backend):
    def work(group):
        total = None
        if group.rank != 1:
            some = group.subgroup([0, 2], tag=1)
            some.all_reduce(CALL, total := torch.tensor(group.rank + 1.0), total)
            total = total.item(), objects.all_gather(some, CALL, group.rank)
        reports = group.agree_looking_on(Call("the end"), group.rank > 0, 1.5)
        return total, reports.by_rank(), reports.total

    ends = {0: False, 1: True, 2: True}, 4.5
    shared = (4.0, [0, 2]), *ends
    assert on_threads(work, n=3, backend=backend) == [shared, (None, *ends), shared]


@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_compiled_sum_has_the_bits_of_the_python_one(n, dtype):
    def work(group):
        generator, found = torch.Generator().manual_seed(group.rank), []
        for length in (0, 1, 33, 16_385, 65_536, 400_003):
            own = torch.randn(length, generator=generator, dtype=dtype).mul_(40).exp_().sub_(1)
            own.nan_to_num_(posinf=1e-42)
            if group.rank == 1 and length == 65_536:
                own[-1] = torch.inf
            group.all_reduce(CALL, own, out := torch.empty_like(own), scale=1 / 3)
            outcome = group.arena.checked_reduce(own, own, "sum", 0.7, True)
            found.append((out.numpy().tobytes(), own.numpy().tobytes(), outcome))
        return found

    results = on_threads(work, n=n, backend="compiled")
    assert results == on_threads(work, n=n, backend="python")
    for rank, found in enumerate(results):
        assert [f[2] for f in found] == [0, 0, 0, 0, NOT_FINITE | NOT_FINITE_HERE * (rank == 1), 0]


def test_a_compiled_wait_returns_to_the_watchdog():
    def work(group):
        if group.rank == 0:
            with pytest.raises(ZeroDivisionError):
                group.arena.compiled.wait(group.arena._address, lambda: 1 / 0)

    on_threads(work, n=2, backend="compiled")


@pytest.mark.parametrize("typed", ["0", " Off "])
def test_the_compiled_path_can_be_turned_off(typed, monkeypatch):
    monkeypatch.setenv("ABREAST_COMPILED", typed)
    assert compiled.load() is None
