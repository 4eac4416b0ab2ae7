"""`sum`, `mean`, `min` and `max` of nested values, element-wise over ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from abreast.comm import differentiable, leaves, objects
from abreast.comm.backends import Op
from abreast.comm.codec import flat
from abreast.comm.fingerprint import Call
from abreast.comm.group import Group
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.nested import flatten
from abreast.runtime.torch_private import in_transform

Reduction = Op | Literal["mean"]

_NAMES = {op: f"world.{op}(x)" for op in ("sum", "mean", "min", "max")}
# What every backend reduces as it is. Other dtypes are widened, and rounded once at the end.
_NATIVE = frozenset({torch.float32, torch.float64, torch.int32, torch.int64})
_STRIDED = torch.strided
_SIGN_BIT = -(2**63)


def reduce(
    scope: Scope,
    value: Any,
    op: Op,
    out: Tensor | None = None,
    name: str = "",
    is_outer: bool = True,
) -> Any:
    """`name` is for a caller that wants errors to speak of it, rather than of `world.sum`."""
    name = name or _NAMES[op]
    group = scope.enter(name, spans_pass=True)
    if is_outer and in_transform() and group.size > 1:
        return _sum_in_transform(scope, value, op, name)
    is_simple = (
        type(value) is Tensor
        and (dtype := value.dtype) in _NATIVE
        and value.layout is _STRIDED
        and value.is_contiguous()
        and (place := value.is_cpu or (value.is_cuda and "cuda"))
    )
    if is_simple and (out is None or out is value) and not value.requires_grad:
        # The common case, in which every call in Python shows.
        target = torch.empty_like(value) if out is None else value
        wanted = group.all_reduce(_simple_call(name, dtype, value.shape, place), value, target, op)
        if wanted and out is None and torch.is_grad_enabled():  # Another rank's needs a gradient.
            return differentiable.attach(scope, name, [value], [target], [_whole], sum_tensors)[0]
        return target
    if out is None:
        return _reduce_nested(scope, value, op, name)
    _check_out(name, value, out)
    _check_fit(name, result := _reduce_nested(scope, value, op, name), out)
    return out.copy_(result)


def mean(scope: Scope, value: Any, count: float | Tensor | None = None) -> Any:
    name = _NAMES["mean"]
    refuse_transform(scope.enter(name, spans_pass=True), name)
    piece = scope.piece
    weight = (piece.size if piece else 1) if count is None else as_count(count)
    return _reduce_nested(scope, value, "mean", name, weight)


def refuse_transform(group: Group, name: str) -> None:
    if group.size > 1 and in_transform():
        raise ConfigError(
            f"{name} at {call_site()} is under `torch.func` or forward-mode AD, which can go "
            "through `world.sum` alone. Write it with that, or use `torch.autograd.grad`."
        )


def _sum_in_transform(scope: Scope, value: Any, op: Op, name: str) -> Any:
    if op != "sum":
        refuse_transform(scope.group, name)
    add_up = partial(reduce, scope, op=op, name=name, is_outer=False)

    def each(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, Tensor)
        return differentiable.transformable_sum(leaf, add_up, scope) if is_tensor else add_up(leaf)

    items, structure = flatten(value, sort_keys=True)
    return structure.rebuild(map(each, items))


def sum_tensors(scope: Scope, tensors: list[Tensor], name: str) -> list[Tensor]:
    """Sum over the group, differentiably, under the name of the call that needs it."""
    if len(tensors) == 1:
        return [reduce(scope, tensors[0], "sum", name=name)]
    return list(reduce(scope, tensors, "sum", name=name))


def sum_in_place(
    scope: Scope, name: str, tensor: Tensor, scale: float, wants_gradient: bool = False
) -> bool:
    """Sum `scale` times a contiguous tensor of ours. Return whether any rank `wants_gradient`."""
    group = scope.enter(name, spans_pass=True)
    call = _simple_call(name, tensor.dtype, tensor.shape, tensor.is_cpu or tensor.device.type)
    return group.all_reduce(call, tensor, tensor, "sum", scale, wants_gradient)


def as_count(count: Any) -> float:
    """Read a `count=` argument."""
    is_single = isinstance(count, (Tensor, np.ndarray, np.generic)) and math.prod(count.shape) == 1
    number = count.item() if is_single else count
    if not isinstance(number, (int, float)) or not 0 <= number < math.inf:
        raise ConfigError(f"count at {call_site()} must be one number, 0 or more, not {count!r}.")
    return number


@lru_cache(maxsize=256)
def _simple_call(name: str, dtype: torch.dtype, shape: torch.Size, device: str | bool) -> Call:
    place = device if isinstance(device, str) else "cpu"
    return Call(name, (("x", leaves.describe_tensor(dtype, shape, place)),))


def _check_out(name: str, value: Any, out: Any) -> None:
    if not isinstance(value, Tensor) or not isinstance(out, Tensor):
        raise ConfigError(f"{name} at {call_site()} takes `out=` only when both are tensors.")
    if (value.requires_grad or out.requires_grad) and torch.is_grad_enabled():
        raise ConfigError(
            f"{name} at {call_site()} cannot pass a gradient through `out=`. Leave it out, or "
            "call it under `torch.no_grad()`."
        )


def _check_fit(name: str, result: Tensor, out: Tensor) -> None:
    if (result.dtype, result.shape) != (out.dtype, out.shape):
        raise ConfigError(
            f"{name} at {call_site()} gives {leaves.describe(result)}, which does not fit "
            f"`out=`, {leaves.describe(out)}."
        )


def _whole(total: Tensor) -> Tensor:
    return total


def _reduce_nested(scope: Scope, value: Any, op: Reduction, name: str, count: float = 1) -> Any:
    items, structure = flatten(value, sort_keys=True)
    paths = structure.paths("x")
    numbers: dict[int, Any] = {}
    tensors: dict[int, Tensor] = {}
    for place, (path, leaf) in enumerate(zip(paths, items, strict=True)):
        if isinstance(leaf, leaves.NUMBERS):
            numbers[place] = leaf.item() if isinstance(leaf, np.generic) else leaf
            is_complex = isinstance(numbers[place], complex)
        elif (tensor := leaves.as_tensor(leaf)) is not None:
            tensors[place], is_complex = tensor, tensor.is_complex()
        else:
            raise leaves.unsupported(name, path, leaf, "dense tensors, NumPy arrays and numbers")
        if is_complex and op in ("min", "max"):
            raise ConfigError(f"{name} at {call_site()} cannot order {path}, which is complex.")

    call = Call(name, tuple(zip(paths, map(leaves.describe, items), strict=True)))
    tracking = op in ("sum", "mean") and torch.is_grad_enabled()
    tracked = [place for place, tensor in tensors.items() if tracking and tensor.requires_grad]
    total = count
    if op != "mean" and isinstance(value, Tensor) and value.dtype in _NATIVE:
        # It must pair up with the quick way, which other ranks may take with their strides.
        source = value.detach().contiguous()
        results: dict[int, Any] = {0: torch.empty_like(source)}
        if scope.group.all_reduce(call, source, results[0], op, 1.0, bool(tracked)):
            tracked = [0]
    else:
        reports = objects.all_gather(scope.group, call, (numbers, count, tracked))
        counts = [theirs for _, theirs, _ in reports]
        total = sum(counts)
        tracked = sorted({place for _, _, theirs in reports for place in theirs})
        results = {p: _fold_numbers([r[0][p] for r in reports], counts, op) for p in numbers}
        results |= _reduce_tensors(scope, name, tensors, op, count, total)

    if tracking and tracked:
        share = partial(torch.mul, other=count / (total or 1)) if op == "mean" else _whole
        inputs, outputs = [tensors[p] for p in tracked], [results[p] for p in tracked]
        attached = differentiable.attach(
            scope, name, inputs, outputs, [share] * len(inputs), sum_tensors
        )
        results.update(zip(tracked, attached, strict=True))
    return structure.rebuild(leaves.like(leaf, results[p]) for p, leaf in enumerate(items))


def _fold_numbers(values: Sequence[Any], counts: Sequence[float], op: Reduction) -> Any:
    if op == "sum":
        return sum(values)
    if op != "mean":
        nans = [value for value in values if value != value]
        return nans[0] if nans else (min if op == "min" else max)(values)
    present = [(value, count) for value, count in zip(values, counts, strict=True) if count]
    if not present:
        return math.nan
    if all(value == present[0][0] for value, _ in present):
        return present[0][0] * 1.0
    return sum(value * count for value, count in present) / sum(counts)


def _reduce_tensors(
    scope: Scope,
    name: str,
    tensors: dict[int, Tensor],
    op: Reduction,
    count: float,
    total: float,
) -> dict[int, Tensor]:
    groups: dict[tuple[torch.dtype, torch.device], dict[int, Tensor]] = {}
    for place, tensor in tensors.items():
        wide = _widen(tensor.detach(), op)
        groups.setdefault((wide.dtype, wide.device), {})[place] = wide

    results = {}
    for group in groups.values():
        row = torch.cat(list(group.values()))
        if op == "mean":
            row = row.mul_(count) if count else row.zero_()
        scope.group.all_reduce(None, row, row, "sum" if op == "mean" else op)
        if op == "mean":
            row /= total
        for place, part in zip(group, row.split([t.numel() for t in group.values()]), strict=True):
            results[place] = _narrow(part, tensors[place], op, copy=len(group) > 1)
    return results


def _widen(tensor: Tensor, op: Reduction) -> Tensor:
    """Return the elements as one row of a dtype that every backend reduces rightly."""
    row = flat(tensor.cpu() if tensor.is_mps else tensor)
    if row.is_complex():
        row = torch.view_as_real(row).view(-1)
    if op == "mean":
        return row.double()
    if row.dtype in _NATIVE:
        return row
    if row.dtype == torch.uint64:
        # Flipping the top bit gives signed numbers in the same order.
        return row.view(torch.int64) ^ (0 if op == "sum" else _SIGN_BIT)
    return row.float() if row.is_floating_point() else row.long()


def _narrow(row: Tensor, original: Tensor, op: Reduction, copy: bool) -> Tensor:
    dtype = original.dtype
    if original.is_complex():
        row = torch.complex(row[0::2], row[1::2])
    elif op == "mean" and not original.is_floating_point():
        dtype = torch.float64
    elif op == "sum" and dtype == torch.bool:
        dtype = torch.int64
    elif dtype == torch.uint64:
        row = (row ^ (0 if op == "sum" else _SIGN_BIT)).view(dtype)
    return row.to(dtype, copy=copy).view(original.shape)
