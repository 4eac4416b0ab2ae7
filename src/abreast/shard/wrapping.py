"""Give a model to `fully_shard`, block by block, and connect each block to the exchange."""

from __future__ import annotations

import atexit
import operator
import os
import socket
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate

from abreast.comm.codec import as_bytes
from abreast.comm.scope import Scope
from abreast.errors import AbreastError, ConfigError, call_site
from abreast.model.parameters import Parameters
from abreast.runtime import torch_private
from abreast.runtime.device import backend_for
from abreast.shard.block import Block, Slot
from abreast.shard.choice import Unit, Weight
from abreast.shard.root import Root, frozen
from abreast.shard.shards import Shards


def wrap(
    scope: Scope,
    shards: Shards,
    parameters: Parameters,
    root: Unit,
    param_dtype: torch.dtype | None,
    fill: Callable[[Unit], None],
) -> None:
    """`fill` puts a unit's parameters on the device, with values in this rank's rows at least."""
    mesh, weights = _mesh(scope.device), [w for unit in root.walk() for w in unit.weights]
    policy = MixedPrecisionPolicy(param_dtype=param_dtype)

    def shard(unit: Unit) -> None:
        fill(unit)
        for inner in unit.inner:
            shard(inner)
        own = [weight for weight in unit.weights if not weight.is_whole]
        attributes = [vars(weight.get()).copy() for weight in own]
        ignored = set(unit.module.parameters()) - {weight.get() for weight in own}
        unit.module.register_forward_hook(torch.compiler.disable(_without_views))
        kind = type(unit.module)
        fully_shard(unit.module, mesh=mesh, mp_policy=policy, ignored_params=ignored)
        # It is of a subclass now, and transformers looks things up by the name of a model's class.
        for name in ("__module__", "__name__", "__qualname__"):
            setattr(type(unit.module), name, getattr(kind, name))
        for weight, theirs in zip(own, attributes, strict=True):
            vars(weight.get()).update(theirs)
        shards.modules.add(unit.module)

    shard(root)
    for weight in root.weights:
        if weight.is_whole:
            whole = DTensor.from_local(weight.get().detach(), mesh, [Replicate()])
            weight.put(nn.Parameter(whole, weight.get().requires_grad))
    with frozen(weight.get() for weight in weights):
        torch_private.initialise_fsdp(root.module)

    blocks, gathered = [], dict[Weight, nn.Parameter]()
    for unit in root.walk():
        number = parameters.reserve(unit.name or "a parameter outside the blocks")
        slots = {
            parameters.reserve(w.names[0]): Slot.of(
                w.get(), param_dtype, w.is_whole, scope.rank, scope.size
            )
            for w in unit.weights
        }
        blocks.append(block := Block(number, slots, unit is root, scope.device))
        shards.exchange.blocks[number] = block
        shards.dtypes.update(slot.gathered_dtype for slot in slots.values())
        gathered |= _connect(scope, shards, unit, block)
    shards.models.add(Root(scope, shards, root, blocks, gathered))


def _connect(scope: Scope, shards: Shards, unit: Unit, block: Block) -> dict[Weight, nn.Parameter]:
    """Return the parameters that the forward pass uses. FSDP makes them once, and refills them."""
    module: Any = unit.module
    module.set_custom_reduce_scatter(_Transport(_lost_gradient))
    module.set_custom_all_gather(_Transport(partial(_check_layout, block, scope.rank, scope.size)))
    with frozen(weight.get() for weight in unit.weights):
        module.unshard()
        gathered = {weight: weight.get() for weight in unit.weights}
        module.reshard()
    module.set_custom_all_gather(_Transport(partial(_gather, shards, block, scope.size)))
    for weight, (number, slot) in zip(unit.weights, block.slots.items(), strict=True):
        if slot.is_whole:
            blank = torch.empty(slot.shape, dtype=slot.gathered_dtype, device=scope.device)
            gathered[weight] = nn.Parameter(blank, requires_grad=False)
        if slot.dtype.is_floating_point or slot.dtype.is_complex:
            # A frozen one may be thawed later, but takes a hook only while it is not frozen.
            hook = partial(_on_gradient, shards, weakref.ref(block), number)
            gathered[weight].requires_grad_(True).register_post_accumulate_grad_hook(hook)
            is_trained = slot.parameter.requires_grad
            slot.parameter.requires_grad_(True).register_hook(partial(_used_directly, scope))
            slot.parameter.requires_grad_(is_trained)
    return gathered


class _Transport:
    """What FSDP takes for a collective of the user's own. It hands on the tensor to be filled."""

    def __init__(self, action: Callable[[Tensor], None]) -> None:
        self._action = action

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, *_: Any, **__: Any) -> None:
        self._action(output_tensor)


def _gather(shards: Shards, block: Block, ranks: int, output: Tensor) -> None:
    is_backward = torch_private.backward_pass_id() >= 0
    shards.exchange.gather(block, as_bytes(output).view(ranks, -1), is_backward)


def _check_layout(block: Block, rank: int, ranks: int, output: Tensor) -> None:
    """A rank that serves the others fills its row without FSDP, and must do so as FSDP does."""
    if not torch.equal(as_bytes(output).view(ranks, -1)[rank], block.weights(rank, ranks)[rank]):
        raise _other_release("lays out a block's weights")


def _on_gradient(shards: Shards, block: weakref.ref[Block], number: int, gathered: Tensor) -> None:
    if (alive := block()) is not None:
        shards.on_gradient(alive, number, gathered)


def _lost_gradient(output: Tensor) -> NoReturn:
    raise _other_release("keeps gathered parameters")


def _other_release(what: str) -> AbreastError:
    return AbreastError(
        f"FSDP in torch {torch.__version__} {what} in a way that this release of abreast does not "
        "know. Upgrade abreast, or install an earlier torch."
    )


def _used_directly(scope: Scope, gradient: Tensor) -> None:
    if scope.loop is not None:
        raise ConfigError(
            f"the loss at {call_site()} uses a sharded parameter outside its module, where a rank "
            "has only a slice of it. Compute that term in the `forward` of the block that has the "
            "parameter, or for a penalty on the weights, use the optimizer's `weight_decay`."
        )


def _without_views(module: nn.Module, arguments: Any, output: Any) -> Any:
    """FSDP gathers for the backward pass from a hook on the output, and a view loses its hooks
    if it is changed in place."""
    if type(output) in (tuple, list):
        parts = [_without_views(module, arguments, part) for part in output]
        return output if all(map(operator.is_, parts, output)) else type(output)(parts)
    for key, part in list(output.items()) if isinstance(output, dict) else ():
        if (alias := _without_views(module, arguments, part)) is not part:
            output[key] = alias
    is_view = isinstance(output, Tensor) and output.requires_grad and torch_private.is_view(output)
    return cast("Any", _Alias).apply(output) if is_view else output


class _Alias(torch.autograd.Function):
    """The same memory, which autograd does not know as a view."""

    @staticmethod
    def forward(context: Any, view: Tensor) -> Tensor:
        return view.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


@cache
def _mesh(device: torch.device) -> DeviceMesh:
    if not dist.is_initialized():
        _start_a_group_of_one(device)
    group: Any = dist.group.WORLD
    return DeviceMesh.from_group(group, device.type)


def _start_a_group_of_one(device: torch.device) -> None:
    """DTensors need torch's default group, which a world of one has had no use for."""
    native, interface = backend_for(device), "GLOO_SOCKET_IFNAME"
    backend = f"cpu:gloo,{device.type}:{native}" if native else "gloo"
    before, os.environ[interface] = os.environ.get(interface), socket.if_indextoname(1)
    try:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    finally:
        os.environ.pop(interface) if before is None else os.environ.update({interface: before})
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
