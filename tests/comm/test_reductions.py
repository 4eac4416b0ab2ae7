import math
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import abreast
from harness import both_transports, failure, launch
from tests.train.accelerators import as_if_on_gpus

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Scores:
    hits: object
    more: object


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@both_transports
def test_numbers_and_narrow_dtypes_come_out_exact(transport):
    def main():
        world = abreast.init()

        def own(*values):
            return values[world.rank]

        assert world.sum(own(16777217, 0)) == 16777217
        assert world.sum(own(10**30, 1)) == 10**30 + 1
        assert world.sum(own(0.1, 0.2)) == 0.1 + 0.2
        assert world.sum(own(0, 1.5)) == 1.5
        assert world.sum(True) == 2 and world.min(own(True, False)) is False
        assert world.mean(own(1, 2)) == 1.5
        assert type(world.sum(np.float32(1))) is np.float32
        assert world.sum(np.int8(100)) == 200
        same(world.sum(torch.tensor(own(16777217, 0))), torch.tensor(16777217))
        same(world.mean(torch.tensor(40000.0).half()), torch.tensor(40000.0).half())
        same(world.mean(torch.tensor(own([1], [2]))), torch.tensor([1.5]).double())
        same(world.sum(torch.tensor([True, own(True, False)])), torch.tensor([2, 1]))
        same(world.sum(torch.tensor([own(1 + 2j, 3j)]).conj()), torch.tensor([1 - 5j]))
        large = torch.tensor([own(2**63 + 5, 7)], dtype=torch.uint64)
        assert [f(large).item() for f in (world.min, world.max)] == [7, 2**63 + 5]
        assert world.sum(large).item() == 2**63 + 12
        for dtype in (torch.int16, torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.bfloat16):
            total = world.sum(torch.tensor([own(1, 2)] * 600).to(dtype))
            assert total.dtype == dtype and total.float().tolist() == [3] * 600

    launch(main, n=2, transport=transport)


@both_transports
def test_nan_spreads_whoever_holds_it_unless_its_count_is_zero(transport):
    def main():
        world = abreast.init()
        for repeats in (1, 1000):
            x = torch.tensor([[math.nan, 1, 2], [1, math.nan, 3]][world.rank]).repeat(repeats)
            same(world.min(x), torch.tensor([math.nan, math.nan, 2]).repeat(repeats))
            same(world.max(x), torch.tensor([math.nan, math.nan, 3]).repeat(repeats))
        assert math.isnan(world.max([1.0, math.nan][world.rank]))
        value = {"t": torch.tensor([math.nan, 4.0][world.rank]), "n": [math.nan, 4][world.rank]}
        same(
            world.mean(value, count=torch.tensor(3 * world.rank)),
            {"t": torch.tensor(4.0), "n": 4.0},
        )
        assert math.isnan(world.mean(1.0, count=0))
        assert world.mean([1.0, 3.0][world.rank], count=[1, 3][world.rank]) == 2.5

    launch(main, n=2, transport=transport)


@both_transports
def test_strided_views_are_summed_rightly_and_left_untouched(transport):
    def main():
        world = abreast.init()
        for length in (6, 6000):
            t = torch.arange(float(length)) + 10 * world.rank
            before, total = t.clone(), 2 * torch.arange(float(length)) + 10
            same(world.sum(t[::2]), total[::2])
            # Equal shapes with other strides on each rank.
            grid = t.view(2, -1) if world.rank else t.view(2, -1).T.contiguous().T
            same(world.sum(grid), total.view(2, -1))
            same(t, before)
            assert world.sum(t[::2], out=t[::2]).data_ptr() == t.data_ptr()
            same(t[::2], total[::2])
            same(t[1::2], before[1::2])

    launch(main, n=2, transport=transport)


@both_transports
def test_out_is_filled_and_inference_mode_leaves_no_trace(transport):
    def main():
        world = abreast.init()
        for mode in (torch.inference_mode(), torch.enable_grad()):
            with mode:
                for length in (3, 3, 300_001):
                    x, out = torch.ones(length), torch.empty(length)
                    assert world.sum(x, out=out) is out and world.sum(x, out=x) is x
                    same([x, out], [torch.full((length,), 3.0)] * 2)

    launch(main, n=3, transport=transport)


def test_dicts_match_by_key_and_results_keep_types_and_order():
    def main():
        world = abreast.init()
        pairs = [("a", np.array([1, 2], ">i4")), ("b", Scores(torch.ones(1), Pair(1, [2.0])))]
        result = world.sum(OrderedDict(pairs[:: 1 - 2 * world.rank]))
        assert type(result) is OrderedDict and "".join(result) == ["ab", "ba"][world.rank]
        assert type(result["a"]) is np.ndarray and result["a"].tolist() == [2, 4]
        assert result["b"] == Scores(torch.tensor([2.0]), Pair(2, [4.0]))
        assert type(result["b"].more) is Pair

    launch(main, n=2)


@pytest.mark.parametrize("n", [1, 2])
def test_bad_input_names_the_cause_and_the_world_goes_on(n):
    def main():
        world = abreast.init()
        cycle, deep, t = {"a": []}, 1, torch.ones(2)
        cycle["a"].append(cycle)
        for _ in range(101):
            deep = [deep]
        for call, words in [
            (lambda: world.sum({"a": [1, "text"]}), r"x\['a'\]\[1\], which is a str"),
            (lambda: world.max(Scores(1, None)), r"x\.more, which is a NoneType"),
            (lambda: world.concat({"a": object()}), r"x\['a'\], which is a object"),
            (lambda: world.sum(np.array(["a"])), "NumPy array of <U1"),
            (lambda: world.sum(t.to_sparse()), "sparse_coo"),
            (lambda: world.sum(cycle), r"contains itself, at value\['a'\]\[0\]"),
            (lambda: world.mean(deep), "limit of 100 levels"),
            (lambda: world.min({"z": 1j}), r"cannot order x\['z'\]"),
            (lambda: world.mean(1, count=-1), "count at test_reductions.py:.* 0 or more"),
            (lambda: world.sum(t, out=torch.ones(3)), r"does not fit `out=`, float32 \(3,\)"),
            (lambda: world.sum([t], out=t), "only when both are tensors"),
            (lambda: world.concat(t, dim=1), r"dim=1, but x has the shape \(2,\)"),
            (lambda: world.broadcast(1, src=n), f"src={n} .* names no rank"),
            (lambda: world.gather(1, dst=-1), "dst must be a whole number"),
            (lambda: world.scatter([1, 2, 3]), "passed 3 items"),
            (lambda: world.broadcast(x for x in ()), "rank 0 has, because it cannot be pickled"),
        ]:
            with pytest.raises(abreast.ConfigError, match=words):
                call()
        return world.sum(1)

    assert launch(main, n=n) == [n] * n


@pytest.mark.parametrize("way", ["shm", "torch", "as on GPUs"])
def test_concat_takes_uneven_and_empty_parts(way):
    def main():
        world = abreast.init()
        rows = torch.full(([2, 0, 1][world.rank], 3), world.rank)
        same(world.concat(rows), torch.tensor([[0] * 3, [0] * 3, [2] * 3]))
        same(world.concat(rows.T, dim=-1), torch.tensor([[0, 0, 2]] * 3))
        same(world.concat(rows[:0]), rows[:0])
        same(world.concat(rows if len(rows) else torch.tensor([])), world.concat(rows))
        same(world.concat(torch.tensor(world.rank)), torch.arange(3))
        ids = [[[1, 2, 3]], [[4]], [[5, 6]]][world.rank]
        padded = [[1, 2, 3], [4, 0, 0], [5, 6, 0]]
        same(world.concat(torch.tensor(ids), pad=0), torch.tensor(padded))
        assert world.concat(np.array(ids), pad=0).tolist() == padded
        names = [["a", "b"], [], ["c"]][world.rank]
        joined = world.concat({"names": names, "scores": [{"f": name} for name in names]})
        assert joined == {"names": list("abc"), "scores": [{"f": name} for name in "abc"]}
        odd = {"z": torch.tensor([1j * world.rank]).conj(), "flags": torch.ones(world.rank) > 0}
        same(world.concat(odd), {"z": torch.tensor([0, -1j, -2j]), "flags": torch.ones(3) > 0})

    if way == "as on GPUs":
        launch(as_if_on_gpus, main, n=3)
    else:
        launch(main, n=3, transport=way)


def test_concat_without_pad_names_it():
    def main():
        world = abreast.init()
        world.concat({"ids": torch.tensor([[[1, 2, 3]], [[4]]][world.rank])})

    error = failure(main, n=2)
    assert isinstance(error, abreast.OutOfStep)
    assert "rank 1  x['ids']: int64 (1, 1)" in str(error) and "`pad=`" in str(error)


@both_transports
def test_gradients_of_sum_mean_and_concat_are_summed_over_ranks(transport):
    torch.manual_seed(0)
    inputs = [torch.randn(rows, 2, dtype=torch.float64) for rows in (2, 0, 3)]

    def loss(rank, joined, total, mean):
        return (rank + 1) * joined.sin().sum() + (total * mean).pow(rank + 1).sum()

    def main():
        world = abreast.init()
        # The rank with no rows has nothing that needs a gradient, and still has a loss.
        x = inputs[world.rank].requires_grad_(world.rank != 1)
        sums = world.sum({"x": x.sum(0), "n": torch.ones(1).double()})
        assert not sums["n"].requires_grad
        mean = world.mean(x.mean(0), count=len(x))
        loss(world.rank, world.concat(x), sums["x"], mean).backward()
        return x.grad

    results = launch(main, n=3, transport=transport)
    whole = torch.cat(inputs).requires_grad_()
    sum(loss(rank, whole, whole.sum(0), whole.mean(0)) for rank in range(3)).backward()
    torch.testing.assert_close(torch.cat([results[0], results[2]]), whole.grad, rtol=1e-12, atol=0)
