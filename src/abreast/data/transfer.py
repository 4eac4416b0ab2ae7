"""Move pieces to the rank's device: from pinned memory, on a side stream, a batch ahead."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from abreast.comm.codec import is_plain
from abreast.data.dealing import Dealt
from abreast.devices.streams import side_stream
from abreast.nested import map_leaves
from abreast.runtime import readback

Batches = Generator[Dealt, None, None]


def on_device(batches: Batches, device: torch.device, look_ahead: bool) -> Batches:
    """With `look_ahead`, start to copy each batch before the one before it is handed out."""
    return batches if device.type == "cpu" else _uploaded(batches, device, look_ahead)


def _uploaded(batches: Batches, device: torch.device, look_ahead: bool) -> Batches:
    with closing(batches):
        uploads = (_start(dealt, device) for dealt in batches)
        if not look_ahead:
            yield from (arrive() for arrive in uploads)
            return
        arrive = next(uploads, None)
        while arrive is not None:
            try:
                following = next(uploads, None)
            except Exception:
                yield arrive()  # A bad sample must not cost the good batch before it.
                raise
            yield arrive()
            arrive = following


def _start(dealt: Dealt, device: torch.device) -> Callable[[], Dealt]:
    """Queue the copies. What is returned makes the current stream wait for them, not the host."""
    side = side_stream(device) if readback.runs_ahead(device) else None
    copies: list[Tensor] = []

    def move(leaf: Any) -> Any:
        if side is None or type(leaf) is not Tensor or not _can_pin(leaf):
            # Packed sequences, graphs and the like know how to move themselves.
            return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf
        # A copy from memory that is not pinned, or that has gaps, would make the host wait.
        is_ready = leaf.is_pinned() and leaf.is_contiguous()
        pinned = leaf if is_ready else torch.empty_like(leaf, pin_memory=True).copy_(leaf)
        main = torch.accelerator.current_stream(device)
        torch.accelerator.set_stream(side)
        try:
            copies.append(pinned.to(device, non_blocking=True))
        finally:
            torch.accelerator.set_stream(main)
        return copies[-1]

    pieces = [p._replace(data=map_leaves(move, p.data, is_leaf=_is_packed)) for p in dealt.pieces]
    copied = side.record_event() if side is not None and copies else None

    def arrive() -> Dealt:
        if copied is not None:
            main = torch.accelerator.current_stream(device)
            main.wait_event(copied)
            for copy in copies:  # Or the side stream could reuse its memory while `main` reads.
                copy.record_stream(main)
        return dealt._replace(pieces=pieces)

    return arrive


def _can_pin(tensor: Tensor) -> bool:
    return tensor.is_cpu and is_plain(tensor) and not tensor.requires_grad


def _is_packed(value: Any) -> bool:
    return isinstance(value, PackedSequence)  # Part of it must stay on the host.
