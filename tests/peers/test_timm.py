"""timm's own module beside ours, and timm's models, loader, optimizer and EMA on both."""

import inspect
import os
import random
import socket
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from timm.data import create_dataset, create_loader
from timm.layers import BatchNormAct2d
from timm.optim import create_optimizer_v2
from timm.utils import ModelEma, ModelEmaV3
from timm.utils import distributed as theirs
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import abreast
from abreast.compat import timm as ours
from harness import both_transports, launch

pytestmark = pytest.mark.timeout(600)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def with_each_module(function, folder):
    """On a rank, run `function(module, args)` in timm's own group and then in ours."""
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    # A file, since with `env://` torch would listen on every interface.
    url = f"file://{folder}/store?rank={os.environ['RANK']}&world_size=2"
    results, fields = [], []
    for module, options in ((theirs, {"dist_url": url}), (ours, {})):
        args = SimpleNamespace(device="cpu", **options)
        device = module.init_distributed_device(args)
        fields.append((device, dist.get_backend(), {**vars(args), "dist_url": None}))
        results.append(function(module, args))
        dist.barrier()
        dist.destroy_process_group()
    assert fields[0] == fields[1]
    return results


def train(module, args, images):
    torch.manual_seed(args.rank)
    np.random.seed(args.rank)
    random.seed(args.rank)
    model = DistributedDataParallel(
        timm.create_model("resnet18", num_classes=2), broadcast_buffers=False
    )
    start = model.module.fc.weight.clone()
    optimizer = create_optimizer_v2(model, "sgd", lr=0.01, weight_decay=1e-4)
    ema = ModelEmaV3(model.module, decay=0.9)
    loader = create_loader(
        create_dataset("", str(images)),
        input_size=(3, 32, 32),
        batch_size=4,
        is_training=True,
        distributed=args.distributed,
        use_prefetcher=False,
        num_workers=0,
        persistent_workers=False,
    )
    losses = []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            ema.update(model.module)
            losses.append(module.reduce_tensor(loss.data, args.world_size))
        module.distribute_bn(model, args.world_size, reduce=True)
        module.distribute_bn(ema, args.world_size, reduce=False)
    assert len(losses) == 4 and not torch.equal(model.module.fc.weight, start)
    return module.unwrap_model(model).state_dict(), module.unwrap_model(ema).state_dict(), losses


def test_resnet18_trains_to_the_same_bits_as_with_timms_module(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 40, 40, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        (folder := tmp_path / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")

    def main():
        with_theirs, with_ours = with_each_module(
            lambda module, args: train(module, args, tmp_path / "images"), tmp_path
        )
        assert_same(with_ours, with_theirs)
        return [[t.double().sum().item() for t in state.values()] for state in with_ours[:2]]

    first, second = launch(main, n=2)
    assert first == second


def collectives(module, args):
    torch.manual_seed(args.rank)
    seen = [
        module.reduce_tensor(torch.randn(shape, dtype=dtype), n)
        for shape in [(), (0,), (3, 1000)]
        for dtype in (torch.float32, torch.float64, torch.complex64)
        for n in (1, 2, 3)
    ]
    for reduce in (False, True):
        model = nn.Sequential(BatchNormAct2d(3), nn.InstanceNorm2d(3, track_running_stats=True))
        for _ in range(1 + args.rank):
            model(torch.randn(2, 3, 4, 4))
        for ema in (ModelEma(model), ModelEmaV3(model), model):
            module.distribute_bn(ema, 2, reduce)
            seen.append(module.unwrap_model(ema).state_dict())
    return seen


@both_transports
def test_the_collectives_give_the_same_bits_but_for_the_defects(transport, tmp_path):
    def defects(module, args):
        model = nn.ModuleDict({"module": nn.ReLU(), "beside": nn.BatchNorm1d(1)})
        model.beside.running_mean.fill_(2 * args.rank)
        module.distribute_bn(model, 2, reduce=True)
        half = module.reduce_tensor(torch.tensor(40000.0).half(), 2).item()
        try:
            integer = module.reduce_tensor(torch.tensor(args.rank), 2).item()
        except RuntimeError:
            integer = "raises"
        return model.beside.running_mean.item(), half, integer

    def main():
        (expected, before), (actual, after) = with_each_module(
            lambda module, args: (collectives(module, args), defects(module, args)), tmp_path
        )
        assert_same(actual, expected)
        return before, after

    assert launch(main, n=2, transport=transport) == [
        ((2 * rank, float("inf"), "raises"), (1, 40000, 0.5)) for rank in range(2)
    ]


OPEN_MPI = "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4"
SBATCH = "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = "SLURM_STEP_ID=0 SLURM_NTASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1"


@pytest.mark.parametrize(
    ("variables", "original", "corrected"),
    [
        ("", (False, (0, 0, 1)), None),
        ("LOCAL_RANK=1 RANK=5 WORLD_SIZE=8", (True, (1, 5, 8)), None),
        (SRUN, (True, (1, 3, 4)), None),
        (f"{SRUN} WORLD_SIZE=8", (True, (1, 3, 8)), None),
        (OPEN_MPI, (False, (1, 3, 4)), (True, (1, 3, 4))),
        ("MPI_LOCALRANKID=1 PMI_RANK=3 PMI_SIZE=4", (False, (1, 3, 4)), (True, (1, 3, 4))),
        (SBATCH, (True, (0, 0, 4)), (False, (0, 0, 1))),
        (f"{SBATCH} {OPEN_MPI}", (True, (0, 0, 4)), (True, (1, 3, 4))),
    ],
)
def test_the_environment_reads_the_same_but_for_the_defects(variables, original, corrected):
    with mock.patch.dict(os.environ, [pair.split("=") for pair in variables.split()], clear=True):
        assert (theirs.is_distributed_env(), theirs.world_info_from_env()) == original
        assert (ours.is_distributed_env(), ours.world_info_from_env()) == (corrected or original)


@pytest.mark.parametrize("device", ["cpu", "cpu:0", "meta", "mps", "xpu:1"])
def test_one_process_gets_the_same_answer(device):
    with mock.patch.dict(os.environ, clear=True):
        assert ours.init_distributed_device_so(device) == theirs.init_distributed_device_so(device)


def test_unwrap_model_finds_the_same_object():
    model = nn.Linear(1, 1)
    compiled = torch.compile(model, backend="eager")
    for wrapped in (model, compiled, ModelEma(model), ModelEmaV3(model), nn.DataParallel(compiled)):
        assert ours.unwrap_model(wrapped) is theirs.unwrap_model(wrapped)


def test_every_function_is_there_with_the_same_parameters():
    def parameters(module, name):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    names = [name for name, _ in inspect.getmembers(theirs, inspect.isfunction)]
    assert names == sorted(ours.__all__)
    assert [parameters(ours, name) for name in names] == [parameters(theirs, n) for n in names]


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, bias=False),
        BatchNormAct2d(4, act_layer=nn.SiLU),
        nn.Conv2d(4, 3, 3, bias=False),
        BatchNormAct2d(3, momentum=None),  # Its ReLU works in place.
        nn.Flatten(),
        nn.Linear(12, 2),
    ).double()
    data = torch.utils.data.TensorDataset(torch.randn(16, 2, 4, 4).double(), torch.arange(16) % 2)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), data


@both_transports
def test_batch_norm_act_learns_on_three_ranks_what_one_process_learns(transport):
    def main():
        world = abreast.init()
        model, optimizer, data = problem()
        world.replicate(model)
        # Batches of 7, 7 and 2: pieces of 3, 2 and 2, and at the end of 1, 1 and none.
        loader = world.loader(data, batch_size=7)
        for _ in range(4):
            for batch in loader:
                for x, y in batch:
                    F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    model, optimizer, data = problem()
    for _ in range(4):
        for x, y in torch.utils.data.DataLoader(data, batch_size=7):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    results = launch(main, n=3, transport=transport)
    torch.testing.assert_close(results, [model.state_dict()] * 3, rtol=0, atol=1e-11)
