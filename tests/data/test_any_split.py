"""Data that could make the result depend on the split gives one process's, or is refused."""

import random
import subprocess

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

import abreast
from harness import launch


def without_none(samples):
    return default_collate([sample for sample in samples if sample is not None])


def without_blank(samples):
    return default_collate([sample for sample in samples if sample[0] is not None])[0]


def refilled(samples):
    return default_collate([torch.ones(2).double() if x is None else x for x in samples])


class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize("n", [1, 3])
def test_a_piece_counts_the_samples_that_collate_fn_has_kept(n):
    rows = torch.randn(30, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    # At three ranks: a first piece of only None, one in the middle, a whole batch, single ones.
    missing = {0, 1, 8, 9, *range(12, 18), 18, 23}
    samples = [None if k in missing else row for k, row in enumerate(rows)]
    cases = [
        (samples, without_none, {}),
        (samples, without_none, {"micro_batch_size": 2, "num_workers": 1}),
        (Streamed(samples), without_none, {}),
        ([(sample, 0) for sample in samples], without_blank, {}),
        (samples, refilled, {}),
    ]

    def make(options):
        torch.manual_seed(0)
        norm = nn.Identity() if options else nn.BatchNorm1d(2)
        return nn.Sequential(norm, nn.Linear(2, 1)).double()

    def step(model):
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()

    def main():
        world, results = abreast.init(), []
        for dataset, collate, options in cases:
            model, sizes = world.replicate(make(options)), []
            loader = world.loader(dataset, 6, collate_fn=collate, **options)
            for batch in loader:
                for x in batch:
                    assert torch.equal(world.concat(x)[batch.offset :][: len(x)], x)
                    model(x).sin().mean().backward()
                step(model)
                sizes.append(batch.size)
            results.append((model.state_dict(), sizes, world.map(lambda x: x, loader)))
        return results

    expected = []
    for _, collate, options in cases:
        model, batches = make(options), [samples[k : k + 6] for k in range(0, 30, 6)]
        if collate is refilled:
            batches = list(map(refilled, batches))
        else:
            batches = [without_none(b) for b in batches if any(x is not None for x in b)]
        for x in batches:
            model(x).sin().mean().backward()
            step(model)
        expected.append((model.state_dict(), list(map(len, batches)), torch.cat(batches)))
    assert_close(launch(main, n=n), [expected] * n, rtol=0, atol=1e-11)


def test_dropped_samples_change_no_bit_and_a_collate_fn_that_drops_none_costs_no_round():
    samples = [None if k in (2, 3, 7) else torch.tensor([k / 7]) for k in range(12)]

    def main():
        world = abreast.init(bitwise=True)
        w, rounds = world.replicate(nn.Parameter(torch.ones(()))), []
        for batch in world.loader(samples, 12, micro_batch_size=2, collate_fn=without_none):
            for x in batch:
                (w * x).sin().mean().backward()
        for batch in world.loader(torch.ones(24), 6, micro_batch_size=2, collate_fn=torch.stack):
            list(batch)
            rounds.append(world._scope.heartbeat.entered)
        with pytest.raises(abreast.ConfigError, match="every sample of the epoch is None"):
            list(world.loader([None] * 6, 3, collate_fn=without_none))
        with pytest.raises(TypeError, match="NoneType"):
            list(world.loader([None] * 6, 3, collate_fn=torch.stack))
        return w.grad.item(), rounds[-1] - rounds[-2]

    ((gradient, _),) = launch(main, n=1)
    x = without_none(samples)
    assert gradient == pytest.approx((x * x.cos()).mean().item())
    assert launch(main, n=3) == [(gradient, 1)] * 3


@pytest.mark.parametrize("n", [1, 2])
def test_samples_that_collate_fn_filters_by_their_values_count_rightly_or_are_refused(n):
    def positive(samples):
        return torch.stack([x for x in samples if x > 0])

    def train(world, values, **options):
        w = world.replicate(nn.Parameter(torch.ones(())))
        for batch in world.loader(list(torch.tensor(values)), 4, collate_fn=positive, **options):
            for x in batch:
                (w * x).mean().backward()
        return w.grad.item()

    def main():
        world = abreast.init()
        from_the_start = train(world, [-1.0, 9, 3, 3, 6, 6, -1, 12], micro_batch_size=2)
        return from_the_start, train(world, [1.0] * 40 + [-1, 9, 3, 3], micro_batch_size=2)

    if n == 1:
        assert launch(main, n=1) == [pytest.approx((5 + 8, 10 + 5))]
        return
    with pytest.raises(abreast.RankFailed, match="Return None for a bad sample"):
        launch(main, n=2)
    early = launch(lambda: train(abreast.init(), [-1.0, 9, 3, 3, 6, 6, -1, 12]), n=2)
    assert early == pytest.approx([5 + 8] * 2)


def test_world_batches_guesses_a_size_only_where_it_cannot_be_wrong():
    def main():
        world = abreast.init()
        own = (3, 1)[world.rank]
        images, time_major = tuple(torch.ones(own, 3, 4, 4)), torch.ones(7, own)
        padded = torch.ones(own, 5 + world.rank)

        def total(items, **options):
            return sum(batch.size for batch in world.batches(items, **options))

        for doubtful in (
            [images],
            [(images, [{"boxes": torch.ones(2, 4)}] * own)],
            DataLoader(images, 3, collate_fn=tuple),
            [time_major],
            [(torch.ones(7, 2), torch.ones(2))],
            DataLoader(torch.ones(2, 7), 2, collate_fn=lambda rows: torch.stack(rows, 1)),
        ):
            with pytest.raises(abreast.ConfigError, match="size=lambda item"):
                total(doubtful)
        return [
            total([images], size=len),
            total([time_major], size=lambda item: item.shape[1]),
            total([torch.ones(own, 5)]),
            total([(padded, torch.ones(own))]),
            total(DataLoader(padded, 2)),
            total(DataLoader(padded, own, collate_fn=torch.stack)),
        ]

    assert launch(main, n=2) == [[4] * 6] * 2


class Folder:
    def __init__(self, files, each=1):
        self.samples, self.each = [(file, 0) for file in files], each

    def __len__(self):
        return len(self.samples) * self.each

    def __getitem__(self, index):
        return int(self.samples[index // self.each][0][-5])


def test_files_that_ranks_list_in_different_orders_are_refused():
    def main():
        world = abreast.init()
        files = [f"/scratch/{world.rank}/{k}.png" for k in range(6)]
        turned = files[:: (1, -1)[world.rank]]
        stacked = TensorDataset(torch.tensor([int(file[-5]) for file in turned]))
        for wrong in (
            lambda: world.map(len, turned),
            lambda: list(world.imap(len, iter(turned))),
            lambda: world.map(len, world.loader(turned, 2)),
            lambda: list(world.loader(Folder(turned), 2, shuffle=True)),
            lambda: list(world.loader(Folder(turned, each=3), 2)),
            lambda: list(world.loader(torch.utils.data.Subset(Folder(turned), [0, 1]), 2)),
            lambda: list(world.loader(Folder(files[world.rank :: 2]), 2)),
            lambda: list(world.loader(stacked, 2)),
        ):
            with pytest.raises(abreast.OutOfStep, match=r"sorted\(os.listdir"):
                wrong()
        right = Folder(sorted(turned))
        right.logs, right.cache = [f"{world.rank}.log", "all.log"], [world.rank] * 6
        return world.map(lambda x: x, world.loader(right, 4)).tolist()

    assert launch(main, n=2) == [list(range(6))] * 2


def test_map_joins_a_list_with_one_tensor_for_each_sample():
    def main():
        world = abreast.init()
        loader = world.loader(torch.arange(6), 3)
        with pytest.raises(abreast.ConfigError, match=r"tuple\(tensors\)"):
            world.map(lambda x: [x, x, x], loader)
        return [
            world.map(list, loader),
            world.map(lambda x: {"found": [{"boxes": torch.ones(k)} for k in x]}, loader),
            world.map(lambda x: [x, -x], loader),
            world.map(lambda x: [x, x, -x], world.loader(torch.arange(5), 3))[2],
        ]

    x = torch.arange(6)
    expected = [list(x), {"found": [{"boxes": torch.ones(k)} for k in x]}, [x, -x], -x[:5]]
    assert_close(launch(main, n=2), [expected] * 2)


def test_a_batch_transform_that_pads_and_draws_is_told_where_to_pad():
    class Transformed:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.__getitems__([index])[0]

        def __getitems__(self, indices):
            random.random()
            return list(pad([torch.tensor([[1], [2, 3]][index]) for index in indices]))

    def pad(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True)

    def main():
        world = abreast.init()
        with pytest.raises(abreast.ConfigError, match="Pad in collate_fn"):
            list(world.loader(Transformed(), 2))
        return world.map(lambda x: x, world.loader(Transformed(), 2, collate_fn=pad)).tolist()

    assert launch(main, n=1) == [[[1, 0], [2, 3]]]


def test_a_worker_can_end_a_program_that_it_started():
    class Decoder:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            with subprocess.Popen(["sleep", "20"]) as program:
                program.terminate()
                return program.wait()

    def main():
        world = abreast.init()
        return world.map(lambda x: x, world.loader(Decoder(), 1, num_workers=1)).tolist()

    assert launch(main, n=1) == [[-15]]
