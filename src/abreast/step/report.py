"""The step report: all that the ranks tell each other in a step's one round."""

from __future__ import annotations

from typing import NamedTuple

from abreast.grad.reducer import Offer
from abreast.model.batch_norm import Statistics
from abreast.model.buffers import Key
from abreast.step.health import Findings
from abreast.step.means import Means


class Report(NamedTuple):
    """In a steady step it is the same on all ranks, and from one step to the next. So it costs
    no pickling, and its size does not grow with the number of ranks. Only `pace` and `point`
    vary."""

    offer: Offer = Offer()
    has_gradient: bool = False
    """Whether there was a backward pass, which leaving the loop early would lose."""
    is_counted: bool = False
    is_uncounted: bool = False
    """Whether a backward pass had `count=`, and whether one did not."""
    has_unread_counts: bool = False
    counts: tuple[float, ...] = ()
    """With a fixed order, each `count=`. They need not be whole, so they are added exactly."""
    findings: Findings | None = None
    means: tuple[Means, ...] = ()
    """In an audited step, the denominators in each piece's loss."""
    late_sums: tuple[float, ...] = ()
    """For a backward pass after the loop, numbers that show whether the ranks' losses differ."""
    statistics: Statistics | None = None
    changed_buffers: tuple[Key, ...] = ()
    has_news: bool = False
    """Whether the checkpoint coordinator has something to say, such as a request to stop."""
    point: object = None
    """What the coordinator needs the others to know, should they have to rescue the run."""
    pace: float = 0.0
    """With `balance`, the seconds that this rank takes for one unit of cost."""
    left_at: str | None = None
    """The line near which this rank left the loop early."""


def summarise(reports: list[Report]) -> Report:
    """Return a report in which each field is true if it is in any of these."""
    return Report._make(map(any, zip(*reports, strict=True)))
