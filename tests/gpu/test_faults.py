"""A fault ends the run and is blamed, also while NCCL has work that can never finish."""

import os
import signal
import time
from unittest import mock

import pytest
import torch

import abreast
from abreast.comm.backends.distributed import Accelerator
from tests.faults import faulty
from tests.faults.expected import assert_told
from tests.gpu.ways import NCCL, needs_a_gpu, on_gpus
from tests.train.oracle import Job, on_ranks

pytestmark = needs_a_gpu


@pytest.mark.parametrize("fault", ["raises", "is killed", "skips a call", "changes a weight"])
def test_a_fault_between_steps(fault, capfd):
    with pytest.raises(abreast.RankFailed) as raised:
        on_gpus(NCCL, faulty.train, fault)
    assert_told(fault, capfd.readouterr().err + str(raised.value))


def test_a_nan_is_traced_to_its_sample(capfd):
    on_gpus(NCCL, faulty.train, "has a NaN", 6)
    assert_told("has a NaN", capfd.readouterr().err)


@pytest.mark.parametrize("waits", [False, True], ids=["host goes on", "host waits for the GPU"])
@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("raises", "rank 1 raised"),
        ("is killed", "rank 1 was killed"),
        ("is stuck", "rank 0 is waiting for rank 1"),
    ],
)
def test_a_fault_among_buckets(fault, told, waits):
    def commit(gradient):
        if fault == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "is stuck":
            time.sleep(1000)
        raise ArithmeticError("in the backward pass")

    class Faulty(Job):
        def before(self, model, step):
            if step == 6:
                abreast.session.connect().watchdog.timeout = 4
            if (step, abreast.init().rank) == (6, 1):
                model[0].weight.register_hook(commit)

        def on_rank(self, world, model, batch):
            for piece in batch:
                self.loss(model, *piece).backward()
                if waits:
                    torch.accelerator.synchronize()

    def main():
        with mock.patch.object(Accelerator, "bucket_bytes", 40):
            on_ranks(Faulty(), False)

    with pytest.raises(abreast.RankFailed, match=told):
        on_gpus(NCCL, main, n=2)


def test_an_error_on_autograds_thread_names_the_users_line():
    def main():
        world = abreast.init()
        model = world.replicate(torch.nn.Linear(2, 1))
        for x in next(iter(world.loader(torch.ones(4, 2), 4))):
            world.backward(model(x).mean(), count=1)
            model(x).mean().backward()

    with pytest.raises(abreast.RankFailed, match=r"the gradient at test_faults\.py:\d+ mixes"):
        on_gpus(NCCL, main, n=2)
