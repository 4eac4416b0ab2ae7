"""What may be a leaf of a value, and how each kind becomes a tensor and comes back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.comm.codec import is_plain
from abreast.errors import ConfigError, call_site

NUMBERS = (int, float, complex, np.number, np.bool_)


def unsupported(name: str, path: str, leaf: Any, wanted: str) -> ConfigError:
    what = f"a {type(leaf).__name__}"
    if isinstance(leaf, np.ndarray):
        what = f"a NumPy array of {leaf.dtype}"
    elif isinstance(leaf, Tensor):
        what = f"a tensor on {leaf.device} with layout {leaf.layout} and {leaf.dtype}"
    return ConfigError(
        f"{name} at {call_site()} cannot take {path}, which is {what}. It takes {wanted}, "
        "nested as you like. For other objects there is `world.gather`."
    )


def as_tensor(leaf: Any) -> Tensor | None:
    """Return a tensor or a numeric array as a tensor, and None for anything else."""
    if isinstance(leaf, Tensor):
        return leaf if is_plain(leaf) else None
    if isinstance(leaf, np.ndarray):
        try:
            return torch.from_numpy(np.array(leaf, leaf.dtype.newbyteorder("="), order="C"))
        except TypeError:
            return None
    return None


def like(leaf: Any, result: Any) -> Any:
    """Give a result the type and the device of the leaf that it came from."""
    if isinstance(leaf, Tensor):
        return result.to(leaf.device)
    if isinstance(leaf, np.ndarray):
        return result.numpy()
    if not isinstance(leaf, np.generic):
        return result
    if type(result) is not type(leaf.item()):  # The mean of integers, or the sum of truths.
        return np.array(result)[()]
    if isinstance(leaf, np.integer):
        limits = np.iinfo(leaf.dtype)
        return type(leaf)(result) if limits.min <= result <= limits.max else result
    return type(leaf)(result)


def describe(leaf: Any) -> str:
    """Say all that two ranks must agree on for their leaves to be combined."""
    if isinstance(leaf, NUMBERS):
        return "a number"
    if isinstance(leaf, np.ndarray):
        return f"NumPy {leaf.dtype.name} {leaf.shape}"
    return describe_tensor(leaf.dtype, leaf.shape, leaf.device.type)


def describe_tensor(dtype: torch.dtype, shape: torch.Size, device: str = "cpu") -> str:
    place = "" if device == "cpu" else f" on {device}"
    return f"{str(dtype).removeprefix('torch.')} {tuple(shape)}{place}"
