"""Sharded optimizers and checkpoints of state that lives on the GPU."""

import os
import signal
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import abreast
from harness import launch
from tests.gpu.ways import ALONE, NCCL, STAGED, needs_a_gpu, on_gpus, some
from tests.train import test_sharding
from tests.train.test_sharding import DECAY, FUSIBLE, OTHERS, Pair, same_bits

pytestmark = needs_a_gpu


@some("way", [NCCL], [STAGED])
@some("kernels", [{"fused": True}], [{"foreach": False}, {"foreach": True}])
def test_a_sharded_optimizer_keeps_the_plain_ones_bits(way, kernels):
    def main():
        world = abreast.init(seed=0)

        def weights(**options):
            return [tensor.to(world.device) for tensor in test_sharding.weights(**options)]

        # torch has no fused Adagrad for CUDA before 2.12.
        for make in FUSIBLE[:-1] if "fused" in kernels else FUSIBLE + OTHERS:
            Pair(partial(make, **kernels), weights()).check()
        Pair(partial(optim.AdamW, **DECAY, **kernels), weights(dtype=torch.bfloat16)).check()

    on_gpus(way, main)


def train(folder, is_sharded=False, stop=None):
    world = abreast.init(seed=0, bitwise=True)
    layers = nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.Dropout(), nn.Flatten(), nn.Linear(96, 5)
    model = world.replicate(nn.Sequential(*layers).to(memory_format=torch.channels_last))
    optimizer = optim.AdamW(model.parameters(), 0.01, fused=True)
    if is_sharded:
        world.shard_optimizer(optimizer)
    loader = world.loader(test_sharding.data(), 12, micro_batch_size=4, shuffle=True, steps=12)
    state = {"model": model, "optimizer": optimizer, "train": loader}
    with world.checkpointer(folder, state, every=3) as saver:
        saver.restore()
        first = loader.step
        for batch in loader:
            shift = torch.rand((), device=world.device)
            for x, y in batch:
                F.cross_entropy(model(x + shift), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            if loader.step + 1 == stop:  # The next step's report tells of it.
                os.kill(os.getpid(), signal.SIGTERM)
    return first, model.state_dict(), optimizer.state_dict()["state"]


def test_a_preempted_run_goes_on_with_the_same_bits_in_another_way(tmp_path):
    ((_, *unbroken),) = on_gpus(ALONE, train, tmp_path / "unbroken")

    for way, is_sharded, stop in [(NCCL, True, 5), (ALONE, False, 7)]:
        with pytest.raises(abreast.RankFailed, match="saved a checkpoint first"):
            on_gpus(way, train, tmp_path / "run", is_sharded, stop)
    same_bits(on_gpus(STAGED, train, tmp_path / "run", True, n=2), [(7, *unbroken)] * 2)


def test_a_checkpoint_moves_between_the_gpu_and_the_cpu(tmp_path):
    with pytest.raises(abreast.RankFailed, match="saved a checkpoint first"):
        launch(train, tmp_path, False, 5, n=1)
    assert on_gpus(ALONE, train, tmp_path)[0][0] == 5

    def restore():
        world = abreast.init()
        saved = {"weights": torch.zeros(2, device=world.device)}
        saver = world.checkpointer(tmp_path / "other", {"saved": saved})
        if not saver.restore():
            saved["weights"] += torch.arange(2, device=world.device)
            saver.save()
        return saved["weights"].tolist(), saved["weights"].device.type == world.device.type

    assert on_gpus(ALONE, restore) == on_gpus(ALONE, restore) == launch(restore, n=1)
    assert launch(restore, n=1) == [([0, 1], True)]


def test_the_top_of_a_resumed_epoch_changes_what_is_on_the_gpu_once(tmp_path):
    def run():
        world = abreast.init(seed=0)
        model = world.replicate(nn.Linear(1, 1))
        train, log = world.loader(torch.ones(4, 1), 1), {"n": torch.zeros(2, device=world.device)}
        state = {"model": model, "optimizer": optim.SGD(model.parameters()), "train": train}
        is_resumed = world.checkpointer(tmp_path, {**state, "log": log}, every=6).restore()
        for _ in range(train.epoch, 2):
            log["n"] += 1
            for batch in train:
                for x in batch:
                    model(x).mean().backward()
                state["optimizer"].step()
        return is_resumed, log["n"].tolist()

    assert on_gpus(ALONE, run) + on_gpus(ALONE, run) == [(False, [2, 2]), (True, [2, 2])]
