"""Demucs's own module beside ours. It asks for CUDA by name, and is given the CPU."""

import inspect
import math
import threading
from unittest import mock

import pytest
import torch
from demucs import distrib as theirs
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from abreast.compat import demucs as ours
from harness import launch


class CpuForCuda(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.cuda:
            return args[0]
        if kwargs and kwargs.get("device") == "cuda":
            kwargs = {**kwargs, "device": "cpu"}
        return func(*args, **(kwargs or {}))


def session(distrib):
    """Use every name, and return all that came of it."""
    distrib.init()
    rank, seen = distrib.rank, [distrib.rank, distrib.world_size]
    with CpuForCuda():
        seen.append(distrib.average([1.0 + rank, 10.0 * rank], (1, 3, 4)[rank]))
        seen.append(distrib.average({"b": 4 * rank, "a": 0.5}))
        seen.append(distrib.average((rank,), 0))
        seen.append(distrib.share({"from": rank, "set": {1}}, src=distrib.world_size - 1))
        seen.append(distrib.share(7 if rank == 0 else threading.Lock()))
    distrib.barrier()

    torch.manual_seed(rank)
    for size, shuffle, drop_last in [(7, False, False), (7, True, False), (11, True, True)]:
        loader = distrib.loader(list(range(size)), 2, shuffle=shuffle, drop_last=drop_last)
        for epoch in range(2):
            if shuffle and distrib.world_size > 1:
                loader.sampler.set_epoch(epoch)
            seen.append((type(loader.dataset), type(loader.sampler), [b.tolist() for b in loader]))

    model = torch.nn.Linear(3, 1)
    with (
        mock.patch("torch.cuda.current_device"),
        mock.patch.object(theirs, "DistributedDataParallel", on_the_cpu),
    ):
        wrapped = distrib.wrap(model)
    wrapped(torch.randn(3)).backward()
    return [*seen, type(wrapped), model.weight.tolist(), model.weight.grad.tolist()]


def on_the_cpu(model, **devices):
    return DistributedDataParallel(model)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_the_same_calls_give_the_same_results(n):
    def main():
        # Ours goes first: theirs can adopt a group, but needs a dora experiment to start one.
        return repr(session(ours)), repr(session(theirs))

    for from_ours, from_theirs in launch(main, n=n):
        assert from_ours == from_theirs


def test_the_defects_are_real_and_are_gone():
    def main():
        ours.init()
        theirs.init()
        rank, nan_or_3 = ours.rank, ([math.nan], 0) if ours.rank else ([3.0], 1)
        with CpuForCuda():
            assert theirs.average([16777217.0]) == [16777216.0]
            assert theirs.average({"ab"[rank]: 1.0 + 2 * rank}) == {"ab"[rank]: 2.0}
            assert math.isnan(theirs.average(*nan_or_3)[0])
        with pytest.raises(ValueError):
            theirs.average({})
        with pytest.raises(ValueError, match="different metrics"):
            ours.average({"ab"[rank]: 1.0})
        return ours.average([16777217.0]), ours.average(*nan_or_3), ours.average({})

    assert launch(main, n=2) == [([16777217.0], [3.0], {})] * 2


@pytest.mark.parametrize("name", ["init", "average", "wrap", "barrier", "share", "loader"])
def test_the_parameters_are_the_same(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    assert parameters(ours) == parameters(theirs)
