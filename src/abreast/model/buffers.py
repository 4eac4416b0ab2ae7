"""Keep equal the buffers that a forward pass changes, and put them back if the step is aborted.

BatchNorm keeps its own equal.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from abreast.comm import objects
from abreast.comm.codec import from_raw, is_plain, raw
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site, warn
from abreast.model import running
from abreast.model.batch_norm import STATISTICS
from abreast.model.replicate import overwrite
from abreast.pieces import Loop
from abreast.runtime.torch_private import BatchNorm, own_buffers, version

_COPY = Call("the copy of changed buffers")
# A change through `.data` leaves no trace, so buffers are compared by value. Larger ones, and
# those on an accelerator, are not worth that at every step, and are trusted to show a change.
_COMPARED_BYTES = 4 * 2**20

Key = tuple[int, str]
"""A module's number, and its buffer's name."""


class _Before(NamedTuple):
    """A buffer as a step found it."""

    buffer: Tensor | None
    version: int = 0
    kind: tuple[torch.Size, torch.dtype] | None = None
    copy: bytearray | Tensor | None = None
    """Of all kinds of memory, only a `bytearray` compares itself to another by `memcmp`."""

    @classmethod
    def of(cls, buffer: Tensor | None, last: _Before | None) -> _Before:
        if buffer is None:
            return cls(None)
        is_small = is_plain(buffer) and buffer.nbytes <= _COMPARED_BYTES
        kind = buffer.shape, buffer.dtype
        if is_small and buffer.is_cpu:
            return cls(buffer, version(buffer), kind, bytearray(raw(buffer)))
        if last is not None and not last.differs_from(buffer):
            return last
        # A large one is worth a copy only once it has been seen to change.
        copy = buffer.detach().clone() if is_small or last is not None else None
        return cls(buffer, version(buffer), kind, copy)

    def differs_from(self, now: Tensor | None) -> bool:
        if not isinstance(self.copy, bytearray) or now is None or not now.is_cpu:
            return now is not self.buffer or (now is not None and version(now) != self.version)
        # As bytes, since a NaN is unequal to itself.
        return (now.shape, now.dtype) != self.kind or self.copy != raw(now)

    def restore(self) -> Tensor | None:
        buffer, copy = self.buffer, self.copy
        if buffer is not None and self.kind and copy is not None and self.differs_from(buffer):
            shape, dtype = self.kind
            overwrite(buffer, copy if isinstance(copy, Tensor) else from_raw(copy, dtype, shape))
        return buffer


class Buffers:
    def __init__(self, scope: Scope, bitwise: bool) -> None:
        self._scope, self._bitwise = scope, bitwise
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._norms: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._prefixes: list[str] = []
        self._before: dict[Key, _Before] = {}
        self._statistics: running.Snapshot | None = None
        self._has_warned = False

    def add(self, model: nn.Module) -> None:
        known = set(self._modules.values())
        for name, module in model.named_modules():
            if isinstance(module, BatchNorm):
                self._norms.add(module)
            if module not in known and any(_others(module)):
                self._modules[len(self._prefixes)] = module
                self._prefixes.append(f"{name}." if name else "")

    def remember(self) -> None:
        last = self._before
        self._before = {key: _Before.of(buffer, last.get(key)) for key, buffer in self._all()}
        self._statistics = running.Snapshot(list(self._norms), self._scope.device)

    def restore(self) -> None:
        """Put back what `remember` found."""
        for (number, name), before in self._before.items():
            if (module := self._modules.get(number)) is not None:
                own_buffers(module)[name] = before.restore()
        if self._statistics is not None:
            self._statistics.restore()

    def changed(self, loop: Loop) -> tuple[Key, ...]:
        if self._scope.size == 1 and not loop.micro_batch_size:
            return ()
        before = self._before
        return tuple(
            [k for k, now in self._all() if k not in before or before[k].differs_from(now)]
        )

    def settle(self, loop: Loop, changed: list[Key]) -> None:
        """Give all ranks the leader's values. This is a collective."""
        if loop.micro_batch_size:
            self._object(self._prefixes[changed[0][0]] + changed[0][1])
        now = dict(self._all())
        own = [now.get(key) for key in changed]
        values = objects.broadcast(self._scope.world, _COPY, own, loop.leader)
        if self._scope.rank != loop.leader:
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
        if not self._has_warned and self._scope.rank == 0:
            self._has_warned = True
            warn(f"{problem}. All get rank 0's value, which depends on the number of processes.")

    def _all(self) -> Iterator[tuple[Key, Tensor | None]]:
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
