"""The replicated parameters, under numbers that mean the same on every rank."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import count

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdRef

from abreast.comm.scope import Scope


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


class Parameters:
    """Holds them weakly, so that a model that the user drops is freed."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._references: dict[int, Callable[[], Tensor | None]] = {}
        self._numbers: dict[int, int] = {}
        self._shared, self._private = count(), count(-1, -1)
        self._any_shared = False
        self.names: dict[int, str] = {}
        self.reduce_dtypes: dict[int, torch.dtype] = {}
        self.on_gradient: Callable[[int, Tensor], None] = lambda number, gradient: None
        """Is told of each addition to a parameter's `.grad`."""

    def add(
        self, name: str, parameter: Tensor, private: bool, reduce_dtype: torch.dtype | None
    ) -> None:
        """`private` is for one that only this rank knows of. It gets a negative number."""
        known = self._numbers.get(id(parameter))
        if known is None or (known < 0 and not private):
            self._number(name, parameter, private, known)
        if reduce_dtype is not None and not private:
            self.reduce_dtypes[self._numbers[id(parameter)]] = reduce_dtype

    def _number(self, name: str, parameter: Tensor, private: bool, known: int | None) -> None:
        number = next(self._private if private else self._shared)
        self._any_shared |= not private
        self._references.pop(number if known is None else known, None)
        self.names[number], self._numbers[id(parameter)] = name, number
        # Not `weakref.ref`, through which torch 2.9 can hand out a tensor that it then frees.
        self._references[number] = WeakIdRef(parameter, partial(self._drop, id(parameter)))
        if known is None and (parameter.is_floating_point() or parameter.is_complex()):
            # A frozen one may be thawed later, but takes a hook only while it is not frozen.
            was = parameter.requires_grad
            parameter.requires_grad_(True)
            parameter.register_post_accumulate_grad_hook(self._hook)
            parameter.requires_grad_(was)

    def reserve(self, name: str) -> int:
        """Return a number for something of a sharded model, which is not kept here."""
        self._any_shared, number = True, next(self._shared)
        self.names[number] = name
        return number

    def is_empty(self) -> bool:
        """Say whether none was ever added. Unlike `alive`, that is the same on all ranks."""
        return not (self.names if self._scope.alone else self._any_shared)

    def __contains__(self, parameter: Tensor) -> bool:
        return self._numbers.get(id(parameter), -1) >= 0

    def strangers(self, parameters: list[Tensor]) -> list[Tensor]:
        """Return those that are trained and not replicated."""
        numbers = self._numbers
        return [p for p in parameters if numbers.get(id(p), -1) < 0 and p.requires_grad]

    def alive(self) -> dict[int, Tensor]:
        references = self._references.copy().items()
        return {n: tensor for n, reference in references if (tensor := reference()) is not None}

    def _hook(self, parameter: Tensor) -> None:
        number, gradient = self._numbers[id(parameter)], parameter.grad
        if gradient is not None and (number >= 0 or self._scope.alone):
            self.on_gradient(number, gradient)

    def _drop(self, identity: int, reference: object) -> None:
        del self._references[self._numbers.pop(identity)]
