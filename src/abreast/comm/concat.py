"""`concat`: the rows of all ranks, in rank order."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.comm import differentiable, objects, rows
from abreast.comm.codec import flat
from abreast.comm.fingerprint import Call
from abreast.comm.group import Group
from abreast.comm.reductions import refuse_transform, sum_tensors
from abreast.comm.scope import Scope
from abreast.errors import OutOfStep, call_site, rank_table


class _Blank(NamedTuple):
    """Goes through the host in place of a tensor that can travel between the devices."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def concat(scope: Scope, value: Any, dim: int = 0, pad: float | None = None) -> Any:
    name = "world.concat(x)"
    group = scope.enter(name, spans_pass=True)
    refuse_transform(group, name)
    items, structure = rows.split(value, name, dim)
    paths = structure.paths("x")
    facts = ("dim", str(dim)), ("pad", str(pad)), *((path, "present") for path in paths)
    tracking = torch.is_grad_enabled()
    tracked = [p for p, x in enumerate(items) if isinstance(x, Tensor) and x.requires_grad]
    detached = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in items]
    sent = [_blank_for(group, leaf) for leaf in detached]
    reports = objects.all_gather(group, Call(name, facts), (sent, tracked if tracking else []))
    parts = [theirs for theirs, _ in reports]
    if any(type(leaf) is _Blank for theirs in parts for leaf in theirs):
        _fill_in(scope, parts, detached)

    def complain(path: str, found: Mapping[int, str], advice: str) -> OutOfStep:
        table = rank_table({group.ranks[place]: f"{path}: {text}" for place, text in found.items()})
        return OutOfStep(f"the ranks disagree in {name} at {call_site()}.\n\n{table}\n\n{advice}")

    columns = list(zip(*parts, strict=True))
    results = [
        rows.join(column, path, dim, pad, complain)
        for column, path in zip(columns, paths, strict=True)
    ]
    results = [
        result.to(leaf.device) if isinstance(leaf, Tensor) else result
        for leaf, result in zip(items, results, strict=True)
    ]

    tracked = sorted({place for _, theirs in reports for place in theirs})
    if tracking and tracked:
        shares = [
            partial(
                _own_rows,
                shape=items[place].shape,
                dim=dim,
                start=sum(rows.count_rows(part, dim) for part in columns[place][: group.rank]),
            )
            for place in tracked
        ]
        inputs, outputs = [items[p] for p in tracked], [results[p] for p in tracked]
        attached = differentiable.attach(scope, name, inputs, outputs, shares, sum_tensors)
        for place, result in zip(tracked, attached, strict=True):
            results[place] = result
    return structure.rebuild(results)


def _blank_for(group: Group, leaf: Any) -> Any:
    """Return a blank, or `leaf` itself if it has to be pickled."""
    is_direct = type(leaf) is Tensor and group.stays_on(leaf.device)
    return _Blank(tuple(leaf.shape), leaf.dtype) if is_direct else leaf


def _fill_in(scope: Scope, parts: list[list[Any]], own: list[Any]) -> None:
    """Replace each blank in each rank's part by the tensor that it stands for."""
    tensors: list[list[Tensor]] = [[] for _ in parts]
    for rank, theirs in enumerate(parts):
        for place, leaf in enumerate(theirs):
            if type(leaf) is not _Blank:
                continue
            if rank == scope.rank:
                theirs[place] = flat(own[place]).view(leaf.shape)
            else:
                theirs[place] = torch.empty(leaf.shape, dtype=leaf.dtype, device=scope.device)
            tensors[rank].append(theirs[place])
    scope.group.all_gather(None, tensors)


def _own_rows(total: Tensor, *, shape: torch.Size, dim: int, start: int) -> Tensor:
    if not shape.numel():
        # Still a function of `total`, so that a double backward comes by here on every rank.
        return total.reshape(-1)[:0].reshape(shape)
    return total[rows.region(shape or (1,), dim % total.ndim, start)].reshape(shape)
