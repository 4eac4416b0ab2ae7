"""Let collectives that repeat in every step, as BatchNorm's do, go from device to device unchecked.

A *series* is the repeatable collectives between two other rounds. Its first opens with a round.
If the same series has followed that one before, the rest need none: each rank compares its own
calls with the forecast.

A rank that departs from the forecast first makes the remaining collectives with zeros, so that no
device is left waiting, and then goes to a round. If all have departed at the same place, they go
on with rounds. If not, their fingerprints differ there, before any gradient is delivered.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.comm.backends.distributed import Accelerator
from abreast.comm.fingerprint import Account, Call
from abreast.errors import call_site

_REMEMBERED = 16
_LONGEST = 4096


class Collective(NamedTuple):
    """A sum of a row over ranks, or with `gathers`, a table of all ranks' rows."""

    call: Call
    gathers: bool
    length: int
    dtype: torch.dtype
    flag: bool


class _Entry(NamedTuple):
    collective: Collective
    started: int
    """How many buckets go before it. A device needs its work in one order on all ranks."""


class Forecast:
    """Learns only from what rounds have confirmed, so all ranks expect the same."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self._known: dict[object, tuple[tuple[_Entry, ...], bool]] = {}
        """What has followed each opening, and whether twice in a row."""
        self._key: object = None
        self._last = 0
        self._series: list[_Entry] = []
        self._is_uniform = True
        self._expected: tuple[_Entry, ...] = ()
        self._ahead: deque[_Entry] = deque()
        self._sites: dict[Call, str] = {}
        self.followed = 0
        """How many collectives this rank has made on the forecast, since the last round."""

    def expects(self, collective: Collective) -> bool:
        return bool(self._ahead) and self._ahead[0].collective == collective

    def follow(self, row: Tensor) -> Tensor:
        """Make the expected collective."""
        self._series.append(entry := self._ahead.popleft())
        self.followed += 1
        return self._run(entry, row)

    def record(self, collective: Collective, row: Tensor, is_uniform: bool) -> Tensor:
        """Make a collective that a round has confirmed. `is_uniform` is about the ranks' flags."""
        entry = _Entry(collective, self.accelerator.started_elsewhere)
        if len(self._series) >= _LONGEST:
            self.end_series()
        if not self._series:
            # By what came before too, since a GAN's two steps may open with the same layer.
            self._key, self._is_uniform = (entry, self.accelerator.plan, self._last), True
            series, is_trusted = self._known.get(self._key, ((), False))
            self._expected = series[1:] if is_trusted and is_uniform else ()
            self._ahead.extend(self._expected)
        self._series.append(entry)
        self._is_uniform &= is_uniform
        if collective.call not in self._sites:
            self._sites[collective.call] = call_site()
        return self._run(entry, row)

    def depart(self) -> None:
        """Make what the other ranks may have queued on the forecast."""
        while self._ahead:
            entry, device = self._ahead.popleft(), self.accelerator.device
            *_, length, dtype, _ = entry.collective
            self._run(entry, torch.zeros(length, dtype=dtype, device=device))

    def end_series(self) -> None:
        if not self._series:
            return
        self.depart()
        series, self._series = tuple(self._series), []
        earlier, _ = self._known.pop(self._key, ((), False))
        if self._is_uniform:
            self._known[self._key], self._last = (series, series == earlier), hash(series)
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]

    def recover(self, accounts: Mapping[int, Account]) -> dict[int, Account]:
        """After a disagreement, start afresh. Return the accounts as of where the ranks parted."""
        self.accelerator.catch_up(max(account.started for account in accounts.values()))
        self._known, self._series, self._last, self.followed = {}, [], 0, 0
        least, found = min(account.followed for account in accounts.values()), dict(accounts)
        for rank, account in accounts.items():
            if account.followed > least:
                call = self._expected[least].collective.call
                found[rank] = account._replace(call=call, site=self._sites[call])
        return found

    def _run(self, entry: _Entry, row: Tensor) -> Tensor:
        accelerator = self.accelerator
        accelerator.catch_up(entry.started)
        accelerator.held_from = self._ahead[0].started if self._ahead else None
        if entry.collective.gathers:
            return accelerator.table_of(row)
        accelerator.reduce(row, row, "sum", 1.0)
        return row
