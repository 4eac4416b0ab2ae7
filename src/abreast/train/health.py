"""Run the checks for what goes wrong in silence, on the note that ranks exchange anyway."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from abreast.answers import Notes
from abreast.comm import readback
from abreast.comm.channel import Channel
from abreast.scope import Loop
from abreast.train import drift, finite
from abreast.train.parameters import Parameters

_CHECK_EVERY = 50
_LAG = 2
"""An accelerator's findings are read so many exchanges later, when it is long through with them."""


class Health:
    def __init__(
        self, channel: Channel, parameters: Parameters, statistics: drift.Statistics
    ) -> None:
        self._channel, self._parameters = channel, parameters
        self._checksums = drift.Checksums(parameters, statistics)
        self.expects_overflow = False
        self._has_warned = False
        self._exchanges = 0
        self._pending: deque[tuple[str, finite.Search | None, drift.Reading | None]] = deque()
        self._moment = ""

    def examine(
        self,
        note: dict[str, Any],
        parts: Sequence[Mapping[int, Tensor]],
        loop: Loop | None,
        moment: str,
        condensed: Sequence[Tensor] | None = None,
    ) -> None:
        """Look at this rank's own gradients and weights, before they mix with the others'."""
        channel, reading = self._channel, None
        is_late = readback.runs_ahead(channel.device) and not channel.scope.alone
        is_quiet = self._has_warned or self.expects_overflow
        search = None if is_quiet else finite.search(parts, condensed, loop, is_late)
        if channel.size > 1:
            self._exchanges += 1
            if self._exchanges % _CHECK_EVERY == 0:
                reading = self._checksums.take(loop)
        if is_late:
            self._pending.append((moment, search, reading))
            if len(self._pending) <= _LAG:
                return
            moment, search, reading = self._pending.popleft()
        self._moment = moment
        if search and not self._has_warned and (finding := search()):
            note["not finite"] = finding
        if reading:
            note["checksums"] = reading()

    def judge(self, notes: Notes) -> None:
        if found := notes.about("not finite"):
            self._has_warned |= not self._channel.scope.alone
            if self._channel.rank == 0:
                finite.tell(found.by_rank(), self._parameters.names, self._moment)
        if len(notes.groups) > 1 and len(notes.about("checksums").groups) == len(notes.groups):
            drift.compare(notes.about("checksums"), self._moment)
