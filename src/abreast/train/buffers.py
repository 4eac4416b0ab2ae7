"""Keep equal the buffers, other than BatchNorm's, that a forward pass changes."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from abreast.answers import Notes
from abreast.comm.channel import Channel
from abreast.comm.codec import is_plain, raw
from abreast.comm.fingerprint import Call
from abreast.errors import ConfigError, call_site, warn
from abreast.scope import Loop
from abreast.torch_private import BatchNorm, own_buffers, version
from abreast.train.batch_norm import STATISTICS
from abreast.train.replicate import overwrite

_COPY = Call("the copy of changed buffers")
# A change through `.data` leaves no trace, so buffers are compared by value. Larger ones, and
# those on an accelerator, are not worth that at every step, and are trusted to show a change.
_COMPARED_BYTES = 4 * 2**20

_Key = tuple[int, str]


class _Before(NamedTuple):
    buffer: Tensor | None
    version: int
    kind: tuple[torch.Size, torch.dtype] | None = None
    copy: bytearray | None = None
    """Of all kinds of buffer, only a `bytearray` compares itself to another by `memcmp`."""

    @classmethod
    def of(cls, buffer: Tensor | None) -> _Before:
        if buffer is None:
            return cls(None, 0)
        is_small = buffer.is_cpu and is_plain(buffer) and buffer.nbytes <= _COMPARED_BYTES
        copy = bytearray(raw(buffer)) if is_small else None
        return cls(buffer, version(buffer), (buffer.shape, buffer.dtype), copy)

    def differs_from(self, now: Tensor | None) -> bool:
        if self.copy is None or now is None or not now.is_cpu:
            return now is not self.buffer or (now is not None and version(now) != self.version)
        # As bytes, since a NaN is unequal to itself.
        return (now.shape, now.dtype) != self.kind or self.copy != raw(now)


class Buffers:
    def __init__(self, channel: Channel, bitwise: bool) -> None:
        self._channel, self._bitwise = channel, bitwise
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._prefixes: list[str] = []
        self._before: dict[_Key, _Before] | None = None
        self._has_warned = False

    def add(self, model: nn.Module) -> None:
        known = set(self._modules.values())
        for name, module in model.named_modules():
            if module not in known and any(_others(module)):
                self._modules[len(self._prefixes)] = module
                self._prefixes.append(f"{name}." if name else "")

    def remember(self, loop: Loop) -> None:
        matters = self._prefixes and (self._channel.size > 1 or loop.micro_batch_size)
        self._before = {key: _Before.of(b) for key, b in self._all()} if matters else None

    def report(self, loop: Loop) -> None:
        before, self._before = self._before, None
        if before is not None:
            changed = [
                k for k, now in self._all() if k not in before or before[k].differs_from(now)
            ]
            if changed:
                loop.note["buffers"] = changed

    def apply(self, loop: Loop, notes: Notes) -> None:
        changed = sorted({key for keys in notes.about("buffers").values() for key in keys})
        if not changed:
            return
        if loop.micro_batch_size:
            self._object(self._prefixes[changed[0][0]] + changed[0][1])
        channel, now = self._channel, dict(self._all())
        own = [now.get(key) for key in changed] if channel.rank == loop.leader else None
        values = channel.survey(_COPY, own).by_rank()[loop.leader]
        if channel.rank != loop.leader:
            for (number, name), value in zip(changed, values, strict=True):
                _set(self._modules[number], name, value)

    def _object(self, name: str) -> None:
        problem = (
            f"the buffer {name} changes in the loop at {call_site()}. One process would carry it "
            "from each micro-batch to the next, which ranks that work side by side cannot"
        )
        if self._bitwise:
            raise ConfigError(
                f"{problem}, so the run cannot be bitwise. Update the buffer outside the loop, "
                "or leave out bitwise=True."
            )
        if not self._has_warned and self._channel.rank == 0:
            self._has_warned = True
            warn(f"{problem}. All get rank 0's value, which depends on the number of processes.")

    def _all(self) -> Iterator[tuple[_Key, Tensor | None]]:
        for number, module in list(self._modules.items()):
            for name, buffer in _others(module):
                yield (number, name), buffer


def _others(module: nn.Module) -> list[tuple[str, Tensor | None]]:
    skipped = STATISTICS if isinstance(module, BatchNorm) else ()
    return [(name, buffer) for name, buffer in own_buffers(module).items() if name not in skipped]


def _set(module: nn.Module, name: str, value: Tensor | None) -> None:
    now = getattr(module, name, None)
    if now is None or value is None or (now.shape, now.dtype) != (value.shape, value.dtype):
        own_buffers(module)[name] = None if value is None else value.detach()
    else:
        overwrite(now, value)
