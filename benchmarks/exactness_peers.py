"""DDP, Accelerate and Fabric, each through its own calls, under one training loop."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from benchmarks.exactness_jobs import (
    BATCH,
    EPOCHS,
    Job,
    Piece,
    Result,
    alone,
    count,
    make_optimizer,
    score,
)


class Peer(ABC):
    rank: int
    size: int

    @abstractmethod
    def prepare(self, model: nn.Module, optimizer: Optimizer) -> tuple[Any, Any]: ...

    @abstractmethod
    def loader(self, dataset: Dataset[Any], batch_size: int) -> Iterable[Piece]: ...

    @abstractmethod
    def backward(self, loss: Tensor) -> None: ...

    @abstractmethod
    def no_sync(self, model: Any) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def sum(self, x: Tensor) -> Tensor: ...

    def concat(self, rows: Tensor) -> tuple[Tensor, int]:
        return torch.cat(differentiable.all_gather(rows)), self.rank * len(rows)

    def unpadded(self, dataset: Any, batch_size: int) -> Iterable[Piece]:
        """Deal samples as `DistributedSampler` does, less its repeats."""
        return DataLoader(dataset, batch_size, sampler=range(self.rank, len(dataset), self.size))

    def mean_score(self, model: nn.Module, dataset: Dataset[Any], remedies: bool) -> Tensor:
        loader = (self.unpadded if remedies else self.loader)(dataset, BATCH // self.size)
        scores = torch.cat([score(model, piece) for piece in loader])
        return self.sum(scores.sum()) / self.sum(torch.tensor(len(scores)))


class Ddp(Peer):
    def __init__(self, **ddp_options: Any) -> None:
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self.rank, self.size, self._options = dist.get_rank(), dist.get_world_size(), ddp_options

    def prepare(self, model: nn.Module, optimizer: Optimizer) -> tuple[Any, Any]:
        return DistributedDataParallel(model, **self._options), optimizer

    def loader(self, dataset: Dataset[Any], batch_size: int) -> Iterable[Piece]:
        return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, shuffle=False))

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def no_sync(self, model: Any) -> AbstractContextManager[Any]:
        return model.no_sync()

    def sum(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x


class Accelerate(Peer):
    def __init__(self, **ddp_options: Any) -> None:
        from accelerate import Accelerator, DistributedDataParallelKwargs

        handler = DistributedDataParallelKwargs(**ddp_options)
        self._accelerator = Accelerator(cpu=True, kwargs_handlers=[handler])
        self.rank, self.size = self._accelerator.process_index, self._accelerator.num_processes

    def prepare(self, model: nn.Module, optimizer: Optimizer) -> tuple[Any, Any]:
        return self._accelerator.prepare(model, optimizer)

    def loader(self, dataset: Dataset[Any], batch_size: int) -> Iterable[Piece]:
        return self._accelerator.prepare(DataLoader(dataset, batch_size))

    def backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    def no_sync(self, model: Any) -> AbstractContextManager[Any]:
        return self._accelerator.no_sync(model)

    def sum(self, x: Tensor) -> Tensor:
        return self._accelerator.reduce(x, "sum")

    def mean_score(self, model: nn.Module, dataset: Dataset[Any], remedies: bool) -> Tensor:
        # `gather_for_metrics` is what its first tutorial teaches, so it counts as no remedy.
        gather = self._accelerator.gather_for_metrics
        loader = self.loader(dataset, BATCH // self.size)
        return torch.cat([gather(score(model, piece)) for piece in loader]).mean()


class Fabric(Peer):
    def __init__(self, **ddp_options: Any) -> None:
        import lightning_fabric
        from lightning_fabric.strategies import DDPStrategy

        self._fabric = lightning_fabric.Fabric(
            accelerator="cpu",
            devices=int(os.environ["WORLD_SIZE"]),
            strategy=DDPStrategy(**ddp_options),
            precision="64-true" if torch.get_default_dtype() is torch.float64 else "32-true",
        )
        self._fabric.launch()
        self.rank, self.size = self._fabric.global_rank, self._fabric.world_size

    def prepare(self, model: nn.Module, optimizer: Optimizer) -> tuple[Any, Any]:
        return self._fabric.setup(model, optimizer)

    def loader(self, dataset: Dataset[Any], batch_size: int) -> Iterable[Piece]:
        return self._fabric.setup_dataloaders(DataLoader(dataset, batch_size))

    def backward(self, loss: Tensor) -> None:
        self._fabric.backward(loss)

    def no_sync(self, model: Any) -> AbstractContextManager[Any]:
        return self._fabric.no_backward_sync(model)

    def sum(self, x: Tensor) -> Tensor:
        return self._fabric.all_reduce(x, reduce_op="sum")

    def concat(self, rows: Tensor) -> tuple[Tensor, int]:
        return self._fabric.all_gather(rows, sync_grads=True).flatten(0, 1), self.rank * len(rows)


PEERS = {"DDP": Ddp, "Accelerate": Accelerate, "Fabric": Fabric}


def run(library: str, job: Job, remedies: bool) -> Result:
    peer: Peer = PEERS[library](**(job.ddp_options if remedies else {}))
    module, dataset = job.build(), job.dataset()
    if job.is_evaluation:
        return {"loss": peer.mean_score(module, dataset, remedies)}
    if remedies:
        module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
    model, optimizer = peer.prepare(module, make_optimizer(module))

    share = BATCH // peer.size
    piece_size = job.micro_batch or share
    is_uneven = remedies and job.samples % BATCH > 0
    loader = (peer.unpadded if is_uneven else peer.loader)(dataset, piece_size)
    # Accelerate's `join_uneven_inputs` does nothing on CPUs, so all three get torch's `Join`.
    joinables = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    for _ in range(EPOCHS):
        with Join(joinables) if is_uneven else nullcontext():
            for step, pieces in enumerate(_in_groups(loader, share // piece_size)):
                # DDP divides by the number of ranks, which a weight by counts must undo.
                weights: list[Any] = [1 / len(pieces)] * len(pieces)
                if is_uneven:
                    samples = min(BATCH, job.samples - step * BATCH)
                    weights = [len(piece[0]) * peer.size / samples for piece in pieces]
                elif remedies and job.has_tokens:
                    counts = torch.stack([count(piece) for piece in pieces])
                    weights = list(counts * peer.size / peer.sum(counts.sum()))
                for piece, weight in zip(pieces, weights, strict=True):
                    with nullcontext() if piece is pieces[-1] else peer.no_sync(model):
                        loss = job.loss(model, piece, peer.concat if remedies else alone)
                        peer.backward(loss * weight)
                optimizer.step()
                optimizer.zero_grad()
    return module.state_dict()


def _in_groups(pieces: Iterable[Piece], size: int) -> Iterator[list[Piece]]:
    stream = iter(pieces)
    while group := list(islice(stream, size)):
        yield group
