"""Route each backward pass to the gradient that it belongs to: the loop's, or the flat one."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from abreast.answers import Notes
from abreast.comm.channel import Channel
from abreast.comm.reductions import as_count
from abreast.errors import ConfigError, call_site
from abreast.events import Events
from abreast.scope import Loop
from abreast.train.exchange import Exchange
from abreast.train.flat import FlatGradient
from abreast.train.health import Health
from abreast.train.looped import LoopGradient
from abreast.train.overlap import Overlap
from abreast.train.parameters import Parameters
from abreast.train.weighting import run_backward


class Gradients:
    def __init__(
        self,
        channel: Channel,
        events: Events,
        parameters: Parameters,
        health: Health,
        bitwise: bool,
    ) -> None:
        self._channel, self._parameters, self._health = channel, parameters, health
        self._exchange = Exchange(channel, parameters.wires)
        self._overlap = Overlap(channel) if channel.lane and not bitwise else None
        self.flat = FlatGradient(channel, parameters, self._exchange, health, bitwise)
        self._looped: LoopGradient | None = None
        self._bitwise = bitwise
        parameters.on_gradient = self.flat.hear
        events.loop_began.listen(self._begin)
        events.piece_began.listen(self._begin_piece)
        events.piece_ended.listen(self._end_piece)
        events.loop_closing.listen(self._close)
        events.loop_ended.listen(self._end)
        events.loop_left.listen(self._leave)

    def backward(
        self, loss: Tensor, count: Any, weight: float | Tensor | None, options: dict[str, Any]
    ) -> None:
        _check(loss, count, weight)
        scope = self._channel.scope
        if isinstance(weight, Tensor):
            weight = weight.item() if weight.is_cpu else weight.detach().reshape(())
        looped = self._looped
        if looped is None and (scope.alone or scope.taking_turns):
            if count is None or as_count(count):
                run_backward(loss, 1 if weight is None else weight, **options)
            return
        scope.settle()
        if self._parameters.is_empty():  # So the gradient is for DDP or FSDP to average.
            if count is not None:
                raise scope.refuse(
                    f"world.backward at {call_site()} cannot weight by `count=`, since no model is "
                    "replicated. DDP and FSDP only take a plain mean over ranks. Use:\n\n"
                    "    model = world.replicate(Net())"
                )
            run_backward(loss, 1 if weight is None else weight * self._channel.size, **options)
        elif count is None:
            (looped or self.flat).backward(loss, weight, options)
        elif looped is not None and looped.can_leave_unread(loss, count):
            looped.backward_unread(loss, count, options)
        else:
            (looped or self.flat).backward_counted(loss, as_count(count), options)

    def _route(self, looped: LoopGradient | None) -> None:
        self._looped, self._parameters.on_gradient = looped, (looped or self.flat).hear
        self._channel.scope.unit, self._channel.scope.crossed = 1.0, False

    def _begin(self, loop: Loop) -> None:
        self.flat.flush()
        if not self._parameters.is_empty():
            overlap = None if self._channel.scope.alone else self._overlap
            parts = self._parameters, self._exchange, overlap, self._health
            self._route(LoopGradient(self._channel, loop, *parts, self._bitwise))

    def _begin_piece(self, loop: Loop) -> None:
        if self._looped is not None:
            self._looped.begin_piece()

    def _end_piece(self, loop: Loop) -> None:
        if self._looped is not None:
            self._looped.end_piece()

    def _close(self, loop: Loop) -> None:
        if self._looped is not None:
            self._looped.close()

    def _end(self, loop: Loop, notes: Notes) -> None:
        if self._looped is not None:
            self._looped.combine(notes)
        self._route(None)

    def _leave(self, loop: Loop) -> None:
        if self._looped is not None:
            self._looped.give_up()
        self._route(None)


def _check(loss: Any, count: Any, weight: Any) -> None:
    problem = None
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        problem = f"takes a loss that is a tensor of one number, not {what}."
    elif count is not None and weight is not None:
        problem = "takes `count=` for a mean or `weight=` for anything else, not both."
    elif weight is not None and not (
        weight.numel() == 1 if isinstance(weight, Tensor) else hasattr(weight, "__float__")
    ):
        problem = f"takes one number for `weight=`, not {weight!r}."
    if problem:
        raise ConfigError(f"world.backward at {call_site()} {problem}")
