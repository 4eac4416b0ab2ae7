"""What runs in place of `F.batch_norm`, when one process would have seen other rows too."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.comm.channel import Channel
from abreast.comm.reductions import reduce

_NAME = "BatchNorm's forward pass"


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


def across_ranks(channel: Channel, given: Arguments) -> Tensor:
    """Normalise by the statistics of the rows of all ranks that share this forward pass.

    It is built of differentiable parts, so autograd derives its backward pass, to any order.
    """
    x = given.input.float() if given.input.itemsize == 2 else given.input
    dims, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    own_count = x.new_full((1,), x.numel() // x.shape[1])
    totals = reduce(channel, torch.cat([x.sum(dims), own_count]), "sum", name=_NAME)
    count: Tensor = totals[-1].detach()
    mean: Tensor = totals[:-1] / count
    # A second round, since E[x²] - E[x]² loses every digit when the mean is large.
    centred = x - mean.view(shape)
    variance = reduce(channel, (centred * centred).sum(dims), "sum", name=_NAME) / count

    if given.running_mean is not None and given.running_var is not None:
        unbiased = variance.detach() * (count / (count - 1))
        blend(given.running_mean, mean.detach(), given.momentum)
        blend(given.running_var, unbiased, given.momentum)
    scale = torch.rsqrt(variance + given.eps)
    scale = scale if given.weight is None else scale * given.weight
    if given.bias is None:
        return (centred * scale.view(shape)).to(given.input.dtype)
    return torch.addcmul(given.bias.view(shape), centred, scale.view(shape)).to(given.input.dtype)


def and_record(given: Arguments) -> tuple[Tensor, Tensor]:
    """Normalise as torch does, but return the batch's mean and variance instead of blending."""
    assert given.running_mean is not None
    mean, variance = torch.zeros_like(given.running_mean), torch.zeros_like(given.running_mean)
    output = F.batch_norm(*given._replace(running_mean=mean, running_var=variance, momentum=1.0))
    return output, torch.stack([mean, variance])


def blend(running: Tensor, observed: Tensor, momentum: float) -> None:
    # Through `.data`, as torch's kernel in effect does: an earlier pass may have saved it.
    running.data.mul_(1 - momentum).add_(observed.to(running), alpha=momentum)
