"""A checkpointer harms no checkpoint of another run, and none that its own run would want back."""

import gc
import os
import shutil
import signal
import threading
import weakref
from pathlib import Path

import psutil
import pytest
import torch

import abreast
from abreast import CheckpointError, ConfigError
from abreast.checkpoint import layout, search
from abreast.checkpoint.directory import Directory
from harness import failure, launch
from tests.checkpoint.runs import (
    build,
    contents,
    fit,
    heard,
    plain_weights,
    rewrite_manifest,
    steps_in,
    stopped,
    visible,
)


def terminate(*_):
    os.kill(os.getpid(), signal.SIGTERM)


def run(folder, steps, *, restores=True, at_step=None, **options):
    world, state = build(steps)
    with world.checkpointer(folder, state, **{"every": 2, **options}) as saver:
        with heard() as messages:
            restores and saver.restore()
        fit(state, at_step and (lambda step: at_step(step, state, saver)))
    return state["model"].weight.detach(), messages


@pytest.mark.parametrize("names", [["model"], ["model", "optimizer", "train"]])
def test_a_script_that_only_restores_writes_nothing_when_it_is_stopped(tmp_path, names):
    def evaluate():
        world, state = build()
        saver = world.checkpointer(tmp_path, {name: state[name] for name in names})
        assert saver.restore()
        for number, batch in enumerate(world.loader(state["train"].dataset, 2)):
            for x in batch:
                state["model"](x[:, :2]).mean().backward()  # As for a saliency map.
            if number == 2:
                terminate()

    launch(lambda: run(tmp_path, 11, every=1, keep=10), n=1)
    before = contents(tmp_path)
    stopped(evaluate, n=2)
    assert len(visible(tmp_path)) == 10 and contents(tmp_path) == before


def test_a_signal_at_a_peek_before_restore_saves_nothing(tmp_path, capfd):
    def start():
        world, state = build()
        saver = world.checkpointer(tmp_path, state, every=2)
        torch.nn.init.zeros_(state["model"].weight)
        terminate()
        next(iter(state["train"]))
        saver.restore()

    launch(run, tmp_path, 5, n=1)
    before = contents(tmp_path)
    assert "saved" not in stopped(start, n=2)
    assert contents(tmp_path) == before
    assert "there is nothing new to save" in capfd.readouterr().err


def test_weights_that_no_optimizer_moves_are_saved_on_a_signal(tmp_path):
    def evolve():
        world, state = build()
        world.checkpointer(tmp_path, {"model": state["model"]})
        for _ in state["train"]:
            state["model"].weight.data.fill_(3)
            terminate()

    stopped(evolve, n=2)
    assert torch.load(tmp_path / "save-000001" / "model.pt")["weight"].eq(3).all()


@pytest.mark.parametrize("names", [["model"], ["model", "optimizer", "train"]])
def test_the_directory_that_a_run_starts_from_is_left_alone(tmp_path, names):
    def fine_tune():
        world, state = build(20)
        saver = world.checkpointer(tmp_path / "new", state)
        saver.restore()
        source = world.checkpointer(tmp_path / "old", {name: state[name] for name in names})
        assert source.restore()
        fit(state, lambda step: step == 7 and terminate())

    launch(run, tmp_path / "old", 7, n=1)
    before, live = contents(tmp_path / "old"), Directory(tmp_path / "old")
    live.claim()
    stopped(fine_tune, n=2)
    live.close()
    assert contents(tmp_path / "old") == before and steps_in(tmp_path / "new") == [8]


def poison(step, state, saver):
    if step == 9:
        state["model"].weight.data[0, 0] = torch.nan


@pytest.mark.parametrize("is_marked", [True, False], ids=["marked", "by an earlier release"])
def test_the_last_finite_checkpoint_survives_and_is_restored(tmp_path, is_marked):
    launch(lambda: run(tmp_path, 18, at_step=poison), n=2)
    assert steps_in(tmp_path) == [8, 12, 14, 16]
    for name in [] if is_marked else visible(tmp_path):
        rewrite_manifest(tmp_path / name, without=["run", "finite", "keep"])

    (weight, (message,)), _ = launch(run, tmp_path, 13, n=2)

    assert "step-8, and not what is newer" in message
    assert "step-16: its parameters are not finite" in message
    torch.testing.assert_close(weight, plain_weights(13), rtol=0, atol=1e-12)
    assert steps_in(tmp_path) == [8, 10, 12]


def test_nan_neither_replaces_a_named_checkpoint_nor_passes_for_a_fresh_start(tmp_path):
    def at_step(step, state, saver):
        poison(step, state, saver)
        step in (8, 9, 10) and saver.save("last")

    launch(lambda: run(tmp_path, 11, every=10, at_step=at_step), n=1)
    assert visible(tmp_path) == ["last", "last.earlier-1", "save-000001-step-10"]
    assert torch.load(tmp_path / "last.earlier-1" / "train.pt")["step"] == 8
    assert "step-10: its parameters are not finite" in str(failure(run, tmp_path, 11, n=1))


def test_divergence_is_seen_in_a_layer_that_came_later_and_is_saved_as_a_copy(tmp_path):
    def main():
        model = torch.nn.Sequential()
        model.register_state_dict_post_hook(
            lambda _, state, *rest: state.update({k: v.clone() for k, v in state.items()})
        )
        saver = abreast.init().checkpointer(tmp_path, {"model": model}, keep=1)
        model.append(torch.nn.Linear(1, 1))
        for value in (2, torch.inf):
            torch.nn.init.constant_(model[0].bias, value)
            saver.save()
        saver.restore()
        return model[0].bias.item()

    assert launch(main, n=1) == [2]


def test_a_parameter_that_was_never_finite_is_no_divergence(tmp_path):
    def main():
        mask = torch.nn.ParameterList([torch.tensor([0, -torch.inf]), torch.full((9,), 3e38)])
        saver = abreast.init().checkpointer(tmp_path, {"mask": mask})
        saver.save()
        return saver.restore()

    assert launch(main, n=1) == [True]


@pytest.mark.parametrize("start", ["anew", "from best"])
def test_a_new_run_leaves_every_checkpoint_of_the_old_one(tmp_path, start):
    def keep_best(step, state, saver):
        step % 3 or saver.save("best")

    def again():
        world, state = build(15)
        saver = world.checkpointer(tmp_path, state, every=1, keep=2)
        start == "anew" or saver.restore("best")
        fit(state, lambda step: keep_best(step, state, saver))

    launch(lambda: run(tmp_path, 7, at_step=keep_best), n=1)
    old = {name.replace("best", "best.earlier-1"): x for name, x in contents(tmp_path).items()}
    launch(again, n=2)
    assert old.items() <= contents(tmp_path).items()
    assert steps_in(tmp_path) == [2, 4, 6, 13, 14]
    assert visible(tmp_path)[:3] == ["best", "best.earlier-1", "save-000001-step-2"]

    # A resume goes on with the newer run, and prunes only that.
    launch(lambda: run(tmp_path, 19, keep=1), n=1)
    assert steps_in(tmp_path) == [2, 4, 6, 18]


def test_a_directory_of_an_earlier_release_is_one_run(tmp_path):
    launch(lambda: run(tmp_path, 7, at_step=lambda step, _, saver: saver.save("best")), n=1)
    for name in visible(tmp_path):
        rewrite_manifest(tmp_path / name, without=["run", "finite", "keep"])
    launch(lambda: run(tmp_path, 9, at_step=lambda step, _, saver: saver.save("best")), n=1)
    assert visible(tmp_path)[:2] == ["best", "save-000002-step-4"]
    assert steps_in(tmp_path) == [4, 6, 8]


@pytest.mark.parametrize("keep", [None, 5])
@pytest.mark.parametrize("names", [["model", "train"], ["model", "optimizer", "train"]])
def test_two_checkpointers_in_one_directory_each_prune_their_own(tmp_path, names, keep):
    def main(steps):
        world, state = build(steps)
        recent = world.checkpointer(tmp_path, state, every=2, keep=1)
        world.checkpointer(tmp_path, {name: state[name] for name in names}, every=3, keep=keep)
        recent.restore()
        fit(state)
        return state["model"].weight.detach()

    launch(main, 10, n=2)
    assert steps_in(tmp_path) == [3, 6, 8, 9]
    torch.testing.assert_close(launch(main, 15, n=1), [plain_weights(15)], rtol=0, atol=1e-12)
    assert {3, 6, 9, 12, 14} <= {*steps_in(tmp_path)} and 10 not in steps_in(tmp_path)


def test_a_reader_always_gets_a_whole_checkpoint_of_a_live_run(tmp_path):
    def write():
        directory, label = Directory(tmp_path), layout.Label(finite=True)
        for number in range(60):
            for name in (None, "best"):
                entries = {"a": number, "b": number, layout.OWN: {}}
                directory.publish(directory.plan(name, None), entries, label)
            directory.prune(label.run, ["a", "b"], 1)
            begun.set()

    begun, writer, seen = threading.Event(), threading.Thread(target=write), set()
    writer.start()
    begun.wait(60)
    with heard() as messages:
        while writer.is_alive():
            for name in (None, "best"):
                found = search.find(Directory(tmp_path), name, ["a", "b"], bool).entries
                seen.add((found["a"], found["b"]))
    assert seen and all(a == b for a, b in seen) and not messages


def test_a_url_is_never_a_local_folder(tmp_path):
    def main():
        os.chdir(tmp_path)
        for url in (Path("gs://bucket/run"), "s3:/bucket/run"):
            with pytest.raises(ConfigError, match="is a URL with a slash missing"):
                abreast.init().checkpointer(url, {})
        with pytest.raises(CheckpointError, match="Protocol not known: nowhere"):
            abreast.init().checkpointer("nowhere://bucket/run", {})
        abreast.init().checkpointer("memory://bucket/run", {}).save()
        assert abreast.init().checkpointer(f"file://{tmp_path}", {}).directory == tmp_path
        abreast.init().checkpointer("run-12:30/a", {})

    launch(main, n=1)
    assert visible(tmp_path) == ["run-12:30"]


@pytest.mark.parametrize("every", [None, 2])
def test_checkpointers_that_are_dropped_free_their_models_and_descriptors(tmp_path, every):
    def trial(number, loader):
        world, state = build()
        state["train"] = loader
        state["schedule"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
        saver = world.checkpointer(tmp_path / str(number), state, every=every)
        fit(state)
        saver.save()
        return weakref.ref(state["model"].weight)

    def main():
        loader = build(None)[1]["train"]
        trial(0, loader)
        gc.collect()
        before = psutil.Process().num_fds()
        if abreast.init().rank == 1:  # Ranks need not collect at the same moments.
            gc.disable()
        weights = [trial(number, loader) for number in range(1, 7)]
        gc.collect()
        # There can be fewer, since start-up's last connections close in their own time.
        leaked = max(psutil.Process().num_fds() - before, 0)
        return sum(weight() is not None for weight in weights), leaked

    assert launch(main, n=2) == [(0, 0)] * 2
    for number in range(7):  # None went on saving at the batches of the next.
        assert steps_in(tmp_path / str(number))[-1] == 6 * (number + 1)


def test_a_copy_of_one_entry_does_not_hide_the_checkpoint_that_has_them_all(tmp_path):
    def export():
        world, state = build()
        saver = world.checkpointer(tmp_path, {"model": state["model"]}, keep=1)
        saver.restore()
        saver.save()

    launch(run, tmp_path, 5, n=1)
    launch(export, n=1)
    ((weight, (message,)),) = launch(run, tmp_path, 5, n=1)
    assert "save-000003: it has no entry for ['optimizer', 'train']" in message
    torch.testing.assert_close(weight, plain_weights(5), rtol=0, atol=1e-12)
    for name in visible(tmp_path)[:2]:
        shutil.rmtree(tmp_path / name)
    assert isinstance(failure(run, tmp_path, 5, n=1), CheckpointError)
