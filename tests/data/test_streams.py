import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

import abreast
from harness import both_transports, failure, launch


class Shuffling(IterableDataset):
    """Shuffles and augments from the global generators, and divides itself among workers."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        for index in np.random.permutation(11)[
            info.id if info else 0 :: info.num_workers if info else 1
        ]:
            yield torch.tensor([self.epoch, index, torch.rand(())], dtype=torch.float64)


def read(options):
    world = abreast.init(seed=0)
    w, rows, gradients = world.replicate(nn.Parameter(torch.ones(()).double())), [], []
    loader = world.loader(Shuffling(), 5, **options)
    for _ in range(2):
        for batch in loader:
            own, w.grad = [], None
            for x in batch:
                (w * x[:, 2]).mean().backward()
                own += x.tolist()
            rows.append(world.concat(own))
            gradients.append(w.grad.item())
    return rows, gradients


@both_transports
def test_a_stream_is_the_same_at_any_rank_and_worker_count(transport):
    ((batches, _),) = launch(read, {}, n=1)
    assert [len(rows) for rows in batches] == [5, 5, 1] * 2
    first, second = ([row for rows in half for row in rows] for half in (batches[:3], batches[3:]))
    assert sorted(row[:2] for row in first + second) == [[e, i] for e in (0, 1) for i in range(11)]
    assert [row[1] for row in first] != [row[1] for row in second]
    means = [np.mean([row[2] for row in rows]) for rows in batches]
    for n, options in [
        (3, {}),
        (2, {"num_workers": 2, "persistent_workers": True, "micro_batch_size": 2}),
    ]:
        for theirs, gradients in launch(read, options, n=n, transport=transport):
            assert theirs == batches and gradients == pytest.approx(means, abs=1e-15)


@pytest.mark.parametrize("own", [lambda rank: range(rank, 8, 2), lambda rank: range(4 + 2 * rank)])
def test_a_stream_that_differs_between_ranks_is_pointed_to_world_batches(own):
    class Sharded(IterableDataset):
        def __iter__(self):
            return iter(own(abreast.init().rank))

    error = failure(lambda: list(map(list, abreast.init().loader(Sharded(), 2))), n=2)
    assert isinstance(error, abreast.OutOfStep) and "world.batches(" in str(error)


@both_transports
@pytest.mark.parametrize("accumulate", [1, 2])
def test_ranks_that_run_dry_at_different_times_learn_what_one_process_learns(accumulate, transport):
    torch.manual_seed(0)
    items = [[torch.randn(2 + k % 3, 3).double() for k in range(count)] for count in (3, 5, 0)]
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).double()

    def step():
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()

    def main():
        world = abreast.init()
        world.replicate(model)
        loader, pieces = world.batches(items[world.rank], accumulate=accumulate), 0
        for batch in loader:
            assert batch.indices is None
            for x in batch:
                assert torch.equal(world.concat(x)[batch.offset :][: len(x)], x)
                model(x).sin().mean().backward()
                pieces += 1
            step()
        return model.state_dict(), loader.step, world.sum(pieces)

    results = launch(main, n=3, transport=transport)
    passes = [torch.cat([own[k] for own in items if k < len(own)]) for k in range(5)]
    for start in range(0, 5, accumulate):
        together = passes[start : start + accumulate]
        for x in together:
            (model(x).sin().sum() / sum(map(len, together))).backward()
        step()
    expected = model.state_dict(), -(-5 // accumulate), 8
    torch.testing.assert_close(results, [expected] * 3, rtol=0, atol=1e-11)


def test_the_users_own_loader_reshuffles_and_draws_its_own_numbers():
    class Noise:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return index, torch.rand(())

    def main():
        world = abreast.init(seed=0)
        loader = world.batches(DataLoader(Noise(), 3, sampler=DistributedSampler(Noise())))
        epochs = [[piece for batch in loader for piece in batch] for _ in range(2)]
        return [[torch.cat(c).tolist() for c in zip(*e, strict=True)] for e in epochs], torch.rand(
            ()
        )

    (zero, after_zero), (one, after_one) = launch(main, n=2)
    assert sorted(zero[0][0] + one[0][0]) == list(range(12)) and zero[0][0] != zero[1][0]
    assert len({x for rank in (zero, one) for _, noise in rank for x in noise}) == 24
    assert after_zero == after_one
