"""Checkpoints under a URL: on a real S3 server, and operation by operation in memory.

CHECKPOINT_KILLS=50 runs the long version of the kills during uploads.
"""

import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback
from unittest import mock

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import abreast
from abreast import CheckpointError, ConfigError
from abreast.checkpoint import layout, lease, search
from abreast.checkpoint.directory import Directory
from abreast.checkpoint.places import Url, locate
from harness import failure, launch, run, script
from tests.checkpoint import s3
from tests.checkpoint.runs import build, heard, plain_weights, step_on

KILLS = int(os.environ.get("CHECKPOINT_KILLS", "3"))


@pytest.fixture(scope="module")
def server():
    with mock.patch.dict(os.environ, s3.ENVIRONMENT), s3.running() as running:
        yield running


@pytest.fixture
def memory():
    with mock.patch.multiple(MemoryFileSystem, store={}, pseudo_dirs=[""]):
        yield fsspec.filesystem("memory")


def problem():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, optimizer, torch.randn(40, 3, dtype=torch.float64)


def test_a_run_goes_on_from_a_full_bucket_on_a_machine_with_an_empty_disk(server, tmp_path):
    def train(machine, stop):
        os.chdir(machine)
        world, (model, optimizer, rows) = abreast.init(), problem()
        state = {"model": world.replicate(model), "sgd": optimizer, "train": world.loader(rows, 4)}
        saver = world.checkpointer(
            "s3://full/a", state, every=4, keep=1, storage_options=server.options
        )
        saver.restore()
        began = state["train"].step
        for batch in state["train"]:
            for piece in batch:
                (model(piece) - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if state["train"].step == stop:
                break
        saver.close()
        assert saver.directory == "s3://full/a"
        return began, model.weight.detach(), stop or server.files().ls("full/a")

    model, optimizer, rows = problem()
    for batch in rows.split(4):
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for machine in ("first", "second"):
        (tmp_path / machine).mkdir()

    launch(train, tmp_path / "first", 5, n=2)
    ((began, weight, listed),) = launch(train, tmp_path / "second", None, n=1)

    assert began == 4 and len(listed) > 1010 and len(list(tmp_path.rglob("*"))) == 2
    torch.testing.assert_close(weight, model.weight.detach(), rtol=0, atol=1e-12)
    ours = [name.removeprefix("full/a/") for name in listed if "/log-" not in name]
    assert ours == ["save-000002-step-8"]


def upload_until_killed(server, promises, fraction, name):
    """Every number in the state is the count of saves, so a mix of two checkpoints shows."""
    world, parts = abreast.init(), {key: {"w": torch.zeros(100_000)} for key in "abc"}
    saver = world.checkpointer("s3://runs/kills", parts, keep=1, storage_options=server.options)
    for kind in (None, "best") if promises.exists() else ():
        with heard() as messages:
            assert saver.restore(kind)
        count = int(parts["a"]["w"][0])
        assert not messages and all(part["w"].eq(count).all() for part in parts.values())
        promised = [line.split() for line in promises.read_text().splitlines()]
        assert count >= max(int(number) for which, number in promised if which == str(kind))
    if fraction is None:
        return
    saver.restore()
    first = len(promises.read_text().splitlines()) + 1 if promises.exists() else 1
    kinds = itertools.chain([] if promises.exists() else [None, "best"], itertools.repeat(name))
    for count, kind in enumerate(kinds, first * 1000):
        for part in parts.values():
            part["w"].fill_(count)
        began = time.monotonic()
        saver.save(kind)
        with open(promises, "a") as file:
            print(kind, count, file=file)
        if count == first * 1000 + 1:
            delay = fraction * (time.monotonic() - began)
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()


@pytest.mark.timeout(180 + 10 * KILLS)
def test_every_kill_during_an_upload_leaves_a_good_restore_and_no_claim(server, tmp_path):
    promises, dice = tmp_path / "promises", random.Random(0)
    for kill in range(KILLS):
        arguments = server, promises, dice.random(), "best" if kill % 2 else None
        assert "SIGKILL" in str(failure(upload_until_killed, *arguments, n=1))
    launch(upload_until_killed, server, promises, None, None, n=1)


def test_a_server_that_goes_away_raises_on_every_rank_and_costs_nothing_older(server):
    def work():
        world, log = abreast.init(), {"saves": 1}
        saver = world.checkpointer(
            "s3://runs/b", {"log": log}, keep=1, storage_options=server.options
        )
        if world.is_main:
            sys.modules["s3fs"].S3FileSystem.retries = 1
        saver.save()
        log["saves"], commit = 2, layout.finish
        with mock.patch.object(layout, "finish", lambda *a: server.switch(on=False) or commit(*a)):
            for attempt in (saver.save, saver.save, saver.restore):
                with pytest.raises(CheckpointError, match=r"s3://runs/b.*Could not connect"):
                    attempt()
        world.on_main(lambda: server.switch(on=True))
        with heard() as messages:
            assert saver.restore() and log == {"saves": 1}
        saver.save()
        saver.close()
        with pytest.raises(
            CheckpointError, match=r"cannot hold checkpoints.*bucket does not exist"
        ):
            world.checkpointer("s3://mistyped/b", {}, storage_options=server.options)
        return messages, world.on_main(lambda: [*map(server.files().ls, ("runs/b", ""))])

    assert launch(work, n=2) == [([], [["runs/b/save-000002"], ["full", "runs"]])] * 2


def test_a_survivor_rescues_the_step_into_the_bucket_that_rank_0_had_claimed(server):
    def train(fails):
        world, state = build()
        world.checkpointer("s3://runs/rescued", state, storage_options=server.options).restore()
        began = state["train"].step
        for batch in state["train"]:
            if fails and (state["train"].step, world.rank) == (4, 0):
                os.kill(os.getpid(), signal.SIGKILL)
            step_on(state, batch)
        return began, state["model"].weight.detach()

    assert "rank 1 rescued step 4 in s3://runs/rescued/" in str(failure(train, True, n=2))
    torch.testing.assert_close(launch(train, False, n=1), [(4, plain_weights(6))])


ENDS_DURING_AN_UPLOAD = """
import time
import abreast
from abreast.checkpoint import layout

write = layout.write
layout.write = lambda *arguments: time.sleep(0.3) or write(*arguments)
world = abreast.init()
loader = world.loader(range(4), 2)
options = {**OPTIONS, "config_kwargs": {"connector_args": {"use_dns_cache": False}}}
saver = world.checkpointer("s3://runs/c", {"train": loader}, every=1, storage_options=options)
list(loader)
"""


def test_a_script_that_ends_during_an_upload_finishes_it_and_gives_up_its_claim(server, tmp_path):
    source = ENDS_DURING_AN_UPLOAD.replace("OPTIONS", repr(server.options))
    ended = run([sys.executable, script(tmp_path, source)])
    assert (ended.returncode, ended.stderr) == (0, "")
    assert launch(lambda: server.files().ls("runs/c"), n=1) == [["runs/c/save-000001-step-1"]]


def publish(directory, name, value, run="one"):
    label = layout.Label(run=run, finite=True)
    directory.publish(directory.plan(name, None), {"a": value, "b": value, layout.OWN: {}}, label)
    directory.prune(run, ["a", "b"], 1)


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("name", "run"), [(None, "one"), ("best", "one"), ("best", "another")])
def test_a_kill_before_any_one_operation_leaves_the_old_or_the_new(memory, name, run):
    def mortal(method):
        def call(*arguments):
            if threading.current_thread() is threading.main_thread() and next(done) >= moment:
                raise Killed
            return method(*arguments)

        return call

    found, was_killed = [], True
    for moment in itertools.count():
        if not was_killed:
            break
        directory, done = Directory(locate(f"memory://{moment}")), itertools.count()
        publish(directory, name, "old")
        try:
            with pytest.MonkeyPatch.context() as patch:
                for key in ("create", "copy_to", "unlink"):
                    patch.setattr(Url, key, mortal(getattr(Url, key)))
                publish(directory, name, "new", run)
            was_killed = False
        except Killed:
            directory.close()
        for _ in ("as it was left", "tidied"):
            with heard() as messages:
                whole = search.find(Directory(directory.path), name, ["a", "b"], bool).entries
            assert not messages
            found.append(whole["a"] + whole["b"])
            directory.claim()
        directory.close()
        left = [path.split("/")[2] for path in memory.find(f"/{moment}")]
        assert not [folder for folder in left if folder.startswith(".")]
        assert len(left) == 4 * len(set(left))
        assert ("best.earlier-1" in left) == (run == "another" and whole["a"] == "new")
    assert [key for key, _ in itertools.groupby(found)] == ["oldold", "newnew"]
    assert min(found.count("oldold"), found.count("newnew")) >= 2 * 4  # Each file.


def test_under_a_url_nothing_that_it_did_not_write_is_deleted_and_damage_is_named(memory):
    directory = Directory(locate("memory://a"))
    publish(directory, None, "old")
    memory.pipe({"/a/save-000001/plots/mine.png": b"mine", "/a/plots/x": b"x"})
    publish(directory, None, "new")
    assert memory.find("/a/save-000001.leftovers-1") == [
        "/a/save-000001.leftovers-1/plots/mine.png"
    ]
    with pytest.raises(CheckpointError, match="plots is in the way"):
        publish(directory, "plots", "new")
    memory.rm("/a/save-000002/manifest.json")
    with pytest.raises(CheckpointError, match=r"save-000002: manifest\.json is missing"):
        search.find(directory, None, ["a"], bool)
    directory.close()


def test_a_second_job_is_refused_and_a_dead_ones_claim_runs_out(memory, monkeypatch):
    monkeypatch.setattr(lease, "_SECONDS_BETWEEN_RENEWALS", 0.02)
    monkeypatch.setattr(lease, "process_space", lambda: os.urandom(8).hex())  # Each on its host.
    first, second, third = (Directory(locate("memory://a")) for _ in range(3))
    first.claim()
    with pytest.raises(CheckpointError, match=rf"in use by another job \(process {os.getpid()} on"):
        second.claim()
    first.close()

    with mock.patch.object(lease, "_renew"):
        second.claim()
    draft = second.begin(target := second.plan(None, None))
    files = layout.write(draft, {layout.OWN: {}})
    monkeypatch.setattr(lease, "_SECONDS_OF_A_LEASE", 0.3)
    publish(third, None, "new")
    with pytest.raises(CheckpointError, match="another job has taken over"):
        second.commit(target, draft, files, layout.Label())
    assert search.find(third, None, ["a"], bool).entries["a"] == "new"
    third.close()


class Blunt(MemoryFileSystem):
    def _open(self, path, *arguments, **options):
        if "model" in path:
            raise RuntimeError(f"{path} denied to {self.storage_options} {os.environ['A_TOKEN']}")
        return super()._open(path, *arguments, **options)


def test_no_secret_is_in_a_message_or_goes_to_another_rank():
    def work():
        world, url = abreast.init(), "blunt://me:" + "hidden-1@host/a?signature=" + "hidden-2"
        fsspec.register_implementation("blunt", Blunt)
        options = {"client": {"secret": "hidden-3"}}
        saver = world.checkpointer(url, {"model": {}}, storage_options=options)
        with pytest.raises(CheckpointError, match="denied") as denied:
            saver.save()
        with pytest.raises(ConfigError, match="must be a dict") as mistyped:
            world.checkpointer(url, {}, storage_options=[options])
        with pytest.raises(ConfigError, match="are for a URL") as misplaced:
            world.checkpointer("runs/a", {}, storage_options=options)
        told = [traceback.format_exception(e.value) for e in (denied, mistyped, misplaced)]
        return f"{told} {saver} {world.checkpointer(url, {}, storage_options=options).save()}"

    for told in launch(work, n=2, env={"A_TOKEN": "hidden-4"}):
        assert "hidden" not in told and "blunt://host/a/save-000001" in told
