"""The small runs that these tests stop and resume, and ways to look at what they leave."""

import functools
import hashlib
import json
import random
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import abreast
from harness import launch


class Noisy(torch.utils.data.Dataset):
    """Ten samples, so batches of 4, 4 and 2."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        x = torch.tensor([index / 10, np.random.rand(), random.random()], dtype=torch.float32)
        return x, torch.tensor([float(index % 3)])


def coin():
    return (torch.rand(()).item() + np.random.randn() + random.random()) / 100


def train(folder, at_step=None, *, every=None, epochs=3, workers=0, after_epoch=None):
    """Draw from every generator at every level, and return all that the run ends with.

    `at_step(world, loader, saver)` is called when a step's own code has all run.
    """
    world = abreast.init(seed=3, bitwise=True)
    layers = torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Dropout(0.3)
    model = world.replicate(torch.nn.Sequential(*layers, torch.nn.Linear(5, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = world.loader(Noisy(), 4, micro_batch_size=2, shuffle=True, num_workers=workers)
    log = {"indices": [], "coins": [], "mood": None}
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "train": loader}
    saver = world.checkpointer(folder, {**state, "log": log}, every=every)
    saver.restore()
    if loader.state_dict()["position"] < len(Noisy()):
        next(iter(loader))  # A peek, as for the shape of a sample.
    for epoch in range(loader.epoch, epochs):
        coin()  # Code at the top of the epoch runs again after a resume.
        for batch in loader:
            shift = coin()
            for x, y in batch:
                (model(x + shift) - y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            log["indices"].append(batch.indices)
            if at_step:
                at_step(world, loader, saver)
        schedule.step()
        log["coins"].append(coin())
        if after_epoch:
            after_epoch(epoch, saver)
    return bits([model.state_dict(), optimizer.state_dict(), schedule.state_dict(), log, coin()])


@functools.cache
def unbroken():
    with tempfile.TemporaryDirectory() as folder:
        return launch(train, folder, n=1)[0]


ROWS = torch.arange(36, dtype=torch.float64).view(12, 3).sin()


def problem():
    model = torch.nn.Linear(2, 1, bias=False).double()
    torch.nn.init.ones_(model.weight)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def loss(model, rows):
    return (model(rows[:, :2]) - rows[:, 2:]).square().mean()


def step_on(state, batch):
    for rows in batch:
        loss(state["model"], rows).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def plain_weights(steps):
    """Return what one process of plain PyTorch has after this many batches of `build`'s."""
    model, optimizer = problem()
    for step in range(steps):
        step_on({"model": model, "optimizer": optimizer}, [ROWS.split(2)[step % 6]])
    return model.weight.detach()


def build(steps=None):
    """Return the World and the state of a run with six batches in an epoch."""
    world, (model, optimizer) = abreast.init(seed=0), problem()
    train = world.loader(ROWS, 2, steps=steps)
    return world, {"model": world.replicate(model), "optimizer": optimizer, "train": train}


def fit(state, at_step=None):
    for batch in state["train"]:
        step_on(state, batch)
        if at_step:
            at_step(state["train"].step)


def stopped(*arguments, **options):
    """Launch a run that must end with the exit code of preemption, and return the message."""
    with pytest.raises(abreast.RankFailed, match="the run was asked to stop") as raised:
        launch(*arguments, **options)
    return str(raised.value)


def bits(value):
    """Return something that is equal only where every bit is."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.detach().numpy().tobytes()
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    return [bits(item) for item in value] if isinstance(value, (list, tuple)) else value


def visible(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.name != ".abreast-lock")


def steps_in(folder):
    """Return the step of each unnamed checkpoint, the oldest first."""
    return [int(name.split("-")[-1]) for name in visible(folder) if "-step-" in name]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    found = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    return {name: data for name, data in found.items() if name != ".abreast-lock"}


def rewrite_manifest(folder, without=(), **changes):
    """Follows docs/reference/checkpoint-format.md, not the code."""
    manifest = {**json.loads((folder / "manifest.json").read_text()), **changes}
    for key in ("checksum", *without):
        del manifest[key]
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    manifest["checksum"] = hashlib.sha256(text.encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))


@contextmanager
def heard():
    """Collect the messages of abreast's warnings."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if w.category is abreast.AbreastWarning]
