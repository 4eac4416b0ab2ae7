import math
import threading

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset

import abreast
from abreast.compat import demucs as distrib
from harness import both_transports, launch


def on_two(function, transport="shm"):
    """Return what `function(rank)` returns, or raises, on each of two ranks."""

    def main():
        distrib.init()
        try:
            return function(distrib.rank)
        except abreast.AbreastError as error:
            distrib.barrier()  # The ranks are still in step.
            return error

    return launch(main, n=2, transport=transport)


def batches(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("n", [1, 2])
def test_init_refreshes_plain_ints_and_starts_a_group_only_for_several(n):
    def main():
        before = distrib.rank, distrib.world_size
        assert distrib.init() is None and distrib.init() is None
        assert type(distrib.rank) is type(distrib.world_size) is int
        if dist.is_initialized():
            dist.barrier()
        return before, distrib.rank, distrib.world_size, dist.is_initialized()

    assert launch(main, n=n) == [((0, 1), rank, n, n > 1) for rank in range(n)]


@both_transports
def test_average_weighs_by_count_in_float64(transport):
    nan = math.nan
    cases = [
        ([([1.0, 10.0], 1), ([3.0, 30.0], 3)], [2.5, 25.0]),
        ([((1, torch.tensor(10.0)), 1), ((3, 30), torch.tensor(3))], [2.5, 25.0]),
        ([({"b": 1, "a": 2},), ({"a": 4, "b": 5},)], {"a": 3.0, "b": 3.0}),
        ([([16777217.0],), ([16777217.0],)], [16777217.0]),
        ([([16777217.0],), ([16777219.0],)], [16777218.0]),
        ([([nan], 0), ([3.0], 2)], [3.0]),
        ([({}, 0), ({"a": 3.0}, 2)], {"a": 3.0}),
        ([({"a": 3.0}, 2), ([], 0)], {"a": 3.0}),
        ([([], 0), ([3.0, 4.0], 2)], [3.0, 4.0]),
        ([({},), ({},)], {}),
        ([({}, 0), ({}, 0)], {}),
        ([([],), ([],)], []),
        ([([1.0], 0), ([2.0], 0)], [nan]),
        ([([nan], 1), ([2.0], 1)], [nan]),
    ]
    results = on_two(lambda rank: [distrib.average(*both[rank]) for both, _ in cases], transport)
    # As text, which also holds the order of keys, the type of each number and NaN.
    assert list(map(repr, results)) == [repr([expected for _, expected in cases])] * 2


@pytest.mark.parametrize(
    ("first", "second", "phrases"),
    [
        (({"a": 1.0},), ({"b": 3.0},), ["rank 0  the keys ['a']", "rank 1  the keys ['b']"]),
        (([1.0],), ([1.0, 2.0],), ["a sequence of 1", "a sequence of 2"]),
        (({}, 1), ({"a": 1.0}, 1), ["the keys []", "count=0"]),
        (({"a": 1.0}, 0), ({"b": 1.0}, 1), ["the keys ['a']"]),
    ],
)
def test_different_metrics_raise_on_every_rank(first, second, phrases):
    for error in on_two(lambda rank: distrib.average(*(first, second)[rank])):
        assert isinstance(error, ValueError)
        assert all(phrase in str(error) for phrase in [*phrases, "test_demucs.py:"])


def test_one_process_gets_its_own_things_back():
    metrics, model, unpicklable = (1, "two"), torch.nn.Linear(1, 1), threading.Lock()
    assert distrib.average(metrics, 0) is metrics
    assert repr(distrib.average({"b": 1, "a": 2})) == "{'a': 2, 'b': 1}"
    assert distrib.average({}) == {}
    assert distrib.wrap(model) is model
    assert distrib.share(unpicklable, src=5) is unpicklable
    assert distrib.barrier() is None


def test_wrap_leaves_the_mean_gradient_on_the_bare_model():
    def main(rank):
        model = torch.nn.Linear(1, 1, bias=False)
        wrapped = distrib.wrap(model)
        assert isinstance(wrapped, DistributedDataParallel) and wrapped.module is model
        wrapped(torch.tensor([1.0 + 2 * rank])).backward()
        return model.weight.grad.item()

    assert on_two(main) == [2.0, 2.0]


def test_barrier_waits_for_the_last_rank(tmp_path):
    def main(rank):
        if rank == 1:
            threading.Event().wait(0.1)
            (tmp_path / "late").touch()
        distrib.barrier()
        return (tmp_path / "late").exists()

    assert on_two(main) == [True, True]


@both_transports
def test_share_gives_the_source_its_own_object_and_the_others_a_copy(transport):
    def main(rank):
        own = {"rank": rank, "tensor": torch.arange(6)[::2]} if rank else threading.Lock()
        shared = distrib.share(own, src=1)
        return distrib.share((7, None)[rank]), shared is own, repr(shared), distrib.share()

    text = "{'rank': 1, 'tensor': tensor([0, 2, 4])}"
    assert on_two(main, transport) == [(7, False, text, None), (7, True, text, None)]


def test_share_carries_the_dtypes_that_gloo_lacks():
    dtypes = [torch.int16, torch.uint16, torch.uint64, torch.float8_e5m2]

    def main(rank):
        shared = distrib.share([torch.tensor([3 + rank]).to(dtype) for dtype in dtypes])
        return [(tensor.dtype, tensor.item()) for tensor in shared]

    assert on_two(main, "torch") == [[(dtype, 3) for dtype in dtypes]] * 2


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda rank: distrib.share(threading.Lock()), "cannot be pickled"),
        (lambda rank: distrib.share(1, src=rank), "same src"),
        (lambda rank: distrib.share(1, src=2), "src=2"),
        (lambda rank: distrib.share() if rank else distrib.barrier(), "different calls"),
    ],
)
def test_a_share_that_cannot_work_raises_on_every_rank(call, phrase):
    assert [phrase in str(error) for error in on_two(call)] == [True, True]


def test_one_process_gets_an_ordinary_loader_that_reshuffles_by_itself():
    items = list(range(50))
    loader = distrib.loader(items, 50, shuffle=True)
    assert type(loader) is DataLoader and loader.dataset is items
    assert batches(loader) != batches(loader)
    assert batches(distrib.loader(items[:3], batch_size=2)) == [[0, 1], [2]]


def test_shuffled_parts_are_padded_and_unshuffled_ones_are_not():
    def main(rank):
        plain = distrib.loader(range(5), batch_size=2)
        shuffled = distrib.loader(range(5), 2, shuffle=True)
        assert isinstance(plain.dataset, Subset)
        assert isinstance(shuffled.sampler, DistributedSampler) and shuffled.sampler.seed == 0
        first = batches(shuffled)
        shuffled.sampler.set_epoch(1)
        assert batches(shuffled) != first
        return batches(plain), first, batches(distrib.loader(range(1)))

    assert on_two(main) == [
        ([[0, 2], [4]], [[4, 1], [2]], [[0]]),
        ([[1, 3]], [[0, 3], [4]], []),
    ]


def test_the_loaders_class_gets_the_other_arguments_unchanged():
    def klass(dataset, *args, **kwargs):
        return args, sorted(kwargs)

    def main(rank):
        return [distrib.loader([1], 3, shuffle=s, klass=klass, drop_last=True) for s in (1, 0)]

    expected = [((3,), ["drop_last", "sampler"]), ((3,), ["drop_last", "shuffle"])]
    assert on_two(main) == [expected] * 2
