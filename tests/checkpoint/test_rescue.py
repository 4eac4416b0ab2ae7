"""What sets off a rescue checkpoint, what it holds, and when there must be none."""

import os
import random
import signal
import sys
import time
from functools import partial
from unittest import mock

import pytest
import torch

import abreast
from abreast.checkpoint import layout, points
from harness import ABREAST, Job, launch, script
from tests.checkpoint.runs import (
    build,
    fit,
    loss,
    plain_weights,
    step_on,
    steps_in,
    stopped,
    visible,
)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def report_of(*arguments, **options):
    with pytest.raises(abreast.RankFailed) as raised:
        launch(*arguments, **options)
    return str(raised.value)


def as_if_large():
    """Leave a small state without the copy that it would get at each step."""
    points.MOST_COPIED = -1
    points._FREE_SECONDS = 100


def assert_holds_step(folder, step):
    saved = folder / visible(folder)[-1]
    assert torch.load(saved / "train.pt")["step"] == step == steps_in(folder)[-1]
    found = torch.load(saved / "model.pt")["weight"]
    torch.testing.assert_close(found, plain_weights(step), rtol=0, atol=1e-12)


def until(folder, step, fault, *, rank=0, **options):
    """Train a state that counts as large, with `fault()` in the midst of a step on one rank."""
    as_if_large()
    world, state = build(steps=20)
    (saver := world.checkpointer(folder, state, **options)).restore()
    for batch in state["train"]:
        saver.wait()
        if state["train"].step == step and rank == world.rank:
            fault()
        step_on(state, batch)


def test_only_the_newest_rescue_is_kept_and_it_takes_no_other_checkpoints_place(tmp_path):
    for step, rank, n in ((5, 0, 2), (8, 1, 2), (11, 0, 2)):
        report = report_of(partial(until, tmp_path, step, die, rank=rank, every=4, keep=2), n=n)
        assert f"rank {rank} was killed by SIGKILL" in report
        assert_holds_step(tmp_path, step)
    assert f"rescued step 11 in {tmp_path}" in report
    assert steps_in(tmp_path) == [4, 8, 11]


def test_a_sigterm_in_a_long_evaluation_saves_the_epoch_and_the_evaluation_runs_again(tmp_path):
    def train(is_slow):
        as_if_large()
        (world, state), log = build(), {"scores": []}
        world.checkpointer(tmp_path, {**state, "log": log}).restore()
        for epoch in range(state["train"].epoch, 2):
            fit(state)
            log["scores"].append(epoch)
            if is_slow:
                os.kill(os.getpid(), signal.SIGTERM)
                world.map(time.sleep, [1000] * 4)
        return log, state["model"].weight.detach()

    assert "saved a checkpoint first" in stopped(train, True, n=4, env={"ABREAST_GRACE": "0.2"})
    assert_holds_step(tmp_path, 6)
    ((log, weight),) = launch(train, False, n=1)
    assert log == {"scores": [0, 1]}
    torch.testing.assert_close(weight, plain_weights(12), rtol=0, atol=1e-12)


@pytest.mark.parametrize("how", ["error in the loop", "error after it", "death"])
def test_a_save_in_a_finally_block_writes_the_last_whole_step(tmp_path, how):
    def train():
        as_if_large()
        world, state = build()
        saver = world.checkpointer(tmp_path, state)
        sys.excepthook = sys.__excepthook__
        try:
            for batch in state["train"]:
                for rows in batch:
                    loss(state["model"], rows).backward()
                    if (state["train"].step, world.rank) == (4, 0) and how != "error after it":
                        die() if how == "death" else [][0]
                state["optimizer"].step()
                state["optimizer"].zero_grad()
                if (state["train"].step, world.rank) == (4, 0) and how == "error after it":
                    [][0]
        finally:
            folder = saver.save()
            (tmp_path / f".told-{world.rank}").write_text(folder.name)

    report = report_of(train, n=2)
    assert report.startswith("rank 0 was killed" if how == "death" else "rank 0 raised")
    assert how == "death" or "IndexError" in report
    assert (tmp_path / ".told-1").read_text() == "save-000001-step-4"
    assert_holds_step(tmp_path, 4)


def test_a_save_after_an_error_on_all_ranks_is_of_the_present_unless_the_step_is_half_done(
    tmp_path,
):
    def train():
        for folder, stops_early in (("whole", False), ("half", True)):
            world, state = build()
            schedule = torch.optim.lr_scheduler.ExponentialLR(state["optimizer"], 1.0)
            with world.checkpointer(tmp_path / folder, {**state, "schedule": schedule}) as saver:
                try:
                    for batch in state["train"]:
                        step_on(state, batch)
                        assert state["train"].step < 4 or not stops_early
                        schedule.step()
                        assert state["train"].step < 4
                except AssertionError:
                    saver.save()

    launch(train, n=2)
    assert_holds_step(tmp_path / "whole", 4)
    assert_holds_step(tmp_path / "half", 3)


def test_what_each_rank_has_of_its_own_comes_back_though_that_rank_has_died(tmp_path):
    def train(folder, fails):
        (world, state), own = build(), {"losses": []}
        random.seed(world.rank)
        meter = world.meter()
        world.checkpointer(folder, {**state, "own": own, "meter": meter}).restore()
        for batch in state["train"]:
            if fails and (state["train"].step, world.rank) == (4, 0):
                die()
            step_on(state, batch)
            own["losses"].append(random.random())
            meter.add({"last": own["losses"][-1]})
        return own, meter.mean()

    assert "rescued step 3" in report_of(train, tmp_path / "a", True, n=2)
    assert launch(train, tmp_path / "a", False, n=2) == launch(train, tmp_path / "b", False, n=2)


def test_a_gradient_that_waits_and_a_second_loader_resume_as_if_unbroken(tmp_path):
    def train(folder, fault):
        (world, state), seen = build(), {"rows": []}
        other = world.loader(range(12), 2, shuffle=True)
        world.checkpointer(folder, {**state, "other": other, "seen": seen}).restore()
        for _ in range(state["train"].epoch, 2):
            for batch, second in zip(state["train"], other):  # noqa: B905
                for rows in batch:
                    loss(state["model"], rows).backward()
                    assert state["train"].step != fault
                seen["rows"] += [second.indices for _ in second]
                if state["train"].step % 2 == 0:
                    state["optimizer"].step()
                    state["optimizer"].zero_grad()
        return seen, state["model"].weight.tolist()

    for fault, step in ((3, 3), (6, 5)):
        assert f"rescued step {step}" in report_of(train, tmp_path / "a", fault, n=1)
    assert launch(train, tmp_path / "a", None, n=1) == launch(train, tmp_path / "b", None, n=1)


def test_a_loop_that_takes_two_batches_in_a_turn_is_not_saved_between_them(tmp_path):
    def train():
        world, state = build(steps=20)
        world.checkpointer(tmp_path, state)
        batches = iter(state["train"])
        for turn in range(9):
            step_on(state, next(batches))
            second = next(batches)
            assert turn < 3
            step_on(state, second)

    assert "rescued step 6" in report_of(train, n=1)
    assert_holds_step(tmp_path, 6)


class Gathering:
    def __init__(self, world):
        self.world = world

    def state_dict(self):
        return {"sum": self.world.sum(1)}

    def load_state_dict(self, state):
        pass


def between_two_optimizers(world, state, batch):
    step_on(state, batch)
    die() if world.rank else world.barrier()


def with_other_weights(world, state, batch):
    state["model"].weight.data.mul_(2)
    die() if world.rank else world.barrier()


def out_of_step(world, state, batch):
    world.sum(1) if world.rank else world.barrier()


def with_a_device_in_error(world, state, batch):
    raise torch.AcceleratorError("an illegal memory access")


def plainly(world, state, batch):
    die() if world.rank else world.barrier()


def plainly_on_rank_0(world, state, batch):
    world.barrier() if world.rank else die()


def spoil(world, state):
    state["optimizer"].param_groups[0]["lr"] = float("inf")


def shard(world, state):
    world.shard_optimizer(state["optimizer"])


def gather(world, state):
    state["total"] = Gathering(world)


def average_on_rank_0(world, state):
    state["average"] = torch.nn.Linear(1, 1)
    state["average"].weight.data.fill_(world.rank)


@pytest.mark.parametrize(
    ("prepare", "fault", "reason"),
    [
        (None, between_two_optimizers, "an optimizer had stepped since step 3"),
        (None, with_other_weights, "'model' has been written to since step 3"),
        (None, out_of_step, "the ranks were out of step"),
        (None, with_a_device_in_error, "its device is in error"),
        (spoil, plainly, "the parameters were not finite at step 3"),
        (shard, plainly, "'optimizer' is sharded"),
        (gather, plainly, "the `state_dict()` of 'total' needs all ranks"),
        (average_on_rank_0, plainly_on_rank_0, "a checkpoint holds rank 0's 'average'"),
    ],
)
def test_a_state_that_the_run_may_not_have_had_is_not_written(tmp_path, prepare, fault, reason):
    def train():
        as_if_large()
        world, state = build()
        prepare and prepare(world, state)
        world.checkpointer(tmp_path, state)
        with mock.patch("abreast.step.finite.warn"):
            for batch in state["train"]:
                fault(world, state, batch) if state["train"].step == 3 else step_on(state, batch)

    report = report_of(train, n=2)
    assert f"wrote no rescue checkpoint: {reason}" in report and not visible(tmp_path)


def test_a_survivor_that_does_not_see_rank_0s_folder_writes_nothing(tmp_path):
    def hide_and_die():
        (tmp_path / "a").rename(tmp_path / "elsewhere")
        die()

    report = report_of(until, tmp_path / "a", 3, hide_and_die, n=2)
    assert "does not see rank 0's" in report and not (tmp_path / "a").exists()


def test_a_rescue_that_never_ends_is_given_up_at_its_limit(tmp_path):
    def train():
        layout.write = lambda *_: time.sleep(1000)
        until(tmp_path, 3, die, rank=1)

    report = report_of(train, n=2, env={"ABREAST_RESCUE_TIMEOUT": "0.3"})
    assert "it took more than 0.3 s (ABREAST_RESCUE_TIMEOUT)" in report


SLOW = """
import os, sys, time
import abreast
from abreast.checkpoint import layout

def when_told(*arguments, write=layout.write):
    while not os.path.exists(sys.argv[1] + "/.go"):
        time.sleep(0.01)
    return write(*arguments)

layout.write = when_told
world = abreast.init()
import torch
model, train = world.replicate(torch.nn.Linear(1, 1)), world.loader(torch.ones(99, 1), 2)
is_resumed = world.checkpointer(sys.argv[1], {"model": model, "train": train}).restore()
for batch in train:
    for x in batch:
        model(x).sum().backward()
        assert train.step != 3 or world.rank == 0 or is_resumed
        if train.step == 7:
            print("under way")
            time.sleep(1000)
"""


def test_the_report_does_not_wait_for_the_rescue_and_ctrl_c_rescues_too(tmp_path):
    folder = tmp_path / "a"
    with Job([*ABREAST, "run", "-n", 2, "--restarts", 1, script(tmp_path, SLOW), folder]) as job:
        job.wait_for("AssertionError")
        (folder / ".go").touch()
        job.wait_for("under way", times=2)
        job.process.send_signal(signal.SIGINT)
        assert job.end() == 130
    told = "\n".join(job.lines)
    assert told.count("AssertionError") == told.count("rescued step 3") == 1
    assert "resuming at step 3" in told and "rescued step 7" in told and steps_in(folder) == [7]


def test_an_exit_with_the_code_of_preemption_claims_no_checkpoint():
    assert report_of(sys.exit, 75, n=1) == "the run was asked to stop."
