"""Give every rank rank 0's model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from abreast.comm.channel import Channel
from abreast.comm.codec import from_raw, is_plain, raw
from abreast.comm.fingerprint import Call
from abreast.comm.leaves import describe
from abreast.errors import ConfigError, call_site

NAME = "world.replicate(model)"

_BYTES_AT_ONCE = 16 * 2**20
_SAME_MODEL = """\
Every rank must build the same model. If a size comes from the data, agree on it first:

    classes = world.max(classes)
    model = world.replicate(Net(classes))"""


def is_distributed_tensor(tensor: Tensor) -> bool:
    # There can be none unless its module is loaded, and loading that takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def check_reduce_dtype(dtype: Any, bitwise: bool) -> None:
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise ConfigError(
            f"reduce_dtype at {call_site()} must be torch.bfloat16, torch.float16, torch.float32 "
            f"or None, not {dtype!r}."
        )
    if dtype is not None and bitwise:
        raise ConfigError(
            f"reduce_dtype at {call_site()} rounds each rank's part of the gradient, so the bits "
            "would depend on the number of processes. Leave out either it or bitwise=True."
        )


def move_and_copy(
    channel: Channel, model: Any, reduce_dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """Move a module or a parameter to the device, copy rank 0's values, return its parameters."""
    _refuse_the_unfit(model)
    if isinstance(model, Tensor):
        model.data = model.data.to(channel.device)
        parameters, buffers = {"parameter": model}, {}
    else:
        model.to(channel.device)
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    tensors = {name: t for name, t in (parameters | buffers).items() if is_plain(t)}
    facts = tuple((name, describe(tensor)) for name, tensor in tensors.items())
    channel.survey(Call(NAME, (*facts, ("reduce_dtype", str(reduce_dtype))), _SAME_MODEL))
    if channel.size > 1:
        for group in _groups(list(tensors.values())):
            _copy_from_main(channel, group)
    return parameters


def _refuse_the_unfit(model: Any) -> None:
    def refuse(problem: str) -> ConfigError:
        return ConfigError(f"{NAME} at {call_site()} {problem}")

    if isinstance(model, nn.Module):
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, module in model.named_modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                raise refuse("takes the place of DistributedDataParallel: pass the bare model.")
            if isinstance(module, nn.SyncBatchNorm):
                raise refuse(
                    f"found a SyncBatchNorm at {name!r}. It synchronises plain BatchNorm itself, "
                    "so leave out `convert_sync_batchnorm`."
                )
    elif isinstance(model, Tensor) and model.is_leaf:
        tensors = {"the parameter": model}
    else:
        raise refuse(
            f"takes a module, a parameter or a GradScaler, not this {type(model).__name__}."
        )
    for name, tensor in tensors.items():
        if is_distributed_tensor(tensor):
            raise refuse(f"cannot take {name}, a DTensor: FSDP or its like already looks after it.")
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise refuse(
                f"cannot copy {name}, which has no values yet. Run or load the model first."
            )


def _groups(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    group, size = [], 0
    for tensor in tensors:
        group.append(tensor)
        size += tensor.nbytes
        if size >= _BYTES_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _copy_from_main(channel: Channel, tensors: list[Tensor]) -> None:
    own = b"".join(map(raw, tensors)) if channel.rank == 0 else b""
    data = memoryview(channel.exchange(Call(NAME), own)[0])
    if channel.rank != 0:
        for tensor in tensors:
            overwrite(tensor, from_raw(data[: tensor.nbytes], tensor.dtype, tensor.shape))
            data = data[tensor.nbytes :]


def overwrite(tensor: Tensor, values: Tensor) -> None:
    if is_plain(tensor) and 0 in tensor.stride():  # An expanded tensor cannot be written to.
        tensor.data = values.detach().to(tensor.device)
    else:
        with torch.no_grad():
            tensor.copy_(values)


def ready_scaler(scaler: torch.amp.GradScaler, device: torch.device) -> None:
    """A scaler sets itself up at its first loss, which a rank with no piece never shows it."""
    scaler.scale(torch.zeros((), device=device))
