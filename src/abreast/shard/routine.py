"""Learn the transfers that repeat in every step, so that they need no round.

A *series* is the transfers between two moments at which no rank wants one. Its first opens with a
round. If the same series has followed that one twice before, all ranks make the rest of it, whether
or not they need it, and so no rank can be left waiting. What a rank needs beyond it takes a round.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

_REMEMBERED = 64


class Transfer(NamedTuple):
    """The gathering of a block's weights, or with `numbers`, the sum of those gradients."""

    block: int
    numbers: tuple[int, ...] = ()


class Routine:
    """Learns only from what rounds have told all ranks, so all expect the same."""

    def __init__(self) -> None:
        self.ahead: deque[Transfer] = deque()
        """What this rank must make before its next round."""
        self._known: dict[object, tuple[tuple[Transfer, ...], bool]] = {}
        """What has followed each opening, and whether twice in a row."""
        self._series: list[Transfer] = []
        self._key: object = None
        self._last = 0

    def record(self, transfer: Transfer, setting: int | None) -> None:
        """A round has agreed on `transfer`. Without a `setting`, nothing is to be learnt."""
        if setting is None:
            self._series, self._key = [transfer], None
        elif self._series:
            self._series.append(transfer)
        else:
            # By what came before too, since a GAN's two steps may open with the same block.
            self._key = transfer, setting, self._last
            series, is_trusted = self._known.get(self._key, ((), False))
            self._series = list(series) if is_trusted else [transfer]
            self.ahead.extend(self._series[1:])

    def end_series(self, was_of_use: bool) -> None:
        """`was_of_use` says that some rank needed all that was expected."""
        series, self._series = tuple(self._series), []
        if series and self._key is not None:
            earlier, _ = self._known.pop(self._key, ((), False))
            self._known[self._key] = series, was_of_use and series == earlier
            self._last = hash(series)
            if len(self._known) > _REMEMBERED:
                del self._known[next(iter(self._known))]
