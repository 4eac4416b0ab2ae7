"""Save what a run has added to `.grad` and not yet stepped, as when it steps every few batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from abreast.comm.scope import Scope
from abreast.model.parameters import parameters_of
from abreast.model.replicate import is_distributed_tensor


class Unapplied:
    """A gradient that has been stepped with may linger too, and is not worth its room."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._first = scope, scope.gradients
        self._stepped_at: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._loaded: Any = WeakTensorKeyDictionary()
        self._loaded_at = -1

    def count_step(self, optimizer: Optimizer) -> None:
        self._stepped_at[optimizer] = self._scope.gradients

    def collect(self, things: Mapping[str, Any]) -> dict[str, list[Tensor | None]]:
        """Return the gradients of each optimizer that has had one since its last step."""
        waiting = {
            key: [p.grad if _can_be_saved(p.grad) else None for p in parameters_of(thing)]
            for key, thing in things.items()
            if isinstance(thing, Optimizer)
            and self._stepped_at.get(thing, self._first) != self._scope.gradients
        }
        return {key: found for key, found in waiting.items() if any(g is not None for g in found)}

    def load(
        self,
        things: Mapping[str, Any],
        parameters: Iterable[Tensor],
        saved: Mapping[str, Sequence[Tensor | None]],
    ) -> None:
        """Leave `parameters` with the saved gradients, and with none that the run has abandoned."""
        if self._loaded_at != self._scope.gradients:
            self._loaded.clear()
        self._loaded_at = self._scope.gradients
        optimizers = {key: thing for key, thing in things.items() if isinstance(thing, Optimizer)}
        for parameter in parameters:
            # The checkpointer of its optimizer may have loaded it.
            if parameter.grad is not None and parameter.grad not in self._loaded:
                parameter.grad = None
        for key, optimizer in optimizers.items():
            for parameter in parameters_of(optimizer):
                parameter.grad = None
            self._stepped_at[optimizer] = -1 if key in saved else self._scope.gradients
        for key in optimizers.keys() & saved.keys():
            for parameter, gradient in zip(parameters_of(optimizers[key]), saved[key], strict=True):
                if gradient is not None:
                    parameter.grad = loaded = _like(parameter, gradient)
                    self._loaded[loaded] = None


def _can_be_saved(gradient: Any) -> bool:
    return type(gradient) is Tensor or is_distributed_tensor(gradient)


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        return gradient.to(parameter.device, parameter.dtype)
    return torch.empty_like(parameter).copy_(gradient)
