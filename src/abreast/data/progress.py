"""One progress bar for the whole job, drawn by rank 0."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

from abreast.comm.channel import Channel


class Progress:
    """`wanted` is the loader's `progress=`: None means on a terminal only."""

    def __init__(self, channel: Channel, wanted: bool | None) -> None:
        self._shown = channel.rank == 0 and (sys.stderr.isatty() if wanted is None else wanted)
        self._bar: tqdm[Any] | None = None

    def begin(self, label: str, done: int, total: int | None) -> None:
        if self._shown and self._bar is None:
            self._bar = tqdm(desc=label, initial=done, total=total, unit="batch", leave=False)

    def advance(self, samples: int) -> None:
        if self._bar is not None:
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
