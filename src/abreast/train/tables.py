"""Spare the rows of a large gradient that are zero on every rank, as most of an embedding's are."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from abreast.comm.channel import Channel

LEAST_BYTES = 4 * 2**20
_LEAST_ROW_BYTES = 64
_MOST_USED = 0.25

_Parts = Sequence[dict[int, Tensor]]


class Tables:
    """Takes every large matrix on the CPU for a table, until its gradient once has many rows.

    In shared memory, an element's sum does not depend on where it lies. So this changes no bit.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._others: set[int] = set()
        self._used: dict[int, Tensor] = {}

    def scan(self, parameters: Mapping[int, Tensor], parts: _Parts) -> list[Tensor] | None:
        """Find the rows that this rank has used. If it has a table, return all but the others."""
        for number in {number for part in parts for number in part} - self._others:
            if self._may_be_table(number, parameters[number]):
                self._used[number] = _used_rows([part[number] for part in parts if number in part])
        if not self._used:
            return None
        places = {number: _places(used) for number, used in self._used.items()}
        return [_take(g, places[n]) if n in places else g for p in parts for n, g in p.items()]

    def exchange(
        self,
        parameters: Mapping[int, Tensor],
        parts: _Parts,
        add_up: Callable[[list[Tensor]], object],
    ) -> dict[int, Tensor]:
        """Sum the tables into the first of `parts`, and return that one's other gradients.

        It is a collective, and so is `add_up`. That gets a table's rows from each part, and
        leaves their sum over all ranks in the first.
        """
        total, scanned, self._used = parts[0], self._used, {}
        rest = dict(total)
        if self._channel.lane or self._others.issuperset(total):
            return rest
        for number in total:
            if not self._may_be_table(number, parameters[number]):
                self._others.add(number)
                continue
            gradients = [part[number] for part in parts]
            used = scanned[number] if number in scanned else _used_rows(gradients)
            self._channel.reduce(None, used, used, "max")
            places = _places(used)
            if len(places) > _MOST_USED * len(used):
                self._others.add(number)
                continue
            total[number] = rest.pop(number).contiguous()
            if len(places):
                rows = [_take(gradient, places) for gradient in gradients]
                add_up([row.view(-1) for row in rows])
                _as_bytes(total[number])[places] = _as_bytes(rows[0])
        return rest

    def forget(self) -> None:
        """Drop the last scan, since no `exchange` follows it."""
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


def _used_rows(gradients: list[Tensor]) -> Tensor:
    """Return a byte for each row, which is 0 only if all of that row's are, in each gradient."""
    return reduce(torch.maximum, (g.contiguous().view(torch.uint8).amax(1) for g in gradients))


def _places(used: Tensor) -> npt.NDArray[np.intp]:
    return np.flatnonzero(used.numpy() != 0)


def _take(gradient: Tensor, places: npt.NDArray[np.intp]) -> Tensor:
    return gradient.index_select(0, torch.from_numpy(places))


def _as_bytes(rows: Tensor) -> npt.NDArray[np.uint8]:
    """For NumPy, which puts a row in place in one go. `index_copy_` goes element by element."""
    return rows.view(torch.uint8).numpy()
