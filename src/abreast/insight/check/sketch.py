"""Stand-ins for tensors, of a size that does not grow with the model."""

from __future__ import annotations

import math
import statistics
import sys
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from abreast.comm.codec import raw
from abreast.model.replicate import is_distributed_tensor
from abreast.shard.slices import divide_like

# A prime, so that no layer's rows line up and cancel, as those of a softmax's gradient would.
WIDTH = 1021

Sketch = tuple[Tensor, float, int, int]
"""A tensor's fold, norm, number of elements and checksum."""


def fold(tensor: Tensor) -> Tensor:
    """Add up the elements in rows of `WIDTH`. It is linear, and nearly keeps distances.

    >>> fold(torch.ones(2 * WIDTH + 1))[:3].tolist()
    [3.0, 2.0, 2.0]
    """
    return _fold(numbers_of(tensor))


def sketch(tensor: Tensor, *, exact: bool) -> Sketch:
    """With `exact`, the sketch changes with any one bit."""
    numbers = numbers_of(tensor)
    checksum = zlib.crc32(raw(numbers)) if exact else 0
    if not numbers.sum().isfinite():  # An attention mask, or an overflow that a scaler will skip.
        numbers = numbers.nan_to_num(0.0, 0.0, 0.0)
    return _fold(numbers), float(numbers.norm()), len(numbers), checksum


def differences(ours: Mapping[str, Sketch], reference: Mapping[str, Sketch]) -> dict[str, float]:
    """Return how far each tensor is from the reference's, as a share of its size.

    One that is smaller than is usual among them is held to the usual size. The gradient of a bias
    before BatchNorm, say, is nothing but rounding.
    """
    usual, found = _usual_size(reference), {}
    for name in {**reference, **ours}:
        if name not in ours or name not in reference or ours[name][2] != reference[name][2]:
            found[name] = math.inf
            continue
        (own, own_norm, count, own_sum), (theirs, norm, _, their_sum) = ours[name], reference[name]
        size = max(norm, usual * math.sqrt(count)) or own_norm or 1.0
        least = sys.float_info.min if own_sum != their_sum else 0.0
        found[name] = max(float((own.double() - theirs).norm()) / size, least)
    return found


def faint(sketches: Mapping[str, Sketch]) -> list[str]:
    """Return the tensors that are so much smaller than is usual that they may be only rounding."""
    limit = _usual_size(sketches) / 100
    return [name for name, (_, norm, count, _) in sketches.items() if norm < limit * count**0.5]


def _usual_size(sketches: Mapping[str, Sketch]) -> float:
    sizes = [norm / math.sqrt(count) for _, norm, count, _ in sketches.values() if norm]
    return statistics.median_low(sizes or [0.0])


def blend(folds: Iterable[Tensor | None]) -> list[float]:
    """Fold many folds into one, each starting where the last one would have ended."""
    row, start = torch.zeros(WIDTH, dtype=torch.float64, device="cpu"), 0
    for folded in folds:
        if folded is not None:
            row[(start + torch.arange(len(folded), device="cpu")) % WIDTH] += folded
        start += 97
    return row.tolist()


def thinning_for(gradients: Iterable[Tensor], room: int) -> int:
    """Return an odd k such that every k-th element of the gradients fits in `room` bytes."""
    needed = sum(_stored(gradient).nbytes for gradient in gradients)
    return math.ceil(needed / room) | 1


def thin(gradient: Tensor, thinning: int, turn: int) -> Any:
    """Return a copy of every `thinning`-th element. Which ones changes with `turn`."""
    gradient = _whole(gradient)
    chosen = _chosen(gradient, thinning, turn)
    if gradient.is_sparse:
        whole = gradient.coalesce()
        return whole.indices()[:, chosen].cpu().clone(), whole.values()[chosen].cpu().clone()
    return gradient.reshape(-1)[chosen].cpu().clone()


def impose(parameter: Tensor, thinned: Any, thinning: int, turn: int) -> None:
    """Make what `thin` returned the parameter's whole gradient."""
    gradient = parameter.grad
    if gradient is None or gradient.is_sparse != isinstance(thinned, tuple):
        return
    if gradient.is_sparse:
        indices, values = thinned
        parameter.grad = torch.sparse_coo_tensor(indices, values, gradient.shape).to(
            gradient.device
        )
        return
    row = torch.zeros(gradient.numel(), dtype=gradient.dtype, device=gradient.device)
    chosen = row[_chosen(gradient, thinning, turn)]
    if chosen.shape == thinned.shape:
        chosen.copy_(thinned)
        whole, is_sharded = row.view(gradient.shape), is_distributed_tensor(gradient)
        gradient.detach().copy_(divide_like(gradient, whole) if is_sharded else whole)


def _chosen(gradient: Tensor, thinning: int, turn: int) -> slice:
    return slice(turn % thinning, None, thinning) if gradient.numel() > WIDTH else slice(None)


def _whole(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if is_distributed_tensor(tensor) else tensor
    return whole


def _stored(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def numbers_of(tensor: Any) -> Tensor:
    """Return any kind of tensor as one dense row of floats."""
    tensor = _whole(tensor.detach())
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    row: Tensor = tensor.reshape(-1)
    return row if row.dtype == torch.float64 else row.float()


def _fold(numbers: Tensor) -> Tensor:
    if len(numbers) <= WIDTH:
        return numbers.cpu().clone()
    rest = len(numbers) % WIDTH
    folded = numbers[: len(numbers) - rest].view(-1, WIDTH).sum(0)
    folded[:rest] += numbers[len(numbers) - rest :]
    return folded.cpu()
