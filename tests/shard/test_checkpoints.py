"""Each rank saves its own slices, and any number of ranks restores them, sharded or not.

CHECKPOINT_KILLS=100 runs the long version of the random kills.
"""

import json
import os
import random
import resource
import signal
import threading
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import abreast
from abreast.checkpoint import slice_reader, slice_writer
from harness import failure, launch
from tests.checkpoint import s3
from tests.checkpoint.runs import heard, visible
from tests.shard.cases import Net, Normed, Tied, joined, slices

KILLS = int(os.environ.get("CHECKPOINT_KILLS", "3"))
ROWS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


def train(folder, how, stop, options=None):
    """Steps every other batch, so that a checkpoint may have to hold gradients."""
    world = abreast.init(seed=0, bitwise=True)
    torch.manual_seed(0)
    model = nn.Sequential(Tied(), nn.Linear(2, 700), nn.Linear(700, 4), Net(Normed, 2))
    world.shard_model(model) if how == "model" else world.replicate(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if how == "optimizer":
        world.shard_optimizer(optimizer)
    average = {name: p.detach().clone() for name, p in model[1].named_parameters()}
    loader = world.loader(ROWS, 8, micro_batch_size=2, shuffle=True, steps=12)
    state = {"model": model, "optimizer": optimizer, "train": loader, "average": average}
    saver = world.checkpointer(folder, state, every=3, keep=2, storage_options=options)
    saver.restore()
    first = loader.step
    for batch in loader:
        for x in batch:
            model(F.dropout(x)).square().mean().backward()
        if loader.step % 2 == 0:
            world.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            for name, parameter in model[1].named_parameters():
                average[name].lerp_(parameter.detach(), 0.5)
        if loader.step == stop:
            break  # The last write is still under way as the script ends.
    return first, slices(model) | slices(mock.Mock(state_dict=lambda: average))


def unshared(*arguments):
    """As where only rank 0 sees the folder."""
    is_main = os.environ["RANK"] == "0"
    with (
        mock.patch.object(slice_writer._Mailbox, "post", side_effect=FileNotFoundError),
        nullcontext() if is_main else mock.patch.object(slice_reader, "manifest_of"),
        nullcontext() if is_main else mock.patch.object(slice_reader, "verify", None),
        nullcontext() if is_main else mock.patch.object(slice_writer, "layout", None),
    ):
        return train(*arguments)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    ((_, state),) = launch(train, tmp_path_factory.mktemp("unbroken"), "replicated", None, n=1)
    return state


def goes_on(results, step):
    assert [first for first, _ in results] == [step] * len(results)
    return joined([state for _, state in results])


def test_a_run_keeps_its_bits_as_it_changes_its_count_and_what_is_sharded(tmp_path, unbroken):
    launch(train, tmp_path, "replicated", 4, n=1)
    goes_on(launch(train, tmp_path, "model", 7, n=3), 3)

    newest = tmp_path / "save-000002-step-6"
    assert json.loads((newest / "manifest.json").read_text())["version"] == 2
    held = [load_file(file) for file in sorted(newest.glob("_slices-*"))]
    assert [max(tensor.numel() for tensor in file.values()) for file in held] == [1400, 1400, 464]

    goes_on(launch(train, tmp_path, "optimizer", 10, n=2), 6)
    assert len(list((tmp_path / "save-000003-step-9").glob("_slices-*"))) == 2
    for run, how, n in [(train, "optimizer", 3), (unshared, "model", 2)]:
        found = goes_on(launch(run, tmp_path, how, None, n=n), 9)
        torch.testing.assert_close(found, unbroken, rtol=0, atol=0)
    assert visible(tmp_path) == ["save-000002-step-6", "save-000003-step-9"]


def test_slices_pass_through_rank_0_if_only_it_sees_the_folder(tmp_path, unbroken):
    launch(unshared, tmp_path, "model", 4, n=3)
    found = goes_on(launch(train, tmp_path, "replicated", None, n=1), 3)
    torch.testing.assert_close(found, unbroken, rtol=0, atol=0)


def test_each_rank_uploads_and_downloads_its_own_slices(unbroken):
    with mock.patch.dict(os.environ, s3.ENVIRONMENT), s3.running() as server:
        launch(train, "s3://runs/a", "model", 4, server.options, n=2)
        found = goes_on(launch(train, "s3://runs/a", "model", None, server.options, n=2), 3)
    torch.testing.assert_close(found, unbroken, rtol=0, atol=0)


def filled(model, value):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(value)


def holds(model, value):
    return all(parameter.to_local().eq(value).all() for parameter in model.parameters())


def meet_with_faults(folder):
    world, model = abreast.init(), nn.Sequential(*(nn.Linear(300, 300) for _ in range(2)))
    saver = world.checkpointer(folder, {"model": fully_shard(model)}, keep=5)
    for value in (1, 2, 3):
        filled(model, value)
        if value == 3 and world.rank == 1:
            model[1].bias.detach().to_local()[0] = torch.nan
        saved = saver.save()

    def spoil(file):
        file.write_bytes(file.read_bytes()[:-1] + b"x")

    world.on_main(spoil, saved.with_name("save-000002") / "_slices-00001.safetensors")
    with heard() as messages:
        assert saver.restore() and holds(model, 1)
    if world.is_main:
        assert "not finite" in messages[-1] and "00001.safetensors does not match" in messages[-1]

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (10_000, 0):  # With 0, not even a receipt can be written.
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]) if world.rank else limits)
        with pytest.raises(abreast.CheckpointError, match=r"rank 1 could not write.*too large"):
            saver.save()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert visible(folder) == [f"save-00000{number}" for number in (1, 2, 3)]
    filled(model, 4)
    saver.save("best")
    filled(model, 5)
    assert saver.restore("best") and holds(model, 4)


def test_one_ranks_damage_nan_or_full_disk_counts_for_all_also_under_fully_shard(tmp_path):
    launch(meet_with_faults, tmp_path, n=2)


def save_until_killed(folder, promises, fraction, victim, periodic):
    """Every weight is the step, so a mix of two checkpoints shows."""
    world = abreast.init()
    model = world.shard_model(nn.Sequential(*(nn.Linear(500, 500) for _ in range(3))))
    filled(model, 0)
    loader, every = world.loader(range(10**6), 3), 1 if periodic else None
    saver = world.checkpointer(folder, {"model": model, "train": loader}, every=every, keep=1)
    with heard() as messages:
        assert saver.restore() == promises.exists()
    assert not messages and holds(model, loader.step)
    if promises.exists():
        assert loader.step >= int(promises.read_text().split()[-1])
    world.barrier()
    if fraction is None:
        return loader.step

    def kill_during_a_save(delay):
        while not list(folder.glob(".abreast-new-save-*")):
            time.sleep(0.0005)
        time.sleep(delay)
        os.kill(os.getpid(), signal.SIGKILL)

    for number, batch in enumerate(loader):
        list(batch)
        filled(model, loader.step)
        if number == 0 or not periodic:
            began = time.monotonic()
            saver.save()
            took = time.monotonic() - began
            if world.is_main:
                with open(promises, "a") as file:
                    print(loader.step, file=file)
            world.barrier()
        if number == 0 and world.rank == victim:
            threading.Thread(target=kill_during_a_save, args=[fraction * took]).start()


@pytest.mark.timeout(180 + 20 * KILLS)
def test_every_kill_of_any_rank_during_a_save_leaves_a_good_restore(tmp_path):
    folder, promises, dice, torn = tmp_path / "run", tmp_path / "promises", random.Random(0), 0
    for kill in range(KILLS):
        n = dice.choice([2, 3])
        arguments = folder, promises, dice.random() * bool(kill), dice.randrange(n), kill % 2 == 1
        assert "SIGKILL" in str(failure(save_until_killed, *arguments, n=n))
        torn += len(visible(folder)) > 1
    assert launch(save_until_killed, folder, promises, None, None, False, n=1)[0] >= KILLS
    assert torn, "no kill came while a checkpoint was being written or deleted"
    print(f"{KILLS} kills, {torn} of them left work half done, {KILLS} good restores")
