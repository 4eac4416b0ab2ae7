"""Collectives and the drop-ins take tensors on the GPU, and leave their results there."""

import math
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn

import abreast
from abreast.compat import demucs, timm
from tests.gpu.ways import ALONE, NCCL, STAGED, needs_a_gpu, needs_cuda, on_gpus, some, with_company

pytestmark = needs_a_gpu

same = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16),
    *(torch.uint32, torch.uint64),
]


@some("way", [NCCL], [ALONE, STAGED])
def test_every_dtype_and_shape(way):
    def main():
        world = abreast.init()
        ranks = torch.arange(1, world.size + 1)
        for dtype in DTYPES:
            for shape in [(), (0, 2), (3,), (700, 500)]:

                def full(value, dtype=dtype, shape=shape):
                    return torch.full(shape, float(value)).to(dtype).to(world.device)

                own = full(world.rank + 1)
                found = [world.sum(own), world.min(own), world.max(own), world.broadcast(own), own]
                values = [ranks.sum(), 1, world.size, 1, world.rank + 1]
                assert {(x.dtype, x.device) for x in found} == {(dtype, world.device)}
                same([x.cpu().double() for x in found], [full(v).cpu().double() for v in values])
                mean = world.mean(own)
                assert mean.device == world.device
                same(mean.cpu().double(), full(ranks.float().mean(), torch.float64).cpu())

    on_gpus(way, main)


@with_company
def test_awkward_values(way):
    def main():
        world = abreast.init()
        tensor, rank = partial(torch.tensor, device=world.device), world.rank
        x = tensor([[math.nan, 1, 2], [1, math.nan, 3]][rank])
        same([world.min(x), world.max(x)], [tensor([math.nan, math.nan, top]) for top in (2, 3)])
        same(world.mean(x[0], count=tensor(3 * rank)), tensor(1.0))
        same(world.sum(tensor([True, rank == 1])), tensor([2, 1]))
        same(world.sum(tensor([[1 + 2j, 3j][rank]]).conj()), tensor([1 - 5j]))
        grid = tensor([[1.0, 2], [3, 4]])
        same(world.sum(grid if rank else grid.T.contiguous().T), 2 * grid)
        assert world.sum(grid, out=grid) is grid
        same(grid, tensor([[2.0, 4], [6, 8]]))
        mixed = {"gpu": tensor(1.0), "cpu": torch.tensor(2.0), "number": 3}
        same(world.sum(mixed), {"gpu": tensor(2.0), "cpu": torch.tensor(4.0), "number": 6})
        same(world.concat(tensor([[7] * (rank + 1)]), pad=0), tensor([[7, 0], [7, 7]]))
        same(world.concat(tensor([5.0] * rank)), tensor([5.0]))
        same(world.gather(tensor(rank)), [tensor(0), tensor(1)])
        same(world.scatter([tensor(3), tensor(4)]), tensor(3 + rank))
        same(world.on_main(torch.ones, 2, device=world.device), tensor([1.0, 1]))
        with torch.inference_mode():
            same(world.sum(tensor([1.0])), tensor([2.0]))

        leaf = tensor([1.0 + rank], requires_grad=True)
        (world.concat(leaf).square().sum() + world.sum(leaf).sum()).backward()
        same(leaf.grad, tensor([4.0 * (1 + rank) + 2]))

    on_gpus(way, main, n=2)


def test_the_drop_ins_reduce_on_the_gpu():
    def main():
        demucs.init()
        world = abreast.init()
        own = torch.tensor(1.0 + world.rank, device=world.device)
        norm = nn.BatchNorm1d(1).to(world.device)
        norm.running_mean += own
        timm.distribute_bn(norm, 2, reduce=True)
        model = demucs.wrap(nn.Linear(1, 1).to(world.device))
        model(own.view(1)).sum().backward()
        means = [timm.reduce_tensor(own, 2), norm.running_mean, model.module.weight.grad]
        assert {mean.device for mean in means} == {world.device}
        return [mean.item() for mean in means], demucs.average([own]), demucs.share(own).item()

    assert on_gpus(NCCL, main, n=2) == [([1.5] * 3, [1.5], 1)] * 2


@needs_cuda
def test_timm_starts_its_group_on_the_gpu():
    def main():
        arguments = SimpleNamespace(device="cuda")
        device = timm.init_distributed_device(arguments)
        mean = timm.reduce_tensor(torch.tensor(1.0 + arguments.rank, device=device), 2)
        assert mean.device == device and torch.cuda.current_device() == device.index
        return torch.distributed.get_backend(), mean.item()

    assert on_gpus(NCCL, main, n=2) == [("nccl", 1.5)] * 2
