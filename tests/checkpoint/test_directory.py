"""What is kept and deleted, who may use a directory, and what damage does."""

import hashlib
import os
import shutil
import signal
import time

import pytest
import torch

import abreast
from abreast import CheckpointError
from abreast.checkpoint import layout
from abreast.checkpoint.directory import Directory
from abreast.checkpoint.manifest import Damaged, read_manifest
from harness import failure, launch
from tests.checkpoint.runs import heard, rewrite_manifest, visible


def save(folder, *names, keep=3):
    """Restore, then save once for each name, counting the saves."""
    log = {"saves": 0, "filler": torch.zeros(1000)}
    saver = abreast.init().checkpointer(folder, {"log": log}, keep=keep)
    saver.restore()
    for name in names:
        log["saves"] += 1
        saver.save(name)


def restore(folder, name=None):
    log = {}
    with heard() as messages:
        abreast.init().checkpointer(folder, {"log": log}).restore(name)
    return log.get("saves"), messages


def whole(folder):
    manifest = read_manifest(folder)
    return layout.read(folder, manifest, manifest.names)


def test_keep_spares_named_checkpoints_and_a_bare_restore_passes_them_over(tmp_path):
    launch(lambda: save(tmp_path, None, "best", None, None, "best", keep=2), n=2)
    assert visible(tmp_path) == ["best", "save-000002", "save-000003"]
    assert launch(restore, tmp_path, n=2) == [(4, [])] * 2
    assert launch(restore, tmp_path, "best", n=1) == [(5, [])]


def test_nothing_that_it_did_not_write_is_deleted(tmp_path):
    run, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    launch(save, run, None, None, "best", n=1)
    (run / "save-000001").rename(elsewhere)
    (run / "save-000001").symlink_to(elsewhere)
    foreign = ["notes.txt", "plots/a.png", "save-000000/mine.pt", "save-000002/x.pt", "best/y"]
    for name in foreign:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(name)

    launch(lambda: save(run, None, "best", keep=1), n=1)
    assert "plots is in the way" in str(failure(save, run, "plots", n=1))

    assert visible(run / "save-000002.leftovers-1") == ["x.pt"]
    assert visible(run / "best.leftovers-1") == ["y"]
    kept = [p for p in run.rglob("*") if p.is_file() and p.stat().st_size < 30]
    assert sorted(p.read_text() for p in kept if p.name != ".abreast-lock") == sorted(foreign)
    assert whole(run / "save-000001")["log"]["saves"] == 1


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("log.pt", lambda path: os.truncate(path, 100), "log.pt has 100 bytes instead of"),
        ("log.pt", flip, "log.pt does not match its checksum"),
        ("_abreast.pt", os.unlink, "_abreast.pt is missing"),
        ("manifest.json", os.unlink, "manifest.json is missing"),
        ("manifest.json", lambda path: os.truncate(path, 100), "manifest.json is not valid JSON"),
    ],
)
def test_damage_falls_back_with_a_warning_and_never_starts_afresh(tmp_path, name, damage, words):
    launch(save, tmp_path, None, None, n=1)
    damage(tmp_path / "save-000002" / name)
    (saves, (message,)), other = launch(restore, tmp_path, n=2)
    assert (saves, other) == (1, (1, []))
    assert f"save-000002: {words}" in message

    damage(tmp_path / "save-000001" / name)

    def run():
        with pytest.raises(CheckpointError, match=r"every checkpoint in .* is damaged") as raised:
            restore(tmp_path)
        assert f"save-000001: {words}" in str(raised.value)

    launch(run, n=2)


def test_a_damaged_checkpoint_does_not_count_as_one_that_is_kept(tmp_path):
    launch(save, tmp_path, None, None, n=1)
    flip(tmp_path / "save-000002" / "log.pt")
    launch(lambda: save(tmp_path, None, keep=2), n=1)
    assert visible(tmp_path) == ["save-000001", "save-000002", "save-000003"]


def test_no_flipped_bit_in_a_manifest_goes_unnoticed(tmp_path):
    layout.finish(folder := tmp_path, layout.write(tmp_path, {layout.OWN: {}}), layout.Label(12, 2))
    text = (folder / "manifest.json").read_bytes()
    with open(folder / "manifest.json", "r+b", buffering=0) as file:
        for bit in range(8 * len(text)):
            changed = bytearray(text)
            changed[bit // 8] ^= 1 << bit % 8
            os.pwrite(file.fileno(), changed, 0)
            with pytest.raises(Damaged):
                read_manifest(folder)


def test_a_newer_format_is_refused_and_not_passed_over(tmp_path):
    launch(save, tmp_path, None, None, n=1)
    rewrite_manifest(tmp_path / "save-000002", version=3)
    error = failure(restore, tmp_path, n=2)
    assert isinstance(error, CheckpointError)
    assert "has format version 3, which is newer than this release's 2" in str(error)


def test_loading_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    launch(save, tmp_path, None, n=1)
    folder = tmp_path / "save-000001"
    torch.save(MakesAFolder(), folder / "log.pt")
    data, files = (folder / "log.pt").read_bytes(), read_manifest(folder).files
    listed = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    rewrite_manifest(folder, files={**files, "log.pt": listed})
    assert "weights_only=True) does not read it" in str(failure(restore, tmp_path, n=1))
    assert not (tmp_path / "ran").exists()


def test_a_manifest_cannot_point_out_of_its_folder(tmp_path):
    layout.finish(folder := tmp_path, layout.write(tmp_path, {layout.OWN: {}}), layout.Label())
    rewrite_manifest(folder, files={**read_manifest(folder).files, "../mine.pt": {}})
    with pytest.raises(Damaged, match="no file of a checkpoint"):
        read_manifest(folder)


def test_a_second_job_may_read_and_is_refused_when_it_saves_or_trains(tmp_path):
    def train():
        world, weight = abreast.init(), torch.nn.Parameter(torch.ones(1))
        optimizer, loader = torch.optim.SGD([weight]), world.loader(range(8), 2)
        world.checkpointer(tmp_path, {"optimizer": optimizer, "train": loader}, every=100)
        with pytest.raises(CheckpointError, match="in use by another job"):
            for batch in loader:
                list(batch)
                optimizer.step()
        return loader.step

    launch(save, tmp_path, None, n=1)
    first = Directory(tmp_path)
    first.claim()
    try:
        assert launch(restore, tmp_path, n=2) == [(1, [])] * 2
        error = failure(save, tmp_path, None, n=2)
        assert launch(train, n=2) == [2, 2]
    finally:
        first.close()
    assert isinstance(error, CheckpointError)
    assert f"in use by another job (process {os.getpid()} on" in str(error)
    launch(save, tmp_path, None, n=1)
    assert visible(tmp_path) == ["save-000001", "save-000002"]


def test_a_forked_worker_keeps_neither_the_lock_nor_the_handlers(tmp_path):
    def run():
        saver = abreast.init().checkpointer(tmp_path, {})
        saver.save()
        if (child := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        saver.close()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        Directory(tmp_path).claim()
        os.kill(child, signal.SIGUSR1)
        os.kill(child, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert launch(run, n=1) == [-signal.SIGTERM]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, -15), (signal.SIGUSR1, 0)])
def test_a_signal_in_a_forked_workers_first_instant_is_not_the_runs(tmp_path, number, code):
    def run():
        os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), number))
        with abreast.init().checkpointer(tmp_path, {}):
            if (child := os.fork()) == 0:
                os._exit(0)
            status = os.waitpid(child, 0)[1]
            time.sleep(0.5)
        return os.waitstatus_to_exitcode(status), signal.pthread_sigmask(signal.SIG_BLOCK, [])

    assert launch(run, n=1, env={"ABREAST_GRACE": "0.1"}) == [(code, set())]


def test_a_second_checkpointer_takes_over_from_one_of_the_same_things(tmp_path):
    def run():
        world = abreast.init()
        loader = world.loader(range(6), 2)
        for cell in (1, 2):  # As when a notebook's cell is run again.
            saver = world.checkpointer(tmp_path, {"log": {"cell": cell}, "train": loader}, every=1)
        other = world.checkpointer(f"{tmp_path}/.", {"log": {}})
        other.save("best")
        list(loader)
        saver.close()
        other.close()
        if world.is_main:
            Directory(tmp_path).claim()  # The one that was replaced does not keep the lock.

    launch(run, n=2)
    assert visible(tmp_path) == ["best", "save-000001-step-1", "save-000002-step-2"]
    assert torch.load(tmp_path / "save-000001-step-1" / "log.pt") == {"cell": 2}


def test_on_main_can_save_and_can_have_a_checkpointer_of_its_own(tmp_path):
    def run():
        world = abreast.init()
        saver = world.checkpointer(tmp_path / "a", {"train": (loader := world.loader(range(4), 2))})
        world.on_main(saver.save, "best")
        world.on_main(save, tmp_path / "b", None, None)
        return len(list(loader)), world.on_main(restore, tmp_path / "b")

    assert launch(run, n=2) == [(2, (2, []))] * 2
    assert visible(tmp_path / "a") == ["best"]


def test_a_directory_that_was_deleted_is_made_again_and_a_file_is_refused(tmp_path):
    def run():
        world = abreast.init()
        saver = world.checkpointer(tmp_path / "runs" / "a", {})
        shutil.rmtree(tmp_path / "runs")
        folder = saver.save()
        with pytest.raises(CheckpointError, match="cannot hold checkpoints: it is a file"):
            world.checkpointer(folder / "manifest.json", {})

    launch(run, n=1)
    assert visible(tmp_path / "runs" / "a") == ["save-000001"]
