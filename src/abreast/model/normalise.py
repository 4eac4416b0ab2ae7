"""What runs in place of `F.batch_norm`, when one process would have seen other rows too."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.comm import differentiable
from abreast.comm.fingerprint import Call
from abreast.comm.leaves import describe_tensor
from abreast.comm.reductions import reduce, sum_in_place
from abreast.comm.scope import Scope
from abreast.runtime.torch_private import channel_moments, channel_sums, in_transform

FORWARD, BACKWARD = "BatchNorm's forward pass", "BatchNorm's backward pass"
_SAME_LAYERS = "Every rank must go through the same BatchNorm layers in the same order."


class Arguments(NamedTuple):
    """Those of `F.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    def wants_gradient(self) -> bool:
        tensors = self.input, self.weight, self.bias
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


class Statistics(NamedTuple):
    """Each channel's, over the rows of all ranks that share the forward pass."""

    rows: Tensor
    """How many there are."""
    mean: Tensor
    variance: Tensor


def across_ranks(scope: Scope, layer: str, given: Arguments) -> Tensor:
    """Normalise by the statistics of the rows of all ranks that share this forward pass."""
    if in_transform():
        return _of_plain_parts(scope, given)
    x = given.input
    is_tracked = torch.is_grad_enabled()
    # A forecast needs all ranks to want the same, and weights are trained on all or on none.
    is_forecast = not x.is_cpu and scope.group.stays_on(x.device)
    wants = given.wants_gradient() if is_forecast else is_tracked and x.requires_grad
    whole, is_wanted = _statistics(scope, layer, x.detach(), wants)
    if given.running_mean is not None and given.running_var is not None:
        blend(given.running_mean, whole.mean, given.momentum)
        blend(given.running_var, whole.variance * (whole.rows / (whole.rows - 1)), given.momentum)
    return by_statistics(scope, layer, given, whole, is_wanted)


def by_statistics(
    scope: Scope, layer: str, given: Arguments, whole: Statistics, is_wanted: bool
) -> Tensor:
    """`is_wanted` says whether any rank wants a gradient through the statistics."""
    x, is_tracked = given.input, torch.is_grad_enabled()
    weight, bias = (t if t is None else t.to(whole.mean.dtype) for t in (given.weight, given.bias))
    if not (is_wanted and is_tracked):  # For the weights' gradients, statistics are constants.
        return F.batch_norm(x, whole.mean, whole.variance, weight, bias, eps=given.eps)
    scope.shares_backward = True
    plan = scope, layer, whole, given.eps
    return _Normalise.apply(plan, differentiable.anchor(), x, weight, bias)  # type: ignore[no-any-return,no-untyped-call]


def _of_plain_parts(scope: Scope, given: Arguments) -> Tensor:
    """The same, more slowly, of operations that `torch.func` can go through."""
    x, over = given.input, _row_dimensions(given.input)
    rows = reduce(scope, x.numel() // x.shape[1], "sum", name=FORWARD)
    mean = reduce(scope, x.sum(over), "sum", name=FORWARD) / rows
    centred = x - _along(x, mean)
    variance = reduce(scope, centred.square().sum(over), "sum", name=FORWARD) / rows
    if given.running_mean is not None and given.running_var is not None:
        unbiased = variance * rows / (rows - 1)
        for running, seen in ((given.running_mean, mean), (given.running_var, unbiased)):
            running.detach().lerp_(seen.detach().to(running.dtype), given.momentum)
    result = centred * _along(x, torch.rsqrt(variance + given.eps))
    result = result if given.weight is None else result * _along(x, given.weight)
    return result if given.bias is None else result + _along(x, given.bias)


def on_device(
    scope: Scope, name: str, layer: str, row: Tensor, gathers: bool = False, flag: bool = False
) -> tuple[Tensor, bool]:
    """Do `Group.repeatable` for a layer."""
    call = _call(name, layer, row.dtype, row.shape)
    return scope.enter(name, spans_pass=True).repeatable(call, row, gathers, flag)


@lru_cache(maxsize=4096)
def _call(name: str, layer: str, dtype: torch.dtype, shape: torch.Size) -> Call:
    facts = ("the layer", layer), ("its statistics", describe_tensor(dtype, shape))
    return Call(name, facts, _SAME_LAYERS)


def _sum(
    scope: Scope, name: str, layer: str, totals: Tensor, scale: float, flag: bool = False
) -> bool:
    """Sum `scale` times `totals` in place. Return whether any rank set `flag`."""
    if totals.is_cpu or not scope.group.stays_on(totals.device):
        return sum_in_place(scope, name, totals, scale, flag)
    return on_device(scope, name, layer, totals.mul_(scale).view(-1), flag=flag)[1]


def _statistics(
    scope: Scope, layer: str, x: Tensor, wants_gradient: bool
) -> tuple[Statistics, bool]:
    """Return them, and whether any rank wants the gradient of its `x`."""
    own_count, (totals, own_mean, own_variance) = x.numel() // x.shape[1], own_totals(x)
    dtype = own_mean.dtype
    is_wanted = _sum(scope, FORWARD, layer, totals, own_count, wants_gradient)
    count = totals[0]
    mean, square = (totals[1:] / count).chunk(2)
    if totals.dtype != dtype:
        variance = torch.addcmul(square, mean, mean, value=-1).clamp_(min=0)
    else:
        variance = own_variance + (own_mean - mean).square()
        _sum(scope, FORWARD, layer, variance, own_count)
        variance /= count
    return Statistics(count, mean.to(dtype), variance.to(dtype)), is_wanted


def own_totals(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a row of 1 and each channel's E[x] and E[x²]; and its mean and variance."""
    mean, variance = _own_moments(x, torch.promote_types(x.dtype, torch.float32))
    # E[x²] - E[x]² loses twice the digits that x - E[x] does. So it takes twice the precision,
    # or where there is no more to be had, a second round.
    means = mean if x.is_mps else mean.double()
    totals = torch.cat([means.new_ones(1), means, torch.addcmul(variance, means, means)])
    return totals, mean, variance


def _own_moments(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return x.new_zeros(x.shape[1], dtype=dtype), x.new_zeros(x.shape[1], dtype=dtype)
    if not x.is_cpu:
        return channel_moments(x, dtype)
    # On the CPU that kernel is the slower in one memory format, and loses digits in the other.
    mean = x.mean(_row_dimensions(x), dtype=dtype)
    return mean, (x - _along(x, mean)).square_().mean(_row_dimensions(x))


class _Normalise(torch.autograd.Function):
    """Keeps no more for its backward pass than torch's own does, and takes one round there."""

    @staticmethod
    def forward(
        ctx: Any, plan: Any, anchor: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        ctx.plan = _, _, whole, eps = plan
        ctx.save_for_backward(x, weight)
        return F.batch_norm(x, whole.mean, whole.variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (scope, layer, whole, eps), (x, weight) = ctx.plan, ctx.saved_tensors
        scale, needs = differentiable.scale_at(scope, ctx), ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():
            found = differentiable_gradients(scope, scale, gradient, x, weight, whole.rows, eps)
        else:
            found = _quick_gradients(scope, layer, scale, gradient, x, weight, whole, eps)
        return None, None, *(g if yes else None for g, yes in zip(found, needs, strict=True))


def _quick_gradients(
    scope: Scope,
    layer: str,
    gradient_scale: float,
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    whole: Statistics,
    eps: float,
) -> tuple[Tensor, ...]:
    """Return those of the input, the weight and the bias."""
    scale = torch.rsqrt(whole.variance + eps)
    own = channel_sums(gradient, x, whole.mean, scale) if x.numel() else [scale * 0] * 2
    totals, gain = torch.stack(own), scale if weight is None else scale * weight
    _sum(scope, BACKWARD, layer, totals, gradient_scale)
    slope, offset = totals.mul_(gain).div_(whole.rows * -gradient_scale)
    through_statistics = F.batch_norm(x, whole.mean, whole.variance, slope, offset, eps=eps)
    return through_statistics.addcmul_(gradient, _along(x, gain)), *own


def differentiable_gradients(
    scope: Scope,
    gradient_scale: float,
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rows: Tensor | float,
    eps: float,
) -> tuple[Tensor, ...]:
    """The same, of parts that autograd can go through again, to any order."""

    def mean_of(own_sum: Tensor) -> Tensor:
        return _along(x, reduce(scope, own_sum, "sum", name=BACKWARD) / rows)

    over, wide = _row_dimensions(x), x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - mean_of(wide.sum(over))
    scale = torch.rsqrt(mean_of(centred.square().sum(over)) + eps)
    normalised = centred * scale
    own = (gradient * normalised).sum(over), gradient.sum(over, dtype=wide.dtype)
    slope, offset = (mean_of(own_sum * gradient_scale) / gradient_scale for own_sum in own)
    gain = scale if weight is None else scale * _along(x, weight)
    return (gradient - normalised * slope - offset) * gain, *own


def _row_dimensions(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _along(x: Tensor, numbers: Tensor) -> Tensor:
    """Lay a number for each channel along the channels of `x`."""
    return numbers.view(-1, *[1] * (x.ndim - 2))


def and_record(given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise as torch does, but return the batch's mean and variance instead of blending."""
    x, running, _, weight, bias, _, _, eps = given
    assert running is not None
    mean, variance = torch.zeros_like(running), torch.zeros_like(running)
    return F.batch_norm(x, mean, variance, weight, bias, True, 1.0, eps), mean, variance


def blend(running: Tensor, observed: Tensor, momentum: float) -> None:
    # Through `.data`, as torch's kernel in effect does: an earlier pass may have saved it.
    running.data.mul_(1 - momentum).add_(observed.to(running), alpha=momentum)
