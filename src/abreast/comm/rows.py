"""Join values that have the same structure by their rows. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.comm import leaves
from abreast.comm.codec import is_plain
from abreast.errors import ConfigError, call_site
from abreast.nested import Structure, flatten

_WANTED = "dense tensors, NumPy arrays, numbers and lists of rows (put a lone string in a list)"

Complaint = Callable[[str, Mapping[int, str], str], Exception]
"""Makes an error of a leaf's path, what each part has there, and what to do about it."""


def split(
    value: Any, name: str, dim: int, whole: Container[int] = ()
) -> tuple[list[Any], Structure]:
    """Return the leaves that can be joined, and the structure around them.

    `whole` has the ids of lists that are rows, whatever they hold.
    """
    items, structure = flatten(
        value, is_leaf=lambda x: id(x) in whole or _is_rows(x), sort_keys=True
    )
    for path, leaf in zip(structure.paths("x"), items, strict=True):
        if isinstance(leaf, np.ndarray) or (isinstance(leaf, Tensor) and is_plain(leaf)):
            if leaf.shape != (0,) and not -(leaf.ndim or 1) <= dim < (leaf.ndim or 1):
                raise ConfigError(
                    f"{name} at {call_site()} got dim={dim}, but {path} has the shape "
                    f"{tuple(leaf.shape)}."
                )
        elif not (leaf is None or isinstance(leaf, (list, tuple, *leaves.NUMBERS))):
            raise leaves.unsupported(name, path, leaf, _WANTED)
    return items, structure


def _is_rows(value: Any) -> bool:
    if isinstance(value, list):
        return not any(isinstance(leaf, (Tensor, np.ndarray)) for leaf in flatten(value)[0])
    # The default `collate_fn` makes a tuple of the strings of a batch.
    return type(value) is tuple and bool(value) and all(isinstance(x, (str, bytes)) for x in value)


def _kind(leaf: Any) -> str:
    if isinstance(leaf, (Tensor, np.ndarray)):
        return "a tensor" if isinstance(leaf, Tensor) else "a NumPy array"
    return "None" if leaf is None else "rows"


def join(parts: Sequence[Any], path: str, dim: int, pad: float | None, complain: Complaint) -> Any:
    """Join one leaf's parts. A number or a tensor of no dimensions is one row."""
    kinds = dict(enumerate(map(_kind, parts)))
    if len(set(kinds.values())) > 1:
        raise complain(path, kinds, "It must be the same kind of thing everywhere.")
    if kinds[0] == "None":
        return None
    if kinds[0] == "rows":
        rows = chain.from_iterable(p if isinstance(p, (list, tuple)) else [p] for p in parts)
        return tuple(rows) if isinstance(parts[0], tuple) else list(rows)

    blocks = {place: part if part.ndim else part.reshape(1) for place, part in enumerate(parts)}
    # A part without rows often cannot know the right shape or dtype, so it need not have them.
    blocks = {p: block for p, block in blocks.items() if count_rows(block, dim)} or {
        0: max(blocks.values(), key=lambda block: block.ndim)
    }
    described = {place: leaves.describe(block) for place, block in blocks.items()}
    if len({(block.dtype, block.ndim) for block in blocks.values()}) > 1:
        raise complain(path, described, "Its dtype and number of dimensions must be the same.")
    axis = dim % next(iter(blocks.values())).ndim
    others = {(*block.shape[:axis], *block.shape[axis + 1 :]) for block in blocks.values()}
    if len(others) > 1 and pad is None:
        advice = (
            f"Only dimension {dim} may differ. To fill up the others, pass `pad=`, as in pad=0."
        )
        raise complain(path, described, advice)
    return _stack(list(blocks.values()), axis, pad if len(others) > 1 else None)


def count_rows(block: Any, dim: int) -> int:
    return 0 if block.shape == (0,) else int(block.shape[dim]) if block.ndim else 1


def region(shape: Sequence[int], axis: int, start: int) -> tuple[slice, ...]:
    """Return where a part of this shape lies in the result, if its rows begin at `start`."""
    return tuple(slice(start, start + n) if d == axis else slice(n) for d, n in enumerate(shape))


def _stack(blocks: list[Any], axis: int, pad: float | None) -> Any:
    first = blocks[0]
    if pad is None:
        if isinstance(first, Tensor):
            return torch.cat([block.to(first.device) for block in blocks], axis)
        return np.concatenate(blocks, axis)
    shape = [max(sizes) for sizes in zip(*(block.shape for block in blocks), strict=True)]
    shape[axis] = sum(block.shape[axis] for block in blocks)
    is_tensor = isinstance(first, Tensor)
    result = first.new_full(shape, pad) if is_tensor else np.full(shape, pad, first.dtype)
    start = 0
    for block in blocks:
        result[region(block.shape, axis, start)] = block
        start += block.shape[axis]
    return result
