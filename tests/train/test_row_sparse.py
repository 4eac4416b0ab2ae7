"""An embedding's gradient, of which only the rows in use are exchanged."""

from unittest import mock

import pytest
import torch
from torch import nn

import abreast
from abreast.grad import row_sparse
from harness import launch
from tests.train.oracle import Job, in_one_process, on_ranks


class Embedding(Job):
    """From step 8 on, the table is the output layer too, so its gradient has every row."""

    def model(self):
        return nn.Sequential(nn.Embedding(300, 8), nn.Linear(8, 2)).double()

    def data(self):
        return torch.randint(300, (self.samples, 3)), torch.randn(self.samples, 2).double()

    def before(self, model, step):
        self.step = step

    def loss(self, model, x, y):
        loss = (model(x).sum(1) - y).square().mean()
        return loss + model[0].weight.square().mean() if self.step >= 8 else loss


def with_small_tables(fn, *args):
    """Return `fn`'s result, and how many gradients were scanned."""
    with (
        mock.patch.object(row_sparse, "LEAST_BYTES", 10_000),
        mock.patch.object(row_sparse, "_used_rows", wraps=row_sparse._used_rows) as scan,
    ):
        return fn(*args), scan.call_count


@pytest.mark.parametrize("n", [2, 3])
def test_sparing_rows_changes_no_bit(n):
    results = launch(with_small_tables, on_ranks, Embedding(), False, n=n)
    state, order = whole = launch(on_ranks, Embedding(), False, n=n)[0]
    torch.testing.assert_close(results, [(whole, 9)] * n, rtol=0, atol=0)
    expected = in_one_process(Embedding(), order)[1]
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=1e-11)


def test_bitwise_spares_rows_too():
    job = Embedding(batch_size=12, micro_batch_size=2, samples=26)
    alone = launch(on_ranks, job, True, n=1)[0]
    for result, scans in launch(with_small_tables, on_ranks, job, True, n=3):
        torch.testing.assert_close(result, alone, rtol=0, atol=0)
        assert scans == 9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row", [[0, 0], [1, -1], [-1, 0], [2e-38, 0], [torch.nan, 0]], ids=str)
def test_no_row_is_taken_for_empty(row, dtype, capfd):
    def main():
        world = abreast.init()
        table = world.replicate(nn.Embedding(200, 64, dtype=dtype))
        for x in next(iter(world.loader(torch.tensor([3, 150]), 2))):
            world.backward((table(x)[:, :2] * torch.tensor(row, dtype=dtype)).sum(), weight=1)
        return table.weight.grad

    expected = torch.zeros(200, 64, dtype=dtype)
    expected[[3, 150], :2] = torch.tensor(row, dtype=dtype)
    results = launch(with_small_tables, main, n=2)
    torch.testing.assert_close(results, [(expected, 1)] * 2, rtol=0, atol=0, equal_nan=True)
    assert ("is not finite" in capfd.readouterr().err) == expected.isnan().any()
