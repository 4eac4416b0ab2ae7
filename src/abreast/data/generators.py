"""Find the random generators that a user's objects keep, and seed, save and restore them."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, islice
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.order.seeds import derive

_MOST_OBJECTS = 10_000
_MOST_ITEMS = 1024
_KINDS = (np.random.Generator, np.random.RandomState, torch.Generator, random.Random)
_LEAVES = (str, bytes, int, float, type(None), type, ModuleType, Tensor, np.ndarray, np.generic)
_GLOBAL = (torch.default_generator, vars(np.random.mtrand)["_rand"], vars(random)["_inst"])


def reachable(*roots: Any) -> Iterator[Any]:
    """Yield what `roots` hold, at any depth, up to a bound. Equal objects give one order."""
    numbers, seen = count(), dict[int, Any]()
    # One of few comes before one of many, or a list of samples would crowd out the transforms.
    queue = [(1, next(numbers), root) for root in roots]
    while queue and len(seen) < _MOST_OBJECTS:
        crowd, _, thing = heapq.heappop(queue)
        kind = type(thing)
        if id(thing) in seen or issubclass(kind, _LEAVES) or kind.__module__.startswith("abreast."):
            continue
        seen[id(thing)] = thing
        yield thing
        parts = [part for part in _parts(thing) if not issubclass(type(part), _LEAVES)]
        for part in parts[: max(_MOST_OBJECTS - len(queue), 16)]:
            heapq.heappush(queue, (crowd * len(parts), next(numbers), part))


def _parts(thing: Any) -> Iterator[Any]:
    """Yield what it holds, without running any code of the user's."""
    kind = type(thing)
    for container in (list, tuple):
        if issubclass(kind, container):
            yield from islice(container.__iter__(thing), _MOST_ITEMS)
    if issubclass(kind, dict):
        yield from islice(dict.values(thing), _MOST_ITEMS)
    elif kind is partial:
        yield from (thing.func, thing.args, thing.keywords)
    elif kind is FunctionType:
        yield thing.__defaults__
        for cell in thing.__closure__ or ():
            with suppress(ValueError):  # An empty cell.
                yield cell.cell_contents
    elif kind in (MethodType, type(len)):
        yield thing.__self__
    elif kind.__module__ != "builtins" and not issubclass(kind, _KINDS):
        yield from attributes(thing).values()
        for member in (member for base in kind.__mro__[:-1] for member in vars(base).values()):
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):  # An empty slot.
                    yield member.__get__(thing)
            elif issubclass(type(member), _KINDS):
                yield member


def attributes(thing: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if type(found) is dict else {}


def among(things: Iterable[Any]) -> list[Any]:
    """Return those that are generators with a state, other than the global ones."""
    return [
        thing
        for thing in things
        if issubclass(type(thing), _KINDS)
        and not isinstance(thing, random.SystemRandom)
        and not any(thing is common for common in _GLOBAL)
    ]


def export_state(generator: Any) -> Any:
    """Return its state as plain values, which `==` compares and a checkpoint can hold."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    return _without_arrays(_get_state(generator))


def import_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        state = torch.as_tensor(state, dtype=torch.uint8, device="cpu")
    _set_state(generator, state)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seeder(generator: Any) -> Callable[[int], Any]:
    if isinstance(generator, torch.Generator):
        return generator.manual_seed
    if isinstance(generator, random.Random):
        return generator.seed
    state = _get_state(generator)
    if isinstance(generator, np.random.Generator):
        kind, rest = type(generator.bit_generator), {}
    elif state["bit_generator"] == "MT19937":
        return lambda seed: generator.seed(seed >> 32)
    else:
        kind, rest = getattr(np.random, state["bit_generator"]), {"has_gauss": 0, "gauss": 0.0}
    return lambda seed: _set_state(generator, {**kind(seed).state, **rest})


class OwnGenerators:
    """Seeds generators apart, except those found in one state, as an image's and its mask's are.

    As a context manager, it puts their states back on leaving.
    """

    def __init__(self, generators: Sequence[Any]) -> None:
        self._generators = generators
        groups: dict[str, int] = {}
        self._seeders = [
            (groups.setdefault(repr(export_state(generator)), len(groups)), _seeder(generator))
            for generator in generators
        ]
        self._before: list[Any] = []

    def __len__(self) -> int:
        return len(self._generators)

    def seed(self, seed: int) -> None:
        for group, seeder in self._seeders:
            seeder(derive(seed, group))

    def __enter__(self) -> None:
        self._before = [_get_state(generator) for generator in self._generators]

    def __exit__(self, *exception: object) -> None:
        for generator, state in zip(self._generators, self._before, strict=True):
            _set_state(generator, state)
