"""Mounts that are no local disk: buckets that rename no folder, and servers that keep locks."""

import errno
import fcntl
import os
import threading
from unittest import mock

import pytest

import abreast
from abreast import CheckpointError
from abreast.checkpoint import lock
from abreast.checkpoint.lock import Lock
from harness import launch
from tests.checkpoint.runs import visible


def as_a_bucket(number):
    """Mountpoint for S3 answers ENOSYS, and gcsfuse EMFILE for a folder with files in it."""
    rename = os.rename

    def refuse(source, target):
        if os.path.isdir(source) and os.listdir(source):
            raise OSError(number, os.strerror(number))
        rename(source, target)

    return mock.patch.object(os, "rename", refuse)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.EMFILE])
def test_a_mount_that_renames_no_folder_is_refused_when_it_is_opened(tmp_path, number):
    def work():
        world = abreast.init()
        with as_a_bucket(number), pytest.raises(CheckpointError, match="does not rename folders"):
            world.checkpointer(tmp_path, {"log": {}})

    launch(work, n=2)
    assert os.listdir(tmp_path) == []


def test_a_checkpoint_that_was_copied_to_such_a_mount_can_be_restored(tmp_path):
    def work():
        world, log = abreast.init(), {}
        with world.checkpointer(tmp_path, {"log": {"best": 3}}) as saver:
            saver.save()
        with as_a_bucket(errno.ENOSYS), world.checkpointer(tmp_path, {"log": log}) as saver:
            saver.restore()
            with pytest.raises(CheckpointError, match="does not rename folders"):
                saver.save()
        return log

    assert launch(work, n=2) == [{"best": 3}] * 2
    assert visible(tmp_path) == ["save-000001"]


def hurry(patch, lease):
    patch(lock, "_SECONDS_FOR_THE_LAST_HOLDER", 0.05)
    patch(lock, "_SECONDS_BETWEEN_RENEWALS", 0.05)
    patch(lock, "_SECONDS_OF_A_LEASE", lease)


def test_a_restarted_job_gets_the_folder_that_a_crashed_host_has_locked(tmp_path, capfd):
    def work():
        hurry(setattr, lease=1.0)
        abreast.init().checkpointer(tmp_path, {"log": {}}).save()

    # As a file server does for a client that never comes back. A new pod has the old one's name.
    with open(tmp_path / ".abreast-lock", "w") as left:
        fcntl.flock(left, fcntl.LOCK_EX)
        print(f"process 1 on {os.uname().nodename}\nanother kernel", file=left, flush=True)
        launch(work, n=2)
    assert visible(tmp_path) == ["save-000001"]
    assert "shows no sign of life (process 1 on" in capfd.readouterr().err


@pytest.mark.parametrize("locks", ["shared", "on each host"])
def test_a_live_job_on_another_host_keeps_its_folder(tmp_path, monkeypatch, locks):
    hurry(monkeypatch.setattr, lease=30.0)
    if locks == "on each host":
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
        monkeypatch.setattr(lock, "_SECONDS_BETWEEN_RENEWALS", 1.0)
    monkeypatch.setattr(lock, "_kernel", lambda: os.urandom(8).hex())
    first = Lock(tmp_path)
    first.acquire()
    with pytest.raises(CheckpointError, match="in use by another job"):
        Lock(tmp_path).acquire()
    assert first.is_held()
    renewers = [thread for thread in threading.enumerate() if thread.name == "abreast lock"]
    first.release()
    renewers[-1].join(30)
    assert not renewers[-1].is_alive()
    (second := Lock(tmp_path)).acquire()
    assert second.is_held()
    second.release()


def test_a_job_that_wakes_after_its_lock_was_taken_over_is_refused(tmp_path, monkeypatch):
    hurry(monkeypatch.setattr, lease=0.2)
    frozen, successor = Lock(tmp_path), Lock(tmp_path)
    with mock.patch.multiple(lock, _renew=mock.Mock(), _kernel=lambda: "another kernel"):
        frozen.acquire()
    successor.acquire()
    assert successor.is_held() and not frozen.is_held()
    monkeypatch.setattr(lock, "_SECONDS_OF_A_LEASE", 30.0)
    with pytest.raises(CheckpointError, match="in use by another job"):
        frozen.acquire()
    successor.release()
