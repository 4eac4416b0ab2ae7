"""`every` fires whichever loader drives training, at a place from which the run can go on."""

import itertools
import os
import signal
import time
from datetime import timedelta

import pytest
import torch

from abreast import ConfigError
from harness import failure, launch
from tests.checkpoint.runs import (
    ROWS,
    build,
    fit,
    heard,
    loss,
    plain_weights,
    step_on,
    steps_in,
    stopped,
    visible,
)


def run_and_resume(main, steps):
    for n in (2, 1):  # The second goes on from the last periodic save of the first.
        torch.testing.assert_close(launch(main, n=n)[0], plain_weights(steps), rtol=0, atol=1e-12)


def test_a_validation_loader_may_be_listed_first(tmp_path):
    def main():
        world, state = build(None)
        valid = world.loader(ROWS, 3)
        saver = world.checkpointer(tmp_path, {"valid": valid, **state}, every=5, keep=None)
        saver.restore()
        for _ in range(state["train"].epoch, 2):
            fit(state)
            for batch in valid:
                list(batch)
        return state["model"].weight.detach()

    run_and_resume(main, 12)
    assert steps_in(tmp_path) == [5, 10]


def test_no_save_comes_between_a_backward_pass_and_its_step(tmp_path):
    def main():
        world, state = build(6)
        valid = world.loader(ROWS, 4)
        world.checkpointer(tmp_path, {"valid": valid, **state}, every=2).restore()
        for batch in state["train"]:
            for rows in batch:
                loss(state["model"], rows).backward()
            for other in valid:
                list(other)
            step_on(state, [])
        return state["model"].weight.detach()

    run_and_resume(main, 6)
    assert steps_in(tmp_path) == [2, 4]


def test_each_of_two_phases_saves_at_its_own_loader(tmp_path):
    def main():
        world, state = build(5)
        second = world.loader(ROWS, 2, steps=5)
        world.checkpointer(tmp_path, {**state, "second": second}, every=2, keep=None)
        fit(state)
        fit({**state, "train": second})

    launch(main, n=1)
    assert steps_in(tmp_path) == [2, 4, 2, 4]


@pytest.mark.parametrize("tells", [True, False])
def test_a_loader_that_is_built_anew_saves_too(tmp_path, tells):
    def main():
        world, state = build(None)
        world.checkpointer(tmp_path, state, every=4, keep=None)
        with heard() as messages:
            for _ in range(2):
                train = world.loader(ROWS, 2)
                if tells:
                    state["train"] = train
                fit({**state, "train": train})
        return messages

    messages = launch(main, n=2)[0]
    assert ["the training loader" in message for message in messages] == [True] * (not tells)
    saved = [torch.load(tmp_path / name / "model.pt")["weight"] for name in visible(tmp_path)]
    expected = [plain_weights(4), plain_weights(10 if tells else 8)]
    torch.testing.assert_close(saved, expected, rtol=0, atol=1e-12)


def test_an_earlier_checkpointer_that_is_left_open_neither_blocks_nor_saves(tmp_path):
    def main():
        world, first = build(5)
        left_open = world.checkpointer(tmp_path / "first", first, every=2)
        fit(first)
        _, second = build(4)
        every = timedelta(microseconds=1)
        with world.checkpointer(tmp_path / "second", {"model": second["model"]}, every=every):
            fit(second)
        left_open.wait()

    launch(main, n=2)
    assert steps_in(tmp_path / "first") == [2, 4] and len(visible(tmp_path / "second")) == 3


def test_batches_that_cycle_replays_are_refused_before_a_second_save_is_missed(tmp_path):
    def main():
        world, state = build(None)
        world.checkpointer(tmp_path, state, every=4)
        with pytest.raises(ConfigError, match=r"itertools\.cycle"):
            for number, batch in enumerate(itertools.cycle(state["train"])):
                assert number <= 10
                step_on(state, batch)

    launch(main, n=2)
    assert steps_in(tmp_path) == [4]


@pytest.mark.parametrize("has_a_loader", [False, True])
def test_training_from_a_plain_data_loader_is_refused(tmp_path, has_a_loader):
    def main():
        world, state = build()
        has_a_loader or state.pop("train")
        world.checkpointer(tmp_path, state, every=timedelta(seconds=0.01 if has_a_loader else 1e6))
        for x in torch.utils.data.DataLoader(ROWS, 2):
            step_on(state, [x])
            time.sleep(0.02)

    error = failure(main, n=1)
    assert isinstance(error, ConfigError) and "world.batches(your_data_loader)" in str(error)


def test_several_steps_on_one_batch_and_a_warm_up_are_not_refused(tmp_path):
    def main():
        world, state = build(3)
        world.checkpointer(tmp_path, state, every=1)
        step_on(state, [ROWS])
        for batch in state["train"]:
            for _ in range(5):
                step_on(state, batch)
        step_on(state, [ROWS])

    launch(main, n=2)
    assert steps_in(tmp_path) == [1, 2]


@pytest.mark.parametrize("cause", ["every", "signal"])
def test_no_save_comes_in_a_scoring_of_the_training_loader(tmp_path, cause):
    def main(is_first):
        world, state = build(None)
        log = {"ended": 0}
        every = 6 if cause == "every" else None
        world.checkpointer(tmp_path, {**state, "log": log}, every=every).restore()
        for _ in range(state["train"].epoch, 2):
            fit(state)
            if is_first and cause == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
            for batch in state["train"]:
                list(batch)
            log["ended"] += 1
        return log["ended"], state["model"].weight.detach()

    (launch if cause == "every" else stopped)(main, True, n=2)
    assert steps_in(tmp_path) == [6]
    torch.testing.assert_close(
        launch(main, False, n=1), [(2, plain_weights(12))], rtol=0, atol=1e-12
    )


def test_epochs_of_one_batch_save_and_stop(tmp_path):
    def main():
        world, state = build()
        state["train"] = world.loader(ROWS, len(ROWS))
        world.checkpointer(tmp_path, state, every=2)
        for _ in range(9):
            fit(state, lambda step: step == 5 and os.kill(os.getpid(), signal.SIGTERM))

    stopped(main, n=2)
    assert steps_in(tmp_path) == [2, 4, 5]


def test_what_is_in_no_state_is_named_at_the_first_step(tmp_path):
    class Wrapper:
        def __init__(self, things):
            self.things = things

        def state_dict(self):
            return {name: thing.state_dict() for name, thing in self.things.items()}

        def load_state_dict(self, state):
            raise NotImplementedError

    def messages_with(*arrangements):
        world, state = build(1)
        state["schedule"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
        hourly = timedelta(hours=1)
        savers = [
            world.checkpointer(tmp_path, arrange(state), every=hourly) for arrange in arrangements
        ]
        with heard() as messages:
            fit(state)
        for saver in savers:
            saver.close()
        return messages

    def main():
        names = {"model": "model", "optimizer": "optimizer", "schedule": "scheduler of SGD"}
        for name, words in {**names, "train": "training loader"}.items():

            def without(state, name=name):
                return {key: thing for key, thing in state.items() if key != name}

            (message,) = messages_with(without)
            assert f"resumed run: the {words}" in message and "; " not in message
            assert not messages_with(without, lambda state, name=name: {name: state[name]})
        assert not messages_with(lambda state: {"all": Wrapper(state)})

    launch(main, n=1)


def test_a_steady_step_takes_one_round_checkpointers_included(tmp_path):
    def main():
        world, state = build(6)
        rounds, counts = [], []
        world._scope.heartbeat.round_began.append(
            lambda number, call: rounds.append(call and call.name)
        )
        for name in "ab":
            world.checkpointer(tmp_path / name, state, every=100)
        fit(state, lambda _: counts.append(len(rounds)))
        return [later - earlier for earlier, later in itertools.pairwise(counts)]

    assert launch(main, n=2) == [[1] * 5] * 2
