"""A kill, a full disk or a read-only one never costs a checkpoint that was whole.

CHECKPOINT_KILLS=200 runs the long version of the random kills.
"""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import abreast
from abreast.checkpoint import layout, search
from abreast.checkpoint.directory import Directory
from harness import failure, launch, run, script
from tests.checkpoint.runs import heard, visible

KILLS = int(os.environ.get("CHECKPOINT_KILLS", "12"))


def kill_during_a_save(folder, delay):
    while len(visible(folder)) == 1:
        time.sleep(0.0005)
    time.sleep(delay)
    os.kill(os.getpid(), signal.SIGKILL)


def save_until_killed(folder, promises, fraction, periodic):
    """Every number in the state is the step, so a mix of two checkpoints shows."""
    world = abreast.init()
    parts = {name: {"w": torch.zeros(200_000)} for name in ("a", "b", "c")}
    loader = world.loader(range(10**6), 2)
    every = 1 if periodic else None
    saver = world.checkpointer(folder, {**parts, "train": loader}, every=every, keep=1)
    with heard() as messages:
        assert saver.restore() == promises.exists()
    assert not messages
    assert all(part["w"].eq(loader.step).all() for part in parts.values())
    if promises.exists():
        assert loader.step >= int(promises.read_text().split()[-1])
    if fraction is None:
        return loader.step
    for number, batch in enumerate(loader):
        list(batch)
        for part in parts.values():
            part["w"].fill_(loader.step)
        if number == 0 or not periodic:
            began = time.monotonic()
            saver.save()
            if world.is_main:
                with open(promises, "a") as file:
                    print(loader.step, file=file)
        if number == 0 and world.is_main:
            delay = fraction * (time.monotonic() - began)
            threading.Thread(target=kill_during_a_save, args=(folder, delay)).start()


@pytest.mark.timeout(180 + 3 * KILLS)
def test_every_kill_at_a_random_moment_of_saving_leaves_a_good_restore(tmp_path):
    folder, promises, dice, torn = tmp_path / "run", tmp_path / "promises", random.Random(0), 0
    for kill in range(KILLS):
        arguments = folder, promises, dice.random(), kill % 2 == 0
        assert "SIGKILL" in str(failure(save_until_killed, *arguments, n=1 + (kill % 3 == 0)))
        torn += len(visible(folder)) > 1
    assert launch(save_until_killed, folder, promises, None, False, n=1)[0] >= KILLS
    assert torn, "no kill came while a checkpoint was being written or deleted"
    print(f"{KILLS} kills, {torn} of them left work half done, {KILLS} good restores")


def publish(folder, name, value):
    directory = Directory(folder)
    entries, label = {"a": value, "b": value, layout.OWN: {}}, layout.Label(finite=True)
    directory.publish(directory.plan(name, None), entries, label)
    directory.prune(label.run, ["a", "b"], 1)
    directory.close()


@pytest.mark.parametrize("name", [None, "best"])
def test_a_kill_before_any_one_file_operation_leaves_the_old_or_the_new(tmp_path, name):
    def die_at(moment):
        operations = itertools.count()

        def hook(event, arguments):
            if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
                next(operations) == moment and os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)

    def sweep():
        found = []
        publish(tmp_path / "start", name, "old")
        for moment in itertools.count():
            folder = shutil.copytree(tmp_path / "start", tmp_path / str(moment))
            if (child := os.fork()) == 0:
                die_at(moment)
                publish(folder, name, "new")
                os._exit(0)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            with heard() as messages:
                whole = search.find(Directory(folder), name, ["a", "b"], bool).entries
            assert not messages
            Directory(folder).claim()
            assert not [left for left in visible(folder) if "." in left]
            found.append(whole["a"] + whole["b"])
            if code != -signal.SIGKILL:
                return found

    found = launch(sweep, n=1)[0]
    assert [key for key, _ in itertools.groupby(found)] == ["oldold", "newnew"]
    assert min(found.count("oldold"), found.count("newnew")) > 5


def test_all_is_synced_before_the_rename_and_that_before_the_old_one_goes(tmp_path, monkeypatch):
    publish(tmp_path, None, "old")
    done, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (done.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(
        type(tmp_path), "rename", lambda old, new: done.append(old.name) or rename(old, new) or new
    )
    publish(tmp_path, None, "new")
    new = tmp_path / "save-000002"
    synced = [new / "a.pt", new / "b.pt", new / "_abreast.pt", new / "manifest.json", new]
    assert done == [
        *(path.stat().st_ino for path in synced),
        ".abreast-new-save-000002",
        tmp_path.stat().st_ino,
        "save-000001",
    ]


def can_mount():
    if shutil.which("unshare") is None:
        return False
    attempt = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", os.path.dirname(__file__)]
    return subprocess.run(attempt, capture_output=True).returncode == 0


ON_A_SMALL_DISK = """
import os, subprocess, sys
import torch
import abreast

disk = sys.argv[1]
world = abreast.init()
state, loader = {"w": torch.ones(100_000)}, world.loader(range(10**7), 2)
saver = world.checkpointer(disk, {"state": state, "train": loader}, every=2, keep=1)
saver.save()

def fails(what, attempt):
    try:
        attempt()
    except abreast.CheckpointError as error:
        print(f"{what}: {error}")
    state["w"] = None
    assert saver.restore() and state["w"].equal(torch.ones(100_000))
    assert sorted(os.listdir(disk)) == [".abreast-lock", "save-000001-step-0"]
    state["w"] = torch.zeros(10**6)

def train(steps=None):
    for batch in loader:
        if loader.step == steps:
            break

def remount(mode):
    world.on_main(subprocess.check_call, ["mount", "-o", f"remount,{mode}", disk])

state["w"] = torch.zeros(10**6)
fails("save", saver.save)
fails("periodic", train)
saver.close()
remount("ro")
saver = world.checkpointer(disk, {"state": state, "train": loader}, every=2, keep=1)
fails("read-only", saver.save)
remount("rw")
train(steps=2)
print("the script ended")
"""


def test_a_full_or_read_only_disk_raises_on_every_rank_and_costs_no_checkpoint(tmp_path):
    if not can_mount():
        pytest.skip("needs permission to mount a tmpfs in a namespace of its own (unshare -rm)")
    (disk := tmp_path / "disk").mkdir()
    shell = 'mount -t tmpfs -o size=1m tmpfs "$2" && exec "$0" -m abreast run -n 2 "$1" "$2"'
    program = script(tmp_path, ON_A_SMALL_DISK)
    ended = run(["unshare", "-rm", "sh", "-c", shell, sys.executable, program, disk])
    said = "rank 0 could not write the checkpoint of step {} in " + str(disk)
    for line in (
        f"save: {said.format(0)}: No space left on device",
        f"periodic: {said.format(2)}: No space left on device",
        f"read-only: {said.format(0)}: Read-only file system",
        "the script ended",
    ):
        assert ended.stdout.count(line) == 2, ended.stdout + ended.stderr
    # Nobody was left to raise at when the last write failed.
    assert f"CheckpointError: {said.format(2)}: No space left" in ended.stderr
    assert ended.returncode == 1
