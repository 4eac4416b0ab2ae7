"""What the Trainer iterates in place of its `DataLoader`s."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderStateMixin, SeedableRandomSampler
from accelerate.state import GradientState
from torch.utils.data import IterableDataset
from transformers.trainer_pt_utils import find_batch_size

from abreast.data.batch import Batch
from abreast.data.loader import Loader
from abreast.data.source import forward_epoch
from abreast.errors import ConfigError
from abreast.integrations.loaders import loader_arguments
from abreast.integrations.transformers.cutting import Plan
from abreast.world import World


class Turn(dict[str, Any]):
    """Stands for one micro-batch, and looks empty. A batch's last turn brings all of it."""

    def __init__(self, batch: Batch | None = None) -> None:
        self.batch = batch


class _Trimmed(IterableDataset[Any]):
    """`dataloader_drop_last` leaves out a short micro-batch, and not the rest of its batch."""

    def __init__(self, items: Any, size: int) -> None:
        self._items, self._size = items, size

    def set_epoch(self, epoch: int) -> None:
        forward_epoch(epoch, self._items)

    def __len__(self) -> int:
        return len(self._items) // self._size * self._size

    def __iter__(self) -> Iterator[Any]:
        items = iter(self._items)
        while len(group := list(islice(items, self._size))) == self._size:
            yield from group


class TrainingBatches:
    """Has as many items as a `DataLoader` of micro-batches, since the Trainer counts those."""

    def __init__(
        self, world: World, original: Any, plan: Plan, args: Any, lengths: Any = None
    ) -> None:
        self.dataset, self.plan = original.dataset, plan
        self._turns: int = args.gradient_accumulation_steps
        self._epoch = self._skipped = 0
        seed = args.seed if args.data_seed is None else args.data_seed
        arguments = loader_arguments(world, original)
        if arguments.pop("shuffle", False):  # In the order of the stock Trainer.
            arguments["sampler"] = SeedableRandomSampler(self.dataset, data_seed=seed)
        is_stream = isinstance(self.dataset, IterableDataset)
        if arguments.pop("drop_last"):
            key = "dataset" if is_stream else "sampler"
            items = arguments[key] if key in arguments else range(len(self.dataset))
            arguments[key] = _Trimmed(items, plan.forward_size)
        arguments["batch_size"] = plan.batch_size
        self._order = arguments.get("sampler", arguments["dataset"])
        self._loader = world.loader(
            **arguments,
            micro_batch_size=plan.micro_batch_size,
            max_tokens=plan.max_tokens,
            lengths=lengths,
            seed=seed,
        )

    def __len__(self) -> int:
        return self._count_turns(len(self._order))

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def without_first(self, turns: int) -> TrainingBatches:
        rest = copy.copy(self)
        rest._skipped = turns // self._turns * self.plan.batch_size
        return rest

    def __iter__(self) -> Iterator[Turn]:
        loader = self._loader
        loader.set_epoch(self._epoch)
        if self._skipped:
            loader.load_state_dict(loader.state_dict() | {"position": self._skipped})
        for batch in loader:
            # By the indices, which count samples that the collator drops too.
            yield from (Turn() for _ in range(self._count_turns(len(batch.indices or ())) - 1))
            yield Turn(batch)

    def _count_turns(self, samples: int) -> int:
        return -(-samples * self._turns // self.plan.batch_size)


def lengths_of(dataset: Any, column: str, name: str) -> Any:
    """Return what `max_tokens` goes by: the `column` if there is one, or the length of `name`."""

    def length(sample: Any) -> int:
        if not isinstance(sample, Mapping) or not (column in sample or name in sample):
            raise ConfigError(
                f"max_tokens= needs each sample's length, but the samples have neither {name!r} "
                f"nor {column!r}. Tokenize the dataset beforehand, with no padding."
            )
        return int(sample[column]) if column in sample else len(sample[name])

    if isinstance(dataset, IterableDataset):
        return length
    if column in getattr(dataset, "column_names", ()):
        return dataset[column]
    return [length(dataset[index]) for index in range(len(dataset))]


class _Evaluated(NamedTuple):
    rows: int
    inputs: Any
    result: Any


class EvaluatedBatches(DataLoaderStateMixin):
    """Whole batches go to the ranks in turn. Every rank sees them all in order, each with what
    `step` has made of it as `result`."""

    def __init__(
        self, world: World, original: Any, step: Callable[[Any], Any], seed: int, has_inputs: bool
    ) -> None:
        self._world, self._step, self._seed, self._has_inputs = world, step, seed, has_inputs
        self._loader: Loader = world.loader(**loader_arguments(world, original))
        self.dataset, self.total_batch_size = original.dataset, original.batch_size
        self.gradient_state = GradientState()
        self._drop_last = True  # So that `begin` leaves the remainder to us.
        self.result: Any = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        results = self._world.imap(self._evaluate, self._loader, seed=self._seed)
        closed: Iterable[Any] = chain(results, [None])
        self.begin()
        try:
            for current, following in pairwise(closed):
                if following is None:
                    self.end_of_dataloader = True
                    self.remainder = current.rows % (self.total_batch_size or 1)
                self.result = current.result
                yield current.inputs or {"rows": torch.empty(current.rows, 0)}
        finally:
            self.end()

    def _evaluate(self, inputs: Any) -> _Evaluated:
        rows, kept = find_batch_size(inputs) or 0, dict(inputs) if self._has_inputs else None
        return _Evaluated(rows, kept, self._step(inputs))
