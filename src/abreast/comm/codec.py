"""Turn tensors and other objects into bytes for another rank, and back."""

from __future__ import annotations

import cmath
import io
import pickle
import zlib
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

_HASHED_BYTES = 2**20


def flat(tensor: Tensor) -> Tensor:
    """Return the elements in order as one row: a view if they lie so in memory, else a copy."""
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    # Not `view(-1)`, which keeps an odd stride when there is one element or none.
    return tensor.as_strided((tensor.numel(),), (1,))


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor's memory as one row of bytes, on its device."""
    return flat(tensor.detach()).view(torch.uint8)


def raw(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes. For a contiguous CPU tensor, this is its own memory."""
    row = flat(tensor.detach().cpu())
    if not row.numel():
        return memoryview(bytearray())
    if type(row) is not Tensor or not row.data_ptr():
        return row.view(torch.uint8).numpy().data
    # `Tensor.numpy` would forbid `resize_` for good, also on the tensor that this is a view of.
    layout = {"version": 3, "typestr": "|u1", "shape": (row.nbytes,), "data": (row.data_ptr(), 0)}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=row)).data


def from_raw(
    data: bytes | bytearray | memoryview, dtype: torch.dtype, shape: tuple[int, ...]
) -> Tensor:
    """Return a new CPU tensor that holds `data`."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    raw(tensor)[:] = data
    return tensor


def _rebuild(
    data: bytes, dtype: torch.dtype, shape: tuple[int, ...], device: str, requires_grad: bool
) -> Tensor:
    # A device without an index is the receiver's own.
    return from_raw(data, dtype, shape).to(device).requires_grad_(requires_grad)


def _reduce_tensor(value: Any) -> Any:
    # torch's own way is slow, sends all that a view is cut from, and keeps the sender's GPU.
    if type(value) is Tensor and is_plain(value):
        shape, data = tuple(value.shape), raw(value).tobytes()
        return _rebuild, (data, value.dtype, shape, value.device.type, value.requires_grad)
    return NotImplemented


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is just a strided block of numbers."""
    return tensor.layout is torch.strided and not (
        tensor.is_meta or tensor.is_nested or tensor.is_quantized
    )


def is_finite(tensor: Tensor) -> bool:
    """A sum is the cheapest way to look at every element. It may overflow, so then look again."""
    numbers = tensor.coalesce().values() if tensor.is_sparse else tensor
    return cmath.isfinite(numbers.sum().item()) or bool(numbers.isfinite().all())


def checksum(tensor: Tensor) -> Tensor:
    """Return a whole number, on the tensor's device, that changes if one of its bits does."""
    if not is_plain(tensor):
        return torch.tensor(0, device="cpu")
    if tensor.is_cpu and tensor.nbytes <= _HASHED_BYTES:
        return torch.tensor(zlib.crc32(raw(tensor)), device="cpu")
    # Weaker, since it is blind to order, but exact, quick, and it needs no copy to the host.
    data = as_bytes(tensor)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // 8 * 8
    return data[:whole].view(torch.int64).sum() + data[whole:].sum()


class _ByName(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduce_tensor(value)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = _reduce_tensor(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def encode(value: Any) -> bytes:
    """Pickle `value`. Classes go by name where they can, so receivers get their own."""
    buffer = io.BytesIO()
    try:
        _ByName(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError):
        buffer = io.BytesIO()
        _ByValue(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


decode = pickle.loads
