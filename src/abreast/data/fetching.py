"""Load one piece of a map-style dataset, by the quickest way that gives the same samples."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from abreast.data.collating import Collated, Collator
from abreast.data.generators import OwnGenerators, among, reachable
from abreast.data.source import forward_epoch
from abreast.errors import ConfigError
from abreast.order.seeds import derive, derive_each
from abreast.runtime.randomness import Snapshot, seed_all

_READS_A_GENERATOR = frozenset(("initial_seed", "get_rng_state", "get_state", "getstate"))
_PADS_AND_DRAWS = """\
the dataset's batch transform (`__getitems__`, or `set_transform`) draws random numbers, so the
loader reads one sample at a time, or their numbers would depend on the number of processes. But
it also pads or the like, and samples that were read apart cannot be collated. Pad in collate_fn:

    loader = world.loader(dataset, 256, collate_fn=DataCollatorWithPadding(tokenizer))"""


class Order(NamedTuple):
    """One piece to load."""

    epoch: int
    sample_key: int
    collate_key: int
    positions: Sequence[int]
    """Of each sample, in the epoch."""
    indices: Sequence[Any]


class Fetcher:
    """Works here or in a worker."""

    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any] | None, device: torch.device
    ) -> None:
        self._dataset, self._collate, self._device = dataset, collate or default_collate, device
        self._collator = Collator(collate)
        self._in_bulk = _reads_in_bulk(dataset)
        self._is_first = True
        self.epoch: int | None = None

    @cached_property
    def _own(self) -> OwnGenerators:
        """Found where the samples are loaded, since `worker_init_fn` may make them."""
        return OwnGenerators(among(reachable(self._dataset, self._collate)))

    def _seed(self, seed: int) -> None:
        seed_all(seed, self._device)
        self._own.seed(seed)

    def __getitem__(self, order: Order | None) -> Collated | None:
        if order is None:
            return None
        if order.epoch != self.epoch:  # A persistent worker has a dataset of its own.
            forward_epoch(order.epoch, self._dataset)
            self.epoch = order.epoch
        if self._collate is default_collate:
            piece = _rows_at_once(self._dataset, order.indices)
            if piece is not None:
                return Collated(piece)
        with Snapshot(self._device), self._own:
            in_bulk = self._in_bulk and not self._own
            samples = self._together(order) if in_bulk else self._one_by_one(order)
            try:
                return self._collator(
                    samples, self._seed, derive(order.collate_key, order.positions[0])
                )
            except Exception as error:
                if self._collates_only_in_bulk(order):
                    raise ConfigError(_PADS_AND_DRAWS) from error
                raise

    def _collates_only_in_bulk(self, order: Order) -> bool:
        if not _reads_in_bulk(self._dataset) or (self._in_bulk and not self._own):
            return False
        try:
            self._collate(self._dataset.__getitems__(list(order.indices)))
        except Exception:
            return False
        return True

    def _together(self, order: Order) -> Any:
        """Numbers that are drawn for many samples at once would depend on the cut, so look."""
        self._seed(derive(order.sample_key, order.positions[0]))
        before = Snapshot(self._device)
        read = partial(self._dataset.__getitems__, list(order.indices))
        samples, may_hide = _watched(read) if self._is_first else (read(), False)
        self._is_first = False
        self._in_bulk = not may_hide and before.is_current()
        return samples if self._in_bulk else self._one_by_one(order)

    def _one_by_one(self, order: Order) -> list[Any]:
        dataset, samples = self._dataset, []
        positions = np.array(order.positions, dtype=np.uint64)
        seeds = derive_each(derive(order.sample_key), positions).tolist()
        seed_for = self._seed if self._own else partial(seed_all, device=self._device)
        for seed, index in zip(seeds, order.indices, strict=True):
            seed_for(seed)
            samples.append(dataset[index])
        return samples


def _watched(read: Callable[[], Any]) -> tuple[Any, bool]:
    """Call `read`, and say whether it ran code that could draw and leave no trace.

    Such code first reads a generator's seed or state, as `fork_rng` does.
    """
    if sys.getprofile() is not None:  # Another profiler could not be put back.
        return read(), False
    names: set[str] = set()

    def record(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            names.update(frame.f_code.co_names)

    sys.setprofile(record)
    try:
        return read(), not names.isdisjoint(_READS_A_GENERATOR)
    finally:
        sys.setprofile(None)


def _reads_in_bulk(dataset: Any) -> bool:
    """Say whether it has a `__getitems__` that no subclass's `__getitem__` has left behind."""
    if type(dataset) is Subset:
        return _reads_in_bulk(dataset.dataset)
    methods = (vars(kind) for kind in type(dataset).__mro__)
    nearest = next((own for own in methods if "__getitem__" in own or "__getitems__" in own), None)
    return nearest is not None and callable(nearest.get("__getitems__"))


def _rows_at_once(dataset: Any, indices: Sequence[Any]) -> Any:
    """Return the collated piece if no code of the user's has a hand in it, else None."""
    if type(indices[0]) is not int:
        return None
    if type(dataset) is Subset:
        return _rows_at_once(dataset.dataset, [dataset.indices[index] for index in indices])
    if type(dataset) is not TensorDataset and type(dataset) is not Tensor:
        return None
    tensors = [dataset] if isinstance(dataset, Tensor) else dataset.tensors
    try:
        rows = torch.frombuffer(array("Q", indices), dtype=torch.int64)  # "q" is slower.
        piece = [t.index_select(0, rows) for t in tensors if t.is_cpu and t.layout is torch.strided]
    except (IndexError, OverflowError, RuntimeError, TypeError):
        return None  # Taken one by one, negative indices are right.
    if len(piece) < len(tensors):
        return None
    return piece[0] if type(dataset) is Tensor else piece
