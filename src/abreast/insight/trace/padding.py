"""Tell from a piece's first tensor how large it is, and how much of it is padding."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from abreast.comm.codec import is_plain
from abreast.nested import flatten

_MOST_CHANNELS = 4
# Of the positions that hold the filler, so many must be at a row's end, or it is a common value.
_AT_THE_END = 0.9


class Extent(NamedTuple):
    width: int
    positions: int
    """Rows times width."""
    padding: int


def extent(piece: Any) -> Extent | None:
    """Return None for a piece that does not begin with a batch of sequences."""
    tensors = (x for x in flatten(piece)[0] if isinstance(x, Tensor) and is_plain(x) and x.ndim > 1)
    first = next(tensors, None)
    if first is None or first.ndim > 3 or not first.numel() or first.is_complex() or first.is_meta:
        return None
    # Rows of tokens, of frames, or of channels of audio.
    layouts = [first[..., None]] if first.ndim == 2 else [first, first.mT]
    thinned = (x.detach()[..., :: -(-x.shape[2] // _MOST_CHANNELS)] for x in layouts)
    found = [
        Extent(x.shape[1], x.shape[0] * x.shape[1], max(_padding(x), _padding(x[:, ::-1])))
        for x in (layout.cpu().double().numpy() for layout in thinned)
    ]
    return max(found, key=lambda candidate: candidate.padding / candidate.positions)


def _padding(rows: np.ndarray[Any, Any]) -> int:
    """Count the positions at the rows' ends that hold the value which most rows end in."""
    values, counts = np.unique(rows[:, -1], return_counts=True)
    is_filler = (rows == values[counts.argmax()]).all(2)
    tails = np.logical_and.accumulate(is_filler[:, ::-1], axis=1).sum(1)
    tails = tails[(tails > 1) & (tails < rows.shape[1])]
    return int(tails.sum()) if tails.sum() >= _AT_THE_END * (is_filler.sum() - len(rows)) else 0
