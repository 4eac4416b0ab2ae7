"""Seed, save and put back the global generators of torch, NumPy and `random` as one.

This runs several times a step, so it takes the quick way into each generator.
"""

from __future__ import annotations

import ctypes
import pickle
import random
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch

_Item = TypeVar("_Item")

CPU = torch.device("cpu")

# A Mersenne Twister is 624 words and a position.
_TWISTER_BYTES = 625 * 4
_numpy: Any = np.random  # Its stubs lack the functions that swap the bit generator.


def _find_pythons_twister() -> Any:
    """Return the memory of `random`'s generator, if it lies where CPython keeps it.

    `getstate` makes 625 objects of it, which takes fifty times as long as a copy.
    """
    start, room = object.__basicsize__, type(_python).__mro__[1].__basicsize__
    if sys.implementation.name != "cpython" or room < start + _TWISTER_BYTES:
        return None
    memory = (ctypes.c_char * _TWISTER_BYTES).from_address(id(_python) + start)
    *words, position = _python.getstate()[1]
    return memory if memory.raw == struct.pack("625I", position, *words) else None


_python: Any = vars(random)["_inst"]
_pythons_twister = _find_pythons_twister()


def seed_all(seed: int, device: torch.device = CPU) -> None:
    """Seed every generator from 64 bits, `device`'s included."""
    # torch and NumPy run the same algorithm on 32 bits of seed: give each its own half.
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
    np.random.seed(seed >> 32)
    if type(generator := _numpy.get_bit_generator()) is not np.random.MT19937:
        _numpy.set_bit_generator(generator)  # Seeding any other kind keeps a spare deviate.
    random.seed(seed)
    if device != CPU and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class Snapshot:
    """The generators' state at one moment. As a context manager, it is put back on leaving."""

    __slots__ = ("_device", "_numpy", "_on_device", "_python", "_torch")

    def __init__(self, device: torch.device = CPU) -> None:
        self._device = None if device == CPU or device.type == "cpu" else device
        self._torch = torch.default_generator.get_state()
        self._numpy = _copy_numpy()
        if _pythons_twister is None:
            self._python: Any = random.getstate()
        else:
            self._python = _pythons_twister.raw, _python.gauss_next
        if self._device is not None:
            self._on_device = torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.default_generator.set_state(self._torch)
        _restore_numpy(self._numpy)
        if _pythons_twister is None:
            random.setstate(self._python)
        else:
            _pythons_twister.raw, _python.gauss_next = self._python
        if self._device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)

    def is_current(self) -> bool:
        """Say whether nothing has been drawn since."""
        now = Snapshot(self._device or CPU)
        return (
            now._python == self._python
            and torch.equal(now._torch, self._torch)
            and _numpy_bytes(now._numpy) == _numpy_bytes(self._numpy)
            and (self._device is None or torch.equal(now._on_device, self._on_device))
        )

    def digest(self) -> int:
        """Return a number that is equal where the states are."""
        words, spare = self._python[:2] if _pythons_twister else (b"", self._python)
        digest = zlib.crc32(_numpy_bytes(self._numpy), zlib.crc32(words + repr(spare).encode()))
        for state in (self._torch,) if self._device is None else (self._torch, self._on_device):
            digest = zlib.crc32(ctypes.string_at(state.data_ptr(), state.nbytes), digest)
        return digest

    def export(self) -> dict[str, Any]:
        """Return it in a form that `torch.load(weights_only=True)` reads."""
        numpy, python = self._numpy, self._python
        if type(numpy) is tuple:
            *key, position = struct.unpack("625I", numpy[2])
            twister = {"key": key, "pos": position}
            numpy = {"bit_generator": "MT19937", "state": twister, "has_gauss": 0, "gauss": 0.0}
        plain = {
            name: value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in numpy["state"].items()
        }
        if _pythons_twister is not None:
            position, *words = struct.unpack("625I", python[0])
            python = random.Random.VERSION, (*words, position), python[1]
        state = {"torch": self._torch, "numpy": {**numpy, "state": plain}, "python": python}
        if self._device is not None:
            state[self._device.type] = self._on_device
        return state

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.restore()


@lru_cache(maxsize=1)
def _twister_of(generator: Any) -> Any:
    """Return the memory of a NumPy generator's words. It lasts as long as the generator does."""
    return (ctypes.c_char * _TWISTER_BYTES).from_address(generator.ctypes.state_address)


def _copy_numpy() -> Any:
    generator = _numpy.get_bit_generator()
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    # `get_state` and `set_state` take a hundred times as long as copying the words.
    memory = _twister_of(generator)
    words = memory.raw
    # Normal deviates come in pairs, and the words do not hold a spare one. If there is one, it
    # is handed out without a change to them.
    deviate = np.random.standard_normal()
    if memory.raw == words:
        state = {**np.random.get_state(legacy=False), "has_gauss": 1, "gauss": deviate}
        np.random.set_state(state)
        return state
    twister = generator, memory, words
    _restore_numpy(twister)
    return twister


def _numpy_bytes(state: Any) -> bytes:
    return bytes(state[2]) if type(state) is tuple else pickle.dumps(state)


def _restore_numpy(state: Any) -> None:
    if type(state) is tuple:
        generator, memory, words = state
        memory.raw = words
        # This also drops a spare deviate.
        _numpy.set_bit_generator(generator)
    else:
        np.random.set_state(state)


def with_own_numbers(items: Iterable[_Item], seed: int, device: torch.device) -> Iterator[_Item]:
    """Iterate with a random stream of its own, which neither sees nor moves the caller's."""
    with Snapshot(device):
        seed_all(seed, device)
        iterator = iter(items)
        own = Snapshot(device)
    while True:
        with Snapshot(device):
            own.restore()
            try:
                item = next(iterator)
            except StopIteration:
                return
            own = Snapshot(device)
        yield item


def export_state(device: torch.device) -> dict[str, Any]:
    return Snapshot(device).export()


def import_state(state: dict[str, Any], device: torch.device) -> None:
    """Apply what `export_state` returned, here or on another rank or kind of device."""
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
