"""The names that the code in the docs takes for granted. Each block gets them afresh."""

import hashlib
import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import abreast
from harness import ROOT


class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)


class Pair(tuple):
    """A piece that is two views of the samples, and has labels too."""

    def __getitem__(self, key):
        return self[0][:, :3].argmax(1) if key == "labels" else super().__getitem__(key)


def plain_names():
    """What a script has before it calls `abreast.init`."""
    torch.manual_seed(0)
    points = torch.randn(300, 4)
    dataset, model = TensorDataset(points, points[:, :3].argmax(1)), Net()
    manifest = ROOT / "tests/checkpoint/version_1/save-000001-step-7/manifest.json"
    return {
        "abreast": abreast,
        "torch": torch,
        "nn": nn,
        "F": F,
        "json": json,
        "hashlib": hashlib,
        **dict.fromkeys(["dataset", "train_set", "test_set"], dataset),
        "Net": Net,
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "loss_fn": F.cross_entropy,
        "loss": torch.tensor(0.31),
        "n": 5,
        "evaluate": lambda: 0.9,
        "sample_loss": lambda piece: F.cross_entropy(model(piece[0]), piece["labels"]),
        "summed_token_loss": lambda piece: model(piece[1]).square().sum(),
        "corpus": "a rose is a rose",
        "build_vocabulary": lambda corpus: sorted(set(corpus.split())),
        "name": "points",
        "load_dataset": {"points": dataset}.get,
        "manifest": json.loads(manifest.read_text()),
    }


def names(code):
    """Return the globals for a block. One that starts a World of its own is given none."""
    given = plain_names()
    if "abreast.init(" in code:
        return given
    world = abreast.init(seed=0)
    world.replicate(given["model"])
    views = TensorDataset(*torch.randn(2, 8, 4))
    pairs = world.loader(views, 8, collate_fn=lambda samples: Pair(default_collate(samples)))
    train = world.loader(given["dataset"], 128, shuffle=True)
    given |= {"world": world, "train": train, "loader": train}
    if "for batch in" not in code:
        given["batches"] = iter(pairs)  # Kept, so that the iteration stays under way.
        given["batch"] = next(given["batches"])
    return given
