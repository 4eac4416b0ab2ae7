"""Spare the rows of a large gradient that are zero on every rank, as most of an embedding's are."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from abreast.comm.channel import Channel

LEAST_BYTES = 4 * 2**20
_LEAST_ROW_BYTES = 64
_MOST_USED = 0.25


class Tables:
    """Takes every large matrix on the CPU for a table, until its gradient once has many rows.

    In shared memory, an element's sum does not depend on where it lies. So this changes no bit.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._others: set[int] = set()
        self._used: dict[int, Tensor] = {}

    def scan(self, parameters: Mapping[int, Tensor], own: dict[int, Tensor]) -> dict[int, Tensor]:
        """Find the rows that this rank has used. Return them, for each table in `own`."""
        if not self._others.issuperset(own):
            for number, gradient in own.items():
                if self._may_be_table(number, parameters[number]):
                    self._used[number] = _used_rows(gradient)
        return {n: _take(own[n], _places(used)) for n, used in self._used.items()}

    def reduce(
        self, parameters: Mapping[int, Tensor], gradients: dict[int, Tensor], scale: float
    ) -> dict[int, Tensor]:
        """Sum the tables among `gradients` in place, and return the rest. It is a collective."""
        rest, scanned, self._used = dict(gradients), self._used, {}
        if self._channel.lane or self._others.issuperset(gradients):
            return rest
        for number, gradient in gradients.items():
            if not self._may_be_table(number, parameters[number]):
                self._others.add(number)
                continue
            used = scanned[number] if number in scanned else _used_rows(gradient)
            self._channel.reduce(None, used, used, "max")
            places = _places(used)
            if len(places) > _MOST_USED * len(used):
                self._others.add(number)
                continue
            rows = _take(gradient, places)
            self._channel.reduce(None, rows, rows, "sum", scale)
            gradients[number] = rest.pop(number).contiguous()
            _as_bytes(gradients[number])[places] = _as_bytes(rows)
        return rest

    def forget(self) -> None:
        """Drop the last scan, since no `reduce` follows it."""
        self._used = {}

    def _may_be_table(self, number: int, parameter: Tensor) -> bool:
        return (
            number not in self._others
            and parameter.nbytes >= LEAST_BYTES
            and parameter.ndim == 2
            and parameter.is_cpu
            and parameter.is_floating_point()
            and parameter.is_contiguous()
            and parameter.nbytes >= _LEAST_ROW_BYTES * len(parameter)
        )


def _used_rows(gradient: Tensor) -> Tensor:
    """Return a byte for each row, which is 0 only if all of that row's are."""
    return gradient.contiguous().view(torch.uint8).amax(1)


def _places(used: Tensor) -> npt.NDArray[np.intp]:
    return np.flatnonzero(used.numpy() != 0)


def _take(gradient: Tensor, places: npt.NDArray[np.intp]) -> Tensor:
    return gradient.index_select(0, torch.from_numpy(places))


def _as_bytes(rows: Tensor) -> npt.NDArray[np.uint8]:
    """For NumPy, which puts a row in place in one go. `index_copy_` goes element by element."""
    return rows.view(torch.uint8).numpy()
