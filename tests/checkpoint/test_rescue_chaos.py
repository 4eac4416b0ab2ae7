"""Seeded faults of any kind, on any rank, at any call of a step, under `abreast run --restarts`.

CHECKPOINT_FAULTS=100 runs the long version.
"""

import argparse
import hashlib
import itertools
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import abreast
from abreast.checkpoint import points

FAULTS = int(os.environ.get("CHECKPOINT_FAULTS", "4"))
STEPS = 12


def raise_error():
    raise ZeroDivisionError("the fault")


KINDS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "raise": raise_error,
    "crash": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "exit": lambda: sys.exit(3),
    "hang": lambda: time.sleep(1000),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def replicated(world):
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)
    model = world.replicate(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return supervised(world, model, optimizer)


def sharded(world):
    layers = nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1)
    model = world.shard_model(nn.Sequential(*layers), blocks=[nn.Linear])
    return supervised(world, model, torch.optim.AdamW(model.parameters(), lr=0.05))


def supervised(world, model, optimizer):
    schedule, meter = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), world.meter()

    def step(batch):
        noise = torch.randn(()) * random.random()
        for x in batch:
            loss = (model(x + noise) - x[:, :1]).square().mean()
            loss.backward()
            meter.add({"loss": loss})
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    return {"model": model, "optimizer": optimizer, "schedule": schedule, "meter": meter}, step


def gan(world):
    maker = world.replicate(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    critic = world.replicate(nn.Linear(4, 1))
    first, second = (torch.optim.Adam(m.parameters(), lr=0.05) for m in (critic, maker))

    def step(batch):
        first.zero_grad()
        for x in batch:
            (critic(maker(torch.randn_like(x)).detach()) - critic(x)).sigmoid().mean().backward()
        first.step()
        second.zero_grad()
        for x in batch:
            (-critic(maker(torch.randn_like(x)))).sigmoid().mean().backward()
        second.step()

    return {"maker": maker, "critic": critic, "first": first, "second": second}, step


def main(folder, model, kind, rank, moment):
    """The fault comes at a fraction of the Python calls that the step before it made."""
    folder, calls, moment = Path(folder), itertools.count(), float(moment)
    is_faulty = kind in KINDS and not (folder / "began").exists()
    stalls = is_faulty and kind in ("hang", "freeze")
    if model == "replicated" and rank == "1":  # As if it were too large to copy.
        points.MOST_COPIED = -1
    world = abreast.init(seed=1, bitwise=True)
    state, step = globals()[model](world)
    train = world.loader(torch.randn(22, 4), 6, micro_batch_size=2, shuffle=True)
    counts = {"samples": 0, "means": []}
    every = 5 if model == "sharded" else 10_000
    saver = world.checkpointer(folder / "run", {**state, "train": train, "n": counts}, every=every)
    saver.restore()
    world.on_main(lambda: append(folder / "began", train.step))
    fault_at = None

    def count_call(frame, event, argument):
        if event == "call" and next(calls) == fault_at:
            sys.setprofile(None)
            KINDS[kind]()

    for _ in range(train.epoch, 3):
        for batch in train:
            if is_faulty and train.step == int(moment) - 1:
                if stalls:
                    abreast.session.connected().watchdog.timeout = 1.5
                sys.setprofile(count_call if world.rank == int(rank) else None)
            elif is_faulty and train.step == int(moment):
                fault_at = 1 + int((made := next(calls)) + moment % 1 * made)
            step(batch)
            counts["samples"] += batch.size
            append(folder / "done", train.step) if is_faulty else None
        if "meter" in state:
            counts["means"].append(state["meter"].mean())
            state["meter"].reset()
    sys.setprofile(None)
    modules = [x for x in state.values() if isinstance(x, nn.Module)]
    tensors = [t for module in modules for t in module.state_dict().values()]
    whole = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
    text = json.dumps([[t.tolist() for t in whole], counts, random.random()])
    world.on_main(lambda: (folder / "hash").write_text(hashlib.sha256(text.encode()).hexdigest()))


def append(path, number):
    with open(path, "a") as file:
        print(number, file=file)


def run(folder, n, *arguments, transport="shm"):
    """Return the hash, the number of attempts, and the steps that were done and done again."""
    from unittest import mock

    from abreast.cli import run as command
    from harness import fork_server

    folder.mkdir()
    command.register(parser := argparse.ArgumentParser())
    words = ["-n", n, "--restarts", 1, __file__, folder, *arguments]
    with mock.patch.dict(os.environ, ABREAST_TRANSPORT=transport, ABREAST_DEVICE="cpu"):
        assert command.execute(parser.parse_args(map(str, words)), fork_server().start) == 0
    began = [int(word) for word in (folder / "began").read_text().split()]
    done = max(map(int, (folder / "done").read_text().split())) if began[1:] else 0
    return (folder / "hash").read_text(), len(began), done - began[-1]


@pytest.mark.timeout(180 + 30 * FAULTS)
@pytest.mark.parametrize(("model", "share"), [("replicated", 1), ("gan", 5), ("sharded", 10)])
def test_every_fault_ends_on_the_unbroken_hash_and_redoes_at_most_a_step(tmp_path, model, share):
    expected, *_ = run(tmp_path / "unbroken", 1, model, "none", 0, 0)
    dice, redone, wanted = random.Random(model), Counter(), max(1, FAULTS // share)
    for number in range(2 * wanted + 2):
        kind = dice.choices(list(KINDS), [4, 4, 2, 2, 1, 1])[0]
        n, transport = dice.choice([2, 3, 3, 4]), dice.choice(["shm", "shm", "torch"])
        fault = model, kind, dice.randrange(n), dice.uniform(1, STEPS - 1)
        print(number, n, transport, *fault, file=sys.stderr)
        found, attempts, steps = run(tmp_path / str(number), n, *fault, transport=transport)
        assert found == expected, fault
        if attempts == 2:  # Python drops an error in a finalizer, and the last step is short.
            redone[steps] += 1
        if redone.total() == wanted:
            break
    print(f"{model}: faults by the steps that were done again: {dict(redone)}")
    assert redone.total() == wanted
    assert model == "sharded" or redone[0] + redone[1] >= 0.95 * wanted


if __name__ == "__main__":
    main(*sys.argv[1:])
