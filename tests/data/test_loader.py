import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, RandomSampler, Subset, TensorDataset, default_collate

import abreast
from harness import both_transports, failure, launch


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def order_of(loader):
    return [index for batch in loader for index in batch.indices]


@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_any_size_batch_and_micro_batch_give_each_sample_once(n):
    cases = []
    sizes = st.integers(0, 60), st.integers(1, 20), st.none() | st.integers(1, 9), st.booleans()
    settings(max_examples=60)(given(st.tuples(*sizes))(lambda case: cases.append(case)))()

    def main():
        warnings.simplefilter("ignore")
        world, results = abreast.init(seed=0), []
        for size, batch_size, micro, shuffle in cases:
            loader = world.loader(
                torch.arange(size), batch_size, micro_batch_size=micro, shuffle=shuffle
            )
            results.append([(b.indices, b.size, [x.tolist() for x in b]) for b in loader])
            assert len(loader) == len(results[-1])
        return results

    for (size, batch_size, micro, _), *ranks in zip(cases, *launch(main, n=n), strict=True):
        seen = []
        for views in zip(*ranks, strict=True):
            indices = views[0][0]
            pieces = [piece for _, _, own in views for piece in own]
            assert all(view[:2] == (indices, min(batch_size, size - len(seen))) for view in views)
            assert [x for piece in pieces for x in piece] == indices
            assert not micro or all(len(piece) == micro for piece in pieces[:-1])
            seen += indices
        assert sorted(seen) == list(range(size))


def test_orders_differ_by_epoch_and_seed_and_not_by_process_count():
    def main():
        world = abreast.init(seed=0)
        zero, one = (world.loader(range(30), 4, shuffle=True, seed=seed) for seed in (None, 1))
        large = world.loader(range(65_537), 9000, shuffle=True)
        assert sorted(order_of(large)) == list(range(65_537))
        return order_of(zero), order_of(zero), order_of(one)

    (orders,) = launch(main, n=1)
    assert len(set(map(tuple, orders))) == 3
    assert launch(main, n=3) == [orders] * 3


class Noisy:
    epoch = None

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([self.epoch, index, *draws()], dtype=torch.float64)

    def set_epoch(self, epoch):
        self.epoch = epoch


def augmented(options):
    world = abreast.init(seed=3)
    loader = world.loader(Noisy(), 4, shuffle=True, seed=3, **options)
    rows = [(batch.indices, [x.tolist() for x in batch]) for _ in range(2) for batch in loader]
    steps = zip(*world.gather([own for _, own in rows]), strict=True)
    return [tuple(row) for step in steps for own in step for piece in own for row in piece], draws()


def test_augmentation_depends_on_sample_and_epoch_and_nothing_else():
    (expected,) = launch(augmented, {}, n=1)
    rows, after = expected
    assert [row[0] for row in rows] == [0] * 10 + [1] * 10
    assert len({number for row in rows for number in row[2:]}) == 60
    assert launch(lambda: abreast.init(seed=3) and draws(), n=1) == [after]
    for n, options in [
        (3, {}),
        (1, {"num_workers": 2}),
        (2, {"num_workers": 2, "persistent_workers": True}),
        (3, {"num_workers": 1, "micro_batch_size": 1}),
    ]:
        assert launch(augmented, options, n=n) == [expected] * n


class Table:
    """Draws nothing for the rows before `noisy_from`, and notes how it was read."""

    def __init__(self, noisy_from):
        self.noisy_from, self.calls = noisy_from, []

    def __len__(self):
        return 12

    def row(self, index):
        return index, random.random() if index >= self.noisy_from else 0.0

    def __getitem__(self, index):
        self.calls.append(index)
        return self.row(index)

    def __getitems__(self, indices):
        self.calls.append(indices)
        return [self.row(index) for index in indices]


class OneByOne(Table):
    def __getitem__(self, index):
        return super().__getitem__(index)


def test_a_dataset_is_read_in_bulk_until_that_draws_and_gives_the_same_samples():
    def main(kind, noisy_from):
        world, table = abreast.init(seed=0), kind(noisy_from)
        loader = world.loader(Subset(table, range(12)), 4, collate_fn=list)
        return [world.concat([row for rows in b for row in rows]) for b in loader], table.calls

    first, second = [0, 1, 2, 3], [4, 5, 6, 7]
    assert launch(main, Table, 12, n=1)[0][1] == [first, second, [8, 9, 10, 11]]
    ((expected, calls),) = launch(main, OneByOne, 6, n=1)
    assert calls == list(range(12))
    assert launch(main, Table, 6, n=1) == [(expected, [first, second, *range(4, 12)])]
    assert [rows for rows, _ in launch(main, Table, 6, n=3)] == [expected] * 3


def test_collate_and_the_loop_draw_by_piece_and_leave_the_common_state():
    def main():
        world = abreast.init(seed=0)
        loader = world.loader(range(6), 3, micro_batch_size=1, collate_fn=lambda _: draws(), seed=0)
        seen, coins = [], []
        for batch in loader:
            for _ in range(2):
                seen += world.concat([(piece, draws()) for piece in batch])
            coins.append(draws())
        return seen, coins

    ((seen, coins),) = launch(main, n=1)
    assert len({collated for collated, _ in seen}) == 6 and len({x for _, x in seen}) == 12
    assert launch(lambda: abreast.init(seed=0) and [draws(), draws()], n=1) == [coins]
    assert launch(main, n=2) == [(seen, coins)] * 2


def test_samplers_set_the_order_of_all_ranks_together():
    class Endless:
        def set_epoch(self, epoch):
            self.first = 5 * epoch

        def __iter__(self):
            yield np.int64(self.first)
            while True:
                yield np.random.randint(10)

    def main():
        world = abreast.init(seed=0)
        torch.manual_seed(world.rank)
        data = list(range(10))
        sampled = world.loader(data, 3, sampler=RandomSampler(data), drop_last=True)
        batched = world.loader(data, batch_sampler=BatchSampler(RandomSampler(data), 4, False))
        ragged = world.loader(data, batch_sampler=[[3], [], [1, 2, 9]])
        endless = world.loader(data, 1, sampler=Endless(), steps=6, num_workers=1)
        endless.set_epoch(1)
        assert (len(sampled), len(batched), len(endless)) == (3, 3, 6)
        assert [batch.indices for batch in ragged] == [[3], [1, 2, 9]]
        return [order_of(loader) for loader in (sampled, sampled, batched, endless)]

    ((first, second, batched, endless),) = results = launch(main, n=1)
    assert len(set(first)) == 9 and first != second and sorted(batched) == list(range(10))
    assert endless[0] == 5 and len(set(endless)) > 2
    assert launch(main, n=3) == results * 3


def test_tensor_datasets_give_what_the_default_collate_gives():
    def main():
        whole = TensorDataset(torch.randn(9, 2, 3).mT, torch.arange(9))
        for dataset in (whole, Subset(whole, [8, -1, 2]), Subset(whole, [5, 1]), whole.tensors[0]):
            for batch in abreast.init().loader(dataset, 4, shuffle=True):
                for piece in batch:
                    expected = default_collate([dataset[index] for index in batch.indices])
                    assert type(piece) is type(expected)
                    torch.testing.assert_close(piece, expected, rtol=0, atol=0)

    launch(main, n=1)


@pytest.mark.parametrize("n", [1, 3])
def test_epoch_and_step_follow_the_iterations(n):
    def main():
        world = abreast.init(seed=0)
        loader, twin = (world.loader(range(10), 4, shuffle=True, seed=0) for _ in range(2))
        epochs = [order_of(twin) for _ in range(3)]

        def place():
            return loader.epoch, loader.step

        def peek():
            return next(iter(loader)).indices

        assert peek() == epochs[0][:4] and place() == (0, 0)
        for batch in loader:
            assert place() == (0, 0)
            list(batch)
            assert place() == (0, 1)
            state = loader.state_dict()
            break
        assert peek() == epochs[1][:4] and place() == (0, 1)
        assert order_of(loader) == epochs[1] and place() == (2, 4)
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert order_of(loader) == epochs[0][4:] and place() == (1, 3)
        loader.set_epoch(0)
        assert order_of(loader) == epochs[0]

        loader = world.loader(range(10), 4, shuffle=True, steps=7, seed=0)
        assert order_of(loader) == epochs[0] + epochs[1] + epochs[2][:4] and place() == (2, 7)
        assert order_of(loader) == [] and place() == (2, 7)
        loader = world.loader(range(10), 4, steps=3)
        assert len(order_of(loader)) == 10 and place() == (1, 3)

    launch(main, n=n)


def test_a_peek_or_a_map_in_mid_epoch_does_not_disturb_it():
    def main():
        world = abreast.init()
        loader, seen = world.loader(range(8), 2, num_workers=1, persistent_workers=True), []
        for batch in loader:
            seen += world.concat([x for piece in batch for x in piece.tolist()])
            if loader.step == 2:
                next(iter(loader))
                assert world.map(lambda x: x, loader).tolist() == list(range(8))
        return seen, loader.epoch, loader.step

    assert launch(main, n=2) == [(list(range(8)), 1, 4)] * 2


def test_a_worker_sees_the_users_dataset():
    def mark(worker):
        torch.utils.data.get_worker_info().dataset.append(7)

    def main():
        loader = abreast.init().loader([], 1, sampler=[0], num_workers=1, worker_init_fn=mark)
        return [piece.item() for batch in loader for piece in batch]

    assert launch(main, n=1) == [[7]]


@both_transports
def test_datasets_of_different_lengths_are_refused_before_the_first_step(transport):
    def main():
        world = abreast.init()
        for _ in world.loader(range(100 - world.rank), 10):
            raise AssertionError("a batch was handed out")

    error = failure(main, n=2, transport=transport)
    assert isinstance(error, abreast.OutOfStep)
    assert "len(dataset): 100" in str(error) and "len(dataset): 99" in str(error)


def test_a_sampler_that_shards_itself_is_pointed_to_world_batches():
    def main():
        world = abreast.init()
        order_of(world.loader(range(8), 2, sampler=range(world.rank, 8, 2)))

    error = failure(main, n=2)
    assert isinstance(error, abreast.OutOfStep) and "world.batches(" in str(error)


def test_idle_ranks_are_warned_of_once():
    def main():
        world = abreast.init()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            order_of(world.loader(range(4), 3))
            loader = world.loader(range(8), 4, micro_batch_size=2)
            order_of(loader), order_of(loader)
        return [str(warning.message) for warning in caught]

    (message,) = [text for texts in launch(main, n=3) for text in texts]
    assert "only 2 pieces, so 1 of 3 ranks stay idle" in message


def test_the_progress_bar_is_drawn_once_on_request(capfd):
    launch(lambda: order_of(abreast.init().loader(range(8), 2)), n=2)
    assert capfd.readouterr().err == ""
    launch(lambda: order_of(abreast.init().loader(range(8), 2, progress=True)), n=2)
    assert capfd.readouterr().err.count("0/4") == 1


def test_bad_arguments_name_the_cause():
    def main():
        world, data = abreast.init(), range(4)
        for make, words in [
            (
                lambda: world.loader(data, -1),
                "batch_size must be a whole number, 1 or more, not -1",
            ),
            (lambda: world.loader(data, 2.0), "batch_size .* not 2.0"),
            (lambda: world.loader(data), "needs batch_size"),
            (lambda: world.loader(data, 2, micro_batch_size=0), "micro_batch_size"),
            (lambda: world.loader(data, 2, steps=-1), "steps"),
            (lambda: world.loader(data, 2, num_workers=-1), "num_workers"),
            (lambda: world.loader(data, 2, shufle=True), "unexpected keyword argument 'shufle'"),
            (lambda: world.loader(data, 2, sampler=data, shuffle=True), "not both"),
            (lambda: world.loader(data, 2, batch_sampler=[data]), "without batch_size"),
            (lambda: world.loader(data, 2, generator=torch.Generator()), "`seed=`"),
            (lambda: world.loader(iter(data), 2), "cannot read a range_iterator"),
            (lambda: list(world.loader(data, 8, drop_last=True, steps=1)), "has no batch"),
            (lambda: next(iter(world.loader(data, 2))).offset, "belongs to a piece"),
            (lambda: world.loader(data, 2).load_state_dict({}), "not the state of"),
            (lambda: world.map(abs, data, seed=-1), "seed must be a whole number"),
            (lambda: world.loader(data, 2, trust_state_dict=True), "only for an IterableDataset"),
            (lambda: world.batches(data, trust_state_dict=True), "this range is none"),
            (lambda: world.loader(data, 2, shuffle="False"), "True or False, not 'False'"),
            (lambda: world.loader(data, 2, drop_last="no"), "drop_last must be True or False"),
            (lambda: world.loader("train.txt", 2), "given 'train.txt' as its dataset"),
            (lambda: world.loader({"x": torch.ones(4)}, 2), "(?s)the keys 'x'.*StackDataset"),
            (lambda: list(world.loader(data, 8, drop_last=True)), "leaves out all 4 samples"),
            (lambda: list(world.loader([], 8, steps=1)), "epoch 0 has no batch"),
            (lambda: world.batches(3), "takes an iterable"),
            (lambda: list(world.batches(["text"])), "size=len"),
        ]:
            with pytest.raises(abreast.ConfigError, match=words):
                make()

    launch(main, n=1)
