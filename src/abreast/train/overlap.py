"""Start a loop's exchange during its last backward pass, on a forecast of what it will hold.

Which parameters get a gradient is known only when all ranks are through. But loops repeat, so
the ranks expect what followed the same history before. A wrong forecast costs time and nothing
else: parcels hold copies, and the exchange is then made again.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from abreast.answers import Notes
from abreast.comm.channel import Channel
from abreast.comm.fingerprint import Call
from abreast.train.parcels import Plan, Shipment, may_overflow

_START = Call("the start of `for ... in batch`")
_HABITS = 16
_LONG_STREAK = 16


@dataclass
class _Habit:
    """What follows one kind of loop."""

    plan: Plan = ()
    places: dict[int, int] = field(default_factory=dict)
    """The parcel in which each gradient goes."""
    streak: int = 0
    trusted_from: int = 2
    additions: dict[int, int] = field(default_factory=dict)
    """The most that one piece has added to each gradient here. Only this is the rank's own."""


class _EarlyStart:
    """Follows one loop's last piece, and starts each parcel once it seems complete."""

    def __init__(self, shipment: Shipment, parameters: Mapping[int, Tensor], habit: _Habit):
        self.shipment, self._parameters, self._expected = shipment, parameters, habit.additions
        self._places = habit.places
        self._missing = [len(parcel) for parcel in shipment.plan]
        self._scale = 0.0
        self.is_spoiled = False
        """Whether a gradient has changed since its parcel left."""

    @property
    def started(self) -> int:
        return self.shipment.started

    def hear(self, number: int, additions: int, scale: float) -> None:
        """The last piece has added to this gradient so many times. `.grad` is worth `scale`."""
        if scale != self._scale:
            self._rescale(scale)
        place, missing = self._places.get(number), self._missing
        if place is None:
            return
        if place < self.shipment.started:
            self.is_spoiled = True
        elif additions == self._expected.get(number, 1):
            missing[place] -= 1
            while not missing[place] and self.started < len(missing) and not missing[self.started]:
                self.catch_up(self.started + 1)

    def catch_up(self, started: int) -> None:
        for parcel in self.shipment.plan[self.started : started]:
            self.is_spoiled |= bool(self._missing[self.started])
            known = (item.number for item in parcel if item.number in self._parameters)
            gradients = {number: self._parameters[number].grad for number in known}
            self.shipment.start(gradients, self._scale, self.started + 1)

    def start_rest(self, gradients: Mapping[int, Tensor], scale: float) -> None:
        self._rescale(scale)
        self.shipment.start(gradients, scale, len(self.shipment.plan))

    def _rescale(self, scale: float) -> None:
        self.is_spoiled |= bool(self.started) and scale != self._scale
        self._scale = scale


class Overlap:
    """Learns its forecasts only from what all ranks know, so all expect the same."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._habits: dict[int, _Habit] = {}
        self._habit = _Habit()
        self._early: _EarlyStart | None = None
        self._additions: dict[int, int] = {}

    def begin(self, parameters: Mapping[int, Tensor]) -> None:
        habit, self._early, self._additions = self._habit, None, {}
        if habit.streak >= habit.trusted_from and len(habit.plan) > 1:
            # The lane has no stamps, so make sure that no rank is somewhere else.
            self._channel.survey(_START)
            self._early = _EarlyStart(Shipment(self._channel, habit.plan), parameters, habit)
            self._channel.overlap = self._early

    def hear(self, number: int, scale: float) -> None:
        """The last piece has added to this gradient. What `.grad` holds is worth `scale`."""
        self._additions[number] = additions = self._additions.get(number, 0) + 1
        if self._early is not None:
            self._early.hear(number, additions, scale)

    def close(self, note: dict[str, Any], gradients: Mapping[int, Tensor], scale: float) -> None:
        """Start the remaining parcels. Other ranks count on them, however the loop has ended."""
        self._channel.overlap = None
        if self._early is not None:
            self._early.start_rest(gradients, scale)
            if self._early.is_spoiled:
                note["spoiled"] = True

    def review(self, notes: Notes, plan: Plan, is_counted: bool) -> Shipment | None:
        """Return the shipment that is under way, if it is good and `plan` was the forecast."""
        if is_counted and may_overflow(plan):  # These cannot leave before all counts are in.
            plan = ()
        early, self._early = self._early, None
        came_true = plan == self._habit.plan and not notes.about("spoiled")
        self._learn(plan, came_true)
        if early is not None and not came_true:
            self._channel.finish_lane()
        return early.shipment if early is not None and came_true else None

    def _learn(self, plan: Plan, came_true: bool) -> None:
        habit = self._habit
        if came_true:
            habit.streak += 1
        else:
            if habit.streak >= habit.trusted_from:
                # A short streak that was trusted in vain is likely to come again.
                habit.trusted_from = habit.streak + 1 if habit.streak < _LONG_STREAK else 2
            habit.plan, habit.streak = plan, 1
            habit.places = {item.number: k for k, parcel in enumerate(plan) for item in parcel}
        if habit.additions != self._additions:
            for number, additions in self._additions.items():
                habit.additions[number] = max(additions, habit.additions.get(number, 0))
        key = hash(tuple(habit.places))
        self._habit = self._habits[key] = self._habits.pop(key, _Habit())
        if len(self._habits) > _HABITS:
            del self._habits[next(iter(self._habits))]
