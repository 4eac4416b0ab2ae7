"""One rank to a GPU goes through NCCL. Ranks that share one are staged through the host."""

from unittest import mock

import pytest
import torch
from torch import nn

import abreast
from abreast.comm.accelerator import Accelerator
from harness import launch
from tests.train.oracle import Job, in_one_process, on_ranks
from tests.train.test_overlap import Counted

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


class Normalised(Job):
    def model(self):
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, eps=0.1), nn.Linear(6, 2)).double()


@pytest.mark.parametrize(("n", "device"), [(1, "cuda"), (3, "cuda:0"), (2, "cuda")])
def test_gpus_learn_what_one_cpu_process_learns(n, device):
    if device == "cuda" and torch.cuda.device_count() < n:
        pytest.skip(f"needs {n} CUDA devices")

    def main():
        state, order = on_ranks(Normalised(), False)
        world = abreast.init()
        rank = torch.tensor([world.rank], device=world.device)
        assert world.concat(rank).device == world.sum(rank).device == world.device
        assert all(value.device == world.device for value in state.values())
        return {name: value.cpu() for name, value in state.items()}, order

    results = launch(main, n=n, env={"ABREAST_DEVICE": device})
    _, expected = in_one_process(Normalised(), results[0][1])
    for state, _ in results:
        torch.testing.assert_close(state, dict(expected), rtol=0, atol=1e-11)


class Unwaiting(Counted):
    def on_rank(self, world, model, batch):
        self.meter = getattr(self, "meter", None) or world.meter()
        for piece in batch:
            loss, count = self.loss(model, *piece), self.count(*piece)
            world.backward(loss, count=count)
            self.meter.add({"loss": loss}, count)

    def before(self, model, step):
        if next(model.parameters()).is_cuda:
            torch.cuda.set_sync_debug_mode("error" if 2 < step < self.steps - 1 else "default")


@pytest.mark.parametrize("n", [1, 2])
def test_a_step_never_waits_for_the_device(n):
    if torch.cuda.device_count() < n:
        pytest.skip(f"needs {n} CUDA devices")
    job = Unwaiting(micro_batch_size=2, steps=60)

    def main():
        with mock.patch.object(Accelerator, "bucket_bytes", 40):  # So that parcels leave early.
            state, order = on_ranks(job, False)
        return {name: value.cpu() for name, value in state.items()}, order

    state, order = launch(main, n=n, env={"ABREAST_DEVICE": "cuda"})[0]
    torch.testing.assert_close(state, dict(in_one_process(job, order)[1]), rtol=0, atol=1e-11)


@pytest.mark.parametrize("workers", [0, 1])
def test_pieces_arrive_whole_while_the_device_is_busy(workers):
    rows = torch.arange(64 * 2**16, dtype=torch.float64).view(64, -1)

    def main():
        world, sums = abreast.init(), []
        busy = torch.ones(2048, 2048, device=world.device)
        for batch in world.loader(rows, 4, num_workers=workers):
            for piece in batch:
                busy = busy @ busy / 2048
                sums.append(piece.sum(1))
        return torch.cat(sums).cpu()

    assert torch.equal(launch(main, n=1, env={"ABREAST_DEVICE": "cuda"})[0], rows.sum(1))


def test_dropout_on_a_gpu_has_the_same_bits_at_any_count():
    class Dropping(Job):
        def model(self):
            return super().model().insert(1, nn.Dropout()).float()

        def data(self):
            return [tensor.float() for tensor in super().data()]

    def main():
        return {k: v.cpu() for k, v in on_ranks(Dropping(micro_batch_size=2), True)[0].items()}

    one, three = (launch(main, n=n, env={"ABREAST_DEVICE": "cuda:0"})[0] for n in (1, 3))
    torch.testing.assert_close(three, one, rtol=0, atol=0)
