"""`version_2/` was written by abreast 0.2.0, and every later release must go on from it.

Never write it again: users have checkpoints like it. It came from `write` on two processes.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import abreast
from harness import launch

STORED = Path(__file__).with_name("version_2")
ROWS = torch.arange(60, dtype=torch.float64).view(20, 3).cos()
SAVED_AT = 3


def network():
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    for parameter in model.parameters():
        parameter.data.copy_(torch.arange(parameter.numel()).view_as(parameter) / 8 - 0.5)
    return model


def build(world, folder, method):
    model = getattr(world, method)(network())
    state = {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters(), lr=0.1),
        "train": world.loader(ROWS, 4),
    }
    return state, world.checkpointer(folder, state)


def train(state):
    for batch in state["train"]:
        for x in batch:
            state["model"](x).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        yield


def write(folder):
    state, saver = build(abreast.init(seed=7), folder, "shard_model")
    for step, _ in enumerate(train(state), 1):
        if step == SAVED_AT:
            return saver.save()


def go_on(folder, method):
    state, saver = build(abreast.init(seed=123), folder, method)
    assert saver.restore()
    steps = len(list(train(state)))
    with torch.no_grad():
        return steps, state["model"](ROWS)


@pytest.mark.parametrize(("n", "method"), [(1, "replicate"), (3, "shard_model")])
def test_a_checkpoint_of_version_2_restores_and_training_goes_on(tmp_path, n, method):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for x in ROWS.split(4):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    (manifest,) = STORED.glob("*/manifest.json")
    assert json.loads(manifest.read_text())["version"] == 2

    for steps, outputs in launch(go_on, shutil.copytree(STORED, tmp_path / "run"), method, n=n):
        assert steps == 5 - SAVED_AT
        torch.testing.assert_close(outputs, model(ROWS).detach(), rtol=0, atol=1e-11)
