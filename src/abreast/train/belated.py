"""Notice a backward pass that belongs in the loop, and comes after it."""

from __future__ import annotations

from typing import Any

import torch

from abreast.answers import Notes
from abreast.comm.channel import Channel
from abreast.errors import call_site, warn
from abreast.events import Events
from abreast.scope import Loop
from abreast.train.flat import FlatGradient


class Belated:
    """It only warns, since a penalty on the weights alone looks the same and is right."""

    def __init__(self, channel: Channel, events: Events, flat: FlatGradient) -> None:
        self._channel = channel
        self._is_suspect = self._has_warned = False
        events.loop_ended.listen(self._judge)
        events.batch_wanted.listen(self._move_on)
        events.loader_ran_out.listen(self._move_on)
        flat.began.listen(self._warn)

    def _judge(self, loop: Loop, notes: Notes) -> None:
        is_idle = not loop.has_effect and not any(notes.about("effect").values())
        self._is_suspect = is_idle and torch.is_grad_enabled() and not self._channel.scope.alone

    def _move_on(self, loader: Any) -> None:
        self._is_suspect = False

    def _warn(self) -> None:
        if self._is_suspect and not self._has_warned and self._channel.rank == 0:
            self._has_warned = True
            warn(
                f"the backward pass at {call_site()} comes after `for ... in batch`, which made "
                "none. Out there every rank counts alike, whatever its share of the batch, so the "
                "gradient depends on the number of processes. Move it in:\n\n"
                "    for x, y in batch:\n"
                "        loss_fn(model(x), y).backward()"
            )
