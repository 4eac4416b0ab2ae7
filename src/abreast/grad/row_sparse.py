"""Spare the rows of a large gradient that are zero on every rank, as most of an embedding's are."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from abreast.comm.backends import compiled
from abreast.comm.group import Group
from abreast.grad.layout import Gradients, Packed, Slot, divide

LEAST_BYTES = 4 * 2**20
_LEAST_ROW_BYTES = 64
_MOST_USED = 0.25

Masks = dict[int, Tensor]
"""For some parameters, a byte for each row, which is 0 only if that row's gradient is."""
_Rows = npt.NDArray[np.intp]


class RowBucket(NamedTuple):
    """A bucket of the rows of one gradient that some rank has used."""

    slots: tuple[Slot]
    rows: _Rows
    parameter: Tensor
    reduce_dtype: torch.dtype

    def pack(self, gradients: Mapping[int, Tensor | None], *, in_place: bool = False) -> Packed:
        gradient = gradients.get(self.slots[0].number)
        if gradient is None:
            gradient = torch.zeros_like(self.parameter, dtype=self.reduce_dtype)
        gradient = gradient.to_dense().contiguous()
        return Packed(_take(gradient, self.rows).view(-1), [gradient])

    def unpack(self, packed: Packed, divisor: float | Tensor, into: Gradients) -> None:
        row, (gradient,) = packed
        # NumPy puts a row in place in one go, where `index_copy_` goes element by element.
        sums = divide(row, divisor).view(-1, gradient.shape[1])
        gradient.view(torch.uint8).numpy()[self.rows] = sums.view(torch.uint8).numpy()
        into[self.slots[0].number] = gradient.to(self.parameter.dtype)


class RowSparse:
    """Takes every large matrix on the CPU for an embedding, until it once has many rows in use."""

    def __init__(self) -> None:
        self._others: set[int] = set()

    def scan(
        self, parameters: Mapping[int, Tensor], numbers: Collection[int], terms: Sequence[Gradients]
    ) -> Masks:
        """Find the rows that this rank has used."""
        if self._others.issuperset(numbers):
            return {}
        candidates = (number for number in numbers if self._may_be_one(number, parameters[number]))
        return {number: _used_rows(parameters[number], number, terms) for number in candidates}

    def agree(
        self,
        group: Group,
        parameters: Mapping[int, Tensor],
        numbers: Collection[int],
        terms: Sequence[Gradients],
        scanned: Masks,
    ) -> dict[int, _Rows]:
        """Return the rows that any rank has used, where they are few. This is a collective."""
        if self._others.issuperset(numbers):
            return {}
        found = {}
        for number in numbers:
            if self._may_be_one(number, parameter := parameters[number]):
                used = (
                    scanned[number] if number in scanned else _used_rows(parameter, number, terms)
                )
                group.all_reduce(None, used, used, "max")
                if len(rows := _places(used)) <= _MOST_USED * len(used):
                    found[number] = rows
        self._others.update(number for number in numbers if number not in found)
        return found

    def _may_be_one(self, number: int, parameter: Tensor) -> bool:
        return (
            number not in self._others
            and parameter.nbytes >= LEAST_BYTES
            and parameter.ndim == 2
            and parameter.is_cpu
            and parameter.is_floating_point()
            and parameter.is_contiguous()
            and parameter.nbytes >= _LEAST_ROW_BYTES * len(parameter)
        )


def bucket_of(number: int, rows: _Rows, parameter: Tensor, dtype: torch.dtype) -> RowBucket:
    return RowBucket(
        (Slot(number, parameter.shape, parameter.stride(), 0),), rows, parameter, dtype
    )


def without_zeros(terms: Sequence[Gradients], masks: Masks) -> list[Tensor]:
    """Return all of these gradients but their unused rows, which is quicker to go through."""
    places = {number: _places(used) for number, used in masks.items()}
    return [_take(g, places[n]) if n in places else g for term in terms for n, g in term.items()]


def _used_rows(parameter: Tensor, number: int, terms: Sequence[Gradients]) -> Tensor:
    used, module = torch.zeros(len(parameter), dtype=torch.uint8, device="cpu"), compiled.load()
    for gradient in (term[number].to_dense().contiguous() for term in terms if number in term):
        words, rest = divmod(gradient.nbytes // len(used), 8)
        if module is not None and not rest and gradient.data_ptr() % 8 == 0:
            module.mark_rows(used.data_ptr(), gradient.data_ptr(), len(used), words)
        else:
            torch.maximum(used, gradient.view(torch.uint8).amax(1), out=used)
    return used


def _places(used: Tensor) -> _Rows:
    return np.flatnonzero(used.numpy() != 0)


def _take(gradient: Tensor, rows: _Rows) -> Tensor:
    return gradient.index_select(0, torch.from_numpy(rows))
