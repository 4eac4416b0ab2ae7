"""A drop-in for `timm.utils.distributed` that works under any launcher, or none."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from abreast.cluster.detect import stated_numbers
from abreast.comm import leaves, objects, reductions
from abreast.comm.codec import is_plain
from abreast.comm.fingerprint import Call
from abreast.comm.rendezvous.connection import Connection
from abreast.compat import group
from abreast.errors import ConfigError, call_site, warn

__all__ = [
    "distribute_bn",
    "init_distributed_device",
    "init_distributed_device_so",
    "is_distributed_env",
    "is_global_primary",
    "is_local_primary",
    "is_primary",
    "reduce_tensor",
    "unwrap_model",
    "world_info_from_env",
]

# timm's choices, which differ from abreast's own for xpu.
_BACKENDS = {"cuda": "nccl", "xpu": "ccl", "hpu": "hccl", "npu": "hccl"}
_LOW_BITS = 2**32 - 1


def reduce_tensor(tensor: Tensor, n: float) -> Tensor:
    """Return the sum over ranks divided by `n`, as a new tensor. Integers give float64.

    >>> reduce_tensor(torch.tensor([3, 4]), 2)
    tensor([1.5000, 2.0000], dtype=torch.float64)
    """
    name = "reduce_tensor(tensor, n)"
    scope = group.enter(name)
    if not isinstance(tensor, Tensor) or not is_plain(tensor):
        raise ConfigError(f"{name} at {call_site()} takes a dense tensor, not {tensor!r}.")
    terms = _widen(tensor)
    # Behind autograd's back, as in timm: a gradient reaches this rank's term alone.
    total = torch.view_as_real(terms.detach()) if terms.is_complex() else terms.detach()
    scope.world.all_reduce(Call(name, (("tensor", leaves.describe(tensor)),)), total, total)
    return _divide(terms, n, tensor)


def _widen(tensor: Tensor) -> Tensor:
    """Return a contiguous copy that can be summed over ranks without an early overflow."""
    dtype = tensor.dtype
    if tensor.is_mps:  # It has no float64.
        tensor = tensor.cpu()
    if dtype.is_floating_point or dtype.is_complex:
        if dtype not in (torch.float32, torch.complex64):
            dtype = torch.complex128 if dtype.is_complex else torch.float64
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    # Integers go as two halves, since a sum of int64 may not fit into one.
    whole = tensor.long()
    high = whole >> 32 if dtype.is_signed else (whole >> 32) & _LOW_BITS
    return torch.stack([high, whole & _LOW_BITS]).contiguous()


def _divide(total: Tensor, n: float, original: Tensor) -> Tensor:
    if total.dtype == torch.int64:
        high, low = total.double()
        return torch.div(high * 2**32 + low, n).to(original.device)
    return (total / n).to(original.dtype).to(original.device)


def distribute_bn(model: Any, world_size: int, reduce: bool = False) -> None:
    """Give every rank the same running means and variances, in place.

    They are rank 0's, or with `reduce` the sum over ranks divided by `world_size`.
    """
    name = f"distribute_bn(model, {world_size}, reduce={bool(reduce)})"
    scope = group.enter(name)
    buffers = _running_statistics(model)
    facts = tuple((path, leaves.describe(buffer)) for path, buffer in buffers.items())
    call = Call(name, facts, "Every rank must pass the same model.")
    own = [buffer.data for buffer in buffers.values()]
    if reduce:
        scope.world.barrier(call)
        totals = reductions.reduce(scope, list(map(_widen, own)), "sum", name=name)
        common = [_divide(t, world_size, buffer) for t, buffer in zip(totals, own, strict=True)]
    else:
        common = objects.broadcast(scope.world, call, own)
    for buffer, value in zip(own, common, strict=True):
        buffer.copy_(value)


def _running_statistics(model: Any) -> dict[str, Tensor]:
    """Look in each wrapper too, which may be a real model with a child called `module`."""
    layers = _unwrappings(model)
    if not isinstance(layers[-1], nn.Module):
        raise ConfigError(
            f"distribute_bn at {call_site()} takes a module, or a wrapper around one, "
            f"not a {type(layers[-1]).__name__}."
        )
    found = {
        id(buffer): (path, buffer)
        for layer in layers
        if isinstance(layer, nn.Module)
        for path, buffer in layer.named_buffers()
        if "running_mean" in path or "running_var" in path
    }
    return dict(found.values())


def unwrap_model(model: Any) -> Any:
    """Return the model inside any nesting of EMA, DDP and `torch.compile`."""
    return _unwrappings(model)[-1]


def _unwrappings(model: Any) -> list[Any]:
    if any(cls.__name__ == "ModelEma" for cls in type(model).__mro__):
        return [model, *_unwrappings(model.ema)]
    for name in ("module", "_orig_mod"):
        if hasattr(model, name):
            return [model, *_unwrappings(getattr(model, name))]
    return [model]


def is_global_primary(args: Any) -> bool:
    """Whether `args.rank` is 0."""
    return bool(args.rank == 0)


def is_local_primary(args: Any) -> bool:
    """Whether `args.local_rank` is 0."""
    return bool(args.local_rank == 0)


def is_primary(args: Any, local: bool = False) -> bool:
    """Whether this process is the first of all, or with `local` the first on its host."""
    return is_local_primary(args) if local else is_global_primary(args)


def world_info_from_env() -> tuple[int, int, int]:
    """Return the local rank, the rank and the size, each from the first launcher to state it."""
    local_rank, rank, size = stated_numbers(os.environ)
    return local_rank, rank, size


def is_distributed_env() -> bool:
    """Whether the environment states a size above 1."""
    return stated_numbers(os.environ).size > 1


def init_distributed_device_so(
    device: str | torch.device = "cuda",
    dist_backend: str | None = None,
    dist_url: str | None = None,
) -> dict[str, Any]:
    """Join the other processes, and return this one's device and place. It seeds nothing.

    With several processes, torch's default group is up afterwards: the one that was, or else
    a new one with `dist_backend` that meets at `dist_url`.
    """
    device = str(device)
    kind, _, index = device.partition(":")
    module = getattr(torch, kind, None) if kind in _BACKENDS else None
    is_available = module is not None and module.is_available()
    if kind in ("cuda", "npu") and not is_available:
        raise AssertionError(f"device={device!r}, but {kind} is not available. Pass device='cpu'.")

    connection = group.join(
        device=torch.device(kind if is_available else "cpu"),
        backend=dist_backend or _BACKENDS.get(kind, "gloo"),
        url=dist_url,
    )
    if connection is not None:
        _export(connection)
        if dist_backend and dist_backend.lower() not in str(dist.get_backend()):
            warn(f"dist_backend={dist_backend!r} is ignored: a {dist.get_backend()} group is up.")
        if device != "cpu":
            device = _own_device(kind, connection.local_rank)
            if index:
                warn(f"the index of device='{kind}:{index}' is dropped: this rank uses {device}.")
    if device.startswith(("cuda:", "npu:")):
        getattr(torch, kind).set_device(device)
    return {
        "device": device,
        "global_rank": connection.rank if connection else 0,
        "local_rank": connection.local_rank if connection else 0,
        "world_size": connection.size if connection else 1,
        "distributed": connection is not None,
    }


def _own_device(kind: str, local_rank: int) -> str:
    # A launcher may show each rank one GPU, which is then number 0 to all of them.
    sees_one = kind == "cuda" and torch.cuda.device_count() == 1
    return f"{kind}:{0 if sees_one else local_rank}"


def _export(connection: Connection) -> None:
    """Restate what Slurm or MPI says in the variables that other libraries read."""
    if world_info_from_env()[1:] == (connection.rank, connection.size):
        os.environ["LOCAL_RANK"] = str(connection.local_rank)
        os.environ["RANK"] = str(connection.rank)
        os.environ["WORLD_SIZE"] = str(connection.size)


def init_distributed_device(args: Any) -> torch.device:
    """Do what `init_distributed_device_so` does with the fields of `args`, and write them back.

    It reads `device`, `dist_backend` and `dist_url` where they exist, and writes `device`,
    `distributed`, `world_size`, `rank` and `local_rank`.
    """
    found = init_distributed_device_so(
        getattr(args, "device", "cuda"),
        getattr(args, "dist_backend", None),
        getattr(args, "dist_url", None),
    )
    args.device, args.distributed = found["device"], found["distributed"]
    args.world_size, args.rank = found["world_size"], found["global_rank"]
    args.local_rank = found["local_rank"]
    return torch.device(args.device)
