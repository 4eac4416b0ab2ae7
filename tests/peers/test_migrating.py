"""The three loops in docs/guides/migrating.md, as they are printed."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from abreast.compat import demucs
from harness import ROOT, launch

DDP, ACCELERATE, ABREAST = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/guides/migrating.md").read_text(), re.DOTALL
)


def problem():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1).double()
    # One batch an epoch, so that the three orders make no difference.
    dataset = torch.utils.data.TensorDataset(*torch.randn(32, 4).double().split(3, dim=1))
    return model, torch.optim.SGD(model.parameters(), lr=0.1), dataset


@pytest.mark.parametrize("code", [DDP, ACCELERATE, ABREAST], ids=["ddp", "accelerate", "abreast"])
def test_each_loop_learns_what_one_process_learns(code):
    def main():
        model, optimizer, dataset = problem()
        demucs.init()  # The loops get this group, since torch's would listen on every interface.
        names = {"model": model, "optimizer": optimizer, "dataset": dataset, "loss_fn": F.mse_loss}
        with mock.patch("torch.distributed.init_process_group"):
            exec(code, names)
        return model.state_dict(), len(names["x"])

    model, optimizer, dataset = problem()
    x, y = dataset.tensors
    for _ in range(3):
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    results = launch(main, n=2, env={"ACCELERATE_USE_CPU": "true"})
    torch.testing.assert_close(results, [(model.state_dict(), 16)] * 2, rtol=0, atol=1e-12)
