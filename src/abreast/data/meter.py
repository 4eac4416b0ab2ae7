"""Running means of metrics, over steps and ranks."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from abreast.comm import objects
from abreast.comm.fingerprint import Call
from abreast.comm.reductions import as_count
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.runtime import readback
from abreast.runtime.readback import Readback

_MEAN = Call("meter.mean()")
_STATE = Call("meter.state_dict()")
_MOST_PENDING = 1024

_Entries = list[tuple[Hashable, Any, Any]]
"""Keys, with a value and a count each."""
_Sums = dict[Any, tuple[Fraction, Fraction, float]]
"""For each key: the weighted sum of finite values, the sum of weights, the sum of other values."""


class OwnSums(NamedTuple):
    """What one rank has added, in a form that is quick to send."""

    terms: tuple[tuple[Any, tuple[int, int], tuple[int, int], float], ...]
    added: int
    late: int
    """How many of the values that were added are still on a device, and not in `terms`."""
    resets: int


class Meter:
    """Weighted means by key. The sums are exact, so who added what, and when, cannot matter."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._resets = scope, 0
        self.reset()

    def add(self, values: Mapping[Any, Any], count: float | Tensor | None = None) -> None:
        """Record means over `count` things: by default the piece's samples, or else one.

        This is local, and does not wait for the device.
        """
        if not isinstance(values, Mapping):
            raise ConfigError(f'meter.add at {call_site()} takes a dict, such as {{"loss": loss}}.')
        weight = (self._scope.rows or 1) if count is None else _keep("count", count)
        if not isinstance(weight, Tensor):
            as_count(weight)
        self._pending += [(key, _keep(repr(key), value), weight) for key, value in values.items()]
        self._added += len(values)
        if len(self._pending) >= _MOST_PENDING:
            self._settle()

    def mean(self) -> dict[Any, float]:
        """Return each key's mean since the last reset, over the ranks that had it. A collective."""
        return {
            key: (other or float(total / weight)) if weight else math.nan
            for key, (total, weight, other) in self._gather(_MEAN).items()
        }

    def reset(self) -> None:
        """Forget what this rank has added. Call it on every rank."""
        self._pending: _Entries = []
        self._on_the_way: tuple[_Entries, Readback] = [], Readback([])
        self._sums: _Sums = {}
        self._added, self._resets = 0, self._resets + 1
        self._own: OwnSums | None = None

    def state_dict(self) -> dict[Any, tuple[str, str, float]]:
        """Return the sums of all ranks, to go on from at any number of them. A collective."""
        return _as_state(self._gather(_STATE))

    def load_state_dict(self, state: Mapping[Any, tuple[str, str, float]]) -> None:
        """Go on from what `state_dict` returned."""
        sums = {key: (Fraction(a), Fraction(b), other) for key, (a, b, other) in state.items()}
        self.reset()
        if self._scope.rank == 0:
            self._sums = sums

    def own_sums(self) -> OwnSums:
        """Return this rank's sums as far as they have reached the host. It waits for nothing."""
        if self._own is None or self._own.late or self._own.added != self._added:
            if self._on_the_way[1].has_arrived():
                self._settle()
                if self._on_the_way[1].is_empty():
                    self._settle()
            terms = [
                (key, total.as_integer_ratio(), weight.as_integer_ratio(), other)
                for key, (total, weight, other) in self._sums.items()
            ]
            late = len(self._pending) + len(self._on_the_way[0])
            self._own = OwnSums(tuple(terms), self._added, late, self._resets)
        return self._own

    def _gather(self, call: Call) -> _Sums:
        self._scope.enter(call.name)
        self._settle()
        self._settle()  # Once to send for the numbers, and once to add them.
        sums: _Sums = {}
        for theirs in objects.all_gather(self._scope.world, call, self._sums):
            for key, terms in theirs.items():
                _accumulate(sums, key, *terms)
        return sums

    def _settle(self) -> None:
        """Send for the pending numbers, and add up those that were sent for the last time."""
        entries, earlier = self._on_the_way
        tensors = [x for _, *pair in self._pending for x in pair if isinstance(x, Tensor)]
        self._pending, self._on_the_way = [], (self._pending, Readback(tensors))
        numbers = iter(earlier.get())
        for key, *pair in entries:
            kept, count = (next(numbers) if isinstance(x, Tensor) else x for x in pair)
            value, weight = float(kept), Fraction(as_count(count))
            if math.isfinite(value) or not weight:
                _accumulate(self._sums, key, weight and weight * Fraction(value), weight, 0.0)
            else:
                _accumulate(self._sums, key, Fraction(), weight, value)


def joined(ranks: Iterable[OwnSums]) -> dict[Any, tuple[str, str, float]]:
    """Return the `state_dict` of a meter whose ranks have these sums."""
    sums: _Sums = {}
    for theirs in ranks:
        for key, total, weight, other in theirs.terms:
            _accumulate(sums, key, Fraction(*total), Fraction(*weight), other)
    return _as_state(sums)


def _as_state(sums: _Sums) -> dict[Any, tuple[str, str, float]]:
    return {key: (str(total), str(weight), other) for key, (total, weight, other) in sums.items()}


def _accumulate(
    sums: _Sums, key: Hashable, total: Fraction, weight: Fraction, other: float
) -> None:
    before = sums.get(key, (Fraction(), Fraction(), 0.0))
    sums[key] = before[0] + total, before[1] + weight, before[2] + other


def _keep(name: str, value: Any) -> Any:
    """Return one real number, or a copy of it that stays on its device for now."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)) and math.prod(value.shape) == 1:
        if isinstance(value, Tensor) and readback.runs_ahead(value.device):
            return value.detach().reshape(()).clone()
        value = value.item()
    if not isinstance(value, (int, float)):
        what = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise ConfigError(f"meter.add at {call_site()} needs one number for {name}, not {what}.")
    return value
