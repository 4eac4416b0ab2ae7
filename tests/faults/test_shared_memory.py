"""A /dev/shm that is tiny, full or missing, each in a mount namespace of the test's own."""

import ctypes
import os
import subprocess
from contextlib import suppress
from unittest import mock

import pytest
import torch

import abreast
from abreast.comm.backends import segment
from harness import launch, run

_CLONE_NEWNS = 0x20000


def mount_tmpfs(size):
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", "/dev/shm"], check=True)


def fill_up():
    with suppress(OSError), open("/dev/shm/ballast", "wb", 0) as ballast:
        while True:
            ballast.write(bytes(4096))


def add_up():
    world = abreast.init()
    return world.transport, world.sum(torch.ones(2**20)).unique().tolist()


@pytest.fixture
def may_mount():
    if run(["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]).returncode:
        pytest.skip("mount namespaces are not permitted here")


@pytest.mark.parametrize(("size", "is_full"), [("64k", False), ("16m", True)])
def test_without_room_it_says_so_once_and_uses_gloo(may_mount, capfd, size, is_full):
    def work():
        mount_tmpfs(size)
        if is_full:
            fill_up()
        return add_up()

    assert launch(work, n=3, transport="auto") == [("torch", [3])] * 3
    assert capfd.readouterr().err.count("/dev/shm has no room") == 1


def test_filling_up_after_the_start_does_no_harm(may_mount):
    def work():
        mount_tmpfs("16m")
        abreast.init()
        fill_up()
        return add_up()

    assert launch(work, n=3) == [("shm", [3])] * 3


def test_loader_workers_without_room_end_the_run_and_say_why(may_mount):
    def work():
        mount_tmpfs("1m")
        samples = [{"x": torch.full([2**18], float(i))} for i in range(6)]
        loader = abreast.init().loader(samples, 2, num_workers=1)
        return [piece["x"].mean(1).tolist() for batch in loader for piece in batch]

    with pytest.raises(abreast.RankFailed, match=r"shm|shared memory"):
        launch(work, n=1)


def test_without_the_folder_it_uses_gloo(capfd):
    def work():
        with mock.patch.object(segment, "FOLDER", "/no/such/folder"):
            return add_up()

    assert launch(work, n=2) == [("torch", [2])] * 2
    assert capfd.readouterr().err.count("shared memory cannot be used") == 1


def test_some_other_file_at_a_segments_address_is_never_mapped():
    ours, other = segment.Segment(4096), segment.Segment(4096)
    with pytest.raises(OSError, match="do not see each other"):
        segment.attach(ours.address._replace(path=other.address.path))
    os.chmod(ours.address.path, 0o666)
    with pytest.raises(OSError, match="not private"):
        segment.attach(ours.address)
    ours.withdraw()
    other.withdraw()
