"""Short sums that tell whether a state or a dataset is still the one that it was."""

from __future__ import annotations

import hashlib
import io
import os
import pickle
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from abreast.comm.codec import is_plain, raw
from abreast.data.loader import Loader
from abreast.model.replicate import is_distributed_tensor
from abreast.shard.slices import local

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLES, _DEEPEST, _MOST_PARTS = 32, 5, 10_000


def of_state(plain: Any) -> str:
    """Sum up plain values and tensors. A tensor is read once, on its own device."""
    pickler = _Summing(file := io.BytesIO())
    pickler.fast = True  # Equal values must give equal bytes, whichever objects they share.
    pickler.dump(plain)
    return hashlib.sha256(file.getvalue()).hexdigest()


class _Summing(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        if not isinstance(value, Tensor):
            return None
        value = local(value) if is_distributed_tensor(value) else value
        if not _is_readable(value):
            return type(value).__name__
        value = value.detach().resolve_conj().resolve_neg()
        value = torch.view_as_real(value) if value.is_complex() else value
        words = value.view(_INTEGERS[value.element_size()])
        return f"{tuple(value.shape)} {words.sum(dtype=words.dtype).item()}"


def of_data(loader: Loader) -> str:
    """Sum up a few of the indices, rows and file names that a loader's dataset and samplers keep.

    It loads no sample, and takes no longer for a larger dataset.
    """
    parts = islice(_parts([loader.dataset, *loader.samplers], _DEEPEST), _MOST_PARTS)
    return hashlib.sha256(b"\0".join(filter(None, parts))).hexdigest()[:16]


def _parts(value: Any, depth: int, *, is_listed: bool = False) -> Iterator[bytes]:
    yield b""  # So that the limit on parts is one on the search too.
    if isinstance(value, Tensor):
        if _is_readable(value) and value.numel() > 1:
            picks = np.unravel_index(_spread(value.numel()), value.shape)
            yield raw(value.detach()[tuple(map(torch.tensor, picks))]).tobytes()
    elif isinstance(value, np.ndarray):
        yield from _parts(value.flat[_spread(value.size)].tolist(), max(depth, 1))
    elif isinstance(value, (int, float, np.number, str, os.PathLike)):
        if is_listed:  # One by itself is a setting or a counter. Files may have been moved.
            yield os.path.basename(str(value)).encode(errors="replace")
    elif depth and isinstance(value, (list, tuple)):
        for position in _spread(len(value)):
            yield from _parts(value[position], depth - 1, is_listed=True)
    elif depth and not isinstance(value, (Module, type)):
        held = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, inner in islice(held.items(), _SAMPLES):
            # Hugging Face's tables keep their rows elsewhere, and a sum of their own.
            yield from _parts(inner, depth - 1, is_listed=is_listed or key == "_fingerprint")


def _spread(length: int) -> list[int]:
    return sorted({number * length // _SAMPLES for number in range(_SAMPLES)}) if length else []


def _is_readable(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, Parameter) and is_plain(tensor)
