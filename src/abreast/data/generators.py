"""Save the `generator=` of a sampler with the loader's place, since the order depends on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def own_generators(*things: Any) -> list[torch.Generator]:
    """Return the generators of these samplers or loaders, other than the global one."""
    found = [getattr(thing, "generator", None) for thing in things]
    return [g for g in found if isinstance(g, torch.Generator) and g is not torch.default_generator]


class Generators:
    """Remembers their state at the start of the latest epoch, from which a resume replays it."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators = generators
        self._epoch: int | None = None
        self._states: Sequence[Tensor] = ()

    def __len__(self) -> int:
        return len(self._generators)

    def states(self, epoch: int) -> list[Tensor]:
        """Return the states with which `epoch` began, or would begin now."""
        if epoch == self._epoch:
            return [state.clone() for state in self._states]
        return [generator.get_state() for generator in self._generators]

    def load(self, epoch: int, states: Sequence[Tensor]) -> None:
        self._epoch, self._states = epoch, [state.to("cpu", copy=True) for state in states]

    def begin(self, epoch: int) -> None:
        self.load(epoch, self.states(epoch))
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
