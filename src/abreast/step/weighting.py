"""How much each backward pass counts in the whole gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.comm.differentiable import upstream
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope

_COUNTS = Call("world.backward(loss, count=n)")
# A count of more than this many times the scale becomes the scale, or float16 could overflow.
_LARGEST_FACTOR = 4


def scale_for(scope: Scope, count: float, current: float | None) -> float:
    """Return the gradient scale for a backward pass over `count` things: 0 to skip it.

    `current` is the scale of what has been added so far, if anything has.
    """
    if scope.shares_backward and scope.group.size > 1:
        # Even with a count of 0, this rank's samples take part in the others' losses.
        return scope.group.agree(_COUNTS, amount=count).total / scope.group.size
    return count if not count or current is None or count > _LARGEST_FACTOR * current else current


def total_count(scope: Scope, unread: list[Tensor], known: float) -> Tensor:
    """Return the sum of all ranks' counts but never 0, without waiting for the device."""
    total = sum(unread, torch.zeros((), dtype=torch.float64, device=scope.device))
    scope.world.all_reduce(None, total, total)
    total += known
    return total.masked_fill_(total == 0, 1)


def run_backward(loss: Tensor, scale: float | Tensor, **options: Any) -> None:
    """Add `scale` times the gradient of `loss`. With a scale of 0 that is 0, and never NaN."""
    if isinstance(scale, Tensor):
        loss.backward(scale.to(loss).expand_as(loss), **options)
        return
    handles = []
    if scale == 0 and loss.grad_fn is not None:
        # A mean over nothing is 0/0. Stop its NaN where it arises, before it meets what other
        # ranks send back through this rank's activations.
        scrub: Callable[..., Any] = _without_nan
        handles = [node.register_hook(scrub) for node in upstream(loss.grad_fn)]
    try:
        loss.backward(None if scale == 1 else torch.full_like(loss, scale), **options)
    finally:
        for handle in handles:
            handle.remove()


def _without_nan(gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(g if g is None or g.is_sparse else g.masked_fill(g.isnan(), 0) for g in gradients)
