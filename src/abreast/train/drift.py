"""Notice by checksums that replicas are no longer equal."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from abreast.answers import Answers
from abreast.comm import readback
from abreast.comm.codec import flat, is_plain, raw
from abreast.errors import OutOfStep, call_site, rank_table
from abreast.scope import Loop
from abreast.torch_private import version
from abreast.train.parameters import Parameters

_Key = tuple[str, int, str]
Statistics = Callable[[], Iterable[tuple[int, str, Tensor]]]
"""Gives the BatchNorm buffers that must be equal on all ranks, by number and name."""
Reading = Callable[[], dict[_Key, int]]

_DRIFT_ADVICE = """\
Some rank changed it by itself. Look for a change under a condition on the rank, or inside the
loop, `on_main` or `map`; and for a learning rate or other setting that differs between ranks.
Make the change on every rank, or copy rank 0's values afterwards with `world.replicate(model)`."""
_STATISTICS_ADVICE = "A forward pass in `map` or `on_main` changes it, unless after `model.eval()`."


class Checksums:
    def __init__(self, parameters: Parameters, statistics: Statistics) -> None:
        self._parameters, self._statistics = parameters, statistics
        self._frozen: dict[int, tuple[int, Tensor]] = {}

    def take(self, loop: Loop | None) -> Reading:
        """Sum up the weights as they are now. Only the reading waits for a device."""
        checksums = {
            ("parameter", number, self._parameters.names[number]): self._of(number, parameter)
            for number, parameter in self._parameters.alive().items()
            if number >= 0
        }
        # A rank that missed a shared pass has yet to get that pass's statistics.
        if loop is None or loop.micro_batch_size or len(loop.pieces) == loop.passes:
            for number, name, buffer in self._statistics():
                checksums["buffer", number, name] = _checksum(buffer)
        values = readback.Readback(list(checksums.values()))
        return lambda: dict(zip(checksums, values.get(), strict=True))

    def _of(self, number: int, parameter: Tensor) -> Tensor:
        if parameter.requires_grad:
            self._frozen.pop(number, None)
            return _checksum(parameter)
        if number not in self._frozen or self._frozen[number][0] != version(parameter):
            self._frozen[number] = version(parameter), _checksum(parameter)
        return self._frozen[number][1]


def _checksum(tensor: Tensor) -> Tensor:
    if not is_plain(tensor):
        return torch.tensor(0, device="cpu")
    if tensor.is_cpu:
        return torch.tensor(zlib.crc32(raw(tensor)), device="cpu")
    # Weaker, since it is blind to order, but exact, and it keeps the weights on their device.
    data = flat(tensor.detach()).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // 8 * 8
    return data[:whole].view(torch.int64).sum() + data[whole:].sum()


def compare(checksums: Answers[Any], moment: str) -> None:
    for key in checksums.values()[0]:
        # A model that the user has dropped may not have been collected on every rank yet.
        answers = checksums.about(key)
        if len(set(answers.values())) > 1:
            values = answers.by_rank()
            kind, _, name = key
            table = rank_table({r: f"checksum {value % 2**64:08x}" for r, value in values.items()})
            advice = _DRIFT_ADVICE if kind == "parameter" else _STATISTICS_ADVICE
            raise OutOfStep(
                f"the replicas have drifted apart: the {kind} {name} differs between ranks at "
                f"{moment} ({call_site()}).\n\n{table}\n\n{advice}"
            )
