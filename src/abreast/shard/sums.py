"""Add up the slices of gradients that come to their owner."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from abreast.grad.layout import Gradients
from abreast.grad.reducer import add_gradients
from abreast.grad.tree import Subtree, fold
from abreast.shard.block import Block


class Leaf(NamedTuple):
    """A gradient's place in the fixed order."""

    piece: int
    turn: int
    """How many gradients that piece has given the same parameters before."""


class Sums:
    """Without leaves there is one running sum. With them, each parameter has the tree that
    `replicate` adds along, and a further tree for each further turn."""

    def __init__(self) -> None:
        self._running: Gradients = {}
        self._trees: dict[tuple[int, int], _Tree] = {}
        self._under_way: set[int] = set()
        self._finished: set[int] = set()

    def add(
        self,
        block: Block,
        numbers: Sequence[int],
        rows: Sequence[Tensor],
        leaves: Sequence[Leaf | None],
    ) -> None:
        """Take in one row from each sender. This uses them up, and keeps only the first."""
        if leaves[0] is None:
            for row in rows[1:]:
                rows[0].add_(row)
            add_gradients(self._running, block.unpack(numbers, rows[0]))
            return
        for row, leaf in zip(rows, leaves, strict=True):
            assert leaf is not None
            self._under_way.add(leaf.piece)
            for number, term in block.unpack(numbers, row).items():
                if (key := (leaf.turn, number)) not in self._trees:
                    self._trees[key] = _Tree()
                    self._trees[key].skip(self._finished)
                self._trees[key].push(leaf.piece, term)

    def end_pieces(self) -> None:
        """The pieces that have sent something will send no more, so nothing need wait for them."""
        for tree in self._trees.values():
            tree.skip(self._under_way)
        self._finished |= self._under_way
        self._under_way = set()

    def total(self, pieces: int) -> Gradients:
        total = self._running
        for key in sorted(self._trees):
            add_gradients(total, {key[1]: self._trees.pop(key).total(pieces)})
        return total


class _Tree:
    """Takes leaves in any order, and adds two subtrees as soon as both are there."""

    def __init__(self) -> None:
        self._subtrees: dict[Subtree, Tensor | None] = {}
        self._pieces: set[int] = set()

    def push(self, piece: int, term: Tensor | None) -> None:
        self._pieces.add(piece)
        start, length = piece, 1
        while (sibling := Subtree(start ^ length, length)) in self._subtrees:
            other = self._subtrees.pop(sibling)
            term = _add(term, other) if start < sibling.start else _add(other, term)
            start, length = start & ~length, 2 * length
        self._subtrees[Subtree(start, length)] = term

    def skip(self, pieces: Iterable[int]) -> None:
        for piece in pieces:
            if piece not in self._pieces:
                self.push(piece, None)

    def total(self, pieces: int) -> Tensor:
        self.skip(range(pieces))
        total = fold(self._subtrees.items(), _add)
        assert total is not None
        return total


def _add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    return right if left is None else left if right is None else left.add_(right)
