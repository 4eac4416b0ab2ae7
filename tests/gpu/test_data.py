"""Pieces reach the GPU whole, and results come back from it in order."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast
from tests.gpu.ways import ALONE, HAS_CUDA, NCCL, STAGED, needs_a_gpu, on_gpus, some

pytestmark = needs_a_gpu


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_pieces_arrive_whole_while_the_device_is_busy(workers, pin_memory):
    rows = torch.arange(64 * 2**16, dtype=torch.float64).view(64, -1)

    def main():
        world, sums = abreast.init(), []
        width = 4096 if HAS_CUDA else 4
        busy = torch.ones(width, width, device=world.device)
        for batch in world.loader(rows, 4, num_workers=workers, pin_memory=pin_memory):
            for piece in batch:
                busy = busy @ busy / width
                sums.append(piece.sum(1))
        return torch.cat(sums)

    assert torch.equal(on_gpus(ALONE, main)[0], rows.sum(1))


@some("way", [NCCL], [ALONE, STAGED])
def test_every_kind_of_source_is_scored_once_and_in_order(way):
    x, names = torch.arange(22.0).view(11, 2), [f"sample {number}" for number in range(11)]
    samples = [{"x": row, "name": name} for row, name in zip(x, names, strict=True)]

    def pack(rows):
        return nn.utils.rnn.pack_sequence(rows)

    def main():
        world = abreast.init()
        meter = world.meter()

        def here(tensor):
            assert tensor.device == world.device
            return tensor

        for batch in world.batches(DataLoader(x[world.rank :: world.size], 2, pin_memory=True)):
            for piece in batch:
                meter.add({"x": here(piece).mean()})
        return [
            world.map(lambda p: (here(p["x"]), list(p["name"])), world.loader(samples, 3)),
            world.map(lambda p: here(p[0]), world.loader(TensorDataset(x.to(world.device)), 3)),
            world.map(lambda p: here(p.data).sum(), world.loader(list(x), 1, collate_fn=pack)),
            world.map(lambda number: torch.tensor(number, device=world.device), range(5)),
            meter.mean(),
        ]

    for (rows, labels), resident, packed, numbers, means in on_gpus(way, main):
        assert torch.equal(rows, x) and labels == names and torch.equal(resident, x)
        assert torch.equal(packed, x.sum(1)) and numbers == list(range(5))
        assert means == {"x": x.mean().item()}


def test_the_gpus_random_numbers_follow_the_samples_and_pieces_and_stay_common():
    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.rand(2, device=abreast.init().device)

    def main():
        world, drawn = abreast.init(seed=0), []
        for batch in world.loader(Noise(), 8, micro_batch_size=1):
            drawn += [torch.cat([x, torch.rand_like(x)], 1) for x in batch]
        world.on_main(torch.rand, 5, device=world.device)
        return world.concat(torch.cat(drawn)), torch.rand(3, device=world.device)

    (one,), three = (on_gpus(way, main) for way in (ALONE, STAGED))
    assert len(one[0].unique()) == one[0].numel()
    torch.testing.assert_close(three, [one] * 3, rtol=0, atol=0)
