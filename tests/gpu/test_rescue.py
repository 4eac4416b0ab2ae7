"""Rescue checkpoints of state that lives on the GPU."""

import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.checkpoint import points
from tests.gpu.test_counts import counting, data
from tests.gpu.ways import ALONE, NCCL, needs_a_gpu, needs_the_stand_in, on_gpus
from tests.train.test_sharding import same_bits

pytestmark = needs_a_gpu


def train(folder, fault=None):
    points._FREE_SECONDS = 100
    world = abreast.init(seed=0, bitwise=True)
    model = world.replicate(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True)
    loader, meter = world.loader(data(), 8, micro_batch_size=4, steps=9), world.meter()
    state = {"model": model, "optimizer": optimizer, "train": loader, "meter": meter}
    world.checkpointer(folder, state).restore()
    first = loader.step
    for batch in loader:
        shift = torch.rand((), device=world.device)
        for x, y in batch:
            (loss := F.cross_entropy(model(x + shift), y)).backward()
            meter.add({"loss": loss})
            if (loader.step, world.rank) == (fault, 0):
                os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
        optimizer.zero_grad()
    return first, model.state_dict(), optimizer.state_dict()["state"]


def test_a_survivor_saves_the_step_from_its_device_and_says_what_the_meter_lacks(tmp_path):
    ((_, *unbroken),) = on_gpus(ALONE, train, tmp_path / "unbroken")
    with pytest.raises(abreast.RankFailed, match=r"rank 1 rescued step 6 .*'meter' lacks \d+ val"):
        on_gpus(NCCL, train, tmp_path / "run", 6, n=2)
    same_bits(on_gpus(ALONE, train, tmp_path / "run"), [(6, *unbroken)])


@needs_the_stand_in
def test_being_ready_for_a_rescue_costs_no_wait_for_the_device_and_no_round(tmp_path):
    def main():
        points._FREE_SECONDS, points._SELDOM = 100, points._Pace(0, 10**99)
        world = abreast.init(seed=0)
        model, meter = world.replicate(nn.Linear(4, 4)), world.meter()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True)
        batches = iter(loader := world.loader(data(), 8))
        state = {"model": model, "optimizer": optimizer, "train": loader, "meter": meter}
        world.checkpointer(tmp_path, state)
        for _ in range(7):
            with counting() as found:
                for x, y in next(batches):
                    (loss := F.cross_entropy(model(x), y)).backward()
                    meter.add({"loss": loss})
                optimizer.step()
                optimizer.zero_grad()
        return found["waits"], found["rounds"], world._coordinator.points.candidates()[0][0].step

    assert on_gpus(NCCL, main, n=2) == [(0, 1, 6)] * 2
