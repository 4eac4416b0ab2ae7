"""The reducer by itself, among threads: each of its properties, and all of them together."""

from unittest import mock

import pytest
import torch

from abreast.comm.fingerprint import Call
from abreast.grad import row_sparse
from abreast.grad.reducer import Reducer, Reduction, add_gradients
from abreast.grad.tree import Subtree, Tree
from abreast.order.plan import share
from threads import every_backend, on_threads

SMALL = {0: torch.zeros(3, 5).double(), 1: torch.zeros(()).double()}
VARIED = {
    **SMALL,
    2: torch.zeros(2, 3, 4, 5).double().to(memory_format=torch.channels_last),
    3: torch.zeros(7, dtype=torch.complex128),
    4: torch.zeros(70_000).double(),
    5: torch.zeros(400, 8).double(),  # An embedding, once LEAST_BYTES is small.
    6: torch.zeros(9, 2).double(),  # Sparse.
    7: torch.zeros(4).double(),  # Only the second micro-batch uses it.
    8: torch.zeros(4).double(),  # None does.
}


@pytest.fixture(autouse=True)
def small_embeddings():
    with mock.patch.object(row_sparse, "LEAST_BYTES", 10_000):
        yield


def gradients(parameters, number):
    generator = torch.Generator().manual_seed(number)
    found = {n: torch.empty_like(p).normal_(generator=generator) for n, p in parameters.items()}
    if parameters is VARIED:
        found[5][torch.arange(400) % 50 != number] = 0
        found[6] = (found[6] * (found[6] > 0)).to_sparse()
        del found[8]
        if number != 1:
            del found[7]
    return found


def reduce(reducer, work, divisor=1):
    offer = reducer.prepare(work)
    attach = (lambda: reducer.attach(work)) if work.riders else None
    offers = reducer.group.agree_looking_on(Call("the report"), offer, 0.0, attach)
    return {n: g.to_dense() for n, g in reducer.reduce(work, offers, divisor).items()}


@every_backend
@pytest.mark.parametrize("parameters", [SMALL, VARIED], ids=["small", "varied"])
@pytest.mark.parametrize("holders", [3, 2])
def test_any_order_gives_the_weighted_sum_with_the_same_bits_on_all(backend, parameters, holders):
    def work(group):
        own = gradients(parameters, group.rank) if group.rank < holders else {}
        job = Reduction(parameters, [own], group.rank + 1.0, is_counted=True, check=True)
        return reduce(Reducer(group, {}), job, divisor=7), job.is_finite

    expected = {}
    for rank in range(holders):
        for n, g in gradients(parameters, rank).items():
            expected[n] = expected.get(n, 0) + g.to_dense() * (rank + 1) / 7
    results = on_threads(work, n=3, backend=backend)
    torch.testing.assert_close(results, [results[0]] * 3, rtol=0, atol=0)
    torch.testing.assert_close(results[0], (expected, True), rtol=0, atol=1e-14)


@every_backend
@pytest.mark.parametrize("parameters", [SMALL, VARIED], ids=["small", "varied"])
@pytest.mark.parametrize("n", [2, 3, 7])
def test_the_fixed_order_gives_the_bits_of_the_tree_at_any_count(backend, parameters, n):
    def work(group):
        tree = Tree(add_gradients)
        for number in share(6, rank=group.rank, ranks=n):
            tree.push(Subtree(number, 1), gradients(parameters, number))
        subtrees, terms = tuple(s for s, _ in tree.subtrees), [t for _, t in tree.subtrees]
        return reduce(Reducer(group, {}), Reduction(parameters, terms, 0.1, subtrees))

    expected = {}
    for key in gradients(parameters, 1):
        zeros = torch.zeros_like(parameters[key])
        a, b, c, d, e, f = (gradients(parameters, k).get(key, zeros).to_dense() for k in range(6))
        expected[key] = (((a + b) + (c + d)) + (e + f)) * 0.1
    torch.testing.assert_close(
        on_threads(work, n=n, backend=backend), [expected] * n, rtol=0, atol=0
    )


@every_backend
def test_only_the_rows_in_use_travel(backend):
    def work(group):
        with mock.patch.object(group, "all_reduce", wraps=group.all_reduce) as summed:
            own = {5: gradients(VARIED, group.rank)[5]}
            reduce(Reducer(group, {}), Reduction(VARIED, [own], 1.0))
        return [call.args[1].nbytes for call in summed.call_args_list], group.heartbeat.entered

    # A byte for each row, then 8 rows from each rank; and with the report, no other collective.
    assert on_threads(work, n=3, backend=backend) == [([400, 3 * 8 * 64], 3)] * 3


@pytest.mark.parametrize("backend", ["python", "compiled"])
@pytest.mark.parametrize(
    ("parameters", "number"), [(SMALL, 1), (VARIED, 2), (VARIED, 4), (VARIED, 5)]
)
def test_in_shared_memory_a_nan_is_found_on_the_way(backend, parameters, number):
    def work(group):
        own = gradients(parameters, group.rank)
        own.pop(6, None)
        if group.rank == 1:
            own[number][(0,) * own[number].ndim] = torch.nan
        reduce(Reducer(group, {}), job := Reduction(parameters, [own], 0.5, check=True))
        return job.unchecked, job.is_finite, job.culprit

    expected = [((), False, None), ((), False, number), ((), False, None)]
    assert on_threads(work, n=3, backend=backend) == expected
