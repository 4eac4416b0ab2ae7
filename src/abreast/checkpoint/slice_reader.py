"""Give each rank just what it holds of a checkpoint's tensors, however they were divided then.

A file of slices is read once from start to end, for its checksum too, one slice at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.checkpoint import entries
from abreast.checkpoint.manifest import Damaged, Manifest, manifest_of, unreadable, verify
from abreast.checkpoint.places import Place
from abreast.checkpoint.slices import MARK, Index, has_distributed_tensors, replace, shape_of
from abreast.comm import objects
from abreast.comm.codec import raw
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.data.loader import Loader
from abreast.errors import CheckpointError, name_ranks
from abreast.model.parameters import parameters_of
from abreast.model.replicate import is_distributed_tensor
from abreast.optim.optimizer import numbered, slices_to_load
from abreast.optim.state import Box, Slice
from abreast.runtime.torch_private import distribute_like
from abreast.shard.slices import region

_GRADIENTS = "_gradients"


class SliceReader:
    """Puts a blank of the right shape, with no memory, in the place of each mark in `saved`."""

    def __init__(self, scope: Scope, call: Call, saved: dict[str, Any], own: dict[str, Any]):
        self._scope, self._call, self._saved, self._own = scope, call, saved, own
        self._index: Index = own.get("slices") or {"tensors": [], "files": {}}
        self._blanks: dict[int, tuple[int, Tensor]] = {}
        self._wanted: defaultdict[int, list[tuple[Box, Tensor]]] = defaultdict(list)
        """By number, the boxes that this rank wants, each with the tensor that is to hold it."""
        self._results: dict[int, Tensor] = {}
        if self._index["files"]:
            self._change_all({}, self._blank)

    def fill(self, folder: Place, manifest: Manifest, things: Mapping[str, Any]) -> str | None:
        """Divide `saved` as the things are, or return how it is damaged. This is a collective."""
        if not (self._index["files"] or has_distributed_tensors(things.values())):
            return None
        now = {key: _outline(thing, self._saved[key]) for key, thing in things.items()}
        now[_GRADIENTS] = {
            key: parameters_of(thing)
            for key, thing in things.items()
            if isinstance(thing, Optimizer)
        }
        self._change_all(now, self._want)
        if self._index["files"] and (damage := self._read(folder, manifest)):
            return damage
        self._wanted.clear()
        self._change_all(now, self._result)
        return None

    def _change_all(self, now: Mapping[str, Any], change: Callable[[Any, Any], Any]) -> None:
        for key, state in self._saved.items():
            self._saved[key] = replace(state, now.get(key), change)
        gradients = self._own.get("gradients", {})
        for key in gradients.keys() & self._saved.keys():
            gradients[key] = replace(gradients[key], now.get(_GRADIENTS, {}).get(key), change)

    def _blank(self, value: Any, _: None) -> Any:
        if isinstance(value, Tensor):
            return value
        tensor = self._index["tensors"][value[MARK]]
        blank = torch.zeros((), dtype=tensor["dtype"], device="cpu").expand(tensor["shape"])
        self._blanks[id(blank)] = value[MARK], blank
        return blank

    def _want(self, value: Tensor, now: Any) -> Tensor:
        if isinstance(now, Slice) and now.shape != value.shape:
            now = None
        if id(value) not in self._blanks or (isinstance(now, Slice) and now.box is None):
            return value
        number, _ = self._blanks[id(value)]
        order, box = self._index["tensors"][number]["order"], _box_of(value, now)
        if order is None:
            edges = tuple((side.start, side.stop) for side in box)
            result = target = torch.empty(shape_of(edges), dtype=value.dtype, device="cpu")
        else:  # Of this memory, only the part that is written takes up room.
            whole = torch.empty_permuted(value.shape, order, dtype=value.dtype, device="cpu")
            result = whole[box]
            is_alike = isinstance(now, Slice) and now.order == order
            edges = now.box if is_alike else (_span(result),)
            target = whole.permute(order).view(-1)[slice(*edges[0])]
        self._wanted[number].append((edges, target))
        self._results[id(value)] = result
        return value

    def _result(self, value: Tensor, now: Any) -> Tensor:
        own = self._results.pop(id(value), None)
        if not _is_divided_like(value, now):
            return value if own is None else own
        own = value[_box_of(value, now)] if own is None else own
        is_a_part = own.untyped_storage().nbytes() != own.nbytes or id(value) not in self._blanks
        return distribute_like(now, own.to(now.device, copy=is_a_part).contiguous())

    def _read(self, folder: Place, manifest: Manifest) -> str | None:
        scope, files = self._scope, list(self._index["files"])
        sees = scope.world.agree(self._call, manifest_of(folder) == manifest).values
        is_shared, problem = all(sees), None
        if is_shared:  # Each file is checked by some rank, also if none has a use for it.
            checked = set(files[scope.rank :: scope.size])
            files = [name for name in files if name in checked or self._wants_any(name)]
        with scope.heartbeat.patiently():
            try:
                for name in files if is_shared or scope.rank == 0 else ():
                    self._read_file(folder, name, manifest, is_shared)
            except Damaged as damage:
                problem = True, str(damage)
            except (OSError, CheckpointError) as error:
                problem = False, getattr(error, "strerror", None) or str(error).rstrip(".")
            while not is_shared and (sent := objects.broadcast(scope.world, self._call, None)):
                self._take(*sent)
            problems = objects.all_gather(scope.world, self._call, problem)
        if (first := min(filter(None, problems), default=None)) is None:
            return None
        if first[0]:
            return str(first[1])
        ranks = name_ranks(rank for rank, theirs in enumerate(problems) if theirs == first)
        raise CheckpointError(f"{ranks} cannot read {folder}: {first[1]}. Nothing was changed.")

    def _read_file(self, folder: Place, name: str, manifest: Manifest, is_shared: bool) -> None:
        def take(listed: Mapping[str, Any], values: Tensor) -> None:
            if not is_shared:
                objects.broadcast(self._scope.world, self._call, (listed, values))
            self._take(listed, values)

        tensors, slices = self._index["tensors"], self._index["files"][name]
        dtypes = [tensors[listed["numbers"][0]]["dtype"] for listed in slices]
        splitter = _Splitter(manifest.files[name]["bytes"], slices, dtypes, take)
        try:
            with (folder / name).open("rb") as file:
                verify(name, file, manifest.files[name], splitter)
        except OSError as error:
            raise unreadable(folder / name, error) from None

    def _wants_any(self, name: str) -> bool:
        return any(any(self._overlaps(listed)) for listed in self._index["files"][name])

    def _take(self, listed: Mapping[str, Any], values: Tensor) -> None:
        for common, box, target in self._overlaps(listed):
            target[_within(common, box)].copy_(values[_within(common, listed["box"])])

    def _overlaps(self, listed: Mapping[str, Any]) -> Iterator[tuple[Box, Box, Tensor]]:
        for box, target in (pair for n in listed["numbers"] for pair in self._wanted.get(n, ())):
            sides = zip(box, listed["box"], strict=True)
            common = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in sides)
            if all(start < stop for start, stop in common):
                yield common, box, target


class _Splitter:
    """Takes a file's bytes, and hands on each slice. They lie end to end, after a header."""

    def __init__(
        self,
        size: int,
        slices: Sequence[Mapping[str, Any]],
        dtypes: Collection[torch.dtype],
        take: Callable[[Mapping[str, Any], Tensor], None],
    ) -> None:
        pairs = list(zip(slices, dtypes, strict=True))
        self._header = size - sum(prod(shape_of(s["box"])) * dtype.itemsize for s, dtype in pairs)
        self._rooms = self._make_rooms(pairs, take)
        self._room = next(self._rooms, None)

    def write(self, block: bytes) -> None:
        rest, self._header = memoryview(block)[self._header :], max(self._header - len(block), 0)
        while rest and self._room is not None:
            length = min(len(rest), len(self._room))
            self._room[:length], rest = rest[:length], rest[length:]
            self._room = self._room[length:] or next(self._rooms, None)

    @staticmethod
    def _make_rooms(pairs: Any, take: Any) -> Iterator[memoryview]:
        for listed, dtype in pairs:
            values = torch.empty(shape_of(listed["box"]), dtype=dtype, device="cpu")
            yield raw(values)
            take(listed, values)


def _outline(thing: Any, saved: Any) -> Any:
    """Return what is laid out as `saved` is, and shows how each tensor is divided now."""
    if not isinstance(thing, Optimizer):
        return None if isinstance(thing, Loader) else entries.state_of(thing)
    if not (isinstance(saved, Mapping) and {"state", "param_groups"} <= saved.keys()):
        return None
    parameters = {n: parameter for n, parameter in numbered(thing, saved).items() if parameter.ndim}
    owners: Mapping[int, Any] = slices_to_load(thing, saved) or parameters
    states = ((number, state) for number, state in saved["state"].items() if number in owners)
    return {"state": {number: dict.fromkeys(state, owners[number]) for number, state in states}}


def _is_divided_like(value: Tensor, now: Any) -> bool:
    return is_distributed_tensor(now) and now.shape == value.shape and region(now) is not None


def _box_of(value: Tensor, now: Any) -> tuple[slice, ...]:
    box = region(now) if _is_divided_like(value, now) else None
    return box or tuple(slice(0, length) for length in value.shape)


def _span(view: Tensor) -> tuple[int, int]:
    """Return from where to where a view's elements lie in its memory."""
    if not view.numel():
        return 0, 0
    start, steps = int(view.storage_offset()), zip(view.shape, view.stride(), strict=True)
    return start, start + 1 + sum((length - 1) * stride for length, stride in steps)


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(
        slice(a - start, b - start) for (a, b), (start, _) in zip(inner, outer, strict=True)
    )
