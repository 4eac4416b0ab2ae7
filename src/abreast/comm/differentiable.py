"""Let gradients flow back through a collective, to the ranks that its inputs came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from abreast.comm.scope import Scope
from abreast.runtime.torch_private import in_transform, will_accumulate

Share = Callable[[Tensor], Tensor | None]
"""Takes the gradient of a result, summed over ranks, to the gradient of this rank's input."""

SumOverRanks = Callable[[Scope, list[Tensor], str], list[Tensor]]

ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
"""One that is made outside any transform."""


def attach(
    scope: Scope,
    name: str,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    shares: Sequence[Share],
    sum_over_ranks: SumOverRanks,
) -> Sequence[Tensor]:
    """Return `results` as functions of `inputs`, whose backward pass is one more collective."""
    shared = scope.group.size > 1
    scope.shares_backward |= shared
    label = f"the backward pass of {name}" if shared else None
    plan = scope, label, list(results), shares, sum_over_ranks
    return _Collective.apply(plan, anchor(), *inputs)  # type: ignore[no-any-return,no-untyped-call]


def anchor() -> Tensor:
    """Return the first tensor argument for an autograd function whose backward is a collective.

    It makes the results need a gradient even if this rank's inputs do not. Another rank's do,
    and it waits for our part of the sum.
    """
    return torch.empty(0, requires_grad=True)


def scale_at(scope: Scope, node: Node) -> float:
    """Return the gradient scale of what reaches such a function.

    What comes from another rank is on that rank's scale, so multiply by this before the exchange
    and divide after it.
    """
    return scope.gradient_scale if _feeds_grad(node) else 1.0


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.scope, ctx.label, results, ctx.shares, ctx.sum_over_ranks = plan
        # Autograd takes a view for one of the inputs, and forbids changing it in place.
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        totals = list(gradients)
        if ctx.label is not None:
            scale = scale_at(ctx.scope, ctx)
            totals = ctx.sum_over_ranks(ctx.scope, [g * scale for g in gradients], ctx.label)
            totals = [total / scale for total in totals]
        wanted = zip(ctx.needs_input_grad[2:], ctx.shares, totals, strict=True)
        return None, None, *(share(total) if needed else None for needed, share, total in wanted)


class _TransformableSum(torch.autograd.Function):
    """A sum over ranks is linear, so each of its derivatives is that sum again."""

    @staticmethod
    def forward(
        anchor: Tensor, x: Tensor, add_up: Callable[[Tensor], Tensor], scope: Scope
    ) -> Tensor:
        return add_up(x.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rest = inputs[2:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        is_weighted = not in_transform() and ctx.next_functions[0][0] is not None
        scale = scale_at(ctx.rest[1], ctx) if is_weighted else 1.0
        return None, transformable_sum(gradient * scale, *ctx.rest) / scale, None, None

    @staticmethod
    def jvp(ctx: Any, anchor: Any, tangent: Tensor, *rest: Any) -> Tensor:
        return transformable_sum(tangent, *ctx.rest)

    @staticmethod
    def vmap(info: Any, dims: Any, anchor: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
        return transformable_sum(x, *rest), dims[1]


def transformable_sum(x: Tensor, add_up: Callable[[Tensor], Tensor], scope: Scope) -> Tensor:
    """Return `add_up(x)`, the sum over ranks, in a form that `torch.func` can go through."""
    scope.shares_backward = True
    first = ANCHOR if x.requires_grad else ANCHOR.detach()
    return _TransformableSum.apply(first, x, add_up, scope)  # type: ignore[no-any-return,no-untyped-call]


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
