"""Synchronised BatchNorm of float32 on one host's CPUs, by `norm_kernels.c`.

On narrow layers, torch's thirty small operations take several times as long as the layer itself.
"""

from __future__ import annotations

import ctypes
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from abreast.comm import differentiable
from abreast.comm.reductions import sum_in_place
from abreast.comm.scope import Scope
from abreast.model import normalise
from abreast.model.normalise import BACKWARD, FORWARD, Arguments
from abreast.runtime.torch_private import in_transform

_FLOAT = torch.float32
_PLAIN = Tensor, nn.Parameter
_WORTH_THREADS = 2**17
"""The kernels use one thread. For more elements than this, torch's several are quicker."""

_Shape = tuple[int, int, int]


@cache
def _kernels() -> Any:
    try:
        return import_module("abreast.model._norm_kernels")
    except ImportError:
        return None


def can_take(scope: Scope, given: Arguments) -> bool:
    """It is the same on all ranks, or their running statistics would round differently."""
    x, arena = given.input, scope.group.arena
    if not (arena and arena.compiled and x.dtype is _FLOAT and x.is_cpu and _kernels()):
        return False
    shape = x.shape[1:2]
    for t in given[1:5]:
        if t is not None and not (
            type(t) in _PLAIN
            and t.dtype is _FLOAT
            and t.is_cpu
            and t.shape == shape
            and t.is_contiguous()
        ):
            return False
    return (given.running_mean is None) == (given.running_var is None) and not in_transform()


def across_ranks(scope: Scope, layer: str, given: Arguments) -> Tensor:
    """Normalise by the statistics of the rows of all ranks."""
    x, running_mean, running_var, weight, bias, _, momentum, eps = given
    kernels, channels, is_tracked = _kernels(), x.shape[1], torch.is_grad_enabled()
    is_ours = type(x) is Tensor and (x.numel() <= _WORTH_THREADS or torch.get_num_threads() == 1)
    if is_ours:
        x, shape = _dense(x)
        totals, scale = _room(channels)[0], 1
        kernels.moments(*shape, x.data_ptr(), totals.data_ptr())
    else:
        totals, scale = normalise.own_totals(x.detach())[0], x.numel() // channels
    is_wanted = sum_in_place(scope, FORWARD, totals, scale, is_tracked and x.requires_grad)
    statistics, start = torch.empty_like(_room(channels)[1]), totals.data_ptr()
    running = _address(running_mean), _address(running_var)
    kernels.statistics(0, channels, 0, start, statistics.data_ptr(), *running, momentum)
    if not (is_ours and is_wanted and is_tracked):
        whole = normalise.Statistics(totals[0].clone(), *statistics.unbind())
        return normalise.by_statistics(scope, layer, given, whole, is_wanted)
    scope.shares_backward = True
    plan = scope, shape, statistics, ctypes.c_double.from_address(start).value, eps
    return _Normalise.apply(plan, differentiable.ANCHOR, x, weight, bias)  # type: ignore[no-any-return,no-untyped-call]


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Any, anchor: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        ctx.plan = _, shape, statistics, _, eps = plan
        ctx.save_for_backward(x, weight)
        result = torch.empty_like(x)
        first = *shape, x.data_ptr(), statistics.data_ptr(), eps
        _kernels().normalise(*first, _address(weight), _address(bias), result.data_ptr())
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (scope, _, statistics, rows, eps), (x, weight) = ctx.plan, ctx.saved_tensors
        scale, needs = differentiable.scale_at(scope, ctx), ctx.needs_input_grad
        if torch.is_grad_enabled():
            found = normalise.differentiable_gradients(scope, scale, gradient, x, weight, rows, eps)
            return None, None, *(g if needs[k] else None for k, g in enumerate(found, 2))

        # A hook for saved tensors may have given them back in another form.
        x, shape = _dense(x if x.dtype is _FLOAT else x.float())
        weight = weight if weight is None else weight.float().contiguous()
        if gradient.stride() != x.stride() or type(gradient) is not Tensor:
            gradient = torch.empty_like(x).copy_(gradient)
        kernels, totals = _kernels(), _room(shape[1])[1]
        of_input, of_weight, of_bias = None, x.new_empty(shape[1]), x.new_empty(shape[1])
        first = *shape, x.data_ptr(), statistics.data_ptr(), eps, gradient.data_ptr()
        kernels.gradient_sums(*first, of_weight.data_ptr(), of_bias.data_ptr(), totals.data_ptr())
        sum_in_place(scope, BACKWARD, totals, scale)
        if needs[2]:
            of_input = torch.empty_like(x)
            rest = _address(weight), totals.data_ptr(), rows * scale, of_input.data_ptr()
            kernels.input_gradient(*first, *rest)
        return None, None, of_input, of_weight if needs[3] else None, of_bias if needs[4] else None


def _dense(x: Tensor) -> tuple[Tensor, _Shape]:
    """Return it with no gaps, and how many elements lie around its channels."""
    size, channels = x.shape[:2]
    rows = x.numel() // channels
    if not x.is_contiguous():
        if x.movedim(1, -1).is_contiguous():
            return x, (rows, channels, 1)
        x = x.contiguous()
    return x, (size, channels, rows // (size or 1))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@lru_cache(maxsize=64)
def _room(channels: int) -> tuple[Tensor, Tensor]:
    """Return what the forward and the backward pass sum over ranks, as `normalise` shapes them."""
    with torch.inference_mode(False):
        forward = torch.empty(2 * channels + 1, dtype=torch.float64, device="cpu")
        return forward, torch.empty(2, channels, dtype=_FLOAT, device="cpu")
