"""A run that resumes in mid-epoch goes through the top of that epoch again, and it counts once."""

import pytest
import torch

import abreast
from abreast import CheckpointError
from abreast.checkpoint import epoch_top
from harness import launch
from tests.checkpoint.runs import ROWS, build, loss, problem, step_on


class Temperature:
    value = 1.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def with_extras(state):
    target = torch.nn.Linear(2, 1, bias=False).double()
    target.register_buffer("wide", torch.zeros(10**5))
    log = {"epochs": 0, "history": [], "total": torch.zeros((), dtype=torch.float64)}
    return {**state, "target": target, "log": log, "temperature": Temperature()}


def one_epoch(state, batches, steps):
    """Change every kind of entry at the top, and let gradients wait across epochs."""
    model, optimizer, target, log = (state[k] for k in ("model", "optimizer", "target", "log"))
    log["epochs"] += 1
    log["history"].append(log["total"].item())
    log["total"].zero_()
    optimizer.param_groups[0]["lr"] *= 0.5
    optimizer.zero_grad(set_to_none=False)
    state["temperature"].value *= 0.9
    target.weight.data.copy_(model.weight)
    target.wide[0] += 1
    for batch in batches:
        for rows in batch:
            pull = (model.weight - target.weight.detach()).square().sum()
            (loss(model, rows) * state["temperature"].value + pull).backward()
        if steps() % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
        log["total"] += model.weight.detach().sum()


def outcome(state):
    return [state["model"].weight.detach(), state["log"], state["target"].wide[0]]


def by_range(train, epoch):
    for _ in range(train.epoch, 2):
        epoch()


def by_while(train, epoch):
    while train.epoch < 2:
        epoch()


def by_name(train, epoch):
    first = train.epoch
    for _ in range(first, 2):
        print(f"epoch {train.epoch}")
        epoch()


@pytest.mark.parametrize(("loop", "every"), [(by_range, 9), (by_while, 10), (by_name, 6)])
def test_what_the_top_of_the_epoch_changes_is_changed_once(tmp_path, loop, every):
    def run():
        world, state = build()
        state, train = with_extras(state), state["train"]
        is_resumed = world.checkpointer(tmp_path, state, every=every).restore()
        loop(train, lambda: one_epoch(state, train, lambda: train.step))
        return is_resumed, outcome(state)

    plain = with_extras(dict(zip(("model", "optimizer"), problem(), strict=True)))
    counter = iter(range(1, 13))
    for _ in range(2):
        one_epoch(plain, [[rows] for rows in ROWS.split(2)], counter.__next__)
    for n, is_resumed in [(2, False), (1, True), (2, True)]:
        expected = [(is_resumed, outcome(plain))] * n
        torch.testing.assert_close(launch(run, n=n), expected, rtol=0, atol=1e-12)


def test_what_the_script_sets_before_its_epochs_stays(tmp_path):
    def run():
        world, state = build()
        train, group = state["train"], lambda: state["optimizer"].param_groups[0]
        log = state["log"] = {"best": 1.0, "epochs": 0}
        if world.checkpointer(tmp_path, state, every=8).restore():
            first = train.epoch
            for _ in range(train.epoch):
                pass
            group()["lr"], log["best"] = 0.25, first + 6.0
        for _ in range(train.epoch, 2):
            log["epochs"] += 1
            for batch in train:
                step_on(state, batch)
        return group()["lr"], log

    assert launch(run, n=1) == [(0.1, {"best": 1.0, "epochs": 2})]
    assert launch(run, n=2) == [(0.25, {"best": 7.0, "epochs": 2})] * 2


def test_a_loop_over_epochs_that_has_ended_undoes_nothing(tmp_path):
    def run():
        world, state = build()
        log = state["log"] = {"skipped": 0}
        world.checkpointer(tmp_path, state, every=8).restore()
        for _ in range(state["train"].epoch):
            log["skipped"] += 1
        while state["train"].step < 12:
            for batch in state["train"]:
                step_on(state, batch)
        return log["skipped"]

    assert launch(run, n=1) + launch(run, n=1) == [0, 1]


def test_an_entry_that_is_too_large_to_copy_is_refused_only_if_its_values_change(tmp_path):
    def run(added):
        epoch_top.MOST_COPIED = 1000
        world, state = build()
        state = with_extras(state)
        world.checkpointer(tmp_path, state, every=8).restore()
        for _ in range(state["train"].epoch, 2):
            state["target"].wide.add_(added)
            for batch in state["train"]:
                step_on(state, batch)
        return state["target"].wide[0].item()

    def refused():
        with pytest.raises(CheckpointError, match=r"changed 'target' a second time.*end of the"):
            run(1)

    assert launch(run, 1, n=1) == [2]
    launch(refused, n=1)
    assert launch(run, 0, n=1) == [2]


def test_a_sharded_teacher_that_follows_at_the_top_of_the_epoch_does_so_once(tmp_path):
    def epochs(batches, state):
        for _ in range(getattr(batches, "epoch", 0), 2):
            with torch.no_grad():
                state["teacher"].weight.lerp_(state["model"].weight, 0.5)
                state["log"]["sum"] += state["model"].weight
            for batch in batches:
                step_on(state, batch)
        return [state["teacher"].weight.detach(), state["log"]["sum"]]

    def make(shard):
        model, teacher = shard(problem()[0]), shard(problem()[0])
        state = {"model": model, "teacher": teacher, "log": {"sum": model.weight.detach() * 0}}
        return {**state, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}

    def run():
        world = abreast.init(seed=0)
        state = {**make(world.shard_model), "train": (train := world.loader(ROWS, 2))}
        world.checkpointer(tmp_path, state, every=8).restore()
        return [tensor.full_tensor() for tensor in epochs(train, state)]

    expected = epochs([[rows] for rows in ROWS.split(2)], make(lambda model: model))
    for n in (2, 3):
        torch.testing.assert_close(launch(run, n=n), [expected] * n, rtol=0, atol=1e-12)
