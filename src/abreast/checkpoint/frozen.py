"""Hold on to a state as it is now, cheaply enough to do so at every step.

Plain values are pickled and small tensors are copied. A large tensor is only watched, to tell later
whether it has changed, unless `copy_large` is called too. Nothing here waits for a device until a
state is thawed. Call it under `no_grad`.
"""

from __future__ import annotations

import copyreg
import ctypes
import io
import pickle
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from abreast.comm.codec import is_plain, raw
from abreast.runtime.torch_private import version

MOST_COPIED = 2**28
"""The most `large_bytes` for which anyone calls `copy_large`."""
_SMALL = 2**16  # Bytes.
_SAMPLES = 8


class Changed(Exception):
    """A tensor that was not copied has been written to, or has gone."""


class Thawed(NamedTuple):
    state: Any
    """Its large tensors may be the live ones."""
    tensors: list[tuple[Tensor, int, bool]]
    """Each, with the address that it had and whether it was a parameter."""


class Watch:
    """Tells whether tensors change, and does not keep them alive.

    With `is_sampled`, it keeps a few numbers of each, which alone show a write through `.data`.
    """

    def __init__(
        self, tensors: Sequence[Tensor], *, is_sampled: bool, last: Watch | None = None
    ) -> None:
        self._versions = list(map(version, tensors))
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._sizes = list(map(Tensor.numel, tensors))
        if last is not None and (last._addresses, last._sizes) == (self._addresses, self._sizes):
            self._layout: _Layout = last._layout
        else:
            self._layout = _Layout.of(tensors)
        self.nbytes, self.is_on_host, spans = self._layout
        self._is_sampled = is_sampled
        self._on_host = b"".join(spans) if is_sampled else b""
        self._on_device = _samples(tensors) if is_sampled and not self.is_on_host else []
        self.digest = zlib.crc32(self._on_host)

    def verify(self, tensors: Sequence[Tensor], *, by_samples: bool = False) -> None:
        """Raise unless these are the tensors, and are as it found them.

        With `by_samples`, a write that left the sampled numbers as they were does not count.
        """
        with torch.no_grad():
            now = Watch(tensors, is_sampled=self._is_sampled)
        if now._findings(by_samples) != self._findings(by_samples):
            raise Changed

    def _findings(self, by_samples: bool) -> tuple[Any, ...]:
        samples = self._on_host, list(map(raw, self._on_device))
        return samples if by_samples else (self._versions, self._addresses, *samples)


class _Layout(NamedTuple):
    nbytes: int
    is_on_host: bool
    spans: list[Any]
    """The memory of each sample on the host, to read only while its tensor is at that address."""

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> _Layout:
        on_host = [(t, *_middle(t)) for t in tensors if t.is_cpu]
        spans = [
            (ctypes.c_char * (count * t.itemsize)).from_address(t.data_ptr() + at * t.itemsize)
            for t, at, count in on_host
            if count
        ]
        return cls(sum(t.nbytes for t in tensors), len(on_host) == len(tensors), spans)


class Frozen:
    """Parameters count as large. With `is_lasting`, it leaves it to others to keep those alive."""

    def __init__(self, state: Any, *, small: int = _SMALL, is_lasting: bool = False) -> None:
        tensors: list[Tensor] = []
        numbers: dict[int, int] = {}

        def set_aside(tensor: Tensor) -> Any:
            if not is_plain(tensor):
                return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            if (number := numbers.setdefault(id(tensor), len(tensors))) == len(tensors):
                tensors.append(tensor)
            return _tensor_of, (number,)

        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {**copyreg.dispatch_table, Tensor: set_aside, Parameter: set_aside}
        pickler.fast = True  # Equal values must give equal bytes, whichever objects they share.
        pickler.dump(state)
        self._pickled = file.getvalue()
        self.digest = zlib.crc32(self._pickled)
        """It covers nothing that is on a device, and only the samples of a large tensor."""
        self.is_on_host, self.large_bytes = True, 0
        self._origins = [(tensor.data_ptr(), type(tensor) is Parameter) for tensor in tensors]
        self._rows: list[tuple[Tensor, list[tuple[int, torch.Size]]]] = []
        self._large: list[int] = []
        self._watch: Watch | None = None
        self._held: list[weakref.ref[Tensor]] = []
        self._kept: list[Tensor] = []
        if tensors:
            self._take(tensors, small, is_lasting)

    def has_a_number_on_a_device(self) -> bool:
        shapes = (shape for row, members in self._rows if not row.is_cpu for _, shape in members)
        return any(shape.numel() == 1 for shape in shapes)

    def equals(self, other: Frozen) -> bool:
        """Unlike the digest, this covers the small tensors on a device, and so waits for it."""
        mine, theirs = ([raw(row) for row, _ in frozen._rows] for frozen in (self, other))
        return self.digest == other.digest and mine == theirs

    def copy_large(self) -> None:
        """Call it at once. From a device, the copies arrive when that has come this far."""
        if self._watch is not None:
            large, self._watch = self._alive(), None
            self._kept = [t.detach().to("cpu", copy=True, non_blocking=True) for t in large]

    def verify(self) -> None:
        if not self.holds():
            raise Changed

    def holds(self, *, by_samples: bool = False) -> bool:
        """Say whether the tensors that it did not copy are as they were."""
        try:
            if self._watch is not None:
                self._watch.verify(self._alive(), by_samples=by_samples)
        except Changed:
            return False
        return True

    def thaw(self) -> Thawed:
        large = self._kept if self._watch is None else self._alive()
        found = {number: t.detach() for number, t in zip(self._large, large, strict=True)}
        for row, members in self._rows:
            parts = row.cpu().split([shape.numel() for _, shape in members])
            found |= {n: part.view(shape) for (n, shape), part in zip(members, parts, strict=True)}
        tensors = [(found[number], *origin) for number, origin in enumerate(self._origins)]
        return Thawed(_Thawing(self._pickled, found.__getitem__).load(), tensors)

    def _alive(self) -> list[Tensor]:
        tensors = [tensor for held in self._held if (tensor := held()) is not None]
        if len(tensors) < len(self._held):
            raise Changed
        return tensors

    def _take(self, tensors: list[Tensor], small: int, is_lasting: bool) -> None:
        kinds: dict[Any, list[int]] = {}
        for number, tensor in enumerate(tensors):
            if type(tensor) is Parameter or tensor.nbytes > small:
                self._large.append(number)
            else:
                kinds.setdefault((tensor.dtype, tensor.device), []).append(number)
        for own in kinds.values():
            row = torch.cat([tensors[number].flatten() for number in own])
            self._rows.append((row, [(number, tensors[number].shape) for number in own]))
            self.is_on_host &= row.is_cpu
            if row.is_cpu:
                self.digest = zlib.crc32(ctypes.string_at(row.data_ptr(), row.nbytes), self.digest)
        if large := [tensors[number] for number in self._large]:
            self._watch = watch = Watch(large, is_sampled=True)
            self._held = list(map(weakref.ref, large))
            self._kept = [] if is_lasting else large
            self.digest ^= watch.digest
            self.is_on_host, self.large_bytes = self.is_on_host and watch.is_on_host, watch.nbytes


def _middle(tensor: Tensor) -> tuple[int, int]:
    """Return where its sample starts, and how many numbers that has."""
    size = tensor.numel() if tensor.untyped_storage().nbytes() else 0  # FSDP frees some.
    return (size // 2, min(size - size // 2, _SAMPLES)) if tensor.is_contiguous() else (0, size > 0)


def _samples(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return those of the tensors on a device, in rows that stay there."""
    kinds: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        start, count = _middle(tensor)
        if count and not tensor.is_cpu:
            picked = tensor.as_strided((int(count),), (1,), int(tensor.storage_offset()) + start)
            kinds.setdefault((tensor.dtype, tensor.device), []).append(picked)
    return [torch.cat(alike) for alike in kinds.values()]


def _tensor_of(number: int) -> Tensor:
    """Stands for a tensor in a pickle. `_Thawing` has another function called in its place."""
    raise pickle.UnpicklingError(f"tensor {number} is not in the pickle")


class _Thawing(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensor_of: Callable[[int], Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensor_of = tensor_of

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._tensor_of if found is _tensor_of else found
