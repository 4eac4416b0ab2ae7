"""Read a `DataLoader` as a description of whole batches, for `world.loader`."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from abreast.errors import ConfigError
from abreast.world import World

_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)
_PLAIN = """\
abreast divides each batch among the processes itself. Give it the
DataLoader that one process would use:

    DataLoader(dataset, batch_size=256, shuffle=True)"""


def loader_arguments(world: World, loader: Any) -> dict[str, Any]:
    """Return the arguments of `world.loader` that give the batches of `loader`. A collective."""
    _refuse_the_unfit(loader)
    dataset, sampler = loader.dataset, loader.sampler
    _require_one_split(world, dataset)
    arguments: dict[str, Any] = {"dataset": dataset, "progress": False} | {
        name: getattr(loader, name) for name in _OPTIONS
    }
    if loader.batch_size is None:
        return arguments | {"batch_sampler": loader.batch_sampler}
    arguments |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if isinstance(dataset, IterableDataset):
        return arguments
    if type(sampler) in (SequentialSampler, RandomSampler) and sampler.data_source is dataset:
        if type(sampler) is SequentialSampler:
            return arguments
        if not (sampler.replacement or sampler.generator or len(sampler) != len(dataset)):
            return arguments | {"shuffle": True}
    return arguments | {"sampler": sampler}


def _refuse_the_unfit(loader: Any) -> None:
    name = type(loader).__name__
    if not isinstance(loader, DataLoader):
        raise ConfigError(
            f"a {name} is not a DataLoader, so its batches are made already. {_PLAIN}"
        )
    # That of torchdata only adds a state, which our loader has too.
    if not type(loader).__iter__.__module__.startswith(("torch.", "torchdata.")):
        raise ConfigError(f"{name} has its own `__iter__`, which would never be called. {_PLAIN}")
    if loader.batch_sampler is None:
        raise ConfigError(
            f"with batch_size=None, a DataLoader's batches are made already. {_PLAIN}"
        )
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    if any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        raise ConfigError(f"the DataLoader has a DistributedSampler, but {_PLAIN}")


def _require_one_split(world: World, dataset: Any) -> None:
    """A script may split its data before the trainer has given all ranks one seed."""
    digest = 0
    while isinstance(dataset, Subset):
        digest, dataset = zlib.crc32(np.asarray(dataset.indices).tobytes(), digest), dataset.dataset
    if len(set(world.gather(digest) or ())) > 1:
        raise ConfigError(
            "the processes have split the dataset differently, so one would train on what another "
            "holds out. Seed them alike before `random_split`, at the top of the script:\n\n"
            "    torch.manual_seed(0)"
        )
