"""Put together the parts that keep replicas equal, and connect them to the loop's events."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from abreast.comm.channel import Channel
from abreast.events import Events
from abreast.torch_private import own_buffers
from abreast.train import replicate
from abreast.train.batch_norm import BatchNorms
from abreast.train.belated import Belated
from abreast.train.beside import Wrappers
from abreast.train.buffers import Buffers
from abreast.train.gradients import Gradients
from abreast.train.health import Health
from abreast.train.heap import keep_freed_memory
from abreast.train.parameters import Parameters
from abreast.train.sharding.optimizer import Sharding
from abreast.train.stepping import StepGuard


class Replicas:
    def __init__(self, channel: Channel, events: Events, bitwise: bool) -> None:
        self._channel, self._events, self._bitwise = channel, events, bitwise
        wrappers = Wrappers(channel, events)  # First, to refuse a loop before it has any effect.
        self._parameters = Parameters(channel.scope)
        self._norms = BatchNorms(channel)
        self._buffers = Buffers(channel, bitwise)
        self._health = Health(channel, self._parameters, self._norms.statistics)
        self.gradients = Gradients(channel, events, self._parameters, self._health, bitwise)
        self._guard = StepGuard(
            channel.scope, events, self._parameters, self.gradients.flat, wrappers
        )
        Belated(channel, events, self.gradients.flat)
        self.sharding = Sharding(channel, events, self._parameters)

        self._follows_buffers = False

    def add(self, model: Any, sync_batch_norm: bool, reduce_dtype: torch.dtype | None) -> None:
        channel = self._channel
        channel.enter(replicate.NAME)
        replicate.check_reduce_dtype(reduce_dtype, self._bitwise)
        if isinstance(model, torch.amp.GradScaler):
            replicate.ready_scaler(model, channel.device)
            self._health.expects_overflow |= model.is_enabled()
            return
        parameters = replicate.move_and_copy(channel, model, sync_batch_norm, reduce_dtype)
        if channel.device.type == "cpu":
            keep_freed_memory()
        # What one rank replicates by itself must not take up numbers that all ranks share.
        private = channel.scope.alone
        for name, parameter in parameters.items():
            self._parameters.add(name, parameter, private)
            if reduce_dtype is not None and not private:
                self._parameters.set_wire(parameter, reduce_dtype)
        # One process needs no help with BatchNorm, unless it must round as several do.
        if isinstance(model, nn.Module) and not private:
            if channel.size > 1 or self._bitwise:
                self._norms.add(model, sync_batch_norm)
            self._buffers.add(model)
            if not self._follows_buffers and any(map(own_buffers, model.modules())):
                self._follow_buffers()
        self._guard.must_search = True
        self._events.replicated.emit(model)

    def _follow_buffers(self) -> None:
        """Not before a model has any: even idle listeners show in a step of a millisecond."""
        events, norms, buffers = self._events, self._norms, self._buffers
        self._follows_buffers = True
        events.loop_began.listen(buffers.remember)
        events.loop_closing.listen(buffers.report)
        events.loop_closing.listen(lambda loop: norms.report(loop.note, loop))
        events.loop_ended.listen(lambda loop, notes: norms.apply(notes))
        events.loop_ended.listen(buffers.apply)
        events.loop_left.listen(lambda loop: norms.forget())
        self.gradients.flat.closing.listen(lambda note: norms.report(note, None))
        self.gradients.flat.ended.listen(norms.apply)
