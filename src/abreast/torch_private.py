"""Every name of torch's that is not public API. `tests/test_torch_private.py` holds each to
the behaviour that is relied on, so a new torch that changes one fails there first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

_Function = TypeVar("_Function", bound=Callable[..., object])

BatchNorm = torch.nn.modules.batchnorm._BatchNorm


def version(tensor: Tensor) -> int:
    """Return a number that grows with each change in place."""
    try:
        return tensor._version
    except RuntimeError:  # It was made in inference mode.
        return 0


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors in one call."""
    torch._foreach_copy_(list(targets), list(sources))


def add_each(targets: Sequence[Tensor], terms: list[Tensor] | int) -> None:
    """Add to many tensors in place in one call: a term for each, or one for all."""
    if targets:
        torch._foreach_add_(list(targets), terms)


def largest_of_each(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the largest magnitude in each of many tensors, or NaN, in one call."""
    return torch._foreach_norm(list(tensors), torch.inf) if tensors else ()


def channel_moments(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance in `dtype`, by BatchNorm's own kernel."""
    unused = x.new_empty((2, x.shape[1]), dtype=dtype)  # The result gets their dtype.
    return torch.batch_norm_update_stats(x, unused[0], unused[1], 1.0)


def channel_sums(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> list[Tensor]:
    """Return each channel's sum of `gradient * (x - mean) * scale`, and of `gradient`."""
    wanted = [False, True, True]
    kernel = torch.ops.aten.native_batch_norm_backward.default
    # The first `scale` stands in for weights, which set only the result's dtype.
    return list(kernel(gradient, x, scale, None, None, mean, scale, True, 0.0, wanted)[1:])


def backward_pass_id() -> int:
    """Tell the running backward pass from every other."""
    return torch._C._current_graph_task_id()  # type: ignore[attr-defined,no-any-return,unused-ignore]


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass, have `callback` run at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(leaf: Node) -> bool:
    """From within a backward pass, say whether it adds to the `.grad` of this leaf."""
    try:
        return bool(torch._C._will_engine_execute_node(leaf))  # type: ignore[attr-defined,unused-ignore]
    except RuntimeError:  # It is one of the inputs of `autograd.grad`.
        return False


def own_buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """Return the live table of a module's own buffers, which also lists those set to None."""
    return module._buffers


def rebuild_buckets(model: torch.nn.parallel.DistributedDataParallel) -> None:
    """Let DDP reorder its buckets, as its own forward pass does before each backward pass."""
    model.reducer._rebuild_buckets()
