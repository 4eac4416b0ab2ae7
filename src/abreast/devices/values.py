"""Scatter and gather the tensors inside nested values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from abreast.devices.functions import Gather, Scatter
from abreast.devices.targets import Target, resolve_all, resolve_destination
from abreast.errors import ConfigError
from abreast.nested import flatten, kind_of


def scatter(inputs: Any, devices: Sequence[Target], dim: int = 0) -> Any:
    """Split every tensor in `inputs` along `dim`, and return one value like it per piece.

    The result is a tuple for a tensor and a list for anything else. Pieces follow `torch.chunk`,
    so there may be fewer than devices; tensors that give different numbers of them raise a
    `ValueError`. Whatever is not a tensor or a container is repeated by reference.

    >>> import torch
    >>> scatter({"x": torch.arange(3), "mode": "fast"}, ["cpu", "cpu"])
    [{'x': tensor([0, 1]), 'mode': 'fast'}, {'x': tensor([2]), 'mode': 'fast'}]
    """
    if isinstance(inputs, Tensor):
        return Scatter.apply(devices, None, dim, inputs)
    return _scatter(inputs, devices, dim, "inputs")


def scatter_kwargs(
    inputs: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    devices: Sequence[Target],
    dim: int = 0,
) -> tuple[tuple[tuple[Any, ...], ...], tuple[dict[str, Any], ...]]:
    """Scatter a call's arguments together: return equally many argument tuples and dicts.

    A call without arguments gives none of either.
    """
    call = {"inputs": () if inputs is None else tuple(inputs), "kwargs": dict(kwargs or {})}
    calls = _scatter(call, devices, dim, "call") if any(call.values()) else []
    return tuple(each["inputs"] for each in calls), tuple(dict(each["kwargs"]) for each in calls)


def gather(outputs: Sequence[Any], target_device: Target, dim: int = 0) -> Any:
    """Return one value like each of `outputs`, with their tensors joined along `dim`.

    Mappings match by key. What is not a tensor must be equal in all outputs, and is returned
    once. Any disagreement raises a `ValueError` that says where it lies.

    >>> import torch
    >>> gather([{"y": torch.arange(2), "z": None}, {"y": torch.arange(1), "z": None}], "cpu")
    {'y': tensor([0, 1, 0]), 'z': None}
    """
    if len(outputs) == 0:
        raise ConfigError("there is nothing to gather. Pass at least one output.")
    return _gather(outputs, resolve_destination(target_device), dim, "output")


def holds_tensor(value: Any) -> bool:
    """Whether `value` is or contains a tensor. It may contain itself."""
    # The values are kept so that no id is used twice.
    seen: dict[int, Any] = {}

    def seen_before(container: Any) -> bool:
        known = id(container) in seen
        seen[id(container)] = container
        return known

    return any(isinstance(leaf, Tensor) for leaf in flatten(value, is_leaf=seen_before)[0])


def _stays_whole(container: Any) -> bool:
    """Whether a container is passed by reference: it is empty, or an object such as a config."""
    if isinstance(container, (list, tuple, dict)):
        return len(container) == 0
    return not holds_tensor(container)


def _scatter(value: Any, devices: Sequence[Target], dim: int, name: str) -> list[Any]:
    targets = resolve_all(devices)
    leaves, structure = flatten(value, is_leaf=_stays_whole)
    # By identity, so that a tensor passed twice (query and key) is one tensor in each piece too.
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    pieces = {key: Scatter.apply(targets, None, dim, tensor) for key, tensor in tensors.items()}

    counts = {len(each) for each in pieces.values()} or {len(targets)}
    if len(counts) > 1:
        examples = {
            len(pieces[id(leaf)]): f"{path}, of length {leaf.size(dim)},"
            for path, leaf in zip(structure.paths(name), leaves, strict=True)
            if id(leaf) in pieces
        }
        found = " and ".join(f"{which} into {count}" for count, which in examples.items())
        raise ConfigError(
            f"the tensors split into different numbers of pieces: {found}. "
            f"Give them the same length in dimension {dim}."
        )
    return [
        structure.rebuild(pieces[id(leaf)][i] if id(leaf) in pieces else leaf for leaf in leaves)
        for i in range(counts.pop())
    ]


def _gather(outputs: Sequence[Any], device: Target, dim: int, name: str) -> Any:
    # What scatter passed by reference comes back by reference.
    whole = [flatten(output, is_leaf=_stays_whole)[0] for output in outputs]
    shared = set.intersection(*({id(leaf) for leaf in leaves} for leaves in whole))
    flat = [
        flatten(output, is_leaf=lambda container: id(container) in shared, sort_keys=True)
        for output in outputs
    ]
    structure = flat[0][1]
    for position, (_, other) in enumerate(flat[1:], 1):
        if mismatch := structure.mismatch(other, name):
            raise ConfigError(
                f"outputs 0 and {position} cannot be gathered: {mismatch}. "
                "Return the same keys and lengths from every device."
            )
    columns = zip(*(leaves for leaves, _ in flat), strict=True)
    return structure.rebuild(
        _join(column, device, dim, path)
        for column, path in zip(columns, structure.paths(name), strict=True)
    )


def _join(column: Sequence[Any], device: Target, dim: int, path: str) -> Any:
    first = column[0]
    if all(isinstance(leaf, Tensor) for leaf in column):
        return Gather.apply(device, dim, *column)
    if all(map(_is_other_sequence, column)):
        return type(first)(_gather([list(leaf) for leaf in column], device, dim, path))
    for position, leaf in enumerate(column):
        if not _equal(first, leaf):
            raise ConfigError(
                f"{path} is {_show(first)} in output 0 but {_show(leaf)} in output {position}. "
                "Only tensors are joined: return a tensor, or the same value, from every device."
            )
    return first


def _is_other_sequence(leaf: Any) -> bool:
    """Whether a leaf is a sequence with tensors in it, such as a deque."""
    if kind_of(leaf) != "leaf" or isinstance(leaf, (str, bytes, range)):
        return False
    return isinstance(leaf, Sequence) and holds_tensor(list(leaf))


def _equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return False
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    return bool(a == b)


def _show(leaf: Any) -> str:
    return "a tensor" if isinstance(leaf, Tensor) else f"{leaf!r:.80}"
