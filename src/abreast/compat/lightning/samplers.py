"""Samplers for prediction, where each sample must come once and its index must be known."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import Dataset, DistributedSampler

from abreast.compat import group


class UnrepeatedDistributedSampler(DistributedSampler[Any]):
    """A `DistributedSampler` that never pads or drops, so a rank may get less, or nothing.

    Ranks then take different numbers of steps, so call the bare model: DDP's `forward` may wait
    for the other ranks.

    >>> [list(UnrepeatedDistributedSampler(range(5), 2, rank, shuffle=False)) for rank in (0, 1)]
    [[0, 2, 4], [1, 3]]
    """

    dataset: Any

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if num_replicas is None:
            num_replicas = group.place()[1]
        if rank is None:
            rank = group.place()[0]
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
        self.num_samples, self.total_size = len(self), len(dataset)

    def __len__(self) -> int:
        return len(range(self.rank, len(self.dataset), self.num_replicas))

    def __iter__(self) -> Iterator[Any]:
        self.num_samples, self.total_size = len(self), len(self.dataset)
        if not self.shuffle:
            return iter(range(self.rank, self.total_size, self.num_replicas))
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(self.total_size, generator=generator, device="cpu")
        return iter(order[self.rank :: self.num_replicas].tolist())


class _DatasetSamplerWrapper(Dataset[Any]):
    """One pass of a sampler, as a dataset."""

    def __init__(self, sampler: Any) -> None:
        if not isinstance(sampler, Sized):
            raise TypeError(
                f"a {type(sampler).__name__} cannot be divided among ranks, because it has no "
                "`__len__`. Give it one, or have it yield only this rank's part."
            )
        self._sampler: Any = sampler
        self._sampler_list: list[Any] | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __getitem__(self, index: int) -> Any:
        if self._sampler_list is None:
            self._sampler_list = list(self._sampler)
        return self._sampler_list[index]

    def reset(self) -> None:
        """Read the sampler again."""
        self._sampler_list = list(self._sampler)


class UnrepeatedDistributedSamplerWrapper(UnrepeatedDistributedSampler):
    """Divides what `sampler` yields by position. Seed a random one alike on all ranks."""

    def __init__(self, sampler: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(_DatasetSamplerWrapper(sampler), *args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        self.dataset.reset()
        return iter([self.dataset[position] for position in super().__iter__()])

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch here, and on the inner sampler if it has one."""
        super().set_epoch(epoch)
        _set_epoch_on_first(epoch, self.dataset._sampler)


class IndexBatchSamplerWrapper:
    """A batch sampler that keeps the batches of the current pass in `seen_batch_indices`."""

    def __init__(self, sampler: Any) -> None:
        self.seen_batch_indices: list[list[int]] = []
        self._sampler = sampler

    def __iter__(self) -> Iterator[list[int]]:
        self.seen_batch_indices = []
        for batch in self._sampler:
            self.seen_batch_indices.append(batch)
            yield batch

    def __len__(self) -> int:
        return len(self._sampler)

    @property
    def batch_size(self) -> Any:
        return self._sampler.batch_size

    @property
    def drop_last(self) -> Any:
        return self._sampler.drop_last

    @property
    def sampler(self) -> Any:
        return self._sampler.sampler

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch on the batch sampler, or else on its sampler, if either has one."""
        _set_epoch_on_first(epoch, self._sampler, getattr(self._sampler, "sampler", None))


def _set_epoch_on_first(epoch: int, *samplers: Any) -> None:
    for sampler in samplers:
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)
            return
