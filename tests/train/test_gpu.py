"""One rank to a GPU goes through NCCL. Ranks that share one are staged through the host."""

import pytest
import torch
from torch import nn

import abreast
from harness import launch
from tests.train.oracle import Job, in_one_process, on_ranks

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
