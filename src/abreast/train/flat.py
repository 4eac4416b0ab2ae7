"""The gradient of backward passes outside any loop, which is averaged over ranks as by DDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from abreast.answers import Notes
from abreast.comm.channel import Channel
from abreast.comm.fingerprint import Call
from abreast.events import Event
from abreast.torch_private import after_backward, backward_pass_id
from abreast.train.accumulation import Accumulation, own_gradients
from abreast.train.exchange import Exchange, holdings, union
from abreast.train.health import Health
from abreast.train.parameters import Parameters
from abreast.train.weighting import Tally, mixed_weightings, run_backward, unit_for

_END = Call("the end of a backward pass")


class FlatGradient:
    """A plain backward pass is noticed only once it has added to `.grad`, so all of `.grad` is
    averaged. What was there before is equal on all ranks, and averaging leaves it so."""

    def __init__(
        self,
        channel: Channel,
        parameters: Parameters,
        exchange: Exchange,
        health: Health,
        bitwise: bool,
    ) -> None:
        self._channel, self._parameters = channel, parameters
        self._exchange, self._health = exchange, health
        self._bitwise = bitwise
        self.began: Event[[]] = Event()
        self.closing: Event[[dict[str, Any]]] = Event()
        self.ended: Event[[Notes]] = Event()
        """Like a loop's events of the same names."""
        self._deferring = self._driving = False
        self._awaited_pass = -1
        self._averages = 0
        self._reset()

    def _reset(self) -> None:
        self._tally = Tally()
        self._touched: set[int] = set()
        self._counted: Accumulation | None = None
        self._channel.scope.unit, self._channel.scope.crossed = 1.0, False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        before, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = before

    def is_pending(self, parameters: list[Tensor]) -> bool:
        """Say whether any of these has a gradient that has not been averaged yet."""
        if not self._touched:
            return False
        alive = self._parameters.alive()
        pending = {id(alive[number]) for number in self._touched if number in alive}
        return any(id(p) in pending and p.grad is not None for p in parameters)

    def hear(self, number: int, gradient: Tensor) -> None:
        scope = self._channel.scope
        if scope.alone or scope.taking_turns:
            return
        if not self._driving:
            self._use_other_weighting()
        if not self._touched:
            self.began.emit()
        self._touched.add(number)
        if self._counted is not None:
            self._counted.hear(number, gradient)
        if not (self._driving or self._deferring) and self._awaited_pass != backward_pass_id():
            self._awaited_pass = backward_pass_id()
            after_backward(self._average)

    def backward(
        self, loss: Tensor, weight: float | Tensor | None, options: dict[str, Any]
    ) -> None:
        self._use_other_weighting()
        self._drive(loss, 1 if weight is None else weight * self._channel.size, options)

    def backward_counted(self, loss: Tensor, count: float, options: dict[str, Any]) -> None:
        self._forget_if_cleared()
        if self._tally.has_other:
            raise mixed_weightings()
        counted = self._counted or Accumulation(self._parameters.alive(), lambda number: None)
        self._counted = counted
        self._tally.count = (self._tally.count or 0) + count
        unit = unit_for(self._channel, count, counted.unit if counted.used else None)
        if unit:
            counted.rebase(unit)
            self._channel.scope.unit = unit
        self._drive(loss if unit else None, count / (unit or 1), options)

    def flush(self) -> None:
        """Average what `no_sync` deferred, if anything."""
        if not self._channel.scope.alone and (self._touched or self._counted):
            self._average()

    def _drive(self, loss: Tensor | None, scale: float | Tensor, options: dict[str, Any]) -> None:
        self._driving = True
        try:
            if loss is not None:
                run_backward(loss, scale, **options)
        finally:
            self._driving = False
        if not self._deferring:
            self._average()

    def _use_other_weighting(self) -> None:
        if self._counted is not None and self._counted.is_cleared():
            self._reset()
        if self._counted is not None:
            raise mixed_weightings()
        self._tally.has_other = True

    def _forget_if_cleared(self) -> None:
        """A deferred gradient that the user has since cleared no longer counts."""
        if self._touched and not self.is_pending(list(self._parameters.alive().values())):
            crossed = self._channel.scope.crossed
            self._reset()
            self._channel.scope.crossed = crossed

    def _average(self) -> None:
        channel, counted, tally, touched = self._channel, self._counted, self._tally, self._touched
        self._reset()
        channel.scope.gradients += 1
        if channel.size == 1 and counted is None:
            return
        channel.enter(_END.name)
        parameters = counted.parameters if counted else self._parameters.alive()
        own = counted.take() if counted else own_gradients(parameters, touched & parameters.keys())
        note: dict[str, Any] = {"held": holdings(parameters, [own])}
        tally.report(note)
        self._health.examine(note, [own], None, f"backward pass {self._averages}")
        self.closing.emit(note)
        notes = channel.survey(_END, note, tally.count or 0.0)
        self._health.judge(notes)
        self._averages += 1

        held = union(notes.about("held"))
        total = tally.total(channel, notes)
        if counted is None:
            # Where only other ranks added to a gradient, this one still brings what it had.
            missed = {*held.dense, *held.sparse} - own.keys()
            own |= own_gradients(parameters, missed)
        scale = counted.unit / float(total or 1) if counted else 1 / channel.size
        steady = self._bitwise and counted is None
        combine = self._exchange.steady_mean if steady else self._exchange.weighted_sum
        result = combine(parameters, own, held, scale)
        if counted is not None:
            counted.finish(result)
        else:
            for number, gradient in result.items():
                parameters[number].grad = gradient
        self.ended.emit(notes)
