"""Find where a run parts from the reference run by more than rounding."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from abreast.insight.check.records import GRADIENT, STEPPED
from abreast.insight.check.runs import Run, Turn

_GROSS = 0.3
# Nudged runs are two samples of what rounding can do, not its limit.
_MARGIN = 3
# Where a gradient is nothing but rounding, another way to sum it may be many times as rough.
_MARGIN_IF_FAINT = 100


class Parting(NamedTuple):
    """One step at which two runs differ."""

    place: int
    """How many steps, of all optimizers, came before it."""
    reference: Turn
    other: Turn
    tensors: dict[tuple[str, str], float]
    """Those that differ, by kind and name, in the order in which the step brought them about."""
    settings: list[str]
    has_other_samples: bool

    def of_kind(self, kind: str) -> dict[str, float]:
        return {name: size for (found, name), size in self.tensors.items() if found == kind}

    @property
    def is_beyond_doubt(self) -> bool:
        """Whether rounding could not have done this, however much the model magnifies it."""
        if self.has_other_samples or self.settings or self.other.main.bitwise:
            return True
        everything = self.other.differences().items()
        gradients = [size for (kind, _), size in everything if kind in (GRADIENT, STEPPED)]
        return statistics.median_low(gradients or [0]) > _GROSS or math.inf in self.tensors.values()


def rounding(epsilon: float) -> float:
    """Return the difference that needs no explaining: in the last third of the digits.

    >>> f"{rounding(2**-23):.0e} in float32, {rounding(2**-7):.0e} in bfloat16"
    '2e-05 in float32, 4e-02 in bfloat16'
    """
    return float(epsilon ** (2 / 3))


def find_partings(reference: Run, other: Run, nudged: Sequence[Run] = ()) -> list[Parting]:
    """Return the steps that differ, among those that both runs took.

    A difference is excused if one of the `nudged` runs shows a like one in the same place.
    """
    found = []
    for place, (theirs, ours) in enumerate(zip(reference.turns, other.turns, strict=False)):
        allowed = 0.0 if ours.main.bitwise else rounding(ours.intake.epsilon)
        noises = [run.turns[place].differences() for run in nudged if place < len(run.turns)]
        tensors = {}
        for (kind, name), size in ours.differences().items():
            is_faint = kind in (GRADIENT, STEPPED) and name in theirs.main.faint
            noise = max((_finite(seen.get((kind, name), 0)) for seen in noises), default=0)
            if size > allowed + noise * (_MARGIN_IF_FAINT if is_faint else _MARGIN):
                tensors[kind, name] = size
        parting = Parting(
            place,
            theirs,
            ours,
            tensors,
            _other_settings(theirs, ours),
            _other_samples(theirs, ours),
        )
        if parting.tensors or parting.settings or parting.has_other_samples:
            found.append(parting)
    return found


def _finite(size: float) -> float:
    return size if math.isfinite(size) else 0.0


def _other_settings(theirs: Turn, ours: Turn) -> list[str]:
    # A schedule may follow the loss, and so its rounding.
    allowed = rounding(ours.intake.epsilon)
    return [
        name
        for name, values in theirs.main.settings.items()
        if not all(
            math.isclose(value, own, rel_tol=allowed)
            for step in ours.ranks
            for value, own in zip(values, step.settings.get(name, values), strict=False)
        )
    ]


def _other_samples(theirs: Turn, ours: Turn) -> bool:
    # Outside the loop, the samples are only a guess from the model's first argument.
    one, other = theirs.intake, ours.intake
    return one.source != "outside" and (one.samples, one.indices) != (other.samples, other.indices)
