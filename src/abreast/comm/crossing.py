"""Let gradients flow back through a collective, to the ranks that its inputs came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from abreast.comm.channel import Channel
from abreast.torch_private import will_accumulate

Share = Callable[[Tensor], Tensor | None]
"""Takes the gradient of a result, summed over ranks, to the gradient of this rank's input."""

SumOverRanks = Callable[[Channel, list[Tensor], str], list[Tensor]]


def attach(
    channel: Channel,
    name: str,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    shares: Sequence[Share],
    sum_over_ranks: SumOverRanks,
) -> Sequence[Tensor]:
    """Return `results` as functions of `inputs`, whose backward pass is one more collective."""
    shared = len(channel.company()) > 1
    channel.scope.crossed |= shared
    label = f"the backward pass of {name}" if shared else None
    plan = channel, label, list(results), shares, sum_over_ranks
    return _Crossing.apply(plan, anchor(), *inputs)  # type: ignore[no-any-return,no-untyped-call]


def anchor() -> Tensor:
    """Return the first tensor argument for an autograd function whose backward is a collective.

    It makes the results need a gradient even if this rank's inputs do not. Another rank's do,
    and it waits for our part of the sum.
    """
    return torch.empty(0, requires_grad=True)


def unit_at(channel: Channel, node: Node) -> float:
    """Return what a gradient that reaches such a function is worth in the end.

    What comes from another rank is worth that rank's, so multiply by this before the exchange
    and divide after it.
    """
    return channel.scope.unit if _feeds_grad(node) else 1.0


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.channel, ctx.label, results, ctx.shares, ctx.sum_over_ranks = plan
        # Autograd takes a view for one of the inputs, and forbids changing it in place.
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        totals = list(gradients)
        if ctx.label is not None:
            unit = unit_at(ctx.channel, ctx)
            totals = ctx.sum_over_ranks(ctx.channel, [g * unit for g in gradients], ctx.label)
            totals = [total / unit for total in totals]
        wanted = zip(ctx.needs_input_grad[2:], ctx.shares, totals, strict=True)
        return None, None, *(share(total) if needed else None for needed, share, total in wanted)


def upstream(root: Node) -> list[Node]:
    """Return `root` and every node that its gradient flows into, the nearest first."""
    nodes, seen = [root], {root}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def _feeds_grad(node: Node) -> bool:
    """Tell `backward`, which is weighted, from `autograd.grad`, which is not."""
    first = node.next_functions[0][0]
    assert first is not None
    if will_accumulate(first):
        return True
    # `backward(inputs=...)` passes over the anchor too, but does reach some other leaf.
    return any(hasattr(leaf, "variable") and will_accumulate(leaf) for leaf in upstream(node))
