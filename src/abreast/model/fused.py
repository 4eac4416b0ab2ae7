"""Synchronised BatchNorm on an accelerator, by the kernels that torch has for `SyncBatchNorm`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from abreast.comm import differentiable
from abreast.comm.scope import Scope
from abreast.model import normalise
from abreast.model.normalise import Arguments
from abreast.runtime.torch_private import copy_each, has_sync_kernels, in_transform, sync_kernels

# The kernel divides by the rows so far. This is too few to count, and spares it 0/0.
_NO_ROWS = 1e-30


def can_take(scope: Scope, x: Tensor) -> bool:
    """It is the same on all ranks."""
    return scope.group.stays_on(x.device) and has_sync_kernels(x.device.type) and not in_transform()


def across_ranks(scope: Scope, layer: str, given: Arguments) -> Tensor:
    """Normalise by the statistics of the rows of all ranks."""
    x, dtype = _dense(given.input), torch.promote_types(given.input.dtype, torch.float32)
    channels, rows = x.shape[1], x.numel() // x.shape[1]
    with torch.no_grad():
        own = sync_kernels.stats(x, given.eps) if rows else [x.new_ones(channels, dtype=dtype)] * 2
        row = torch.cat([*own, _count(rows or _NO_ROWS, dtype, x.device)])
    table, is_wanted = normalise.on_device(
        scope, normalise.FORWARD, layer, row, gathers=True, flag=given.wants_gradient()
    )
    means, invstds, counts = table[:, :channels], table[:, channels:-1], table[:, -1]

    # The kernel counts rows in the dtype of the running statistics, and 16 bits are too few.
    running = [t.data for t in (given.running_mean, given.running_var) if t is not None]
    wide = [t.to(dtype) for t in running]
    mean, invstd = sync_kernels.gather_stats_with_counts(
        row, means, invstds, *(wide or (None, None)), given.momentum, given.eps, counts
    )
    if running and running[0].dtype != dtype:
        copy_each(running, wide)

    weight, bias = (t if t is None else t.to(dtype).contiguous() for t in given[3:5])
    if not (is_wanted and torch.is_grad_enabled()):
        return _apply(x, weight, bias, mean, invstd, given.eps)
    scope.shares_backward = True
    plan = scope, layer, mean, invstd, counts.to(torch.int32), given.eps
    return _Normalise.apply(plan, differentiable.anchor(), x, weight, bias)  # type: ignore[no-any-return,no-untyped-call]


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Any, anchor: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        ctx.plan = _, _, mean, invstd, _, eps = plan
        ctx.save_for_backward(x, weight)
        return _apply(x, weight, bias, mean, invstd, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (scope, layer, mean, invstd, counts, eps), (x, weight) = ctx.plan, ctx.saved_tensors
        scale, needs = differentiable.scale_at(scope, ctx), ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():
            found = normalise.differentiable_gradients(
                scope, scale, gradient, x, weight, counts.sum(), eps
            )
            return None, None, *(g if yes else None for g, yes in zip(found, needs, strict=True))

        gradient, is_affine = _dense(gradient), weight is not None
        if x.numel():
            *sums, of_weight, of_bias = sync_kernels.backward_reduce(
                gradient, x, mean, invstd, weight, True, is_affine, is_affine
            )
        else:
            *sums, of_weight, of_bias = (torch.zeros_like(mean) for _ in range(4))
        row = torch.cat(sums).mul_(scale)
        totals = normalise.on_device(scope, normalise.BACKWARD, layer, row)[0].div_(scale)
        of_input = None
        if needs[0] and x.numel():
            of_input = sync_kernels.backward_elemt(
                gradient, x, mean, invstd, weight, *totals.chunk(2), counts
            )
        elif needs[0]:
            of_input = torch.empty_like(x)
        of_bias = of_bias if is_affine else sums[0]
        return None, None, of_input, of_weight if needs[1] else None, of_bias if needs[2] else None


def _apply(x: Tensor, *rest: Any) -> Tensor:
    return sync_kernels.elemt(x, *rest) if x.numel() else torch.empty_like(x)


def _dense(x: Tensor) -> Tensor:
    formats = torch.channels_last, torch.channels_last_3d
    return x if any(x.is_contiguous(memory_format=f) for f in formats) else x.contiguous()


@lru_cache(maxsize=256)
def _count(rows: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((1,), rows, dtype=dtype, device=device)
