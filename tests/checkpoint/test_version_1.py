"""`version_1/` was written by abreast 0.1.0, and every later release must go on from it.

Never write it again, and never change a number here: users have checkpoints like it. It came
from `build` on two processes with seed 7, trained for 7 steps (4 in an epoch) and then saved.
"""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import abreast
from harness import launch

# What the run that wrote it went on to see.
EXPECTED = {
    "place": (1, 7),
    "weight": [[-5.0078125, -14.015625]],
    "momentum": [[1.984375, 3.96875]],
    "progress": {"best": 0.25},
    "coins": (158, 366, 519),
    "batches": [
        [9, 3, 7, 18],
        [12, 3, 17, 6, 11],
        [18, 0, 10, 5, 8],
        [15, 13, 1, 16, 14],
        [9, 7, 4, 2],
    ],
    "samples": [[9, 74, 88, 86], [3, 14, 3, 37], [7, 98, 79, 95], [18, 75, 2, 29]],
}


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 19

    def __getitem__(self, index):
        return index, int(torch.randint(100, ())), np.random.randint(100), random.randrange(100)


def build(world, folder):
    model = world.replicate(torch.nn.Linear(2, 1))
    state = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5),
        "train": world.loader(Augmented(), 5, shuffle=True),
        "progress": {"best": None},
    }
    return state, world.checkpointer(folder, state)


def go_on(folder):
    world = abreast.init(seed=123)
    state, saver = build(world, folder)
    assert saver.restore()
    model, loader = state["model"], state["train"]
    found = {
        "place": (loader.epoch, loader.step),
        "weight": model.weight.tolist(),
        "momentum": state["optimizer"].state[model.weight]["momentum_buffer"].tolist(),
        "progress": state["progress"],
        "coins": (int(torch.randint(1000, ())), np.random.randint(1000), random.randrange(1000)),
        "batches": [],
    }
    for _ in range(2):
        for batch in loader:
            found["batches"].append(batch.indices)
            for piece in batch:
                found.setdefault("samples", world.concat(torch.stack(piece, 1)).tolist())
            state["optimizer"].step()  # A pass that trains nothing would be no epoch.
    return found


@pytest.mark.parametrize("n", [1, 3])
def test_a_checkpoint_of_version_1_restores_and_the_same_samples_follow(tmp_path, n):
    folder = shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "run")
    assert launch(go_on, folder, n=n) == [EXPECTED] * n
