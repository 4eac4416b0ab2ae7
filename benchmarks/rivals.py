"""One training step in each library, tuned as far as the library allows.

Each function runs in the processes of a `Job`, takes the name of a model, and returns the step.
All use fused AdamW. The peers' batches are cut, and put on the device, beforehand. abreast's
come from its shuffling loader, and every check is on.
"""

import logging
import os
import warnings
from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import abreast
from abreast.runtime.heap import keep_freed_memory
from benchmarks.jobs import Step
from benchmarks.models import ADAMW, EVERY_WORK, optimizer_for, our_step

TUNED = {"gradient_as_bucket_view": True, "static_graph": True}


def ours(name: str, **options: Any) -> Step:
    return our_step(abreast.init(seed=0), EVERY_WORK[name], **options)


def ours_in_python(name: str) -> Step:
    """As where abreast was installed without a compiler."""
    os.environ["ABREAST_COMPILED"] = "0"
    return ours(name)


def with_our_heap(make: Callable[[str], Step], name: str) -> Step:
    """Give a peer the allocator setting that abreast makes, to tell that gain from the others."""
    keep_freed_memory()
    return make(name)


def plain(name: str) -> Step:
    """Take this rank's share of the batch, and communicate nothing."""
    model = EVERY_WORK[name].model().to(_device())
    return _step(name, model, optimizer_for(model))


def ddp(name: str, *, sharded: bool = False, bfloat16: bool = False) -> Step:
    device = _device()
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **alone)
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    bare = EVERY_WORK[name].model().to(device)
    model = nn.parallel.DistributedDataParallel(bare, broadcast_buffers=False, **TUNED)
    if bfloat16:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

        # DDP refuses the hook under its own name wherever there is no NCCL.
        model.register_comm_hook(None, lambda group, bucket: bf16_compress_hook(group, bucket))
    if not sharded:
        return _step(name, model, optimizer_for(model))
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
    )
    return _step(name, model, optimizer)


def fsdp(name: str, *, reshards: bool = True) -> Step:
    """FSDP2, with the blocks that abreast takes. Unless it `reshards`, they stay whole from the
    forward pass to the backward pass, which saves gathering them again and costs their memory."""
    from torch.distributed.fsdp import fully_shard

    from abreast.shard.choice import divide

    device = _device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = EVERY_WORK[name].model().to(device)
    for unit in divide(model, None).inner:
        fully_shard(unit.module, reshard_after_forward=reshards)
    return _step(name, fully_shard(model), optimizer_for(model))


def accelerate(name: str) -> Step:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    on_cpu, handler = _device().type == "cpu", DistributedDataParallelKwargs(**TUNED)
    accelerator = Accelerator(cpu=on_cpu, kwargs_handlers=[handler])
    model = EVERY_WORK[name].model().to(_device())
    model, optimizer = accelerator.prepare(model, optimizer_for(model))
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    return _step(name, model, optimizer, accelerator.backward)


def fabric(name: str) -> Step:
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import DDPStrategy

    logging.getLogger("lightning_fabric").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "The `srun` command is available")
    size = int(os.environ["WORLD_SIZE"])
    fabric = Fabric(accelerator=_device().type, devices=size, strategy=DDPStrategy(**TUNED))
    fabric.launch()
    model = EVERY_WORK[name].model().to(_device())
    return _step(name, *fabric.setup(model, optimizer_for(model)), fabric.backward)


def _device() -> torch.device:
    if os.environ["ABREAST_DEVICE"] == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(index := int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", index)


def _step(
    name: str, model: Any, optimizer: Any, backward: Callable[[Tensor], None] = Tensor.backward
) -> Step:
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    work = EVERY_WORK[name]
    cut = [t.to(_device()).split(work.batch_size // size) for t in work.dataset().tensors]
    batches = cycle(list(zip(*cut, strict=True))[rank::size])

    def step() -> None:
        x, y = next(batches)
        backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()

    return step
