"""What all ranks said in one round, in a form whose size does not grow with their number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class Answers(Generic[_Value]):
    """Ranks mostly say the same, so each value comes with the ranks that gave it.

    >>> notes = Answers([(range(2), {"a": 1}), (range(2, 3), {})])
    >>> notes.values(), notes.about("a").by_rank()
    ([{'a': 1}, {}], {0: 1, 1: 1})
    """

    __slots__ = ("groups", "total")

    def __init__(self, groups: list[tuple[Sequence[int], _Value]], total: float = 0.0) -> None:
        self.groups = groups
        self.total = total
        """The sum of the one number that each rank may give beside its value."""

    def __bool__(self) -> bool:
        return bool(self.groups)

    def values(self) -> list[_Value]:
        """Return each value at least once, the lowest rank's first."""
        return [value for _, value in self.groups]

    def by_rank(self) -> dict[int, _Value]:
        """Return every rank's value, in rank order. Ranks that agree share one object."""
        values = {rank: value for ranks, value in self.groups for rank in ranks}
        return {rank: values[rank] for rank in sorted(values)}

    def about(self: Answers[dict[Any, Any]], topic: Any) -> Answers[Any]:
        """Of answers that are dicts, keep the entry `topic`, from the ranks that have it."""
        if len(self.groups) == 1:  # As at most steps.
            ((ranks, note),) = self.groups
            return Answers([(ranks, note[topic])]) if topic in note else _NONE
        return Answers([(ranks, note[topic]) for ranks, note in self.groups if topic in note])


_NONE: Answers[Any] = Answers([])
Notes = Answers[dict[str, Any]]
"""What the ranks tell each other before they combine a gradient, by topic."""
