"""BatchNorm's collectives go unchecked in a steady step, and yet nothing goes wrong unseen."""

from itertools import chain
from unittest import mock

import pytest
import torch
from torch import nn

import abreast
from abreast.comm.backends.distributed import Accelerator
from abreast.model import fused
from abreast.runtime.torch_private import backward_pass_id
from abreast.session import connect
from tests.gpu.test_training import assert_learn_alike, train_each
from tests.gpu.ways import NCCL, needs_a_gpu, on_gpus
from tests.train.oracle import Job, in_one_process, on_ranks

pytestmark = needs_a_gpu

ODD_STEP = 10


class Norms(Job):
    samples, batch_size, steps, skipped = 24 * 8, 12, 13, None

    def model(self):
        blocks = ((nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(3))
        return nn.Sequential(*chain(*blocks), nn.Linear(4, 2)).double()

    def before(self, model, step):
        self.step = step

    def loss(self, model, x, y):
        for number, layer in enumerate(model):
            x = self.through(number, layer, x)
        return (x - y).square().mean()

    def through(self, number, layer, x):
        return x if (self.step, number) == (ODD_STEP, self.skipped) else layer(x)


def in_small_buckets(fn, *args):
    with mock.patch.object(Accelerator, "bucket_bytes", 200):
        return fn(*args)


def watching_a_steady_step(jobs, bitwise):
    """See that just before the odd step, the forecast is in use and buckets leave among norms."""
    log, start = [], Accelerator.start
    heartbeat = abreast.init(seed=0) and connect().scope.heartbeat

    def spy(self, row):
        log.append((heartbeat.batches, "early" if backward_pass_id() >= 0 else "late"))
        start(self, row)

    heartbeat.round_began.append(lambda _, call: call and log.append((heartbeat.batches, "round")))
    with mock.patch.object(Accelerator, "start", spy):
        results = in_small_buckets(train_each, jobs, bitwise)
    steady = [what for step, what in log if step == ODD_STEP - 2]
    assert steady.count("round") == 2 and steady.count("early") > 1 and "late" not in steady
    return results


@pytest.mark.parametrize("is_fused", [True, False])
def test_all_ranks_may_depart_from_the_forecast_together(is_fused):
    jobs = {
        "a layer less": Norms(skipped=4),
        "uneven, and then a rank with no piece": Norms(samples=7 * ODD_STEP + 2, batch_size=7),
    }

    def train(jobs, bitwise):
        with mock.patch.object(fused, "has_sync_kernels", lambda kind: is_fused):
            return watching_a_steady_step(jobs, bitwise)

    assert_learn_alike(NCCL, jobs, train=train)


class OutOfStep(Norms):
    def through(self, number, layer, x):
        if abreast.init().rank == 1:
            return super().through(number, layer, x)
        return layer(x)

    def on_rank(self, world, model, batch):
        for piece in batch:
            loss = self.loss(model, *piece)
            loss.backward()
            loss.item()


@pytest.mark.parametrize(
    ("skipped", "rows"),
    [
        (4, [r"rank 0 .* the layer: 4 \(#1\)", r"rank 1 .* the layer: 7 \(#2\)"]),
        (7, ["rank 0 .* BatchNorm's forward pass", "rank 1 .* BatchNorm's backward pass"]),
    ],
)
def test_a_rank_that_skips_a_layer_is_named_with_it(skipped, rows):
    def main():
        with pytest.raises(abreast.OutOfStep, match=r"\n *".join(rows)):
            in_small_buckets(on_ranks, job := OutOfStep(skipped=skipped), False)
        return job.step

    assert on_gpus(NCCL, main, n=2) == [ODD_STEP] * 2


class Skipping(Norms):
    """Rank 1 runs out of memory in the odd step, and all ranks skip that batch."""

    steps, is_forward = 16, True

    def through(self, number, layer, x):
        if (self.step, number) == (ODD_STEP, 4) and abreast.init().rank == 1:
            self.fail() if self.is_forward else x.register_hook(self.fail)
        return layer(x)

    def fail(self, *_):
        raise torch.OutOfMemoryError("on purpose")

    def on_rank(self, world, model, batch):
        try:
            with world.raise_together():
                super().on_rank(world, model, batch)
        except torch.OutOfMemoryError:
            assert self.step == ODD_STEP
            torch.accelerator.synchronize()  # As `empty_cache` does.
            world.barrier()

    def plainly(self, model, tensors):
        if self.step != ODD_STEP:
            super().plainly(model, tensors)


@pytest.mark.parametrize("is_forward", [True, False])
def test_all_ranks_can_skip_a_batch_that_fails_on_one_between_two_norms(is_forward):
    job = Skipping(is_forward=is_forward)
    for state, order in on_gpus(NCCL, in_small_buckets, on_ranks, job, False, n=2):
        expected = in_one_process(job, order)[1]
        torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=1e-11)
