"""BatchNorm in the precisions and on the inputs that whole jobs do not reach."""

from itertools import chain

import pytest
import torch
from torch import nn

import abreast
from abreast.session import connect
from harness import launch
from tests.train.accelerators import as_if_on_gpus

ROWS = [5, 0, 2]
CASES = {  # The input's dtype, mean and memory format, and the layer's dtype.
    "float32": (torch.float32, 0, torch.contiguous_format, torch.float32),
    "channels last": (torch.float32, 0, torch.channels_last, torch.float32),
    "a large mean": (torch.float32, 1e3, torch.channels_last, torch.float32),
    "a large mean in float64": (torch.float64, 1e9, torch.contiguous_format, torch.float64),
    "autocast": (torch.bfloat16, 1, torch.channels_last, torch.float32),
    "float16": (torch.float16, 1, torch.contiguous_format, torch.float16),
}


def problem(name):
    dtype, mean, layout, layers_dtype = CASES[name]
    torch.manual_seed(0)
    x, gradient = torch.randn(2, sum(ROWS), 3, 6, 6, dtype=torch.float64)
    layer = nn.BatchNorm2d(3, dtype=layers_dtype)
    nn.init.uniform_(layer.weight, 0.5, 1)
    nn.init.uniform_(layer.bias)
    return layer, (x + mean).to(dtype, memory_format=layout), gradient.to(dtype)


def results(layer, x, gradient):
    output = layer(x.requires_grad_())
    assert output.dtype == x.dtype
    inputs, *own = torch.autograd.grad(output, [x, layer.weight, layer.bias], gradient)
    return [output.detach(), inputs], own, [layer.running_mean, layer.running_var]


def on_a_rank(name):
    world = abreast.init()
    layer, *wholes = problem(name)
    parts = (whole.split(ROWS)[world.rank].to(world.device) for whole in wholes)
    rows, own, running = results(world.replicate(layer), *parts)
    return world.concat(rows), world.sum(own), running


def assert_right(name, found):
    """Allow a few roundings of the mean, which one process in that dtype commits too."""
    layer, x, gradient = problem(name)
    rounding = 4 * torch.finfo(x.dtype).eps * max(CASES[name][1], 1)
    wanted = results(layer.double(), x.double(), gradient.double())
    for actual, expected in zip(chain(*found), chain(*wanted), strict=True):
        tolerance = rounding * expected.abs().max().item()
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_float64_in_one_process_while_a_rank_has_no_rows(name):
    for found in launch(on_a_rank, name, n=len(ROWS)):
        assert_right(name, found)


def test_it_takes_a_round_each_way_and_keeps_only_its_input():
    def main():
        world, rounds, kept = abreast.init(), [], []
        layer = world.replicate(nn.BatchNorm1d(3))
        connect().scope.heartbeat.round_began.append(lambda number, call: rounds.append(call.name))
        x = torch.randn(100, 3, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            output = layer(x)
        torch.autograd.grad(output.square().sum(), x)
        torch.autograd.grad(layer(x.detach()).square().sum(), layer.weight)
        return rounds, [tensor is x for tensor in kept if tensor.shape == x.shape]

    forward, backward = "BatchNorm's forward pass", "BatchNorm's backward pass"
    assert launch(main, n=2) == [([forward, backward, forward], [True])] * 2


def mixed_layers():
    kinds = [
        (0.1, torch.float32),
        (0.1, torch.float64),
        (0.3, torch.float64),
        (None, torch.float64),
    ]
    return nn.ModuleList(nn.BatchNorm1d(2, momentum=m, dtype=dtype) for m, dtype in kinds)


def visit(layers, x):
    """Take a path that depends on the data, and comes by one layer twice."""
    for layer in [*layers[int(x[0, 0]) % 4 :], layers[2]]:
        layer(x.to(layer.weight.dtype))


PIECES = torch.arange(42.0).square().view(7, 3, 2) + torch.arange(7).view(7, 1, 1)


@pytest.mark.parametrize(("n", "run"), [(3, lambda main: main()), (2, as_if_on_gpus)])
def test_micro_batches_may_take_different_layers_of_different_kinds(n, run):
    def main():
        world = abreast.init()
        layers = world.replicate(mixed_layers())
        for batch in world.loader(PIECES.flatten(0, 1), 15, micro_batch_size=3):
            for x in batch:
                visit(layers, x)
        return layers.state_dict()

    layers = mixed_layers()
    for x in PIECES:
        visit(layers, x)
    torch.testing.assert_close(launch(run, main, n=n), [layers.state_dict()] * n)


def test_unsynchronised_layers_are_each_averaged_over_the_ranks_that_ran_them():
    def main():
        world = abreast.init()
        layers = world.replicate(mixed_layers(), sync_batch_norm=False)
        for x in next(iter(world.loader(PIECES[:3].flatten(0, 1), 9))):
            visit(layers, x)
        return layers.state_dict()

    copies, expected = [mixed_layers() for _ in range(3)], mixed_layers()
    for layers, x in zip(copies, PIECES, strict=False):
        visit(layers, x)
    for layer, *each in zip(expected, *copies, strict=True):
        ran = [theirs for theirs in each if theirs.num_batches_tracked]
        layer.running_mean = sum(theirs.running_mean for theirs in ran) / len(ran)
        layer.running_var = sum(theirs.running_var for theirs in ran) / len(ran)
        layer.num_batches_tracked = max(theirs.num_batches_tracked for theirs in ran)
    torch.testing.assert_close(launch(main, n=3), [expected.state_dict()] * 3)
