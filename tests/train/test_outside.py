"""Outside the loop, a backward pass is averaged over ranks as by DDP."""

import pytest
import torch
from torch import nn

import abreast
from harness import both_transports, launch
from tests.train.oracle import Job

pytestmark = both_transports


def test_a_flat_script_with_batch_norm_and_accumulation(transport):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)).double()
    steps = [[Job(samples=6).data() for _ in range(2)] for _ in range(5)]

    def train(rows, no_sync):
        optimizer = Job().optimizer(model)
        for first, second in steps:
            with no_sync():
                Job().loss(model, *(t[rows] for t in first)).backward()
            Job().loss(model, *(t[rows] for t in second)).backward()
            Job().update(optimizer)
        return model.state_dict()

    def main():
        world = abreast.init()
        world.replicate(model)
        return train(slice(world.rank, None, 3), world.no_sync)

    results = launch(main, n=3, transport=transport)
    expected = train(slice(None), torch.enable_grad)
    torch.testing.assert_close(results, [expected] * 3, rtol=0, atol=1e-12)


def test_counts_weights_and_no_sync(transport):
    def main():
        world = abreast.init()
        w, v = (world.replicate(nn.Parameter(torch.ones(()).double())) for _ in range(2))
        x, count, seen = [8.0, 0.0][world.rank], [1, 3][world.rank], []

        def look():
            seen.append(w.grad.item())

        with world.no_sync():
            (w * x).backward()
        assert w.grad == x
        with pytest.raises(abreast.ConfigError, match="no_sync"):
            torch.optim.SGD([w], lr=1).step()
        # Rank 1 does not use w this time, and still brings what it had.
        ((v if world.rank else w) * 2).backward()
        look()
        world.backward(w * x, count=count)
        look()
        world.backward(w * x, weight=0.5)
        look()
        with world.no_sync():
            world.backward(w * x, count=count)
        world.backward(w * 6, count=2)
        look()
        world.backward(w * x / world.rank if world.rank else w * torch.nan, count=world.rank)
        look()
        return seen, v.grad.item()

    assert launch(main, n=2, transport=transport) == [([5, 7, 11, 15, 15], 1)] * 2
