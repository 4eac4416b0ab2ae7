"""Turn live state into what `torch.load(weights_only=True)` gives back, or refuse it."""

from __future__ import annotations

import io
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.comm.codec import is_plain
from abreast.errors import CheckpointError

_MAPPINGS = (dict, OrderedDict, Counter)
_LONGEST_INT = 2000  # Bits. Longer ones take a pickle instruction that the reader lacks.


class Stage:
    """Keeps one copy's worth of memory from save to save: fresh pages cost more than copying."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, list[Tensor]] = {}

    def prepare(self, states: Mapping[str, Any], *, copy: bool) -> dict[str, Any]:
        """Return `states` on the CPU, valid until the next call.

        With `copy`, it shares no memory with them, so training can go on while it is written.
        """
        walk = _Walk(self._buffers, copy)
        prepared = {}
        with torch.inference_mode(False), torch.no_grad():
            for name, state in states.items():
                if isinstance(state, Mapping) and type(state) not in _MAPPINGS:
                    state = dict(state)
                try:
                    prepared[name] = walk.convert(state, name)
                except RecursionError:
                    raise CheckpointError(f"{name} cannot be saved: it contains itself.") from None
        if copy:
            self._buffers = walk.used
        return prepared

    def release(self) -> None:
        self._buffers = {}


class _Walk:
    def __init__(self, spare: dict[Hashable, list[Tensor]], copy: bool) -> None:
        self._spare = {kind: list(buffers) for kind, buffers in spare.items()}
        self._copy = copy
        self._done: dict[Hashable, Tensor] = {}
        self._lent: set[int] = set()
        self.used: dict[Hashable, list[Tensor]] = defaultdict(list)

    def convert(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, float, str):
            return value
        if kind is int and value.bit_length() < _LONGEST_INT:
            return value
        if kind in (Tensor, torch.nn.Parameter) and is_plain(value):
            return self._tensor(value)
        if kind in (list, tuple, set):
            return kind(self.convert(item, f"{path}[{i}]") for i, item in enumerate(value))
        if kind in _MAPPINGS:
            result: dict[Any, Any] = kind()
            for key, item in value.items():
                result[self.convert(key, f"a key of {path}")] = self.convert(
                    item, f"{path}[{key!r}]"
                )
            if kind is OrderedDict:  # A module's holds its layers' versions in an attribute.
                vars(result).update(self.convert(vars(value), f"vars({path})"))
            return result
        if isinstance(value, (np.number, np.bool_, np.str_, np.bytes_)):
            value = value.item()
        return _read_back(value, path)

    def _tensor(self, tensor: Tensor) -> Tensor:
        kind = tensor.dtype, tensor.shape, tensor.stride()
        place = tensor.device, tensor.data_ptr(), tensor.is_conj(), tensor.is_neg(), kind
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
    if isinstance(value, np.ndarray):
        return "Keep it as a tensor (`torch.from_numpy(array)`) or a list (`array.tolist()`)."
    if hasattr(value, "state_dict"):
        return "Give it a name of its own in the checkpointer's state."
    return "Keep whole tensors, numbers and strings, in plain dicts, lists, tuples and sets."
