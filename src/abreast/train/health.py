"""Two things that go wrong in silence: a gradient that is not finite, and replicas that drift."""

from __future__ import annotations

import cmath
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.answers import Answers, Notes
from abreast.comm.channel import Channel
from abreast.comm.codec import flat, is_plain
from abreast.errors import OutOfStep, call_site, name_ranks, rank_table, warn
from abreast.nested import flatten
from abreast.scope import Loop
from abreast.torch_private import version
from abreast.train.parameters import Parameters

_CHECK_EVERY = 50
_MOST_INDICES = 64

_DRIFT_ADVICE = """\
Some rank changed it by itself. Look for a change under a condition on the rank, or inside the
loop, `on_main` or `map`; and for a learning rate or other setting that differs between ranks.
Make the change on every rank, or copy rank 0's values afterwards with `world.replicate(model)`."""
_STATISTICS_ADVICE = "A forward pass in `map` or `on_main` changes it, unless after `model.eval()`."


class Health:
    """Both checks ride on the note that ranks exchange anyway before their gradients.

    `statistics` gives the BatchNorm buffers that must be equal on all ranks, by number and name.
    """

    def __init__(
        self,
        channel: Channel,
        parameters: Parameters,
        statistics: Callable[[], Iterable[tuple[int, str, Tensor]]],
    ) -> None:
        self._channel, self._parameters, self._statistics = channel, parameters, statistics
        self.expects_overflow = False
        self._has_warned = False
        self._exchanges = 0
        self._frozen: dict[int, tuple[int, int]] = {}

    def examine(
        self, note: dict[str, Any], parts: Sequence[Mapping[int, Tensor]], loop: Loop | None
    ) -> None:
        """Look at this rank's own gradients and weights, before they mix with the others'."""
        if not (self._has_warned or self.expects_overflow):
            number = _first_not_finite(parts)
            if number is not None:
                note["not finite"] = number, *_samples(loop)
        if self._channel.size > 1:
            self._exchanges += 1
            if self._exchanges % _CHECK_EVERY == 0:
                note["checksums"] = self._checksums(loop)

    def judge(self, notes: Notes, moment: str) -> None:
        if found := notes.about("not finite"):
            self._warn(found.by_rank(), moment)
        checksums = notes.about("checksums")
        if len(checksums.groups) == len(notes.groups) > 1:
            _compare(checksums, moment)

    def _warn(self, found: dict[int, tuple[int, list[Any], list[Any]]], moment: str) -> None:
        self._has_warned |= not self._channel.scope.alone
        if self._channel.rank != 0:
            return
        # BatchNorm and `concat` spread it to every rank, so prefer one whose data has it.
        origins = [rank for rank, (_, _, bad) in found.items() if bad] or list(found)
        number, indices, bad = found[origins[0]]
        message = (
            f"the gradient of {self._parameters.names[number]} is not finite (NaN or inf) at "
            f"{moment}. It came from {name_ranks(origins)}."
        )
        if indices:
            message += f" The samples of rank {origins[0]} were {_listing(indices)}."
        if bad:
            message += f" The data of {_listing(bad)} is not finite."
        warn(f"{message} This is said only once.")

    def _checksums(self, loop: Loop | None) -> dict[tuple[str, int, str], int]:
        checksums = {}
        for number, parameter in self._parameters.alive().items():
            then, checksum = self._frozen.get(number, (-1, 0))
            if parameter.requires_grad or then != version(parameter):
                checksum = _checksum(parameter)
                self._frozen[number] = (
                    -1 if parameter.requires_grad else version(parameter),
                    checksum,
                )
            if number >= 0:
                checksums["parameter", number, self._parameters.names[number]] = checksum
        # A rank that missed a shared pass has yet to get that pass's statistics.
        if loop is None or loop.micro_batch_size or len(loop.pieces) == loop.passes:
            for number, name, buffer in self._statistics():
                checksums["buffer", number, name] = _checksum(buffer)
        return checksums


def _first_not_finite(parts: Sequence[Mapping[int, Tensor]]) -> int | None:
    for part in parts:
        # A sum is the cheapest way to look at every element. It may overflow, so look again.
        sums = [(g.values() if g.is_sparse else g).sum() for g in part.values()]
        if sums and not sums[0].is_cpu:
            sums = [torch.stack([total.to(sums[0].device) for total in sums]).sum()]
        if not cmath.isfinite(sum([total.item() for total in sums])):
            for number, gradient in part.items():
                if not (gradient.values() if gradient.is_sparse else gradient).isfinite().all():
                    return number
    return None


def _samples(loop: Loop | None) -> tuple[list[Any], list[Any]]:
    """Return this rank's indices, and those among them whose data is not finite."""
    indices, bad = [], []
    for piece in loop.pieces if loop else ():
        own = list(piece.indices or ())
        indices += own
        for leaf in flatten(piece.data)[0]:
            if isinstance(leaf, Tensor) and is_plain(leaf) and leaf.shape[:1] == (len(own),):
                is_finite = leaf.isfinite().reshape(len(own), -1).all(1).tolist() if own else []
                bad += [i for i, fine in zip(own, is_finite, strict=True) if not fine]
    return indices, [index for index in indices if index in bad]


def _listing(indices: list[Any]) -> str:
    more = f" and {len(indices) - _MOST_INDICES} more" if indices[_MOST_INDICES:] else ""
    return f"{indices[:_MOST_INDICES]}{more}"


def _checksum(tensor: Tensor) -> int:
    if not is_plain(tensor):
        return 0
    data = flat(tensor.detach()).view(torch.uint8)
    if data.is_cpu:
        return zlib.crc32(data.numpy().data)
    # Weaker, since it is blind to order, but exact, and it keeps the weights on their device.
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // 8 * 8
    return int(data[:whole].view(torch.int64).sum() + data[whole:].sum())


def _compare(checksums: Answers[Any], moment: str) -> None:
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
