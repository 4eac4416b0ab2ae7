"""A drop-in for `demucs.distrib` that needs neither CUDA nor a dora experiment.

Write `from abreast.compat import demucs as distrib`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset

from abreast.comm import objects, reductions
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.compat import group
from abreast.errors import OutOfStep, call_site, rank_table

__all__ = ["average", "barrier", "init", "loader", "rank", "share", "world_size", "wrap"]

rank = 0
world_size = 1

_AVERAGE = Call("average(metrics)")
_BARRIER = Call("barrier()")

# What the ranks' metrics must have in common: a dict's sorted keys, or a sequence's length.
_Layout = list[Any] | int


def init() -> None:
    """Join the other processes under any launcher, and set `rank` and `world_size`.

    With several processes, torch's default group is up afterwards. It seeds nothing.
    """
    global rank, world_size
    connection = group.join()
    rank, world_size = (connection.rank, connection.size) if connection else (0, 1)


def average(metrics: Mapping[Any, Any] | Sequence[Any], count: float = 1.0) -> Any:
    """Return the mean over ranks of each metric, weighted by `count`, in float64.

    A sequence gives a list, and a dict a new one with sorted keys. A rank with `count=0` adds
    nothing, and may pass empty metrics. One process gets its values back as they are.

    >>> average({"b": 1, "a": 2})
    {'a': 2, 'b': 1}
    """
    scope = group.enter(_AVERAGE.name)
    if isinstance(metrics, Mapping):
        metrics = {key: metrics[key] for key in sorted(metrics)}
    if scope.size == 1:
        return metrics

    values = list(metrics.values() if isinstance(metrics, dict) else metrics)
    weight = reductions.as_count(count)
    own: _Layout = list(metrics) if isinstance(metrics, dict) else len(values)
    layout = _common_layout(scope, own, weight)
    length = layout if isinstance(layout, int) else len(layout)
    means = reductions.mean(scope, list(map(float, values)) if weight else [0.0] * length, weight)
    return means if isinstance(layout, int) else dict(zip(layout, means, strict=True))


def _common_layout(scope: Scope, own: _Layout, weight: float) -> _Layout:
    layouts = objects.all_gather(scope.world, _AVERAGE, own if own or weight else None)
    stated: dict[int, _Layout] = {r: each for r, each in enumerate(layouts) if each is not None}
    common = next(iter(stated.values()), own)
    if any(layout != common for layout in stated.values()):
        stories = {
            r: f"a sequence of {layout}" if isinstance(layout, int) else f"the keys {layout}"
            for r, layout in stated.items()
        }
        raise OutOfStep(
            f"the ranks have different metrics in {_AVERAGE.name} at {call_site()}.\n\n"
            f"{rank_table(stories)}\n\n"
            "Every rank must pass the same keys or length, or else no metrics and count=0."
        )
    return common


def wrap(model: nn.Module) -> nn.Module:
    """Return `model` under `DistributedDataParallel`, or `model` itself in one process."""
    if group.place()[1] == 1:
        return model
    devices = {parameter.device for parameter in model.parameters()}
    on_one_accelerator = len(devices) == 1 and all(device.type != "cpu" for device in devices)
    return DistributedDataParallel(model, device_ids=list(devices) if on_one_accelerator else None)


def barrier() -> None:
    """Wait until every rank has come here."""
    group.enter(_BARRIER.name).world.barrier(_BARRIER)


def share(obj: Any = None, src: int = 0) -> Any:
    """Return the object of rank `src`: itself there, and a copy on the other ranks.

    If it cannot be pickled, every rank raises.
    """
    call = Call("share(obj)", (("src", str(src)),), "Every rank must name the same src.")
    scope = group.enter(call.name)
    if scope.size == 1:
        return obj
    scope.world.barrier(call)  # Ranks that name different sources must hear of that first.
    return objects.broadcast(scope.world, call, obj, objects.check_rank(scope, "src", src))


def loader(
    dataset: Any,
    *args: Any,
    shuffle: bool = False,
    klass: Callable[..., Any] = DataLoader,
    **kwargs: Any,
) -> Any:
    """Return a `klass` over this rank's part of `dataset`. `batch_size` is per rank.

    Shuffled parts are padded to one length, and need `.sampler.set_epoch(epoch)` to change.
    Unshuffled parts hold each item once, so they may differ in length or be empty.
    """
    own, size = group.place()
    if size == 1:
        return klass(dataset, *args, shuffle=shuffle, **kwargs)
    if shuffle:
        return klass(dataset, *args, sampler=DistributedSampler(dataset, size, own), **kwargs)
    part = Subset(dataset, list(range(own, len(dataset), size)))
    return klass(part, *args, shuffle=shuffle, **kwargs)
