import itertools
import math
import time

import pytest
import torch

import abreast
from harness import both_transports, failure, launch


@both_transports
def test_accuracy_counts_each_sample_once(transport):
    def main():
        world = abreast.init()
        hits, meter = torch.tensor([1.0, 1, 0, 0, 0]).double(), world.meter()
        for batch in world.loader(hits, 4):
            for x in batch:
                meter.add({"loop": x.mean()})
        assert world.map(lambda x: meter.add({"map": x.mean()}), world.loader(hits, 2)) is None
        return world.map(lambda x: x, world.loader(hits, 2)).mean().item(), meter.mean()

    assert launch(main, n=4, transport=transport) == [(0.4, {"loop": 0.4, "map": 0.4})] * 4


@both_transports
def test_rows_come_back_in_order_with_their_names(transport):
    samples = [{"x": torch.tensor(i), "file": f"{i}.png"} for i in range(103)]

    def main():
        world = abreast.init()
        loader = world.loader(samples, 10, micro_batch_size=4)
        whole, at_2 = world.map(lambda piece: piece, loader), world.map(dict, loader, dst=2)
        assert (at_2 is None) == (world.rank != 2) and (loader.epoch, loader.step) == (0, 0)
        pairs = world.map(
            lambda piece: piece, world.loader([(s["x"], s["file"]) for s in samples], 10)
        )
        assert list(pairs[1]) == whole["file"]
        return whole["x"].tolist(), whole["file"]

    expected = list(range(103)), [f"{i}.png" for i in range(103)]
    assert launch(main, n=3, transport=transport) == [expected] * 3


def test_the_function_sees_whole_batches_as_in_a_world_of_one():
    def main():
        world = abreast.init(seed=0)

        def score(x):
            assert not torch.is_grad_enabled()
            return {"centred": x - world.mean(x.mean()), "noise": torch.rand(len(x))}

        data = torch.arange(10.0)
        scores = world.map(score, world.loader(data, 4, shuffle=True))
        busy = world.map(lambda x: [world.rank], world.loader(data, 1))
        items = world.map(lambda _: torch.rand(()).item(), range(5))
        return (scores, items, torch.rand(())), len(set(busy))

    ((expected, _),) = launch(main, n=1)
    assert len({*expected[0]["noise"].tolist(), *expected[1]}) == 15
    torch.testing.assert_close(launch(main, n=3), [(expected, 3)] * 3, rtol=0, atol=0)


def test_map_pads_on_request_and_otherwise_says_so():
    def main(pad):
        world = abreast.init()
        return world.map(lambda n: torch.ones(1, int(n)), world.loader([2, 1], 1), pad=pad).tolist()

    assert launch(main, -1, n=2) == [[[1, 1], [1, -1]]] * 2
    error = failure(main, None, n=1)
    assert isinstance(error, abreast.ConfigError) and "`pad=`" in str(error)


@both_transports
def test_items_go_to_whichever_rank_is_free(transport, tmp_path):
    def main():
        world = abreast.init()

        def work(item):
            # Item 0 ends only once another rank has done all the rest.
            while item == 0 and not (tmp_path / "7").exists():
                time.sleep(0.01)
            time.sleep(0.01)
            (tmp_path / str(item)).touch()
            return item, world.rank

        assert world.map(str, []) == [] and world.map(str, world.loader([], 2)) == []
        assert world.map(abs, range(0, -5000, -1)) == list(range(5000))
        return world.map(work, range(8))

    items, ranks = zip(*launch(main, n=2, transport=transport)[0], strict=True)
    assert items == tuple(range(8)) and ranks.count(ranks[0]) == 1


@both_transports
def test_imap_yields_in_order_and_runs_only_a_little_ahead(transport):
    def main():
        world, calls = abreast.init(), []

        def double(x):
            calls.append(x)
            return 2 * x

        for endless in (itertools.count(), range(10**12), world.loader(range(10**12), 1)):
            calls.clear()
            first = itertools.islice(world.imap(double, endless), 150)
            assert list(map(int, first)) == list(range(0, 300, 2))
            assert world.sum(len(calls)) < 300
        for length in (0, 64, 8, 9):
            assert list(world.imap(abs, iter(range(length)))) == list(range(length))
            assert len(list(world.imap(len, world.loader(range(length), 1)))) == length
        return list(world.imap(abs, [-1, -2], dst=1))

    assert launch(main, n=2, transport=transport) == [[], [1, 2]]


def test_map_refuses_items_that_differ_or_have_no_order():
    assert "len(items): 4" in str(
        failure(lambda: abreast.init().map(abs, range(3 + abreast.init().rank)), n=2)
    )
    assert "cannot take a set" in str(failure(lambda: abreast.init().map(abs, {1}), n=1))


@both_transports
def test_meters_match_by_key(transport):
    def main():
        world = abreast.init()
        meter = world.meter()
        meter.add([{"a": 1, "b": 10}, {"b": 30, "a": torch.tensor([3.0]), "c": 7}][world.rank])
        means = meter.mean()
        meter.reset()
        assert meter.mean() == {}
        for _ in range(1500):
            meter.add({"exact": 0.1, "cancels": [1e30, -1e30][world.rank]}, count=3)
        meter.add({"cancels": 9002.0, "overflow": math.inf})
        meter.add({"exact": math.nan, "none": 1}, count=0)
        later = meter.mean()
        assert math.isnan(later.pop("none"))
        with pytest.raises(abreast.ConfigError, match=r"one number for 'v', not shape \(2,\)"):
            meter.add({"v": torch.ones(2)})
        return means, later

    later = {"exact": 0.1, "cancels": 2, "overflow": math.inf}
    assert launch(main, n=2, transport=transport) == [({"a": 2, "b": 20, "c": 7}, later)] * 2


def test_a_meter_in_a_checkpoint_goes_on_at_another_count(tmp_path):
    values = torch.rand(20, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def main(stop):
        world = abreast.init(seed=0)
        meter, loader = world.meter(), world.loader(values, 5)
        assert (len(loader.dataset), loader.batch_size) == (20, 5)
        saver = world.checkpointer(tmp_path, {"meter": meter, "loader": loader})
        saver.restore()
        for batch in loader:
            for piece in batch:
                meter.add({"x": piece.mean()})
            if loader.step == stop:
                saver.save()
                break
        return meter.mean()["x"]

    assert launch(main, 2, n=3) == [pytest.approx(values[:10].mean().item(), abs=1e-15)] * 3
    assert launch(main, None, n=2) == [pytest.approx(values.mean().item(), abs=1e-15)] * 2
