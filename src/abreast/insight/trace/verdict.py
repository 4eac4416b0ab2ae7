"""Say in plain words what holds a run back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from abreast.errors import name_ranks
from abreast.insight.trace.log import (
    ACTIVITIES,
    COMPUTING,
    EXCHANGING,
    LOADING,
    SAVING,
    WAITING,
    Seconds,
)
from abreast.insight.trace.timeline import Waste

_WORTH_SAYING = 0.15

_CUT_BY_LENGTH = (
    "Give the loader `lengths=` and `max_tokens=`, or a lower `max_tokens`, and pad each piece to "
    "its own longest sample in `collate_fn`. The batches and the gradient stay the same."
)
_OF_A_STRAGGLER = {
    LOADING: "Look for a slow disk, or samples that take longer to load there. `num_workers` lets "
    "loading run ahead.",
    COMPUTING: "Look for work that the others do not do (logging, `world.on_main`), for longer "
    "samples or more micro-batches, or for a busy or slow device. With micro-batches, "
    "`balance=True` gives a slow rank fewer.",
}
_OF_ALL = {
    LOADING: (
        "loading holds the run back",
        "Give the loader `num_workers`, or more of them, or prepare the samples beforehand.",
    ),
    WAITING: (
        "the ranks take turns at being late",
        "Their work varies from step to step. Give the loader `lengths=` and `max_tokens=` if "
        "samples differ in length, take larger batches, and leave each rank a core of its own.",
    ),
    EXCHANGING: (
        "exchanging holds the run back",
        "Take larger batches, so that there is more computing for each exchange, and log with a "
        "meter rather than with a collective at every step.",
    ),
    SAVING: (
        "saving holds the run back",
        "Save less often, and with `every=`, which writes in the background.",
    ),
}


class Finding(NamedTuple):
    headline: str
    advice: str = ""
    cost: float = 0.0
    """The share of the time that is at stake."""


def judge(shares: Seconds, waste: Waste | None = None) -> list[Finding]:
    """Return at least one finding, the costliest first. `shares` is by rank, then by activity.

    >>> judge(np.array([[0.1, 0.4, 0.5, 0, 0], [0.61, 0.39, 0, 0, 0]]))[0].headline
    'rank 1 is the straggler: 61% of its time is loading'
    """
    if absent := np.flatnonzero(~shares.any(1)).tolist():
        return [Finding(f"{name_ranks(absent)} never came through `abreast.init()`")]
    findings = *_of_shapes(shares, waste or Waste()), *_stragglers(shares), *_common_costs(shares)
    found = [f for f in findings if f.cost >= _WORTH_SAYING]
    balanced = f"nothing stands out: {shares[:, COMPUTING].mean():.0%} of the time is computing"
    return sorted(found, key=lambda finding: -finding.cost) or [Finding(balanced)]


def _of_shapes(shares: Seconds, waste: Waste) -> Iterator[Finding]:
    computing, waiting = shares[:, COMPUTING].mean(), shares[:, WAITING].mean()
    yield Finding(
        f"padding holds the run back: {waste.padding:.0%} of each piece is padding",
        _CUT_BY_LENGTH,
        waste.padding * computing,
    )
    idle = min(waste.idleness * (computing + waiting), waiting)
    yield Finding(
        f"the pieces are uneven: {idle:.0%} of the time is waiting for a rank with longer samples",
        _CUT_BY_LENGTH,
        idle,
    )


def _stragglers(shares: Seconds) -> Iterator[Finding]:
    waiting = shares[:, WAITING]
    is_late = waiting <= waiting.min() + np.ptp(waiting) / 4
    if is_late.all():
        return
    late, others = shares[is_late].mean(0), shares[~is_late].mean(0)
    activity = max(_OF_A_STRAGGLER, key=lambda either: late[either] - others[either])
    who = name_ranks(np.flatnonzero(is_late).tolist())
    verb, whose = ("is the straggler", "its") if is_late.sum() == 1 else ("are stragglers", "their")
    yield Finding(
        f"{who} {verb}: {late[activity]:.0%} of {whose} time is {ACTIVITIES[activity]}",
        f"The others wait for {others[WAITING]:.0%} of theirs. {_OF_A_STRAGGLER[activity]}",
        others[WAITING] - late[WAITING],
    )


def _common_costs(shares: Seconds) -> Iterator[Finding]:
    for activity, (headline, advice) in _OF_ALL.items():
        column = shares[:, activity]
        measure = f"{column.mean():.0%} of the time is {ACTIVITIES[activity]}"
        yield Finding(f"{headline}: {measure}", advice, column.min())
