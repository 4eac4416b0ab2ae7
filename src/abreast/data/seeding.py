"""Take seeds from torch's common generator, where plain PyTorch would draw numbers."""

from __future__ import annotations

import sys
import zlib
from collections import deque
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

import torch

from abreast.scope import Scope

_MOST_REMEMBERED = 1024


class Draw(NamedTuple):
    """A seed, and what the generator that gave it had been seeded with."""

    initial_seed: int
    seed: int


class Seeds:
    """Remembers its draws since the last training step, and can give them a second time.

    A resumed run goes through the top of its epoch again, with the random state of a later
    moment. A `map` there must get the seed that it had, since training may use its results.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope, self._work = scope, 0
        self._recent: deque[tuple[int, int]] = deque(maxlen=_MOST_REMEMBERED)
        self._again: list[tuple[int, int]] = []

    def draw(self) -> int:
        """Return a new seed. It is this rank's: the caller sees to it that rank 0's counts."""
        seed = _next_of(torch.default_generator)
        if self._scope.alone:
            return seed
        self._forget_if_trained()
        caller = _caller()
        if earlier := next((pair for pair in self._again if pair[0] == caller), None):
            self._again.remove(earlier)
            seed = earlier[1]
        self._recent.append((caller, seed))
        return seed

    def recent(self) -> list[tuple[int, int]]:
        """Return who drew what since the last training step."""
        self._forget_if_trained()
        return list(self._recent)

    def repeat(self, draws: Iterable[Iterable[int]]) -> None:
        """Until the next training step, give these callers these seeds, once each."""
        self._forget_if_trained()
        self._again = [(caller, seed) for caller, seed in draws]

    def _forget_if_trained(self) -> None:
        if (work := self._scope.gradients + self._scope.optimizer_steps) != self._work:
            self._work, self._again = work, []
            self._recent.clear()


def upcoming() -> Draw:
    """Return what the common generator would give next, and leave it as it is."""
    twin = torch.Generator()
    twin.set_state(torch.default_generator.get_state())
    return Draw(torch.initial_seed(), _next_of(twin))


def is_seeded_since(draw: Draw) -> bool:
    """Say whether the user has seeded the common generator, or set it back, since `draw`."""
    now = upcoming()
    first = _next_of(torch.Generator().manual_seed(now.initial_seed))
    return now.initial_seed != draw.initial_seed or now.seed in (draw.seed, first)


def _next_of(generator: torch.Generator) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def _caller() -> int:
    """Sum up the chain of the user's calls that led here, alike under any launcher."""
    frame: FrameType | None = sys._getframe()
    lines: list[tuple[str, int]] = []
    while frame is not None:
        code = frame.f_code
        if not str(frame.f_globals.get("__name__")).startswith("abreast."):
            lines.append((code.co_name, frame.f_lineno - code.co_firstlineno))
        elif lines:
            break
        frame = None if code.co_name == "<module>" else frame.f_back
    return zlib.crc32(repr(lines).encode())
