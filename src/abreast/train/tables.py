"""Spare the rows of a large gradient that are zero on every rank, as most of an embedding's are."""

from __future__ import annotations

from collections.abc import Mapping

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
        self._is_worthwhile = channel.size > 1 and channel.lane is None
        self._others: set[int] = set()
        self._used: dict[int, Tensor] = {}

    def scan(self, parameters: Mapping[int, Tensor], own: dict[int, Tensor]) -> dict[int, Tensor]:
        """Find the rows that this rank has used. Return the gradients without the other rows."""
        self.forget()
        if self._is_worthwhile and not self._others.issuperset(own):
            for number, gradient in own.items():
                if self._may_be_table(number, parameters[number]) and not gradient.is_sparse:
                    self._used[number] = _used_rows(gradient)
        return own | {n: own[n].index_select(0, _places(used)) for n, used in self._used.items()}

    def reduce(
        self, parameters: Mapping[int, Tensor], gradients: Mapping[int, Tensor], scale: float
    ) -> dict[int, Tensor]:
        """Sum the tables among `gradients` in place, and return the rest. It is a collective."""
        rest, scanned, self._used = dict(gradients), self._used, {}
        if not self._is_worthwhile or self._others.issuperset(gradients):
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
            rows = gradient.index_select(0, places)
            self._channel.reduce(None, rows, rows, "sum", scale)
            rest.pop(number).index_copy_(0, places, rows)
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


def _places(used: Tensor) -> Tensor:
    return torch.from_numpy(used.numpy().astype(bool).nonzero()[0])
