"""What samplers and streams carry from one epoch to the next, so that an epoch can be replayed.

That is their generators, their `state_dict`, and plain attributes such as a counter or a list
that is shuffled in place. A `state_dict` alone will not do: many leave something out, or hold
the place of an iterator that is gone.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Sampler

from abreast.data import generators
from abreast.data.source import forward_epoch, is_stateful

_SCALARS = {type(None), bool, int, float, str}
_MOST_KEYS = 64
_MOST_NUMBERS = 2**24
_OTHER = object()
"""Stands for a value that is not plain."""


class Carried:
    """`owners` decide an order: samplers, a stream, or the user's `DataLoader`."""

    def __init__(self, *owners: Any) -> None:
        roots = [owner for owner in owners if owner is not None]
        found = list(generators.reachable(*roots))
        self._generators = generators.among(found)
        self._owners = [
            thing
            for thing in found
            if not isinstance(thing, DataLoader)
            and (issubclass(type(thing), (Sampler, IterableDataset)) or _is_among(thing, roots))
        ]
        # Only what has changed since is saved, or a stream's whole data would be.
        self._as_made = [_plain_attributes(owner) for owner in self._owners]

    def take(self) -> dict[str, Any]:
        """Return the present state. It is empty if nothing is carried."""
        changes = {}
        for number, (owner, made) in enumerate(zip(self._owners, self._as_made, strict=True)):
            changed = {
                name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
                for name, value in _plain_attributes(owner).items()
                if not _is_same(value, made.get(name, _OTHER))
            }
            if changed:
                changes[number] = changed
        state = {
            "generators": [generators.export_state(g) for g in self._generators],
            "state_dicts": {
                number: copy.deepcopy(owner.state_dict())
                for number, owner in enumerate(self._owners)
                if is_stateful(owner)
            },
            "attributes": changes,
        }
        return {key: value for key, value in state.items() if value}

    def fits(self, state: Mapping[str, Any]) -> bool:
        return len(state.get("generators", ())) == len(self._generators)

    def from_torch_generators(self, states: list[Tensor]) -> dict[str, Any]:
        """Return the state that the first format meant, which had only samplers' `generator=`."""
        owned = [getattr(owner, "generator", None) for owner in self._owners]
        saved = dict(zip(map(id, generators.among(owned)), states, strict=False))
        now = [saved.get(id(g), generators.export_state(g)) for g in self._generators]
        return self.take() | {"generators": now}

    def put(self, state: Mapping[str, Any]) -> None:
        for number, owner in enumerate(self._owners):
            epoch = getattr(owner, "epoch", None)
            if number in state.get("state_dicts", ()) and is_stateful(owner):
                owner.load_state_dict(copy.deepcopy(state["state_dicts"][number]))
            values = self._as_made[number] | state.get("attributes", {}).get(number, {})
            for name, value in values.items():
                _assign(generators.attributes(owner), name, value)
            # That is for whoever calls `set_epoch` to say, and they may have said it already.
            if type(epoch) is int and owner.epoch != epoch:
                forward_epoch(epoch, owner)
        for generator, saved in zip(self._generators, state.get("generators", ()), strict=False):
            generators.import_state(generator, saved)

    def seed(self, seed: int) -> None:
        generators.OwnGenerators(self._generators).seed(seed)


def _is_among(thing: Any, things: list[Any]) -> bool:
    return any(thing is other for other in things)


def _plain_attributes(owner: Any) -> dict[str, Any]:
    # A sampler's dataset may be a list, and is no state of the sampler's.
    own = generators.attributes(owner).items()
    copies = {name: _copy(value) for name, value in own if name not in ("data_source", "dataset")}
    return {name: value for name, value in copies.items() if value is not _OTHER}


def _copy(value: Any, depth: int = 4) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is np.ndarray and value.ndim <= 1 and value.dtype.kind in "biuf":
        return value.copy() if value.size <= _MOST_NUMBERS else _OTHER
    if kind is Tensor and value.ndim <= 1 and value.is_cpu and value.layout is torch.strided:
        return value.detach().clone() if value.numel() <= _MOST_NUMBERS else _OTHER
    if kind in (list, tuple) and set(map(type, value)) <= _SCALARS:
        return kind(value)
    is_small_dict = kind is dict and len(value) <= _MOST_KEYS and set(map(type, value)) <= _SCALARS
    if not depth or not (kind in (list, tuple) or is_small_dict):
        return _OTHER
    copies = []
    for item in value.values() if is_small_dict else value:
        is_sample = type(item) in (np.ndarray, Tensor) or (type(item) is dict and not is_small_dict)
        copies.append(_OTHER if is_sample else _copy(item, depth - 1))
        if copies[-1] is _OTHER:
            return _OTHER
    return dict(zip(value, copies, strict=True)) if is_small_dict else kind(copies)


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        return one.dtype == other.dtype and torch.equal(one, other)
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


def _assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    """Keep the object where it can be kept, since the script or a worker may hold it too."""
    now = attributes.get(name, _OTHER)
    if isinstance(now, np.ndarray) and isinstance(value, Tensor):
        value = value.numpy()
    if _is_same(_copy(now), value):
        return
    if isinstance(now, Tensor) and isinstance(value, Tensor) and now.shape == value.shape:
        now.detach().copy_(value)
    elif isinstance(now, list) and isinstance(value, list):
        now[:] = copy.deepcopy(value)
    else:
        attributes[name] = copy.deepcopy(value)
