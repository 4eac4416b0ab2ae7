"""Start a step's sums during its last backward pass, on a forecast of its buckets.

Which parameters get a gradient is known only when all ranks are through. But steps repeat, so
the ranks expect what followed the same kind of step before. A wrong forecast costs time and
nothing else: buckets hold copies, and the sums are then made again. They leave in the order in
which they were ready then.

Every rank starts all the forecast buckets before it reports, ready or not. So the stream stays in
step without a round of its own, even after an error.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor

from abreast.comm.group import Group
from abreast.grad.layout import Bucket, Packed
from abreast.runtime.torch_private import split_compiled_graphs

_HABITS = 16
_LONG_STREAK = 16


@dataclass
class _Habit:
    """What follows one kind of step."""

    buckets: tuple[Bucket, ...] = ()
    order: tuple[int, ...] = ()
    """Their numbers, as they leave."""
    places: dict[int, int] = field(default_factory=dict)
    """The place in that order of each gradient's bucket."""
    key: int = 0
    """Tells this kind of step from others."""
    streak: int = 0
    trusted_from: int = 2
    additions: dict[int, int] = field(default_factory=dict)
    """The most that one piece has added to each gradient here. Only this is the rank's own."""

    def arrange(self, order: tuple[int, ...]) -> None:
        self.order = order
        self.places = {s.number: at for at, k in enumerate(order) for s in self.buckets[k].slots}


class Overlap:
    """Learns its forecasts only from what all ranks know, so all expect the same."""

    def __init__(self, group: Group) -> None:
        assert group.stream is not None
        self._group, self._stream, group.stream.catch_up = group, group.stream, self._catch_up
        self._habits: dict[int, _Habit] = {}
        self._habit, self._splits_graphs = _Habit(), False
        self._expect()

    def _expect(self) -> None:
        habit = self._habit
        is_trusted = habit.streak >= habit.trusted_from and len(habit.buckets) > 1
        self._forecast = [habit.buckets[k] for k in habit.order] if is_trusted else []
        self._stream.plan = (habit.key, habit.order) if is_trusted else None
        self._missing = [len(bucket.slots) for bucket in self._forecast]
        self._pending: list[Packed] = []
        self._parameters: Mapping[int, Tensor] = {}
        self._additions: dict[int, int] = {}
        """In the order of each gradient's last one."""
        self._scale = 0.0
        self._is_spoiled = False
        """Whether a bucket has left with something other than its final content."""

    def begin(self, parameters: Mapping[int, Tensor]) -> None:
        self._parameters = parameters
        if any(self._group.stays_on(p.device) for p in islice(parameters.values(), 1)):
            self._splits_graphs = True
            split_compiled_graphs(self._stream.bucket_bytes)

    def _end_passes(self) -> None:
        if self._splits_graphs:
            self._splits_graphs = False
            split_compiled_graphs(None)

    def on_gradient(self, number: int, scale: float) -> None:
        """The last piece has added to this gradient. `.grad` must be multiplied by `scale`."""
        additions = self._additions.pop(number, 0) + 1
        self._additions[number] = additions
        place, missing, pending = self._habit.places.get(number), self._missing, self._pending
        if place is None or not missing:
            return
        if scale != self._scale:
            self._rescale(scale)
        if place < len(pending):
            self._is_spoiled = True
        elif additions == self._habit.additions.get(number, 1):
            missing[place] -= 1
            while len(pending) < len(missing) and not missing[len(pending)]:
                if len(pending) == self._stream.held_from:
                    break
                self._start_next()

    def spoil(self) -> None:
        """`.grad` has changed unseen, or the step has come to nothing."""
        self._is_spoiled |= bool(self._pending)

    def flush(self, scale: float) -> bool:
        """Start the remaining buckets, as other ranks expect. Return whether any is spoiled."""
        self._rescale(scale)
        self._end_passes()
        self._group.depart_from_forecast()
        while len(self._pending) < len(self._forecast):
            self._start_next()
        return self._is_spoiled

    def readiness(self) -> tuple[int, ...]:
        """Return the order in which the buckets were ready here, unless the forecast is settled."""
        habit = self._habit
        if self._forecast or not self._additions or len(habit.buckets) < 2:
            return ()
        moments = [len(self._additions)] * len(habit.buckets)
        for moment, number in enumerate(self._additions):
            if number in habit.places:
                moments[habit.order[habit.places[number]]] = moment
        return tuple(sorted(range(len(moments)), key=moments.__getitem__))

    def abort(self) -> None:
        self._end_passes()
        self.spoil()
        self._parameters, self._additions = {}, {}
        self._missing = [len(bucket.slots) for bucket in self._forecast]

    def cancel(self) -> None:
        """All ranks have flushed, and know that the step has come to nothing."""
        if self._pending:
            self._group.wait()
        self._expect()

    def review(
        self, buckets: tuple[Bucket, ...], is_spoiled: bool, readiness: tuple[int, ...]
    ) -> list[Packed]:
        """Return the pending work on each of `buckets`, if it is good and they were the forecast.

        `readiness` is some rank's, and the same on all.
        """
        came_true = buckets == self._habit.buckets and not is_spoiled
        pending = dict(zip(self._habit.order, self._pending, strict=False))
        self._learn(buckets, came_true, readiness)
        if came_true:
            self._pending = []
        self.cancel()
        return [pending[number] for number in sorted(pending)] if came_true else []

    def _catch_up(self, started: int) -> None:
        while len(self._pending) < started:
            self._is_spoiled |= bool(self._missing[len(self._pending)])
            self._start_next()

    def _start_next(self) -> None:
        bucket, parameters = self._forecast[len(self._pending)], self._parameters
        gradients = {
            s.number: parameters[s.number].grad for s in bucket.slots if s.number in parameters
        }
        self._pending.append(start(self._group, bucket, gradients, self._scale))

    def _rescale(self, scale: float) -> None:
        if scale != self._scale:
            self.spoil()
        self._scale = scale

    def _learn(
        self, buckets: tuple[Bucket, ...], came_true: bool, readiness: tuple[int, ...]
    ) -> None:
        habit = self._habit
        if came_true:
            habit.streak += 1
            if readiness and readiness != habit.order:
                habit.arrange(readiness)
        else:
            if habit.streak >= habit.trusted_from:
                # A short streak that was trusted in vain is likely to come again.
                habit.trusted_from = habit.streak + 1 if habit.streak < _LONG_STREAK else 2
            habit.buckets, habit.streak = buckets, 1
            habit.key = hash(tuple([slot.number for bucket in buckets for slot in bucket.slots]))
            habit.arrange(tuple(range(len(buckets))))
        if habit.additions != self._additions:
            for number, additions in self._additions.items():
                habit.additions[number] = max(additions, habit.additions.get(number, 0))
        self._habit = self._habits[habit.key] = self._habits.pop(habit.key, _Habit())
        if len(self._habits) > _HABITS:
            del self._habits[next(iter(self._habits))]


def start(
    group: Group, bucket: Bucket, gradients: Mapping[int, Tensor | None], scale: float
) -> Packed:
    """Begin to sum `scale` times a copy of these gradients."""
    packed = bucket.pack(gradients)
    if scale != 1:
        packed.row.mul_(scale)
    group.start_all_reduce(packed.row)
    return packed
