"""Give each parameter its own optimizer state back, though the optimizer lists them anew.

torch pairs them by position. But a list that was made from a set, as of the names that get weight
decay, has another order in each run. So the checkpoint also says which parameter was where.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

Names = list[list[str]]
"""For each group, each parameter's name in the state's models, or "" if it is in none."""


def parameter_names(things: Mapping[str, Any]) -> dict[str, Names]:
    """Return them for each optimizer among `things`."""
    known = {
        id(parameter): name
        for key in sorted(things)
        if isinstance(things[key], Module)
        for name, parameter in things[key].named_parameters(key)
    }
    return {
        key: [[known.get(id(p), "") for p in group["params"]] for group in thing.param_groups]
        for key, thing in things.items()
        if isinstance(thing, Optimizer)
    }


def put_in_present_order(
    things: Mapping[str, Any], saved: Mapping[str, Any], own: Mapping[str, Any]
) -> None:
    """Rearrange all that a checkpoint lists by parameter, wherever the same names are there."""
    for key, now in parameter_names(things).items():
        then = own.get("parameters", {}).get(key, now)
        if then == now or list(map(sorted, then)) != list(map(sorted, now)):
            continue
        groups, shapes = saved[key]["param_groups"], own["entries"][key]["shapes"]
        for group, sizes, before, after in zip(groups, shapes, then, now, strict=True):
            for items in (group["params"], group.get("param_names"), sizes):
                _rearrange(items, before, after)
        _rearrange(own.get("gradients", {}).get(key), _by_group(then), _by_group(now))


def _rearrange(items: list[Any] | None, before: Sequence[Any], after: Sequence[Any]) -> None:
    """Move each item from its label's place in `before` to that in `after`."""
    if items is not None:
        old, new = (
            sorted(range(len(labels)), key=labels.__getitem__) for labels in (before, after)
        )
        for place, item in zip(new, [items[place] for place in old], strict=True):
            items[place] = item


def _by_group(names: Names) -> list[tuple[int, str]]:
    return [(number, name) for number, group in enumerate(names) for name in group]
