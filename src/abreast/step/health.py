"""Run the checks for what goes wrong in silence. What they find rides in the step report."""

from __future__ import annotations

from collections import deque
from operator import attrgetter
from typing import Any, NamedTuple

from abreast.comm.fingerprint import Call
from abreast.comm.gathered import Gathered
from abreast.comm.scope import Scope
from abreast.grad.reducer import Reduction
from abreast.model.replicas import Replicas
from abreast.pieces import Loop
from abreast.runtime import readback
from abreast.step import drift, finite

_CHECK_EVERY = 50
_FIRST_CHECKS = (2, 3, 5, 10)
_COMPARE = Call("the comparison of the replicas")
_LAG = 2
"""An accelerator's findings are read so many steps later, when it is long through with them."""
_TRACE = Call("the search for a gradient that is not finite")


class Findings(NamedTuple):
    moment: str
    """The step that they are about."""
    not_finite: finite.Finding | None
    checksums: drift.Checksums | None


class Health:
    def __init__(self, scope: Scope, replicas: Replicas) -> None:
        self._scope, self._replicas = scope, replicas
        self._weights = drift.Weights(replicas)
        self._has_warned = False
        self._steps = self._passes = self._first = 0
        self._pending: deque[tuple[str, finite.Search | None, drift.Reading | None]] = deque()

    def wants_check(self) -> bool:
        """Say whether to look for gradients that are not finite. It is the same on all ranks."""
        return not (self._has_warned or self._replicas.expects_overflow)

    def examine(self, work: Reduction, loop: Loop | None) -> Findings | None:
        """Look at this rank's own gradients and weights, before they mix with the others'."""
        scope, search, reading = self._scope, None, None
        is_late = readback.runs_ahead(scope.device) and not scope.alone
        self._passes += loop is None
        if work.check and work.sent:
            terms = [work.sent, *(work.terms if work.unchecked != () else ())]
            search = finite.search(terms, None, loop, is_late)
        elif work.check and work.unchecked != ():
            search = finite.search(work.terms, work.unchecked, loop, is_late)
        if scope.size > 1 and not self._replicas.parameters.is_empty():
            self._steps += 1
            if self._steps % _CHECK_EVERY == 0 or self._steps - self._first in _FIRST_CHECKS:
                reading = self._weights.read(loop)
        if not (is_late or search or reading):
            return None
        moment = self._moment(loop)
        if is_late:
            self._pending.append((moment, search, reading))
            if len(self._pending) <= _LAG:
                return None
            moment, search, reading = self._pending.popleft()
        not_finite = search() if search and not self._has_warned else None
        return (
            Findings(moment, not_finite, reading and reading()) if not_finite or reading else None
        )

    def judge(self, findings: Gathered[Findings]) -> None:
        """Warn of a gradient that is not finite, and raise if the replicas have drifted apart."""
        moment = findings.values[0].moment
        self._tell(findings.select(attrgetter("not_finite")), moment)
        drift.compare(findings.select(attrgetter("checksums")), moment)

    def start_afresh(self) -> None:
        """There is a new model, so the coming steps are first steps again."""
        self._first = self._steps

    def compare(self, moment: str) -> None:
        """Raise if the replicas differ now. This is a collective."""
        if self._scope.size > 1 and not self._replicas.parameters.is_empty():
            drift.compare(self._scope.world.agree(_COMPARE, self._weights.read(None)()), moment)

    def trace(self, work: Reduction, loop: Loop | None) -> None:
        """The reducer has met a NaN or inf on some rank. Find out where. This is a collective."""
        own = None if work.culprit is None else finite.finding(work.culprit, loop)
        if not self._has_warned:
            self._tell(self._scope.world.agree(_TRACE, own).select(lambda x: x), self._moment(loop))

    def _tell(self, found: Gathered[Any], moment: str) -> None:
        if found:
            self._has_warned |= not self._scope.alone
            if self._scope.rank == 0:
                finite.tell(found.by_rank(), self._replicas.parameters.names, moment)

    def _moment(self, loop: Loop | None) -> str:
        return f"step {loop.step}" if loop else f"backward pass {self._passes - 1}"
