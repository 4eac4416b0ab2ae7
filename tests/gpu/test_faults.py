"""A fault ends the run and is blamed, also while NCCL has work that can never finish."""

import socket
import sys
from unittest import mock

import pytest
import torch

import abreast
import harness
from abreast.comm.backends.distributed import Accelerator
from harness import script
from stand_in import backend
from tests.faults import faulty
from tests.faults.expected import assert_told
from tests.gpu.ways import NCCL, environment, needs_a_gpu, needs_the_stand_in, on_gpus, some
from tests.train.oracle import Job, on_ranks

pytestmark = needs_a_gpu


@some("fault", ["skips a call", "changes a weight"], ["raises", "is killed"])
def test_a_fault_between_steps(fault, capfd):
    with pytest.raises(abreast.RankFailed) as raised:
        on_gpus(NCCL, faulty.train, fault)
    assert_told(fault, capfd.readouterr().err + str(raised.value))


def test_a_nan_is_traced_to_its_sample(capfd):
    on_gpus(NCCL, faulty.train, "has a NaN", 6)
    assert_told("has a NaN", capfd.readouterr().err)


def among_buckets(fault, waits):
    """Rank 1 commits `fault` in a backward pass, when rank 0 has queued all its buckets."""

    def commit(gradient):
        faulty.commit(fault)

    class Faulty(Job):
        samples = 70

        def before(self, model, step):
            if step == 6:
                abreast.session.connect().watchdog.timeout = 4
                backend.patience = 0.2
            if (step, abreast.init().rank) == (6, 1):
                model[0].weight.register_hook(commit)

        def on_rank(self, world, model, batch):
            for piece in batch:
                loss = self.loss(model, *piece)
                loss.backward()
                if waits:
                    wait_for_buckets(loss)

    def wait_for_buckets(loss):
        # The current stream waits for NCCL's only later. A wait for the whole device does now.
        abreast.session.connect().scope.world.stream.wait()
        loss.item()
        if backend.patience:
            print("it went on", flush=True)

    with mock.patch.object(Accelerator, "bucket_bytes", 40):
        on_ranks(Faulty(), False)


@some(
    ("fault", "told", "waits"),
    [
        ("is stuck", r"(?s)rank 0 is waiting for rank 1.*its device waits in a collective", True),
        ("exits with 0", "rank 1 left", True),
        ("raises", "rank 1 raised", False),
    ],
    [
        ("is stuck", "rank 0 is waiting for rank 1", False),
        ("raises", "rank 1 raised", True),
        ("is killed", "rank 1 was killed", True),
        ("is killed", "rank 1 was killed", False),
    ],
)
def test_a_fault_among_buckets(fault, told, waits, capfd):
    with pytest.raises(abreast.RankFailed, match=told):
        on_gpus(NCCL, among_buckets, fault, waits, n=2)
    assert "it went on" not in capfd.readouterr().out


@needs_the_stand_in
def test_with_no_supervisor_a_rank_that_waits_for_its_device_aborts_and_ends(tmp_path):
    train = script(
        tmp_path,
        """
        import os, torch, abreast
        from stand_in import backend

        world = abreast.init()
        norm = world.replicate(torch.nn.BatchNorm1d(2))
        for batch in (loader := world.loader(torch.randn(80, 2), 8)):
            for x in batch:
                if loader.step == 7:
                    backend.patience = 0.2
                y = norm(x)
                if (loader.step, world.rank) == (7, 1):
                    os._exit(3)
                loss = norm(y).square().mean()
                print("step", loader.step, loss.item(), flush=True)
                loss.backward()
        """,
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    settings = [{**environment("auto"), **shared, "RANK": r, "LOCAL_RANK": r} for r in "01"]
    with (
        harness.Job([sys.executable, train], env=settings[0]) as first,
        harness.Job([sys.executable, train], env=settings[1]) as second,
    ):
        assert (second.end(), first.end()) == (3, 1), first.lines + second.lines
    said = "\n".join(first.lines)
    assert "rank 1 died" in said and "train.py:14" in said and "is aborted on rank 0" in said
    assert "step 6" in said and "step 7" not in said


def test_an_error_on_autograds_thread_names_the_users_line():
    def main():
        world = abreast.init()
        model = world.replicate(torch.nn.Linear(2, 1))
        for x in next(iter(world.loader(torch.ones(4, 2), 4))):
            world.backward(model(x).mean(), count=1)
            model(x).mean().backward()

    with pytest.raises(abreast.RankFailed, match=r"the gradient at test_faults\.py:\d+ mixes"):
        on_gpus(NCCL, main, n=2)
