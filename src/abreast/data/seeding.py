"""Take seeds from torch's common generator, where plain PyTorch would draw numbers."""

from __future__ import annotations

import sys
import zlib
from collections import Counter, deque
from collections.abc import Iterable
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

import torch

from abreast.comm.scope import Scope

_MOST_REMEMBERED = 1024
_MOST_FRAMES = 6

Drawn = tuple[tuple[int, ...], int]
"""The lines that led to a draw, the innermost first, and the seed."""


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
        self._recent: deque[Drawn] = deque(maxlen=_MOST_REMEMBERED)
        self._again: list[Drawn] = []
        self._repeated = Counter[tuple[int, ...]]()

    def draw(self) -> int:
        """Return a new seed. It is this rank's: the caller sees to it that rank 0's counts."""
        seed = _next_of(torch.default_generator)
        if self._scope.alone:
            return seed
        self._forget_if_trained()
        caller = _caller()
        if self._again and (earlier := self._earlier(caller)) is not None:
            seed = earlier
        self._recent.append((caller, seed))
        return seed

    def recent(self) -> list[Drawn]:
        """Return who drew what since the last training step."""
        self._forget_if_trained()
        return list(self._recent)

    def repeat(self, draws: Iterable[Drawn]) -> None:
        """Until the next training step, give these callers these seeds, once each."""
        self._forget_if_trained()
        self._again = list(draws)
        self._repeated.clear()

    def _earlier(self, caller: tuple[int, ...]) -> int | None:
        """Of the draws at its line, take those that came by the most similar way, in turn."""
        likeness = [
            sum(takewhile(bool, map(int.__eq__, theirs, caller))) for theirs, _ in self._again
        ]
        best = max(*likeness, 1)
        seeds = [
            seed for like, (_, seed) in zip(likeness, self._again, strict=True) if like == best
        ]
        turn = self._repeated[caller]
        self._repeated[caller] += 1
        return seeds[turn] if turn < len(seeds) else None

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
    return int(
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).numpy()
    )


def _caller() -> tuple[int, ...]:
    """Name the user's lines that led here, each by its place in its function."""
    frame: FrameType | None = sys._getframe()
    lines: list[int] = []
    while frame is not None and len(lines) < _MOST_FRAMES:
        if not str(frame.f_globals.get("__name__")).startswith("abreast."):
            code = frame.f_code
            lines.append(
                zlib.crc32(f"{code.co_name}:{frame.f_lineno - code.co_firstlineno}".encode())
            )
        frame = frame.f_back
    return tuple(lines)
