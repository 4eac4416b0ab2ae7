"""`abreast.devices` under the names and keywords of `torch.nn.parallel`.

It stands in for that package's `scatter_gather` and `_functions` modules and for its
`data_parallel` function. Unlike them, it takes the CPU and `meta` as devices.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from abreast import devices
from abreast.devices import Broadcast, Gather, ReduceAddCoalesced, Scatter, Target, gather
from abreast.devices.streams import side_stream

__all__ = [
    "Broadcast",
    "Gather",
    "ReduceAddCoalesced",
    "Scatter",
    "data_parallel",
    "gather",
    "is_namedtuple",
    "scatter",
    "scatter_kwargs",
]

_get_stream = side_stream


def scatter(inputs: Any, target_gpus: Sequence[Target], dim: int = 0) -> Any:
    """Split the tensors in `inputs` among devices, as `abreast.devices.scatter` does."""
    return devices.scatter(inputs, target_gpus, dim)


def scatter_kwargs(
    inputs: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    target_gpus: Sequence[Target],
    dim: int = 0,
) -> tuple[tuple[tuple[Any, ...], ...], tuple[dict[str, Any], ...]]:
    """Split a call's arguments among devices, as `abreast.devices.scatter_kwargs` does."""
    return devices.scatter_kwargs(inputs, kwargs, target_gpus, dim)


def data_parallel(
    module: torch.nn.Module,
    inputs: Any,
    device_ids: Sequence[Target] | None = None,
    output_device: Target | None = None,
    dim: int = 0,
    module_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Run `module` on a piece of `inputs` per device, as `abreast.devices.data_parallel` does."""
    return devices.data_parallel(module, inputs, device_ids, output_device, dim, module_kwargs)


def is_namedtuple(obj: Any) -> bool:
    """Whether `obj` is a named tuple. It is deprecated, as torch's is."""
    warnings.warn(
        "is_namedtuple is deprecated. Test for a tuple that has `_fields` instead.",
        FutureWarning,
        stacklevel=2,
    )
    return isinstance(obj, tuple) and all(hasattr(obj, name) for name in ("_fields", "_asdict"))
