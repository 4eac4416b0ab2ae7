"""Give every rank rank 0's model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from abreast.comm.codec import is_plain
from abreast.comm.fingerprint import Call
from abreast.comm.leaves import describe
from abreast.comm.scope import Scope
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
    scope: Scope, model: Any, sync_batch_norm: bool, reduce_dtype: torch.dtype | None, rules: object
) -> dict[str, Tensor]:
    """Move a module or a parameter to the device, copy rank 0's values, return its parameters."""
    _refuse_the_unfit(model, sync_batch_norm)
    _move(model, scope.device)
    if isinstance(model, Tensor):
        parameters, buffers = {"parameter": model}, {}
    else:
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    tensors = {name: t for name, t in (parameters | buffers).items() if is_plain(t)}
    facts = tuple((name, describe(tensor)) for name, tensor in tensors.items())
    scope.world.barrier(
        Call(
            NAME,
            (*facts, ("reduce_dtype", str(reduce_dtype)), ("buffers", str(rules))),
            _SAME_MODEL,
        )
    )
    copy_from_main(scope, list(tensors.values()))
    return parameters


def copy_from_main(scope: Scope, tensors: list[Tensor]) -> None:
    """Give these rank 0's values. The ranks must have agreed on their shapes."""
    if scope.size > 1:
        for group in _groups(tensors):
            _copy_group(scope, group)


def _move(model: Tensor | nn.Module, device: torch.device) -> None:
    """Each parameter stays the same object, so that ties and optimizers hold."""
    parameters = [model] if isinstance(model, Tensor) else list(model.parameters())
    for parameter in (p for p in parameters if p.device != device):
        try:
            parameter.new_empty(0).data = parameter.new_empty(0, device=device)
        except RuntimeError:  # A vendor's tensors are of a type of their own. `to` makes new ones.
            moved = parameter.data.to(device).as_subclass(type(parameter))
            vars(moved).update(vars(parameter))
            torch.utils.swap_tensors(parameter, moved.requires_grad_(parameter.requires_grad))
    if isinstance(model, Tensor):
        model.data = model.data.to(device)
    else:
        model.to(device)


def _refuse_the_unfit(model: Any, sync_batch_norm: bool) -> None:
    def refuse(problem: str) -> ConfigError:
        return ConfigError(f"{NAME} at {call_site()} {problem}")

    if isinstance(model, nn.Module):
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, module in model.named_modules():
            if problem := problem_of(name, module, sync_batch_norm):
                raise refuse(problem)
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


def problem_of(name: str, module: nn.Module, sync_batch_norm: bool) -> str | None:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return "takes the place of DistributedDataParallel: pass the bare model."
    if isinstance(module, nn.SyncBatchNorm):
        return (
            f"found a SyncBatchNorm at {name!r}. It synchronises plain BatchNorm itself, "
            "so leave out `convert_sync_batchnorm`."
        )
    is_scripted = isinstance(module, getattr(torch.jit, "ScriptModule", ()))
    is_scripted_norm = is_scripted and "BatchNorm" in getattr(module, "original_name", "")
    if is_scripted_norm and module.training and sync_batch_norm:
        return (
            f"cannot synchronise the BatchNorm at {name!r}, since TorchScript hides it. Pass the "
            "plain model, or sync_batch_norm=False. If it is frozen, call its `eval()` first."
        )
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
        return (
            f"found an embedding with max_norm at {name!r}. Its forward pass changes the rows that "
            "it looks up, which differ between ranks. Leave that out, and after each step run:\n\n"
            "    with torch.no_grad():\n"
            f"        embedding.weight.renorm_({module.norm_type}, 0, {module.max_norm})"
        )
    return None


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


def _copy_group(scope: Scope, tensors: list[Tensor]) -> None:
    # By way of copies, since a tensor may have gaps, or be of a class with no memory of its own.
    copies = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in tensors]
    if scope.rank == 0:
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor.detach())
    scope.world.broadcast(None, copies)
    if scope.rank != 0:
        for copy, tensor in zip(copies, tensors, strict=True):
            overwrite(tensor, copy)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor other values, of any shape. It stays the same object."""
    is_expanded = is_plain(tensor) and 0 in tensor.stride()  # Then it cannot be written to.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if is_expanded or (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
            tensor.data = values.to(tensor.device, copy=True)
        else:
            tensor.copy_(values)


def ready_scaler(scaler: torch.amp.GradScaler, device: torch.device) -> None:
    """A scaler sets itself up at its first loss, which a rank with no piece never shows it."""
    scaler.scale(torch.zeros((), device=device))
