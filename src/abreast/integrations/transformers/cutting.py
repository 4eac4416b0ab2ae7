"""How a batch is cut into pieces, and how much the loss of each counts.

The stock Trainer runs a batch as micro-batches of `per_device_train_batch_size`. Where there are
enough for all ranks, those are the pieces, and any loss gives what it gives there. Otherwise they
are cut further, and a piece's loss counts for its share of the labels.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from abreast.errors import ConfigError

# Smaller pieces share out more evenly, and cost more passes.
_TOLERATED_LOAD = 1.25


class Plan(NamedTuple):
    batch_size: int
    forward_size: int
    """The samples in one of the stock Trainer's micro-batches."""
    micro_batch_size: int | None
    """Those in one of our pieces, or None if the ranks share one forward pass."""
    max_tokens: int | None

    @property
    def has_stock_groups(self) -> bool:
        """Whether the stock Trainer could form this batch, and each piece lies in one of its
        micro-batches. If not, a mean is taken over the whole batch."""
        return self.max_tokens is None and self.batch_size % self.forward_size == 0

    @property
    def is_stock(self) -> bool:
        return self.has_stock_groups and self.micro_batch_size == self.forward_size

    def passes(self, size: int) -> int:
        """Return the number of micro-batches that the stock Trainer makes of a batch."""
        return -(-size // self.forward_size)

    def group(self, piece_number: int) -> int:
        """Return the number of the mean that a piece is part of."""
        if not self.has_stock_groups:
            return 0
        return piece_number * (self.micro_batch_size or 0) // self.forward_size

    def remedy(self, ranks: int) -> str:
        return (
            f"Give each of the {ranks} processes a micro-batch, with a larger batch or a smaller "
            "`per_device_train_batch_size`. The same arguments then serve any fewer:\n\n"
            f"    Trainer(..., batch_size={self.forward_size * ranks})"
        )


def make_plan(
    batch_size: int, forward_size: int, max_tokens: int | None, ranks: int, bitwise: bool
) -> Plan:
    size = min(forward_size, batch_size)
    plan = Plan(batch_size, size, size, max_tokens)
    if (passes := plan.passes(batch_size)) >= ranks:
        return plan
    if bitwise:
        raise ConfigError(
            f"a batch of {batch_size} makes {passes} micro-batches of {size}, so some processes "
            f"would stand idle, and `bitwise` cannot cut them further. {plan.remedy(ranks)}"
        )
    if passes == 1 and max_tokens is None:
        return plan._replace(micro_batch_size=None)

    def shares_well(part: int) -> bool:
        pieces = -(-batch_size // part)
        load, least = -(-pieces // ranks) * part, -(-batch_size // ranks)
        return size % part == 0 and pieces >= ranks and load <= _TOLERATED_LOAD * least

    return plan._replace(micro_batch_size=next(filter(shares_well, range(size, 0, -1)), 1))


class Shares:
    """`pieces` has each piece's number, samples and labels, for the whole batch."""

    def __init__(self, plan: Plan, pieces: Sequence[tuple[int, int, int]]) -> None:
        self._plan, self._groups = plan, Counter[int]()
        for number, _, labels in pieces:
            self._groups[plan.group(number)] += labels
        self.labels = self._groups.total()
        self._size = sum(size for _, size, _ in pieces)
        self.follow_samples = all(
            labels * self._size == size * self.labels for _, size, labels in pieces
        )

    def of_sum(self, labels: int) -> float:
        """For a loss that the model has divided by the piece's `num_items_in_batch`."""
        return labels and labels / self.labels

    def of_mean(self, number: int, labels: int) -> float:
        """For a mean, of which the stock Trainer adds up one for each micro-batch."""
        means = self._plan.passes(self._size) / len(self._groups)
        return labels and means * labels / self._groups[self._plan.group(number)]
