"""Random scripts, stopped at random: each ends as its unbroken twin does, and harms no other run.

CHECKPOINT_SCRIPTS=200 runs the long version.
"""

import os
import random
import signal
from typing import NamedTuple

import pytest
import torch

import abreast
from harness import launch
from tests.checkpoint.runs import Noisy, bits, coin, contents, stopped

SCRIPTS = int(os.environ.get("CHECKPOINT_SCRIPTS", "6"))
EPOCHS = 3


class Script(NamedTuple):
    peek: str | None
    evaluation: str | None
    evaluates_first: bool
    batches: int
    """In an epoch. With fewer than 3, it ends with `break`."""
    accumulates: bool
    lists_valid_first: bool
    every: int | None
    keep: int | None
    saves: str | None
    second: str | None
    rolls_back: bool


def draw_script(dice):
    choices = [
        [None, "before restore", "after restore", "with a loop"],
        [None, "map", "loop", "scoring"],
        [False, True],
        [3, 3, 2],
        [False, True],
        [False, True],
        [None, 1, 2, 3],
        [1, 2, None],
        [None, "in the step", "after the epoch"],
        [None, "weights", "all"],
        [False, True],
    ]
    return Script(*map(dice.choice, choices))


def run(folder, script, *, resumes=True, stop=(None, None)):
    world = abreast.init(seed=1, bitwise=True)
    layers = torch.nn.Linear(3, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1)
    model = world.replicate(torch.nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train, valid = (world.loader(Noisy(), 4, micro_batch_size=2, shuffle=s) for s in (True, False))
    seen, ends = [], []
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "train": train}
    state |= {"log": {"inner": {"seen": seen, "ends": ends}}}
    state = {"valid": valid, **state} if script.lists_valid_first else state
    saver = world.checkpointer(folder, state, every=script.every, keep=script.keep)
    second = saver
    if script.second == "weights":
        second = world.checkpointer(folder, {"model": model}, keep=1)
    elif script.second == "all":
        second = world.checkpointer(folder, state, every=4, keep=5)

    def evaluate():
        if script.evaluation == "map":
            world.map(lambda xy: model(xy[0]), valid)
        elif script.evaluation:
            for batch in train if script.evaluation == "scoring" else valid:
                for x, _ in batch:
                    with torch.no_grad():
                        model(x)

    def backward(batch):
        shift = coin()
        for x, y in batch:
            (model(x + shift) - y).square().mean().backward()

    if script.peek == "before restore":
        next(iter(train))
    if resumes:
        saver.restore()
    if script.peek == "after restore":
        next(iter(train))
    elif script.peek == "with a loop":
        for batch in train:
            list(batch)
            break

    (how, when), may_roll_back = stop, script.rolls_back
    for _ in range(train.epoch, EPOCHS):
        if script.evaluates_first:
            evaluate()
        for batch in train:
            backward(batch)
            if may_roll_back == "now":
                may_roll_back = False
                saver.restore()
                continue
            seen.append(batch.indices)
            if not script.accumulates or len(seen) % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if how == "signal" and len(seen) >= when and world.rank == world.size - 1:
                os.kill(os.getpid(), signal.SIGTERM)
            if how == "crash" and len(seen) >= when:
                saver.wait(), second.wait()
                raise SystemExit(75)
            if script.batches < 3 and len(seen) % script.batches == 0:
                break
            if may_roll_back and len(seen) == script.batches + 1:
                may_roll_back = "now"
            if script.saves == "in the step" or may_roll_back == "now":
                saver.save()
        if not script.evaluates_first:
            evaluate()
        schedule.step()
        ends.append(coin())
        second.save("best")
        if script.saves == "after the epoch":
            saver.save()
    return bits([model.state_dict(), optimizer.state_dict(), seen, ends, train.step, coin()])


def look_and_be_stopped(folder):
    world = abreast.init()
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    assert world.checkpointer(folder, {"model": model}, keep=1).restore()
    for batch in world.loader(Noisy(), 4):
        list(batch)
        os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("seed", range(SCRIPTS))
def test_a_random_script_ends_as_its_twin_and_leaves_other_runs_alone(tmp_path, seed):
    dice, folder = random.Random(seed), tmp_path / "run"
    script = draw_script(dice)
    print(script)
    (twin,) = launch(run, tmp_path / "twin", script, n=1)
    # The twin's checkpoints, which have the same entries, are those of the other run.
    (tmp_path / "twin").rename(folder)
    others = contents(folder)
    others = {name.replace("best/", "best.earlier-1/"): data for name, data in others.items()}

    steps = sorted(dice.sample(range(1, EPOCHS * script.batches - 1), 3))
    # The first stop saves, or the next start would go on with the other run.
    kinds = ["signal", *dice.choices(["signal", "crash"], k=2)]
    for number, stop in enumerate(zip(kinds, steps, strict=True)):
        options = {"resumes": number > 0, "stop": stop}
        print(options)
        stopped(lambda options=options: run(folder, script, **options), n=dice.choice([1, 2]))
        if dice.random() < 0.2:
            before = contents(folder)
            stopped(look_and_be_stopped, folder, n=1)
            assert contents(folder) == before

    assert launch(run, folder, script, n=2) == [twin] * 2
    assert others.items() <= contents(folder).items()
