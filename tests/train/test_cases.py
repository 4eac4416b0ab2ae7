"""Small inputs whose right gradient can be worked out by hand: one weight, and mean(w * x)."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from harness import both_transports, launch

pytestmark = both_transports


def weight(world, value=1.0):
    return world.replicate(nn.Parameter(torch.tensor(value, dtype=torch.float64)))


def pieces(world, values, **options):
    """Yield this rank's pieces of one batch that holds all of `values`."""
    for batch in world.loader(torch.tensor(values).double(), len(values), **options):
        yield from batch


def test_uneven_pieces_give_the_mean_over_samples(transport):
    def main():
        world = abreast.init()
        w, seen = weight(world), []
        for x in pieces(world, [0, 1, 2, 3, 4]):
            seen += x.tolist()
            (w * x).mean().backward()
        return seen, pytest.approx(w.grad.item(), abs=1e-15)

    assert launch(main, n=3, transport=transport) == [([0, 1], 2), ([2, 3], 2), ([4], 2)]


def test_counts_give_the_mean_over_tokens(transport):
    def main():
        world = abreast.init()
        w = weight(world)
        for batch in world.loader([torch.tensor([8.0]), torch.zeros(3)], 2, collate_fn=torch.cat):
            for tokens in batch:
                world.backward((w * tokens).mean(), count=len(tokens))
        return w.grad.item()

    assert launch(main, n=2, transport=transport) == [2, 2]


@pytest.mark.parametrize("n", [1, 2, 3])
def test_a_short_micro_batch_counts_for_less(n, transport):
    def main():
        world = abreast.init()
        w = weight(world)
        for x in pieces(world, [1, 1, 1, 1, 6], micro_batch_size=2):
            (w * x).mean().backward()
        return w.grad.item()

    assert launch(main, n=n, transport=transport) == pytest.approx([2] * n, abs=1e-15)


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 1}])
def test_a_piece_with_nothing_to_count_adds_nothing(options, transport):
    def main():
        world = abreast.init()
        w, meter, gradients = weight(world), world.meter(), []
        for values in ([0, 0], [0, 3], [0, 0]):
            for x in pieces(world, values, **options):
                count = (x != 0).sum()
                loss = (w * x).sum() / count
                assert count or math.isnan(loss.item())
                world.backward(loss, count=count)
                meter.add({"loss": loss}, count=count)
            gradients.append(w.grad and w.grad.item())
        return gradients, meter.mean()

    assert launch(main, n=2, transport=transport) == [([None, 3, 3], {"loss": 3})] * 2


def test_a_last_batch_of_one_sample_reaches_all_ranks(transport):
    def main():
        world = abreast.init()
        w = weight(world)
        for batch in world.loader(torch.tensor([1.0, 1, 1, 7]), 3):
            w.grad = None
            for x in batch:
                (w * x).mean().backward()
        return w.grad.item()

    assert launch(main, n=3, transport=transport) == [7] * 3


def test_parameters_that_only_some_ranks_use_or_none(transport):
    def main():
        world = abreast.init()
        a, b, c = weight(world), weight(world), weight(world)
        for x in pieces(world, [1, 3]):
            ((a if x.item() == 1 else b) * x).mean().backward()
        torch.optim.SGD([a, b, c], lr=1, weight_decay=0.5).step()
        return a.grad.item(), b.grad.item(), c.grad, c.item()

    assert launch(main, n=2, transport=transport) == [(0.5, 1.5, None, 1)] * 2


def test_a_loss_over_the_rows_of_all_ranks(transport):
    def main():
        world = abreast.init()
        w = weight(world)
        for x in pieces(world, [1, 2]):
            world.concat(w * x).prod().backward()
        return w.grad.item()

    assert launch(main, n=2, transport=transport) == [4, 4]


def test_a_loss_on_a_gradient(transport):
    def main():
        world = abreast.init()
        w = weight(world, 2.0)
        for x in pieces(world, [1, 2]):
            x.requires_grad_()
            (slope,) = torch.autograd.grad((w * x**2).sum(), x, create_graph=True)
            slope.square().mean().backward()
        return w.grad.item()

    assert launch(main, n=2, transport=transport) == [40, 40]


def test_one_layer_twice_under_reentrant_checkpointing(transport):
    def main():
        world = abreast.init()
        w, gradients = weight(world, 3.0), []

        def backward(x):
            x = checkpoint(lambda x: w * x, x.requires_grad_(), use_reentrant=True)
            checkpoint(lambda x: w * x, x, use_reentrant=True).mean().backward()

        for x in pieces(world, [1, 1]):
            backward(x)
        gradients.append(w.grad.item())
        w.grad = None
        backward(torch.ones(1).double())
        return [*gradients, w.grad.item()]

    assert launch(main, n=2, transport=transport) == [[6, 6]] * 2


def test_batch_norm_spans_uneven_and_empty_ranks(transport):
    def main():
        world = abreast.init()
        norm, rows = world.replicate(nn.BatchNorm1d(1, momentum=1.0, eps=1e-30).double()), []
        own = [[[0, 2]], [[4, 6, 8]], []][world.rank]
        for batch in world.batches(torch.tensor(x).double()[:, None] for x in own):
            for x in batch:
                rows += norm(x).flatten().tolist()
        return (
            rows,
            norm.running_mean.item(),
            norm.running_var.item(),
            norm.num_batches_tracked.item(),
        )

    results = launch(main, n=3, transport=transport)
    normalised = [(x - 4) / math.sqrt(8) for x in (0, 2, 4, 6, 8)]
    assert [x for rows, *_ in results for x in rows] == pytest.approx(normalised, abs=1e-15)
    assert [rest for _, *rest in results] == [[4, 10, 1]] * 3


@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_running_statistics_follow_the_micro_batches_in_order(n, transport):
    def main():
        world = abreast.init()
        norm = world.replicate(nn.BatchNorm1d(1, momentum=0.5).double())
        for x in pieces(world, [0, 2, 4, 6, 8, 10], micro_batch_size=2):
            norm(x[:, None])
        return [buffer.item() for buffer in norm.buffers()]

    assert launch(main, n=n, transport=transport) == [[5.875, 1.875, 3]] * n


def test_a_method_other_than_forward(transport):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.ones(()))

        def encode(self, x):
            return self.w * x

    def main():
        world = abreast.init()
        model = world.replicate(Encoder())
        for x in pieces(world, [1, 3]):
            model.encode(x).mean().backward()
        return model.w.grad.item()

    assert launch(main, n=2, transport=transport) == [2, 2]


@pytest.mark.parametrize("bitwise", [False, True])
def test_large_counts_do_not_overflow_float16(bitwise, transport):
    def main():
        world = abreast.init(bitwise=bitwise)
        w = world.replicate(nn.Parameter(torch.ones(()).half()))
        for x in pieces(world, [2, 100, 100, 300], micro_batch_size=1):
            world.backward((w * x.half()).float().mean(), count=1 if x == 2 else 2**20)
        return w.grad.item()

    assert launch(main, n=2, transport=transport) == pytest.approx([500 / 3] * 2, rel=2**-10)
