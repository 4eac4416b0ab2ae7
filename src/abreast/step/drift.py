"""Notice by checksums that replicas are no longer equal."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from abreast.comm.codec import checksum
from abreast.comm.gathered import Gathered
from abreast.errors import OutOfStep, call_site, rank_table
from abreast.model.replicas import Replicas
from abreast.pieces import Loop
from abreast.runtime import readback
from abreast.runtime.torch_private import version

_Key = tuple[str, int, str]
Checksums = dict[_Key, int]
Reading = Callable[[], Checksums]

_DRIFT_ADVICE = """\
Some rank changed it by itself. Look for a change under a condition on the rank, or inside the
loop, `on_main` or `map`; and for a learning rate or other setting that differs between ranks.
Make the change on every rank, or copy rank 0's values afterwards with `world.replicate(model)`."""
_STATISTICS_ADVICE = "A forward pass in `map` or `on_main` changes it, unless after `model.eval()`."


class Weights:
    def __init__(self, replicas: Replicas) -> None:
        self._parameters, self._statistics = replicas.parameters, replicas.norms.statistics
        self._frozen: dict[int, tuple[int, Tensor]] = {}

    def read(self, loop: Loop | None) -> Reading:
        """Sum up the weights as they are now. Only the reading waits for a device."""
        checksums = {
            ("parameter", number, self._parameters.names[number]): self._of(number, parameter)
            for number, parameter in self._parameters.alive().items()
            if number >= 0
        }
        # A rank that missed a shared pass has yet to get that pass's statistics.
        if loop is None or loop.micro_batch_size or len(loop.pieces) == loop.passes:
            for number, name, buffer in self._statistics():
                checksums["buffer", number, name] = checksum(buffer)
        values = readback.Readback(list(checksums.values()))
        return lambda: dict(zip(checksums, values.get(), strict=True))

    def _of(self, number: int, parameter: Tensor) -> Tensor:
        if parameter.requires_grad:
            self._frozen.pop(number, None)
            return checksum(parameter)
        if number not in self._frozen or self._frozen[number][0] != version(parameter):
            self._frozen[number] = version(parameter), checksum(parameter)
        return self._frozen[number][1]


def compare(checksums: Gathered[Checksums], moment: str) -> None:
    for key in checksums.values[0] if checksums.values[1:] else ():
        # A model that the user has dropped may not have been collected on every rank yet.
        if len({theirs[key] for theirs in checksums.values if key in theirs}) > 1:
            values = {r: theirs[key] for r, theirs in checksums.by_rank().items() if key in theirs}
            kind, _, name = key
            table = rank_table({r: f"checksum {value % 2**64:08x}" for r, value in values.items()})
            advice = _DRIFT_ADVICE if kind == "parameter" else _STATISTICS_ADVICE
            raise OutOfStep(
                f"the replicas have drifted apart: the {kind} {name} differs between ranks at "
                f"{moment} ({call_site()}).\n\n{table}\n\n{advice}"
            )
