"""Check the arguments of `world.loader`, and choose the source that they describe."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from abreast.comm.scope import Scope
from abreast.data.indexed import IndexedSource
from abreast.data.shards.source import ShardedSource
from abreast.data.shards.stream import ShardedStream
from abreast.data.source import Source, length_of, yes_or_no
from abreast.data.stream import StreamSource
from abreast.errors import ConfigError, call_site, whole_number

_WHOLE_DATASET = """\
abreast divides each batch among the ranks itself.
Give it the dataset, and the size of the whole batch:

    loader = world.loader(dataset, batch_size=256, shuffle=True)

To keep your own division, wrap your DataLoader instead:

    loader = world.batches(data_loader)"""

_MICRO_BATCHES = """\
Each micro-batch is fed by shards of its own, so
make as many as the most ranks that you may use. This serves up to 32:

    loader = world.loader(stream, batch_size=256, micro_batch_size=8)"""

_SAMPLES = """\
It takes something in which `dataset[0]` is the first sample, as in one of these:

    world.loader(torch.utils.data.StackDataset(**tensors), 256)
    world.loader(splits["train"], 256)
    world.loader(frame.to_dict("records"), 256)"""


def _has_columns(dataset: Any) -> bool:
    if isinstance(dataset, Mapping):
        return len(dataset) > 0 and 0 not in dataset
    return hasattr(type(dataset), "iloc") and hasattr(type(dataset), "columns")


def optional_number(name: str, value: Any, *, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least=least)


def make_source(
    dataset: Any,
    batch_size: int | None,
    *,
    shuffle: bool,
    drop_last: bool,
    sampler: Iterable[Any] | None,
    batch_sampler: Iterable[Iterable[Any]] | None,
    lengths: Any,
    options: dict[str, Any],
    scope: Scope,
    micro_batch_size: int | None,
    is_endless: bool,
    is_by_cost: bool,
    trust_state_dict: bool,
) -> Source:
    def refuse(problem: str) -> ConfigError:
        return ConfigError(f"world.loader at {call_site()} {problem}")

    if isinstance(dataset, DataLoader):
        raise refuse(f"was given a DataLoader, but {_WHOLE_DATASET}")
    for candidate in (dataset, sampler, batch_sampler, getattr(batch_sampler, "sampler", None)):
        if isinstance(candidate, DistributedSampler):
            raise refuse(f"was given a DistributedSampler, but {_WHOLE_DATASET}")

    shuffle, drop_last = yes_or_no("shuffle", shuffle), yes_or_no("drop_last", drop_last)
    for flag in ("pin_memory", "persistent_workers", "in_order"):
        yes_or_no(flag, options.get(flag))
    batch_size = optional_number("batch_size", batch_size, least=1)
    whole_number("num_workers", options.get("num_workers", 0), least=0)
    if batch_sampler is not None and (batch_size or shuffle or drop_last or sampler is not None):
        raise refuse("takes batch_sampler= without batch_size, shuffle, drop_last or sampler.")
    if batch_sampler is None and batch_size is None:
        raise refuse("needs batch_size, the samples in a batch on all ranks together.")
    if sampler is not None and shuffle:
        raise refuse("takes sampler= or shuffle=True, not both: the sampler sets the order.")

    options = dict(options)
    collate = options.pop("collate_fn", None)
    is_sampled = sampler is not None or batch_sampler is not None
    if isinstance(dataset, ShardedStream):
        if is_sampled or trust_state_dict:
            raise refuse("takes no sampler or trust_state_dict for a ShardedStream: it needs none.")
        if is_by_cost:
            raise refuse(
                "takes no lengths, max_tokens or balance for a ShardedStream, since each piece "
                "stays on the rank that has read it. To spare padding, pack samples in `read`."
            )
        if drop_last:
            raise refuse(
                "takes no drop_last for a ShardedStream, whose sub-streams run dry at different "
                "times: it would leave out all the rest. With steps=, every batch is full."
            )
        if micro_batch_size is None:
            raise refuse(f"needs micro_batch_size for a ShardedStream. {_MICRO_BATCHES}")
        assert batch_size is not None
        return ShardedSource(
            scope,
            dataset,
            batch_size,
            micro_batch_size,
            shuffle=shuffle,
            is_endless=is_endless,
            collate=collate,
            options=options,
        )
    if isinstance(dataset, IterableDataset):
        if shuffle or is_sampled:
            raise refuse("cannot shuffle or sample an IterableDataset: it sets its own order.")
        if lengths is not None and not callable(lengths):
            raise refuse("takes a function of the sample as a stream's lengths, as in lengths=len.")
        assert batch_size is not None
        return StreamSource(
            dataset,
            batch_size,
            drop_last=drop_last,
            collate=collate,
            lengths=lengths,
            options=options,
            device=scope.device,
            trust_state_dict=trust_state_dict,
        )
    if trust_state_dict:
        raise refuse("takes trust_state_dict= only for an IterableDataset: others need no replay.")
    if isinstance(dataset, (str, os.PathLike)):
        raise refuse(f"was given {str(dataset)[:40]!r} as its dataset. {_SAMPLES}")
    if not is_sampled and _has_columns(dataset):
        keys = ", ".join(map(repr, list(dataset.keys())[:4]))
        raise refuse(f"was given a {type(dataset).__name__} with the keys {keys}. {_SAMPLES}")
    if not hasattr(dataset, "__getitem__") or (length_of(dataset) is None and not is_sampled):
        raise refuse(
            f"cannot read a {type(dataset).__name__}. It takes something with `__len__` and "
            "`__getitem__`, or an IterableDataset."
        )
    return IndexedSource(
        dataset,
        batch_size,
        shuffle=shuffle,
        drop_last=drop_last,
        sampler=sampler,
        batch_sampler=batch_sampler,
        collate=collate,
        lengths=lengths,
        options=options,
        device=scope.device,
    )
