"""Keep equal the buffers that a forward pass changes, and put them back if the step is aborted.

BatchNorm keeps its own equal.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast.comm import objects
from abreast.comm.codec import checksum, from_raw, is_plain, raw
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.model import combining, running
from abreast.model.batch_norm import STATISTICS
from abreast.model.hooks import Hook
from abreast.model.replicate import overwrite
from abreast.pieces import Loop
from abreast.runtime.torch_private import (
    BatchNorm,
    in_transform,
    is_persistent,
    own_buffers,
    version,
)

_SETTLE = Call("the exchange of changed buffers")
# A change through `.data` leaves no trace, so buffers are compared by value. Larger ones, and
# those on an accelerator, are worth that only in the first steps, or once they have changed.
_COMPARED_BYTES = 4 * 2**20
_FIRST_STEPS = 5

Key = tuple[int, str]
"""A module's number, and its buffer's name."""


class _Before(NamedTuple):
    """A buffer as a step found it."""

    buffer: Tensor | None
    version: int = 0
    kind: tuple[torch.Size, torch.dtype] | None = None
    copy: bytearray | Tensor | None = None
    """Of all kinds of memory, only a `bytearray` compares itself to another by `memcmp`."""
    digest: Tensor | None = None
    """Its checksum, if it is compared by that."""

    @classmethod
    def of(cls, buffer: Tensor | None, last: _Before | None, by_value: bool) -> _Before:
        if buffer is None:
            return cls(None)
        is_small = is_plain(buffer) and buffer.nbytes <= _COMPARED_BYTES
        kind = buffer.shape, buffer.dtype
        if is_small and buffer.is_cpu:
            return cls(buffer, version(buffer), kind, bytearray(raw(buffer)))
        digest = checksum(buffer) if by_value else None
        if last is not None and not last.differs_from(buffer):
            return last if last.digest is digest else last._replace(digest=digest)
        # A large one is worth a copy only once it has been seen to change.
        copy = buffer.detach().clone() if is_small or last is not None else None
        return cls(buffer, version(buffer), kind, copy, digest)

    def differs_from(self, now: Tensor | None) -> bool:
        if not isinstance(self.copy, bytearray) or now is None or not now.is_cpu:
            if now is None or now is not self.buffer:
                return now is not self.buffer
            return version(now) != self.version or (
                self.digest is not None and int(checksum(now)) != int(self.digest)
            )
        # As bytes, since a NaN is unequal to itself.
        return (now.shape, now.dtype) != self.kind or self.copy != raw(now)

    def value(self) -> Tensor | None:
        if isinstance(self.copy, bytearray) and self.kind:
            return from_raw(self.copy, self.kind[1], self.kind[0])
        return self.copy if isinstance(self.copy, Tensor) else None

    def restore(self) -> Tensor | None:
        buffer = self.buffer
        if buffer is not None and self.differs_from(buffer) and (value := self.value()) is not None:
            overwrite(buffer, value)
        return buffer


class Buffers:
    def __init__(self, scope: Scope, bitwise: bool) -> None:
        self._scope, self._bitwise = scope, bitwise
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._norms: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._prefixes: list[str] = []
        self._before: dict[Key, _Before] = {}
        self._statistics: running.Snapshot | None = None
        self._rules: dict[Key, combining.Rule] = {}
        self._calls: Counter[int] = Counter()
        """How often each InstanceNorm has run in this step."""
        self._added_to: set[Key] = set()
        self._counts_rows: set[Key] = set()
        self._changed: set[Key] = set()
        self._changed_last: set[Key] = set()
        self._ever_changed: set[Key] = set()
        self._steps = 0
        """Since the last model was added."""

    def add(self, model: nn.Module, rules: combining.Rules) -> None:
        numbers = {module: number for number, module in self._modules.items()}
        keys, self._steps = {}, 0
        for path, module in model.named_modules():
            if isinstance(module, BatchNorm):
                self._norms.add(module)
            if module not in numbers and any(_others(module)):
                number = numbers[module] = len(self._prefixes)
                self._modules[number] = module
                self._prefixes.append("")
                if isinstance(module, combining.INSTANCE_NORMS) and module.track_running_stats:
                    module.register_forward_pre_hook(Hook(partial(self._count_call, number)))
            for name, _ in _others(module):
                self._prefixes[numbers[module]] = prefix = f"{path}." if path else ""
                keys[prefix + name] = numbers[module], name
        for name, rule in combining.rules_by_name(rules, list(keys), self._bitwise).items():
            self._rules[keys[name]] = rule

    def _count_call(self, number: int, module: nn.Module) -> None:
        self._calls[number] += 1

    def has_norm(self, running_mean: Tensor) -> bool:
        """Say whether this belongs to a BatchNorm layer that has been replicated."""
        return any(layer.running_mean is running_mean for layer in self._norms)

    def note_addition(self, tensor: Tensor) -> None:
        """The audit has seen something added to `tensor`, which tells a counter from a flag."""
        if type(tensor) is Tensor and tensor.numel() == 1 and is_plain(tensor) and self._prefixes:
            self._added_to.update(
                k for k, b in self._all() if b is not None and _is_same(b, tensor)
            )

    def remember(self) -> None:
        last, self._changed_last, self._changed = self._before, self._changed, set()
        self._calls.clear()
        self._steps += 1
        is_early = self._steps <= _FIRST_STEPS and self._scope.size > 1
        self._before = {
            key: _Before.of(buffer, last.get(key), is_early or key in self._ever_changed)
            for key, buffer in self._all()
        }
        self._statistics = running.Snapshot(list(self._norms), self._scope.device)

    def restore(self) -> None:
        """Put back what `remember` found."""
        for (number, name), before in self._before.items():
            if (module := self._modules.get(number)) is not None:
                own_buffers(module)[name] = before.restore()
        if self._statistics is not None:
            self._statistics.restore()

    def changed(self) -> tuple[Key, ...]:
        if self._scope.size == 1:
            return ()
        before, rules = self._before, self._rules
        return tuple(
            [
                key
                for key, now in self._all()
                if rules.get(key) != "local"
                and (key not in before or before[key].differs_from(now))
            ]
        )

    def settle(self, loop: Loop, changed: list[Key]) -> None:
        """Give all ranks one value of each buffer that some have changed. This is a collective."""
        self._changed = set(changed)
        self._ever_changed.update(changed)
        own = [self._describe(key, loop) for key in changed] if loop.pieces else None
        told = self._scope.world.agree(_SETTLE, own).select(lambda theirs: theirs).by_rank()
        copies: dict[int, list[Key]] = {}
        for place, key in enumerate(changed):
            values = {rank: theirs[place] for rank, theirs in told.items()}
            if (source := self._combine(key, values, loop)) is not None:
                copies.setdefault(source, []).append(key)
        for source, keys in copies.items():
            values = objects.broadcast(
                self._scope.world, _SETTLE, list(map(self._now, keys)), source
            )
            for (number, name), value in zip(keys, values, strict=True):
                if self._scope.rank != source:
                    _set(self._modules[number], name, value)

    def _combine(self, key: Key, values: combining.Values, loop: Loop) -> int | None:
        """Settle one buffer, or return the rank whose value all must get. All ranks act alike."""
        (number, name), scope = key, self._scope
        module, label, now = self._modules[number], self._prefixes[number] + name, self._now(key)
        before = self._before.get(key, _Before(None)).value()
        rule = self._rules.get(key) or combining.known_rule(module, name, loop.passes == 1)
        if rule == "first":
            return loop.leader
        if rule is not None and not (self._bitwise and rule == "mean" and len(values) > 1):
            _set(
                module, name, combining.reduced(scope.world, now, values, rule, scope.device, label)
            )
            return None
        if before is not None and now is not None:
            is_norm = all(value.calls for value in values.values()) and name.startswith("running_")
            if is_norm and loop.micro_batch_size and not self._bitwise:
                momentum: Any = module.momentum or 0.0
                _set(
                    module,
                    name,
                    combining.in_turn(scope.world, before.to(now), now, values, momentum),
                )
                return None
            if count := combining.counted(values, loop.size, loop.passes, key in self._counts_rows):
                self._counts_rows.update([key] * count[1])
                _set(
                    module,
                    name,
                    before + (count[0] if before.is_floating_point() else round(count[0])),
                )
                return None

        first, is_kept = next(iter(values.values())), is_persistent(module, name)
        is_equal = all(value[:2] == first[:2] for value in values.values())
        # Each rank has then been through only some of the forward passes that change it.
        is_carried = key in self._changed_last and first.growth is None and len(values) > 1
        is_carried &= any(value.passes < loop.passes for value in values.values())
        if is_kept and (is_carried if is_equal else not combining.is_cache(values)):
            raise combining.refusal(label, is_equal)
        # A rank that had no piece keeps a cache of its own, whose size its module may remember.
        is_wanted = first.growth is None or (is_kept and first.growth >= 0)
        return min(values) if is_equal and is_wanted and len(values) < scope.size else None

    def _describe(self, key: Key, loop: Loop) -> combining.Value:
        now, before = self._now(key), self._before.get(key, _Before(None))
        kind = None if now is None else (tuple(now.shape), now.dtype)
        growth = increase = None
        if kind != (before.kind and (tuple(before.kind[0]), before.kind[1])):
            growth = (0 if now is None else now.numel()) - (
                before.kind[0].numel() if before.kind else 0
            )
        elif (
            now is not None
            and now.numel() == 1
            and not (now.is_complex() or now.dtype == torch.bool)
        ):
            earlier = before.value()
            # A flag goes from 0 to 1 just as a counter does at first.
            if earlier is not None and (key in self._added_to or earlier.item()):
                increase = now.item() - earlier.item()
                increase = increase if float(increase).is_integer() and increase > 0 else None
        return combining.Value(
            kind,
            0 if now is None else int(checksum(now)),
            before.differs_from(now),
            growth,
            increase,
            self._calls[key[0]],
            sum(piece.size for piece in loop.pieces),
            len(loop.pieces),
        )

    def _now(self, key: Key) -> Tensor | None:
        buffers = own_buffers(self._modules[key[0]])
        return buffers[key[1]] if key[1] in buffers else None  # noqa: SIM401 (TorchScript's lacks get)

    def _all(self) -> Iterator[tuple[Key, Tensor | None]]:
        for number, module in list(self._modules.items()):
            for name, buffer in _others(module):
                yield (number, name), buffer


def _others(module: nn.Module) -> list[tuple[str, Tensor | None]]:
    skipped = STATISTICS if isinstance(module, BatchNorm) else ()
    return [(name, buffer) for name, buffer in own_buffers(module).items() if name not in skipped]


def _is_same(one: Tensor, other: Tensor) -> bool:
    """Say whether they are one tensor, or one is the other's `.data`."""
    return one is other or (
        is_plain(one) and not in_transform() and one.data_ptr() == other.data_ptr()
    )


def _set(module: nn.Module, name: str, value: Tensor | None) -> None:
    now = getattr(module, name, None)
    if now is None or value is None or (now.shape, now.dtype) != (value.shape, value.dtype):
        own_buffers(module)[name] = (
            None
            if value is None
            else value.detach().to(now.device if now is not None else value.device)
        )
    else:
        overwrite(now, value)
