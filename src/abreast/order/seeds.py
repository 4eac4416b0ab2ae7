"""Derive unrelated seeds from one seed and a place in the run."""

from __future__ import annotations

from enum import IntEnum

import numpy as np
import numpy.typing as npt

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB


class Purpose(IntEnum):
    """What a seed is for. Two purposes never share random numbers."""

    SHUFFLE = 1
    SAMPLER = 2
    SAMPLE = 3
    COLLATE = 4
    LOOP = 5
    MAP = 6
    SOURCE = 7


def derive(*parts: int) -> int:
    """Hash whole numbers into 64 bits. Unlike a sum, it tells seed 0, epoch 1 from the reverse.

    >>> derive(0, 1) != derive(1, 0)
    True
    """
    state = 0
    for part in parts:
        # The finalizer of SplitMix64.
        state = ((state ^ part) + _GOLDEN) & _MASK
        state = ((state ^ (state >> 30)) * _FIRST) & _MASK
        state = ((state ^ (state >> 27)) * _SECOND) & _MASK
        state ^= state >> 31
    return state


def derive_each(key: int, parts: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """Extend `key` by each of `parts` at once.

    >>> int(derive_each(derive(7), np.array([3], np.uint64))[0]) == derive(7, 3)
    True
    """
    state = parts ^ np.uint64(key)
    state += np.uint64(_GOLDEN)
    for shift, factor in (30, _FIRST), (27, _SECOND):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state
