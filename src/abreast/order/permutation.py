"""A shuffle that can be read at any position, in constant memory."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from abreast.order.seeds import derive, derive_each

# A Feistel network on a few bits reaches only some orders, so small sets are sorted by hash.
_SORTED_UP_TO = 4096
_ROUNDS = 8


def shuffled(size: int, key: int, start: int, stop: int) -> list[int]:
    """Return positions `start` to `stop` of the permutation of `range(size)` that `key` picks.

    >>> sorted(shuffled(5, 7, 0, 2) + shuffled(5, 7, 2, 5))
    [0, 1, 2, 3, 4]
    """
    if size <= _SORTED_UP_TO:
        order = np.argsort(derive_each(key, np.arange(size, dtype=np.uint64)), kind="stable")
        return list(order[start:stop].tolist())

    bits = (size - 1).bit_length()
    indices = _scramble(np.arange(start, min(stop, size), dtype=np.uint64), bits, key)
    # The network permutes all numbers of that many bits. Follow each one's cycle until it is
    # back in range, which takes under two steps on average.
    outside = np.flatnonzero(indices >= np.uint64(size))
    while outside.size:
        indices[outside] = _scramble(indices[outside], bits, key)
        outside = outside[indices[outside] >= np.uint64(size)]
    return list(indices.tolist())


def _scramble(numbers: npt.NDArray[np.uint64], bits: int, key: int) -> npt.NDArray[np.uint64]:
    """Apply a Feistel network whose halves may differ in width by one bit."""
    low_bits = bits // 2
    high_bits = bits - low_bits
    high, low = numbers >> np.uint64(low_bits), numbers & np.uint64(2**low_bits - 1)
    for turn in range(0, _ROUNDS, 2):
        high ^= derive_each(derive(key, turn), low) >> np.uint64(64 - high_bits)
        low ^= derive_each(derive(key, turn + 1), high) >> np.uint64(64 - low_bits)
    return np.asarray((high << np.uint64(low_bits)) | low)
