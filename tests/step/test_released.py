"""What release 0.1 computed and stored still holds."""

import hashlib
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import abreast
from harness import launch

HASHES = {"plain": "93d2b9af6a95ab22", "counted": "6fee492e1a7d9f15"}
OLD_PICKLE = Path(__file__).with_name("batch_norm_0_1.pt")


def exact_run(counted):
    """Only operations on single elements and pairs, which round alike on any hardware."""
    world = abreast.init(seed=3, bitwise=True)
    rows = (torch.arange(23 * 70_000.0).view(23, -1) % 1013 - 500) / 7
    weights = [world.replicate(nn.Parameter(torch.ones(n))) for n in (5, 70_000)]
    for batch in world.loader(rows, 13, micro_batch_size=2, shuffle=True, steps=6, seed=3):
        for x in batch:
            loss = sum((w * w * x[:, : len(w)]).sum() for w in weights)
            world.backward(loss, count=len(x) + 0.3) if counted else loss.backward()
        for w in weights:
            w.data -= w.grad / 1000
            w.grad = None
    return hashlib.sha256(b"".join(w.detach().numpy().tobytes() for w in weights)).hexdigest()[:16]


@pytest.mark.parametrize(
    ("n", "transport", "compiled"),
    [(1, "shm", "1"), (2, "shm", "1"), (3, "shm", "0"), (3, "torch", "1")],
)
def test_bitwise_runs_end_on_the_released_bits(n, transport, compiled):
    def main():
        return {"plain": exact_run(False), "counted": exact_run(True)}

    assert (
        launch(main, n=n, transport=transport, env={"ABREAST_COMPILED": compiled}) == [HASHES] * n
    )


def pickled_model():
    model = abreast.init(seed=0).replicate(nn.Sequential(nn.BatchNorm1d(2)))
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def test_a_pickled_model_loads_whichever_release_wrote_it_and_new_ones_name_nothing_of_ours():
    old, new = OLD_PICKLE.read_bytes(), launch(pickled_model, n=2)[0]
    assert b"abreast.train.batch_norm\n_Hook" in old and b"abreast" not in new
    x = torch.tensor([[0.0, 1], [2, 5]])
    for data in (old, new):
        model = torch.load(io.BytesIO(data), weights_only=False)
        assert torch.equal(model(x), nn.BatchNorm1d(2)(x))
        torch.save(model, again := io.BytesIO())
        assert b"abreast" not in again.getvalue()
