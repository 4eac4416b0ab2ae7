"""Restore a plain dict's values in place, at any depth, since the script may hold them too."""

from __future__ import annotations

from argparse import Namespace
from collections import deque
from collections.abc import Hashable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from abreast.comm.codec import is_plain
from abreast.model.replicate import is_distributed_tensor
from abreast.shard.slices import local


def is_learned(value: Any) -> bool:
    if isinstance(value, Parameter):
        return True
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


class Filler:
    """Fills each object once. Two places may share one now, and have held two when saved.

    A dict of the best weights, for one, often starts as a view of the model's own. So `taken`
    lists the tensors that are loaded by other means.
    """

    def __init__(self, taken: Iterable[Tensor]) -> None:
        self._filled: dict[Hashable, Any] = {_identity(tensor): tensor for tensor in taken}

    def fill(self, current: Any, saved: Any) -> Any:
        """Return what holds the saved value: `current` if it can, or else a new object."""
        if isinstance(current, Tensor) and isinstance(saved, Tensor):
            return self._tensor(current, saved)
        if type(current) is not type(saved) and not _is_mapping_for(current, saved):
            return saved
        if type(current) is tuple:
            return tuple(self._items(current, saved))
        if not isinstance(
            current, (dict, list, set, deque, np.ndarray, Namespace, SimpleNamespace)
        ):
            return saved
        if not self._take(current):
            return current if _is_equal(current, saved) else saved
        if isinstance(current, np.ndarray):
            if (current.shape, current.dtype) != (saved.shape, saved.dtype):
                return saved
            if not current.flags.writeable:
                return saved
            current[...] = saved
        elif isinstance(current, (Namespace, SimpleNamespace)):
            self._mapping(vars(current), vars(saved))
        elif isinstance(current, dict):
            self._mapping(current, saved)
        elif isinstance(current, set):
            current.clear()
            current.update(saved)
        else:
            items = self._items(current, saved)
            current.clear()
            current.extend(items)
        return current

    def _items(self, current: Iterable[Any], saved: Iterable[Any]) -> list[Any]:
        present = iter(current)
        return [self.fill(next(present, None), item) for item in saved]

    def _mapping(self, current: dict[Any, Any], saved: dict[Any, Any]) -> None:
        items = {key: self.fill(current.get(key), item) for key, item in saved.items()}
        current.clear()
        for key, item in items.items():
            current[key] = item

    def _tensor(self, current: Tensor, saved: Tensor) -> Tensor:
        if is_distributed_tensor(current) and is_distributed_tensor(saved):
            own = local(current).requires_grad_(is_learned(current))
            return current if self._tensor(own, local(saved)) is own else saved
        if is_distributed_tensor(current):  # What was saved has another shape.
            return saved
        is_alike = is_plain(current) and is_plain(saved) and current.shape == saved.shape
        if not is_learned(current):
            is_alike = is_alike and current.dtype == saved.dtype and not current.requires_grad
            is_alike = is_alike and 0 not in current.stride()  # An expanded one has no room.
        if is_alike and (self._take(current) or is_learned(current)):
            with torch.inference_mode(current.is_inference()), torch.no_grad():
                return current.copy_(saved)
        saved = saved if current.is_meta else saved.to(current.device)
        return current if is_alike and current.equal(saved) else saved

    def _take(self, value: Any) -> bool:
        # Holding the value keeps its address from being used again.
        is_new = _identity(value) not in self._filled
        self._filled.setdefault(_identity(value), value)
        return is_new


def _identity(value: Any) -> Hashable:
    value = local(value) if is_distributed_tensor(value) else value
    if type(value) in (Tensor, Parameter) and is_plain(value):
        return value.device, value.data_ptr()
    return id(value)


def _is_mapping_for(current: Any, saved: Any) -> bool:
    return isinstance(current, dict) and isinstance(saved, dict)


def _is_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return is_plain(one) and is_plain(other) and one.cpu().equal(other)
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, (Namespace, SimpleNamespace)):
        return _is_equal(vars(one), vars(other))
    if isinstance(one, dict):
        return _is_equal(list(one.items()), list(other.items()))
    if isinstance(one, (list, tuple, deque)):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    return bool(one == other)
