"""Save what a run has added to `.grad` and not yet stepped, as when it steps every few batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.answers import Notes
from abreast.events import Events
from abreast.scope import Loop
from abreast.train.parameters import parameters_of


class Unapplied:
    """A gradient that has been stepped with may linger too, and is not worth its room."""

    def __init__(self, events: Events) -> None:
        self._loops = 0
        self._loops_at_step: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        events.loop_ended.listen(self._count)
        events.step_began.listen(self._mark)

    def collect(self, things: Mapping[str, Any]) -> dict[str, list[Tensor | None]]:
        """Return the gradients of each optimizer that has had a loop since its last step."""
        waiting = {
            key: [p.grad if type(p.grad) is Tensor else None for p in parameters_of(thing)]
            for key, thing in things.items()
            if isinstance(thing, Optimizer) and self._loops_at_step.get(thing, 0) != self._loops
        }
        return {key: found for key, found in waiting.items() if any(g is not None for g in found)}

    def load(self, things: Mapping[str, Any], saved: Mapping[str, Sequence[Tensor | None]]) -> None:
        for key in things.keys() & saved.keys():
            if isinstance(things[key], Optimizer):
                self._loops_at_step[things[key]] = -1
                for parameter, gradient in zip(parameters_of(things[key]), saved[key], strict=True):
                    parameter.grad = None if gradient is None else _like(parameter, gradient)

    def _count(self, loop: Loop, notes: Notes) -> None:
        self._loops += any(notes.about("effect").values())

    def _mark(self, optimizer: object) -> None:
        self._loops_at_step[optimizer] = self._loops


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        return gradient.to(parameter.device, parameter.dtype)
    return torch.empty_like(parameter).copy_(gradient)
