"""Cutting a batch by length and dealing it by cost changes a step's time, and nothing else."""

import hashlib
import random
import time
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset

import abreast
from abreast.order import costs
from harness import failure, launch

LENGTHS = [2 + (7 * k * k + 3 * k) % 23 for k in range(37)]
LENGTHS[5] = 60  # More than max_tokens by itself.
ROWS = [torch.arange(k, k + length) % 11 for k, length in enumerate(LENGTHS)]
IGNORED = -100


def collate(rows):
    x = pad_sequence([row[:-1] for row in rows], batch_first=True)
    return x, pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)


def problem(dropout=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 5), nn.Dropout(dropout), nn.Tanh(), nn.Linear(5, 11))
    return model.double(), torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)


def in_one_pass(batches):
    model, optimizer = problem()
    for indices in batches:
        x, y = collate([ROWS[index] for index in indices])
        F.cross_entropy(model(x).mT, y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


IN_ORDER = [list(range(start, min(start + 12, 37))) for start in range(0, 37, 12)]
ODD = [[3, 5, 1], [36], list(range(30, 6, -1))]
WAYS = {
    "list": (ROWS, {"batch_size": 12, "lengths": LENGTHS}, IN_ORDER),
    "workers": (ROWS, {"batch_size": 12, "lengths": np.array(LENGTHS), "num_workers": 1}, IN_ORDER),
    "balance": (ROWS, {"batch_size": 12, "lengths": LENGTHS, "balance": True}, IN_ORDER),
    "rows too": (ROWS, {"batch_size": 12, "lengths": LENGTHS, "micro_batch_size": 2}, IN_ORDER),
    "sampler": (ROWS, {"batch_size": 24, "lengths": LENGTHS, "sampler": ODD[2]}, ODD[2:]),
    "batch_sampler": (ROWS, {"lengths": torch.tensor(LENGTHS), "batch_sampler": ODD}, ODD),
    "stream": (Stream(), {"batch_size": 12, "lengths": len}, IN_ORDER),
}


def train_every_way():
    world, results = abreast.init(), {}
    for name, (dataset, options, _) in WAYS.items():
        model, optimizer = problem()
        world.replicate(model)
        loader = world.loader(dataset, max_tokens=48, collate_fn=collate, **options)
        for number, batch in enumerate(loader):
            tokens = batch.total(lambda piece: (piece[1] != IGNORED).sum())
            for x, y in batch:
                assert len(x) == 1 or len(x) * (x.shape[1] + 1) <= 48
                if number % 2:
                    world.backward(F.cross_entropy(model(x).mT, y), count=(y != IGNORED).sum())
                else:
                    summed = F.cross_entropy(model(x).mT, y, reduction="sum")
                    world.backward(summed, weight=1 / tokens.item())
            optimizer.step()
            optimizer.zero_grad()
        results[name] = model.state_dict()
    return results


@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_the_gradient_is_that_of_one_pass_over_the_whole_padded_batch(n):
    expected = {name: in_one_pass(batches) for name, (_, _, batches) in WAYS.items()}

    torch.testing.assert_close(launch(train_every_way, n=n), [expected] * n, rtol=0, atol=1e-11)


def train_bitwise(balance, folder=None, stops_at=None, workers=0):
    world = abreast.init(seed=0, bitwise=True)
    model, optimizer = problem(dropout=0.2)
    world.replicate(model)
    options = {"lengths": LENGTHS, "max_tokens": 30, "balance": balance, "num_workers": workers}
    loader = world.loader(ROWS, 16, shuffle=True, steps=12, collate_fn=collate, **options)
    if folder:
        saver = world.checkpointer(folder, {"model": model, "optimizer": optimizer, "data": loader})
        saver.restore()
    for batch in loader:
        for x, y in batch:
            time.sleep(0.002 * balance * (world.rank == 0))
            world.backward(F.cross_entropy(model(x).mT, y), count=(y != IGNORED).sum())
        optimizer.step()
        optimizer.zero_grad()
        if loader.step == stops_at:
            saver.save()
            return None
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    return hashlib.sha256(weights).hexdigest()


def test_one_hash_at_any_count_with_and_without_balance_and_across_a_resume(tmp_path):
    (expected,) = launch(train_bitwise, False, n=1)

    for n in (2, 3, 5):
        for balance in (False, True):
            assert launch(train_bitwise, balance, n=n) == [expected] * n
    launch(partial(train_bitwise, True, tmp_path, stops_at=4, workers=1), n=2)
    assert launch(train_bitwise, False, tmp_path, n=3) == [expected] * 3


class Noisy:
    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        return index, random.random(), torch.rand(()).item()


def batches_and_noise(**options):
    world = abreast.init()
    loader = world.loader(Noisy(), 12, shuffle=True, seed=3, collate_fn=list, **options)
    seen = [(b.indices, sorted(world.concat([x for piece in b for x in piece]))) for b in loader]
    return seen, world.map(lambda rows: torch.tensor(rows), loader, seed=0).tolist()


def test_batches_augmentation_and_the_order_of_a_map_are_as_without_lengths():
    (plain,) = launch(batches_and_noise, n=1)

    assert launch(partial(batches_and_noise, lengths=LENGTHS, max_tokens=40), n=3) == [plain] * 3


def pieces_of_a_slow_rank(workers):
    world = abreast.init()
    w = world.replicate(nn.Parameter(torch.ones(())))
    options = {"micro_batch_size": 1, "steps": 16, "balance": True, "num_workers": workers}
    for batch in world.loader(torch.ones(12), 12, **options):
        before = world._scope.heartbeat.entered
        pieces = 0
        for x in batch:
            time.sleep(0.001 if world.rank else 0.012)
            (w * x).mean().backward()
            pieces += 1
        rounds = world._scope.heartbeat.entered - before
    return pieces, rounds


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_rank_gets_fewer_micro_batches_with_no_further_round(workers):
    (slow, rounds), (quick, _) = launch(pieces_of_a_slow_rank, workers, n=2)

    assert 1 <= slow < 6 and slow + quick == 12 and rounds == 1


@given(
    st.lists(st.integers(0, 70), min_size=1, max_size=150),
    st.integers(1, 200),
    st.none() | st.integers(1, 9),
    st.lists(st.floats(0.2, 5), min_size=1, max_size=6),
)
def test_a_cut_has_each_row_once_and_the_runs_are_even(lengths, max_tokens, most_rows, speeds):
    order, starts, stops, spent = costs.by_length(np.array(lengths), max_tokens, most_rows)
    pieces = [order[start:stop] for start, stop in zip(starts, stops, strict=True)]

    assert sorted(row for piece in pieces for row in piece) == list(range(len(lengths)))
    for piece, cost in zip(pieces, spent, strict=True):
        assert cost == len(piece) * max(1, *(lengths[row] for row in piece))
        assert (cost <= max_tokens or len(piece) == 1) and len(piece) <= (most_rows or 150)
    edges = costs.runs(spent, speeds)
    assert edges == sorted(edges) and (edges[0], edges[-1]) == (0, len(pieces))
    times = [sum(spent[edges[r] : edges[r + 1]]) / speed for r, speed in enumerate(speeds)]
    assert max(times) <= sum(spent) / sum(speeds) + (max(spent) + 1) / min(speeds)


def test_a_hundred_million_lengths_in_a_mapped_file_are_not_copied(tmp_path):
    def peak():
        lengths = np.memmap(tmp_path / "lengths", np.uint16, "w+", shape=10**8)
        tracemalloc.start()
        options = {"lengths": lengths, "max_tokens": 64, "shuffle": True}
        batch = next(iter(abreast.init().loader(range(10**8), 4096, **options)))
        assert sum(map(len, batch)) == 4096
        return tracemalloc.get_traced_memory()[1]

    assert launch(peak, n=1)[0] < 10**7


def test_a_tables_column_serves_as_lengths():
    def shapes():
        import datasets

        table = datasets.Dataset.from_dict({"length": [5, 1, 5, 1]})
        options = {"lengths": table["length"], "max_tokens": 10}
        (batch,) = abreast.init().loader(table, 4, **options)
        return [piece["length"].tolist() for piece in batch]

    assert launch(shapes, n=1) == [[[5, 5], [1, 1]]]


def test_bad_lengths_are_refused_with_the_cause():
    def messages():
        world = abreast.init()
        for dataset, options, words in [
            (range(3), {"lengths": [1, 2]}, "2 lengths for 3 samples"),
            (range(3), {"lengths": [1, -2, 3]}, "length -2 for sample 1"),
            (range(3), {"lengths": [1, 2, 2.5]}, "length 2.5 for sample 2"),
            (range(3), {"lengths": [1, float("nan"), 2]}, "length nan for sample 1"),
            (range(3), {"lengths": ["1", "2", "3"]}, "length '1' for sample 0"),
            (range(3), {"lengths": [[1], [2, 3], [4]]}, "one number for each sample"),
            (range(3), {"lengths": len}, "only for a stream"),
            (range(3), {}, "max_tokens= only with lengths="),
            (range(3), {"lengths": [1, 2, 3], "max_tokens": None}, "needs max_tokens="),
            (range(3), {"lengths": [1, 2, 3], "max_tokens": 0}, "max_tokens"),
            (range(3), {"balance": True, "max_tokens": None}, "needs micro-batches"),
            (Stream(), {"lengths": LENGTHS}, "a function of the sample"),
            (Stream(), {"lengths": lambda row: -1}, "length -1 for sample 0"),
        ]:
            with pytest.raises(abreast.ConfigError, match=words):
                next(iter(world.loader(dataset, 2, **{"max_tokens": 8, **options})))

    launch(messages, n=1)


def test_ranks_with_other_lengths_are_told():
    def run():
        world = abreast.init()
        next(iter(world.loader(range(4), 4, lengths=[1, 2, 3, 4 + world.rank], max_tokens=4)))

    error = failure(run, n=2)
    assert isinstance(error, abreast.OutOfStep) and "lengths" in str(error)
