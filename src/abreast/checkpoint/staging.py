"""Turn live state into what `torch.load(weights_only=True)` gives back, or refuse it."""

from __future__ import annotations

import io
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import count, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from abreast.checkpoint import stand_ins
from abreast.checkpoint.stand_ins import Types
from abreast.comm.codec import is_plain
from abreast.errors import CheckpointError
from abreast.model.replicate import is_distributed_tensor
from abreast.shard.slices import local

_MAPPINGS = (dict, OrderedDict, Counter)
_LONGEST_INT = 2000  # Bits. Longer ones take a pickle instruction that the reader lacks.


class Staged(NamedTuple):
    entries: dict[str, Any]
    types: dict[str, Types]
    """For each entry that holds stand-ins, what they stand for."""
    parameters: list[Tensor]
    """The tensors in `entries` that are parameters."""
    unseen: list[Tensor]
    """The parameters that are not there as such, as when a `state_dict` makes copies."""


class Stage:
    """Keeps one copy's worth of memory from save to save: fresh pages cost more than copying."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, list[Tensor]] = {}

    def prepare(
        self, states: Mapping[str, Any], *, copy: bool, parameters: Collection[Tensor] = ()
    ) -> Staged:
        """Return `states` on the CPU, valid until the next call.

        With `copy`, it shares no memory with them, so training can go on while it is written.
        """
        walk = _Copying(self._buffers, copy)
        entries, types = walk.convert_all(states)
        if copy:
            self._buffers = walk.used
        return Staged(entries, types, *walk.find(parameters))

    def release(self) -> None:
        self._buffers = {}


def rehearse(states: Mapping[str, Any]) -> dict[str, Any]:
    """Raise what saving `states` would. Return them as saved, but with the tensors left as is."""
    return _Walk().convert_all(states)[0]


class _Walk:
    def convert_all(self, states: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Types]]:
        entries, types = {}, {}
        with torch.inference_mode(False), torch.no_grad():
            for name, state in states.items():
                if isinstance(state, Mapping) and type(state) not in _MAPPINGS:
                    state = dict(state)
                try:
                    entries[name], found = self._convert(state, name)
                except RecursionError:
                    raise CheckpointError(f"{name} cannot be saved: it contains itself.") from None
                if found:
                    types[name] = found
        return entries, types

    def _convert(self, value: Any, path: str) -> tuple[Any, Types | None]:
        kind = type(value)
        if value is None or kind in (bool, float, str):
            return value, None
        if kind is int and value.bit_length() < _LONGEST_INT:
            return value, None
        if kind in (Tensor, torch.nn.Parameter) and is_plain(value):
            return self._tensor(value), None
        if kind in (list, tuple, set):
            items, types = self._convert_each("items", value, (f"{path}[{i}]" for i in count()))
            if kind is set and types:  # Types go by position, which a set does not keep.
                return items, {**types, "type": "set"}
            return kind(items), types
        if kind in _MAPPINGS:
            return self._mapping(value, path)
        if isinstance(value, Tensor):
            return self._rare_tensor(value, path), None
        if (found := stand_ins.stand_in_for(value)) is None:
            return _read_back(value, path), None
        if isinstance(found[0], Tensor):  # It is a copy already.
            return found
        plain, inner = self._convert(found[0], path)
        return plain, {**(inner or {}), **found[1]}

    def _convert_each(
        self, part: str, values: Iterable[Any], paths: Iterable[str]
    ) -> tuple[list[Any], Types]:
        pairs = list(map(self._convert, values, paths))
        types = {position: found for position, (_, found) in enumerate(pairs) if found}
        return [plain for plain, _ in pairs], {part: types} if types else {}

    def _mapping(self, value: dict[Any, Any], path: str) -> tuple[Any, Types]:
        keys, of_keys = self._convert_each("keys", value, repeat(f"a key of {path}"))
        paths = (f"{path}[{key!r}]" for key in value)
        items, of_items = self._convert_each("items", value.values(), paths)
        try:
            result = type(value)(dict(zip(keys, items, strict=True)))
        except TypeError:
            result = {}
        if len(result) != len(value):
            raise CheckpointError(f"{path} cannot be saved with such keys. Use strings or numbers.")
        if type(value) is OrderedDict:  # A module's holds its layers' versions in an attribute.
            vars(result).update(self._convert(vars(value), f"vars({path})")[0])
        return result, of_keys | of_items

    def _tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def _rare_tensor(self, tensor: Tensor, path: str) -> Any:
        if is_distributed_tensor(tensor):  # It is taken out of the state before that is staged.
            return local(tensor)
        return None if is_lazy(tensor) else _read_back(tensor, path)


class _Copying(_Walk):
    def __init__(self, spare: dict[Hashable, list[Tensor]], copy: bool) -> None:
        self._spare = {kind: list(buffers) for kind, buffers in spare.items()}
        self._copy = copy
        self._done: dict[Hashable, Tensor] = {}
        self._lent: set[int] = set()
        self.used: dict[Hashable, list[Tensor]] = defaultdict(list)

    def find(self, tensors: Collection[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the copies of those that have one, and the others."""
        copies = [self._done[place] for place in map(_place, tensors) if place in self._done]
        return copies, [tensor for tensor in tensors if _place(tensor) not in self._done]

    def _rare_tensor(self, tensor: Tensor, path: str) -> Any:
        return _read_back(tensor, path)

    def _tensor(self, tensor: Tensor) -> Tensor:
        kind = tensor.dtype, tensor.shape, tensor.stride()
        place = _place(tensor)
        if place not in self._done:  # Tied weights stay tied, and are copied once.
            if not self._copy and self._lend(tensor):
                self._done[place] = tensor.detach()
            else:
                spare = self._spare.get(kind)
                buffer = spare.pop() if spare else torch.empty_like(tensor, device="cpu")
                self._done[place] = buffer.copy_(tensor)
                self.used[kind].append(buffer)
        return self._done[place]

    def _lend(self, tensor: Tensor) -> bool:
        """Whether a tensor can be written as it is: torch writes all that a view is cut from."""
        storage = tensor.untyped_storage()
        if not tensor.is_cpu or storage.nbytes() != tensor.nbytes:
            return False
        if tensor.is_conj() or tensor.is_neg() or storage.data_ptr() in self._lent:
            return False
        self._lent.add(storage.data_ptr())
        return True


def _place(tensor: Tensor) -> Hashable:
    kind = tensor.dtype, tensor.shape, tensor.stride()
    return tensor.device, tensor.data_ptr(), tensor.is_conj(), tensor.is_neg(), kind


def _read_back(value: Any, path: str) -> Any:
    """Copy a rare kind of value by way of the real reader, which alone knows what it accepts."""
    cause = None
    # A DTensor would come back, but with only rank 0's shard.
    if not (isinstance(value, Tensor) and hasattr(value, "device_mesh")):
        try:
            torch.save(value, buffer := io.BytesIO())
            buffer.seek(0)
            return torch.load(buffer, map_location="cpu", weights_only=True, mmap=False)
        except Exception as error:
            cause = error
    raise CheckpointError(
        f"{path} cannot be saved, because this {type(value).__name__} could not be read back by "
        f"torch.load(weights_only=True). {_advice(value)}"
    ) from cause


def _advice(value: Any) -> str:
    if hasattr(value, "state_dict"):
        return "Give it a name of its own in the checkpointer's state."
    return "Keep whole tensors, arrays, numbers, strings and paths, in dicts, lists and tuples."
