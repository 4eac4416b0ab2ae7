"""Give all ranks one value of a buffer that they have changed: one process's, or by a rule."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from abreast.comm.group import Group
from abreast.errors import ConfigError, call_site

Rule = Literal["first", "mean", "min", "max", "local"]
Rules = Rule | Mapping[str, Rule] | None

INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
_RULES = get_args(Rule)
_HOW_TO_COMBINE = """\
Say how to combine the ranks' values:

    world.replicate(model, buffers={{"{name}": "mean"}})  # or "min", "max", "first" or "local"

Or compute it from the whole forward pass, so that all ranks have one process's value:

    def forward(self, x):
        self.counts += world.sum(counts_of_this_piece)"""


class Value(NamedTuple):
    """What a rank with a piece says of one buffer, at the end of a step."""

    kind: tuple[tuple[int, ...], torch.dtype] | None
    """Its shape and dtype."""
    checksum: int
    is_changed: bool
    growth: int | None
    """If it has another shape than before, how many more elements."""
    increase: float | None
    """If it is one number that something has been added to, by how much."""
    calls: int
    """How often its module has run, where that is counted."""
    rows: int
    passes: int
    """The samples and the pieces that this rank had."""


Values = dict[int, Value]
"""By rank."""


def rules_by_name(rules: Any, names: list[str], bitwise: bool) -> dict[str, Rule]:
    """Read `buffers=` for a model that has buffers of these names."""
    patterns = {} if rules is None else rules if isinstance(rules, Mapping) else {"*": rules}
    found: dict[str, Rule] = {}
    for pattern, rule in patterns.items():
        if rule not in _RULES:
            raise ConfigError(
                f"buffers= at {call_site()} takes one of {_RULES}, or a dict of them by the "
                f"buffer's name, not {rule!r}."
            )
        if bitwise and rule in ("first", "mean"):
            raise ConfigError(
                f"buffers={rule!r} at {call_site()} gives values that depend on the number of "
                "processes, so the run cannot be bitwise. Update the buffer outside the loop, or "
                "leave out bitwise=True."
            )
        matches = [name for name in names if name == pattern or fnmatchcase(name, str(pattern))]
        if not matches and patterns is rules:
            raise ConfigError(
                f"buffers= at {call_site()} names {pattern!r}, but BatchNorm's aside, the model "
                f"has only these buffers: {names[:20]}."
            )
        found |= dict.fromkeys(matches, rule)
    return found


def known_rule(module: nn.Module, name: str, is_one_pass: bool) -> Rule | None:
    """Return the rule that gives one process's value, if this is a buffer of torch's with one."""
    if isinstance(module, INSTANCE_NORMS) and name.startswith("running_"):
        return "mean" if is_one_pass else None
    # By name, since importing torch's quantization takes long and warns.
    bases = [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("torch.")]
    if name in ("min_val", "max_val") and any(base.endswith("MinMaxObserver") for base in bases):
        # A moving average grows with what it sees, so one step of it keeps the ranks' order.
        is_exact = is_one_pass or not any(base.startswith("Moving") for base in bases)
        return None if not is_exact else "min" if name == "min_val" else "max"
    return None


def counted(values: Values, size: int, passes: int, counts_rows: bool) -> tuple[float, bool] | None:
    """If it counts samples or forward passes, return one process's increase, and whether samples.

    `counts_rows` is the last answer, which decides if every piece has one sample.
    """
    each = list(values.values())
    if any(value.increase is None for value in each):
        return None
    if all(v.increase == v.rows for v in each) and (
        counts_rows or any(v.rows > v.passes for v in each)
    ):
        return size, True
    rates = {(value.increase or 0) / value.passes for value in each}
    return (rates.pop() * passes, False) if len(rates) == 1 else None


def is_cache(values: Values) -> bool:
    """Say whether it is filled anew only for another shape, and is the same for the same shape."""
    contents = {(value.kind, value.checksum) for value in values.values()}
    is_refilled = all(value.growth is not None for value in values.values() if value.is_changed)
    return is_refilled and len(contents) == len(dict(contents))


def reduced(
    group: Group, own: Tensor | None, values: Values, rule: Rule, device: torch.device, name: str
) -> Tensor:
    """Return the least, the greatest or the mean by rows of the ranks' values. A collective."""
    kinds = {value.kind for value in values.values() if value.is_changed}
    if len(kinds) > 1 or (kind := kinds.pop()) is None:
        raise ConfigError(
            f"the buffer {name} has another shape on each rank at {call_site()}, so there is no "
            f'{rule} of them. Pass buffers={{"{name}": "local"}} to leave each rank its own.'
        )
    shape, dtype = kind
    rows = {rank: value.rows for rank, value in values.items() if value.kind == kind}
    wide = torch.float64 if rule == "mean" or dtype.is_floating_point else torch.int64
    limit = torch.inf if wide.is_floating_point else torch.iinfo(wide).max
    total = torch.full(shape, {"min": limit, "max": -limit}.get(rule, 0), dtype=wide, device=device)
    if own is not None and group.rank in rows:
        total.copy_(own.detach())
    if rule == "min" or rule == "max":
        group.all_reduce(None, total, total, rule)
        return total.to(dtype)
    group.all_reduce(None, total, total, "sum", rows.get(group.rank, 0))
    total /= sum(rows.values())
    return (total if dtype.is_floating_point else total.round()).to(dtype)


def in_turn(group: Group, before: Tensor, now: Tensor, values: Values, momentum: float) -> Tensor:
    """Return a running mean as if each rank had gone on from the last one's. A collective."""
    kept, calls = 1 - momentum, {rank: value.calls for rank, value in values.items()}
    later = sum(count for rank, count in calls.items() if rank > group.rank)
    added = now.double() - before.double() * kept ** calls.get(group.rank, 0)
    group.all_reduce(None, added, added, "sum", kept**later)
    return (added + before.double() * kept ** sum(calls.values())).to(now.dtype)


def refusal(name: str, is_equal: bool) -> ConfigError:
    problem = (
        "changes with each micro-batch. One process would carry it from each to the next, which "
        "ranks that work side by side cannot"
        if is_equal
        else "has another value on each rank, since each saw other samples"
    )
    return ConfigError(
        f"after `for ... in batch` at {call_site()}, the buffer {name} {problem}. "
        + _HOW_TO_COMBINE.format(name=name)
    )
