"""Run one module on a piece of its input on each of several devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.devices.functions import Broadcast
from abreast.devices.targets import Target, accelerator_type, resolve_all, resolve_destination
from abreast.devices.values import gather, holds_tensor, scatter_kwargs
from abreast.nested import map_leaves


def data_parallel(
    module: torch.nn.Module,
    inputs: Any,
    devices: Sequence[Target] | None = None,
    output_device: Target | None = None,
    dim: int = 0,
    module_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Return `module(inputs)`, gradients included, computed in pieces on `devices`.

    A tuple of `inputs` is the positional arguments. `devices` defaults to every accelerator, or
    to the CPU if there is none, and `output_device` to the first of them.

    The module must treat the samples along `dim` independently: BatchNorm in training sees one
    piece at a time. Of changes to buffers, those made for the first piece are kept.

    >>> layer, x = torch.nn.Linear(3, 2), torch.randn(5, 3)
    >>> torch.allclose(data_parallel(layer, x, ["cpu", "cpu"]), layer(x), atol=1e-6)
    True
    """
    if devices is None:
        devices = range(torch.accelerator.device_count()) if accelerator_type() else ["cpu"]
    targets = resolve_all(devices)
    destination = targets[0] if output_device is None else resolve_destination(output_device)
    arguments = inputs if isinstance(inputs, tuple) else (inputs,)
    keywords = dict(module_kwargs or {})

    if holds_tensor((arguments, keywords)):
        calls = list(zip(*scatter_kwargs(arguments, keywords, targets, dim), strict=True))
    else:
        # With nothing to split, every device would compute the whole answer.
        targets, calls = targets[:1], [(arguments, keywords)]
    outputs = _run(module, targets[: len(calls)], calls)

    if len(targets) > 1:
        return gather(outputs, destination, dim)
    return map_leaves(lambda x: x.to(destination) if isinstance(x, Tensor) else x, outputs[0])


def _run(
    module: torch.nn.Module,
    devices: Sequence[torch.device],
    calls: Sequence[tuple[tuple[Any, ...], dict[str, Any]]],
) -> list[Any]:
    state: dict[str, Tensor] = dict(module.named_buffers())
    state.update(module.named_parameters())
    at_home = all(tensor.device == devices[0] for tensor in state.values())
    # All copies are taken first, so that no piece sees buffers that another has changed.
    copies = iter(Broadcast.apply(devices, *state.values()))
    by_id = [{id(tensor): next(copies) for tensor in state.values()} for _ in devices]
    # Each attribute once. Under two names, a shared layer's would be put back as the copy.
    attributes = {
        name: tensor
        for prefix, layer in module.named_modules()
        for members in (layer.named_buffers, layer.named_parameters)
        for name, tensor in members(prefix, recurse=False, remove_duplicate=False)
    }
    replicas = [{name: own[id(tensor)] for name, tensor in attributes.items()} for own in by_id]

    # In turn, on this thread: an accelerator works on while the next is given its kernels, and
    # autocast, grad mode and the order of random draws hold as they do in a plain call.
    outputs: list[Any] = []
    for device, replica, (arguments, keywords) in zip(devices, replicas, calls, strict=True):
        with torch.accelerator.device_index(device.index):
            if at_home and not outputs:
                outputs.append(module(*arguments, **keywords))
            else:
                outputs.append(
                    torch.func.functional_call(
                        module, replica, arguments, keywords, tie_weights=False
                    )
                )

    # A module that lives elsewhere ran on copies alone, and has yet to see their changes.
    if not at_home and devices[0].type != "meta":
        with torch.no_grad():
            for name, buffer in module.named_buffers():
                if buffer.device != devices[0]:
                    buffer.copy_(replicas[0][name])
    return outputs
