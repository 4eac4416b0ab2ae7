"""Sum micro-batches along one fixed binary tree, so that rounding does not depend on N.

A rank's contiguous run of micro-batches is a few whole subtrees: at most two of each height.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

_Term = TypeVar("_Term")


class Subtree(NamedTuple):
    """The subtree over micro-batches `start` to `start + length`, a power of two."""

    start: int
    length: int


class Tree(Generic[_Term]):
    """Takes subtrees from left to right, and adds two as soon as they are siblings.

    >>> tree = Tree(lambda left, right: f"({left}+{right})")
    >>> for number, name in enumerate("abcde"):
    ...     tree.push(Subtree(number, 1), name)
    >>> tree.total()
    '(((a+b)+(c+d))+e)'
    """

    def __init__(self, add: Callable[[_Term, _Term], _Term]) -> None:
        self._add = add
        self.subtrees: list[tuple[Subtree, _Term]] = []

    def push(self, subtree: Subtree, term: _Term) -> None:
        while self.subtrees and subtree.start % (2 * subtree.length) == subtree.length:
            if self.subtrees[-1][0] != Subtree(subtree.start - subtree.length, subtree.length):
                break
            left, earlier = self.subtrees.pop()
            subtree, term = Subtree(left.start, 2 * subtree.length), self._add(earlier, term)
        self.subtrees.append((subtree, term))

    def total(self) -> _Term:
        """Add up what is left, the smallest subtrees first."""
        _, total = self.subtrees.pop()
        while self.subtrees:
            total = self._add(self.subtrees.pop()[1], total)
        return total


def fold(subtrees: Iterable[tuple[Subtree, _Term]], add: Callable[[_Term, _Term], _Term]) -> _Term:
    """Return the sum of the subtrees of all ranks, given in any order."""
    tree = Tree(add)
    for subtree, term in sorted(subtrees, key=itemgetter(0)):
        tree.push(subtree, term)
    return tree.total()


@lru_cache(maxsize=16)
def additions(subtrees: tuple[Subtree, ...]) -> list[tuple[int, int]]:
    """Return `fold`'s steps as pairs: add the second term to the first. The sum ends up in the
    term that has micro-batch 0.

    >>> additions((Subtree(0, 2), Subtree(2, 1), Subtree(3, 1), Subtree(4, 2)))
    [(1, 2), (0, 1), (0, 3)]
    """
    pairs = []

    def record(left: int, right: int) -> int:
        pairs.append((left, right))
        return left

    fold(((subtree, place) for place, subtree in enumerate(subtrees)), record)
    return pairs
