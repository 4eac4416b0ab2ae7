"""Take the tensors that are divided among the ranks out of a state, to be saved in slices.

Each leaves a mark with its number. The *index* has the dtype and shape under each number, and for
each rank's file, which slices it holds. A slice is a box of the tensor, or, where the index gives
an `order`, a box of the row that its elements make when its dimensions are put in that order.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from abreast.checkpoint.manifest import slices_file
from abreast.checkpoint.state import reach
from abreast.comm import objects
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.model.replicate import is_distributed_tensor
from abreast.optim.state import Parts, Slice
from abreast.shard.slices import local, region

MARK = "_abreast_sliced"

Index = dict[str, Any]


class Slices(NamedTuple):
    """What `extract` has taken out of a state."""

    listing: Index
    own: dict[str, Tensor]
    """What this rank's file holds, in its order."""
    is_finite: bool


def has_distributed_tensors(things: Iterable[Any]) -> bool:
    return any(map(is_distributed_tensor, reach(things)))


def is_divided(things: Collection[Any]) -> bool:
    """Say whether it may take several ranks to save these."""
    has_parts = any(isinstance(getattr(thing, "state", None), Parts) for thing in things)
    return has_parts or has_distributed_tensors(things)


def replace(value: Any, like: Any, change: Callable[[Any, Any], Any], *outer: int) -> Any:
    """Return `value` with `change(leaf, the same place in like)` for each tensor, slice and mark.

    Only the containers in which something changes are copied.
    """
    if isinstance(value, (Tensor, Slice)) or (type(value) is dict and MARK in value):
        return change(value, like)
    if id(value) in outer:
        return value
    if isinstance(value, Mapping):
        other = like if isinstance(like, Mapping) else {}
        changed = {
            key: new
            for key, old in value.items()
            if (new := replace(old, other.get(key), change, *outer, id(value))) is not old
        }
        if changed:
            value = copy.copy(value) if isinstance(value, dict) else dict(value)
            value.update(changed)
    elif type(value) in (list, tuple):
        others = iter(like if isinstance(like, (list, tuple)) else ())
        items = [replace(old, next(others, None), change, *outer, id(value)) for old in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(items)
    return value


def extract(scope: Scope, call: Call, states: dict[str, Any], is_finite: bool) -> Slices | None:
    """Leave marks in `states`. This is a collective. `is_finite` is about this rank's slices."""
    found: list[Slice] = []

    def take(value: Any, _: None) -> Any:
        if is_distributed_tensor(value):
            value = _slice_of(scope, value)
        if not isinstance(value, Slice):
            return value
        found.append(value)
        return {MARK: len(found) - 1}

    states.update(replace(states, None, take))
    tensors = [{"dtype": s.dtype, "shape": s.shape, "order": s.order} for s in found]
    first: dict[object, int] = {}
    held = {  # Tied weights are written once.
        number: (s.box, first.setdefault((s.values.data_ptr(), s.values.stride(), s.box), number))
        for number, s in enumerate(found)
        if s.values is not None and s.values.numel()
    }
    told = call._replace(facts=(("sharded tensors", str(tensors)),))
    gathered = objects.all_gather(scope.world, told, (held, is_finite))
    if not found:
        return None

    files, written = {}, set()
    for rank, (theirs, _) in enumerate(gathered):
        listed: dict[int, dict[str, Any]] = {}
        for number, (box, source) in theirs.items():
            if (number, box) not in written:  # Several ranks may hold the same slice.
                written.add((number, box))
                listed.setdefault(source, {"numbers": [], "box": box})["numbers"].append(number)
        files[slices_file(rank)] = list(listed.values())
    numbers = [listed["numbers"][0] for listed in files[slices_file(scope.rank)]]
    own = {str(n): values for n in numbers if (values := found[n].values) is not None}
    return Slices({"tensors": tensors, "files": files}, own, all(finite for _, finite in gathered))


def shape_of(box: Iterable[tuple[int, int]]) -> list[int]:
    return [stop - start for start, stop in box]


def _slice_of(scope: Scope, tensor: Any) -> Slice | Tensor:
    if scope.alone:
        raise ConfigError(
            f"saver.save() at {call_site()} is inside world.on_main, but each rank has only a "
            "slice of the sharded model. Call it on every rank, outside."
        )
    if all(placement.is_replicate() for placement in tensor.placements):
        return local(tensor)
    if (box := region(tensor)) is None:
        whole: Tensor = tensor.detach().full_tensor()
        return whole
    edges = tuple((side.start, side.stop) for side in box)
    return Slice(tensor.dtype, tuple(tensor.shape), None, edges, local(tensor))
