"""Move pieces to the rank's device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from abreast.data.source import Dealt
from abreast.nested import map_leaves


def to_device(dealt: Dealt, device: torch.device) -> Dealt:
    """Start the copies of all of this rank's pieces. From pinned memory they do not block."""
    if device.type == "cpu":
        return dealt

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=True)
        # Packed sequences, graphs and the like know how to move themselves.
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    def is_packed(value: Any) -> bool:
        return isinstance(value, PackedSequence)  # Part of it must stay on the host.

    pieces = [p._replace(data=map_leaves(move, p.data, is_leaf=is_packed)) for p in dealt.pieces]
    return dealt._replace(pieces=pieces)
