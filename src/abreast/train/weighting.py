"""How much each backward pass counts in the whole gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.answers import Notes
from abreast.comm.channel import Channel
from abreast.comm.crossing import upstream
from abreast.comm.fingerprint import Call
from abreast.errors import ConfigError, call_site

_COUNTS = Call("world.backward(loss, count=n)")
# A larger count than this many units becomes the unit, or its float16 gradient could overflow.
_LARGEST_SCALE = 4


def mixed_weightings() -> ConfigError:
    return ConfigError(
        f"the gradient at {call_site()} mixes `count=` with another weighting, but `count=` sets "
        "one denominator for all of it. For several denominators, give each loss its own:\n\n"
        "    tokens = batch.total(lambda piece: (piece['labels'] != -100).sum())\n"
        "    for piece in batch:\n"
        "        world.backward(summed_token_loss, weight=1 / tokens)\n"
        "        sample_loss.backward()"
    )


class Tally:
    """The weightings that have gone into one gradient on this rank."""

    def __init__(self) -> None:
        self.count: float | None = None
        """The sum of all `count=`, or None if there was none."""
        self.unread: list[Tensor] = []
        """Counts that are not in that sum, since reading them would wait for the device."""
        self.has_other = False

    def report(self, note: dict[str, Any]) -> None:
        note["weighting"] = self.count is not None, self.has_other, bool(self.unread)

    def total(self, channel: Channel, notes: Notes) -> float | Tensor | None:
        """Return the sum of all ranks' counts but never 0, or None if `count=` was not used."""
        counted, others, unread = map(any, zip(*notes.about("weighting").values(), strict=True))
        if counted and others:
            raise mixed_weightings()
        if not unread:
            return (notes.total or 1) if counted else None
        total = sum(self.unread, torch.zeros((), dtype=torch.float64, device=channel.device))
        channel.reduce(None, total, total)
        total += notes.total
        return total.masked_fill_(total == 0, 1)


def unit_for(channel: Channel, count: float, current: float | None) -> float:
    """Return the unit in which to run a backward pass over `count` things: 0 to skip it.

    `current` is the unit of what has been added so far, if anything has.
    """
    if channel.scope.crossed and len(channel.company()) > 1:
        # Even with a count of 0, this rank's samples take part in the others' losses.
        return channel.survey(_COUNTS, amount=count).total / len(channel.company())
    return count if not count or current is None or count > _LARGEST_SCALE * current else current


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


def run_backward_unread(
    loss: Tensor, scale: Tensor, parameters: Iterable[Tensor], **options: Any
) -> None:
    """Like `run_backward`, for a scale that only the device knows, and that may be 0 or large.

    It is applied where the gradient reaches `parameters`, so float16 activations never see it.
    """
    is_empty = scale == 0

    def weigh(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if gradient.is_sparse:
            return torch.zeros_like(gradient) if is_empty else gradient * scale.item()
        return (gradient * scale.to(gradient.device)).masked_fill_(is_empty.to(gradient.device), 0)

    handles = [p.register_hook(weigh) for p in parameters if p.requires_grad]
    try:
        loss.backward(**options)
    finally:
        for handle in handles:
            handle.remove()


def _without_nan(gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(g if g is None or g.is_sparse else g.masked_fill(g.isnan(), 0) for g in gradients)
