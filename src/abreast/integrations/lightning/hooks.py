"""Give the hooks around a batch, which run on every rank, what they would see in one process."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.errors import ConfigError
from abreast.nested import flatten
from abreast.runtime.introspection import reads_argument
from abreast.runtime.torch_private import gradient_version
from abreast.world import World

_STAGES = ("train", "validation", "test", "predict")


class Wants(NamedTuple):
    """What some hook reads. Only that is sent to all ranks."""

    batch: bool
    outputs: bool


def wants_of(world: World, module: Any, callbacks: Iterable[Any]) -> dict[str, Wants]:
    """Return what the hooks of each stage read, on any rank."""
    own = {stage: tuple(map(int, _own_wants(module, callbacks, stage))) for stage in _STAGES}
    return {stage: Wants(*map(bool, pair)) for stage, pair in world.max(own).items()}


def _own_wants(module: Any, callbacks: Iterable[Any], stage: str) -> Wants:
    batch = outputs = False
    for owner, skipped in [(module, 0), *((callback, 2) for callback in callbacks)]:
        start, end = (getattr(owner, f"on_{stage}_batch_{moment}") for moment in ("start", "end"))
        batch |= reads_argument(start, skipped) or reads_argument(end, skipped + 1)
        outputs |= reads_argument(end, skipped)
    return Wants(batch, outputs)


def blank(rows: int) -> Tensor:
    """What passes for a batch that no hook reads. `self.log` finds the batch's size in it."""
    return torch.empty(rows, 0, device="cpu")


class ChangeGuard:
    """Notices a hook's change to the batch, which the step would never see."""

    def __init__(self, batch: Any) -> None:
        # The leaves are kept, so that no new one can take the id of an old one.
        self._batch, self._leaves = batch, flatten(batch)[0]
        self._marks = _marks(self._leaves)

    def check(self, stage: str) -> None:
        if _marks(flatten(self._batch)[0]) != self._marks:
            raise ConfigError(
                f"`on_{stage}_batch_start` has changed the batch, but it only has a copy. Move the "
                "change to a hook that runs on each piece:\n\n"
                "    def on_after_batch_transfer(self, batch, dataloader_idx):\n"
                "        return augment(batch)"
            )


def _marks(leaves: list[Any]) -> list[tuple[int, int]]:
    return [
        (id(x), gradient_version(x) if isinstance(x, Tensor) and not x.is_inference() else 0)
        for x in leaves
    ]
