"""What a steady step costs: launches, waits for the device, collectives and rounds on the host."""

from collections import Counter
from contextlib import contextmanager
from itertools import chain
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm

import abreast
from abreast.comm.backends import distributed
from abreast.session import connect
from stand_in import backend, device
from tests.gpu.ways import ALONE, NCCL, needs_a_gpu, needs_the_stand_in, on_gpus, some

pytestmark = [*needs_a_gpu, needs_the_stand_in]

STEPS = 7
"""The last one is steady, and is not among those at which the replicas are compared."""


@contextmanager
def counting():
    def totals():
        own = {name: device.variable(name).value for name in ("launches", "waits")}
        return Counter(own, collectives=backend.collectives.total(), **backend.collectives)

    def on_round(number, call):
        found["rounds"] += call is not None

    found, before, rounds = Counter(), totals(), connect().scope.heartbeat.round_began
    rounds.append(on_round)
    yield found
    rounds.remove(on_round)
    found.update(totals() - before)


def data():
    return torch.utils.data.TensorDataset(torch.randn(8 * 20, 4), torch.randint(4, (8 * 20,)))


def plain_step(model, set_to_none=True):
    place = abreast.init().device
    optimizer = torch.optim.SGD(model.to(place).parameters(), 0.01, 0.9, foreach=True)
    x, y = (tensor[:4].to(place) for tensor in data().tensors)
    for _ in range(2):
        with counting() as found:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    return found


def our_step(model, *, counts=False, set_to_none=True, shards=False):
    """Count all from one batch to the next, the loader's part too."""
    world = abreast.init()
    optimizer = torch.optim.SGD(world.replicate(model).parameters(), 0.01, 0.9, foreach=True)
    if shards:
        world.shard_optimizer(optimizer)
    batches = iter(world.loader(data(), 8))
    for _ in range(STEPS):
        with counting() as found:
            for x, y in next(batches):
                loss = F.cross_entropy(model(x), y)
                world.backward(loss, count=(y >= 0).sum()) if counts else loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    return found


def of_160_tensors():
    return nn.Sequential(*chain(*((nn.Linear(4, 4), nn.Tanh()) for _ in range(80))))


@some("way", [NCCL], [ALONE])
def test_a_step_of_160_tensors_is_within_a_tenth_of_plain_torch(way):
    cases = {
        "plain": {},
        "count": {"counts": True},
        "zeros": {"set_to_none": False},
        "sharded": {"shards": True},
    }

    def main():
        abreast.init(seed=0)
        plain = {flag: plain_step(of_160_tensors(), flag)["launches"] for flag in (True, False)}
        with mock.patch.object(distributed.Accelerator, "bucket_bytes", 1600):  # Four of them.
            return plain, {name: dict(our_step(of_160_tensors(), **cases[name])) for name in cases}

    for plain, ours in on_gpus(way, main, n=2):
        for name, found in ours.items():
            least = plain[cases[name].get("set_to_none", True)]
            assert 400 < found["launches"] <= 1.1 * least, name
            assert not found.get("waits"), name
            assert found.get("rounds", 0) == (way == NCCL) * (1 + ("shards" in cases[name])), name


class TorchsNorm(nn.BatchNorm1d):
    """What `nn.SyncBatchNorm.forward` does, without its check of the device's type."""

    def forward(self, x):
        self.num_batches_tracked.add_(1)
        statistics = self.running_mean, self.running_var, self.eps, self.momentum
        group = dist.group.WORLD
        return SyncBatchNorm.apply(x, self.weight, self.bias, *statistics, group, group.size())


def test_53_norms_cost_no_more_than_sync_batch_norm_and_take_no_round_each():
    def model(norm):
        return nn.Sequential(*chain(*((nn.Linear(4, 4), norm(4)) for _ in range(53))))

    def main():
        abreast.init(seed=0)
        return dict(plain_step(model(TorchsNorm))), dict(our_step(model(nn.BatchNorm1d)))

    for torchs, ours in on_gpus(NCCL, main, n=2):
        print(torchs, ours)
        assert ours["launches"] <= torchs["launches"]
        # Ours include the gradient's one bucket, which DDP would add to torch's.
        assert (ours["collectives"], torchs["collectives"]) == (107, 106)
        assert ours["rounds"] == 2 and not ours.get("waits")


def test_a_sharded_step_gathers_each_bucket_into_one_tensor():
    def main():
        world = abreast.init(seed=0)
        model = world.replicate(nn.ParameterList(torch.ones(n) for n in range(1000, 1060)))
        optimizer = torch.optim.SGD(model.parameters(), 0.5, foreach=True)
        world.shard_optimizer(optimizer)
        for weights in model:
            weights.grad = torch.ones_like(weights)
        with mock.patch.object(distributed, "_GATHERED_BYTES", 80_000), counting() as found:
            optimizer.step()
        return dict(found), torch.cat(list(model)).unique().tolist()

    for found, values in on_gpus(NCCL, main):
        assert values == [0.5] and found["collectives"] == found["allgather"] == 4
        assert found["launches"] <= 1 + 2 * 4


def test_the_stand_in_counts_and_refuses_as_it_says():
    def main():
        place = abreast.init().device
        x, pinned = torch.ones(3, device=place), torch.ones(3, pin_memory=True)
        for other in (torch.ones(3), torch.ones(3, device=f"{place.type}:1")):
            with pytest.raises(RuntimeError, match="on the same device"):
                x + other
        actions = [
            lambda: x.view(3, 1)[1:],
            lambda: x + torch.tensor(1.0),
            lambda: torch._foreach_add_([x, x.new_empty(2)], 1),
            lambda: pinned.to(place, non_blocking=True),
            lambda: pinned.to(place),
            lambda: x[0].item(),
            x.tolist,
            torch.accelerator.synchronize,
            x.nonzero,
        ]
        costs = []
        for action in actions:
            with counting() as found:
                action()
            costs.append((found["launches"], found["waits"]))
        return costs

    assert on_gpus(ALONE, main) == [[(0, 0), *[(1, 0)] * 3, *[(0, 1)] * 4, (1, 1)]]
