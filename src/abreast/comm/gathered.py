"""What all ranks sent in one round, in a form whose size does not grow with their number."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

_Value = TypeVar("_Value")
_Part = TypeVar("_Part")


class Gathered(Generic[_Value]):
    """Ranks mostly send the same, so each value comes once, with the ranks that sent it.

    >>> words = Gathered(["ab", ""], [range(2), range(2, 3)])
    >>> words.by_rank(), words.select(len).by_rank()
    ({0: 'ab', 1: 'ab', 2: ''}, {0: 2, 1: 2})
    """

    __slots__ = ("senders", "total", "values")

    def __init__(
        self, values: list[_Value], senders: list[Sequence[int]], total: float = 0.0
    ) -> None:
        self.values = values
        """Each at least once, the lowest rank's first."""
        self.senders = senders
        self.total = total
        """The sum of the one number that each rank may send beside its value."""

    def __bool__(self) -> bool:
        return bool(self.values)

    def by_rank(self) -> dict[int, _Value]:
        """Return every rank's value, in rank order. Ranks that agree share one object."""
        pairs = zip(self.senders, self.values, strict=True)
        values = {rank: value for ranks, value in pairs for rank in ranks}
        return {rank: values[rank] for rank in sorted(values)}

    def select(self, part: Callable[[_Value], _Part | None]) -> Gathered[_Part]:
        """Return a part of each value, from the ranks where that part is not empty."""
        values, senders = [], []
        for ranks, value in zip(self.senders, self.values, strict=True):
            if chosen := part(value):
                values.append(chosen)
                senders.append(ranks)
        return Gathered(values, senders)
