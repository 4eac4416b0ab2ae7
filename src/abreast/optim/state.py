"""Turn a parameter's optimizer state into one rank's part of it, and the parts into a whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from abreast.comm import objects
from abreast.comm.codec import is_plain
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.nested import flatten
from abreast.optim.share import Share

State = dict[Any, Any]
Box = tuple[tuple[int, int], ...]
"""A start and a stop for each dimension."""


@dataclass(frozen=True)
class Slice:
    """What this rank holds of a tensor, for a checkpoint. If nothing, it has no `box`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...] | None
    """If given, `box` is in the row that the tensor makes with its dimensions in this order."""
    box: Box | None = None
    values: Tensor | None = None

    @classmethod
    def of(cls, share: Share, dtype: torch.dtype, values: Tensor | None = None) -> Slice:
        shape, order = tuple(share.parameter.shape), share.order if share.is_cut else None
        if share.own is None:
            return cls(dtype, shape, order)
        box = (share.own[1:],) if share.is_cut else tuple((0, length) for length in shape)
        return cls(dtype, shape, order, box, values)


class Parts(defaultdict[Any, State]):
    """`optimizer.state`, with this rank's parts. A copy would pass for the whole."""

    def __init__(self, state: Mapping[Any, State], hooks: Any) -> None:
        super().__init__(dict, state)
        self.hooks = hooks
        """Those that shard the optimizer."""

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            f"the optimizer at {call_site()} is sharded, and cannot be pickled or copied: each "
            "rank has only a part of its state. Take `optimizer.state_dict()`, on every rank."
        )


class _Blank(NamedTuple):
    """Stands for a tensor with an entry for each weight, which travels by itself."""

    dtype: torch.dtype


def can_be_cut(state: State, parameter: Tensor) -> bool:
    """Say whether each of its tensors is one number, or has one for each weight."""
    return all(_has_shape(value, parameter.shape) for value in state.values() if _is_many(value))


def part_of(state: State, share: Share) -> State | None:
    """Return this rank's part of a whole state, if it has one. It does not keep the rest alive."""
    if share.own is None:
        return None
    if not share.is_cut:
        return state
    shape = share.parameter.shape
    return {k: share.own_part(v).clone() if _has_shape(v, shape) else v for k, v in state.items()}


def join(
    scope: Scope,
    call: Call,
    shares: Sequence[Share],
    parts: Mapping[Any, State],
    *,
    in_slices: bool = False,
) -> Iterator[State]:
    """Yield the whole state of each share's parameter. All ranks must run through it together.

    With `in_slices`, a tensor with an entry for each weight stays divided, as a `Slice`.
    """
    outlines = {
        number: _outline(parts.get(share.parameter, {}), share)
        for number, share in enumerate(shares)
        if share.cuts[0].rank == scope.rank
    }
    for theirs in objects.all_gather(scope.world, call, outlines.copy()):
        outlines |= theirs
    for number, share in enumerate(shares):
        whole, rows = outlines.pop(number), [list[Tensor]() for _ in range(scope.size)]
        for key, value in whole.items():
            if share.is_cut and any(_is_many(leaf) for leaf in flatten(value)[0]):
                raise ConfigError(
                    f"{call.name} at {call_site()} cannot join the state {key!r}, which has no "
                    'entry for each weight. Shard this optimizer with by="parameter".'
                )
            if isinstance(value, _Blank) and in_slices:
                whole[key] = Slice.of(share, value.dtype, parts.get(share.parameter, {}).get(key))
            elif isinstance(value, _Blank):
                whole[key] = tensor = share.blank(value.dtype)
                if share.own is not None:
                    share.own_part(tensor).copy_(parts[share.parameter][key])
                for rank, row in share.split(tensor):
                    rows[rank].append(row)
        scope.world.all_gather(None, rows)
        yield whole


def _outline(part: State, share: Share) -> State:
    shape = (share.cuts[0].stop,) if share.is_cut else share.parameter.shape
    # A scalar parameter's state cannot be told from a step count, which stays on the host.
    return {
        key: _Blank(value.dtype)
        if _has_shape(value, shape) and _is_many(value)
        else deepcopy(value)
        for key, value in part.items()
    }


def _is_many(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() > 1


def _has_shape(value: Any, shape: Sequence[int]) -> bool:
    return isinstance(value, Tensor) and is_plain(value) and value.shape == shape
