"""Notice a loss that is a mean over something other than the piece's samples.

A plain `backward()` weights each piece by its samples. That is right if each mean in the loss has
a denominator in proportion to them, and wrong for ignored labels, class weights or a mask.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from abreast.nested import flatten

_TOLERANCE = 1e-6
_IGNORED = -100
_ARITHMETIC = re.compile(r"(Add|Sub|Mul|Div|Neg|ToCopy)Backward\d")
_LABELLED = {F.cross_entropy: "cross_entropy", F.nll_loss: "nll_loss"}
_MEANS = (Tensor.mean, torch.mean, Tensor.nanmean, torch.nanmean)
_DIVISIONS = (Tensor.div, Tensor.div_, torch.div, Tensor.__truediv__, Tensor.__itruediv__)
_OTHER_LOSSES = [F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div] + [
    getattr(F, f"{name}_loss") for name in ("mse", "l1", "smooth_l1", "huber", "poisson_nll")
]

ADVICE = """\
Say how many things the loss is a mean over:

    world.backward(loss, count=(labels != -100).sum())  # the labels that the loss is taken over

With class weights, that is `count=weight[labels].sum()`. If each sample is meant to count alike,
pass `count=len(x)`."""


class Mean(NamedTuple):
    """One operation that gave a single number, in one piece."""

    denominator: float
    is_over_labels: bool = False
    """Then it follows the data for certain. Any other may be a mean over the weights."""
    may_vary: bool = False
    """Whether labels are ignored or weighted, so that another batch could show more."""
    differs_by_row: bool = False
    is_inferred: bool = False
    """Whether it is only taken from the data. Then it counts if some piece has ignored labels."""


Means = tuple[int, tuple[tuple[str, tuple[Mean, ...]], ...]]
"""A piece's size, and for each place in the code, the means that its backward passes met."""


def _of_labels(rows: int, arguments: Mapping[Any, Any], is_shared: bool) -> Mean | None:
    scores, labels, weight = arguments[0], arguments[1], arguments.get("weight")
    if arguments.get("reduction", "mean") != "mean":
        return None
    if labels.is_floating_point():
        return Mean(labels.numel() / scores.shape[min(1, scores.ndim - 1)], not is_shared)
    is_kept = labels != arguments.get("ignore_index", _IGNORED)
    shares = is_kept.cpu().double()
    if weight is not None:
        shares *= weight.detach().cpu().double()[(labels * is_kept).cpu().long()]
    by_row = shares.reshape(rows, -1).sum(1).tolist() if shares.numel() % rows == 0 else [0, 1]
    may_vary = weight is not None or not is_kept.all()
    return Mean(shares.sum().item(), not is_shared, may_vary, may_vary and not _are_equal(by_row))


def _of_loss(rows: int, arguments: Mapping[Any, Any], is_shared: bool) -> Mean | None:
    scores, reduction = arguments[0], arguments.get("reduction", "mean")
    count = {"mean": scores.numel(), "batchmean": len(scores) if scores.ndim else 1}.get(reduction)
    return None if count is None else Mean(count)


def _of_mean(rows: int, arguments: Mapping[Any, Any], is_shared: bool) -> Mean | None:
    return Mean(arguments[0].numel()) if 0 in arguments else None


def _of_division(rows: int, arguments: Mapping[Any, Any], is_shared: bool) -> Mean | None:
    divisor = arguments.get(1)
    if isinstance(divisor, Tensor):
        is_count = type(divisor) is Tensor and not (divisor.requires_grad or divisor.is_complex())
        divisor = divisor.item() if is_count else None
    return Mean(divisor) if isinstance(divisor, (int, float)) else None


READERS: dict[Any, Callable[[int, Mapping[Any, Any], bool], Mean | None]] = {
    **dict.fromkeys(_LABELLED, _of_labels),
    **dict.fromkeys(_OTHER_LOSSES, _of_loss),
    **dict.fromkeys(_MEANS, _of_mean),
    **dict.fromkeys(_DIVISIONS, _of_division),
}
"""For each function, what reads its denominator. That takes the piece's size, the arguments by
position and name, and whether ranks have shared results in this pass."""


def is_compiled(loss: Node) -> bool:
    """Say whether compiled code has reduced this loss, or a term of it, to one number."""
    if _ARITHMETIC.fullmatch(loss.name()):
        return any(term is not None and is_compiled(term) for term, _ in loss.next_functions)
    return loss.name() == "CompiledFunctionBackward"


def infer(rows: int, data: Any, is_shared: bool) -> dict[str, Mean]:
    """No mode sees into compiled code. So take each tensor of whole numbers for its labels."""
    found = {}
    for number, leaf in enumerate(flatten(data)[0]):
        if isinstance(leaf, Tensor) and leaf.dtype == torch.int64:
            mean = _of_labels(rows, {0: None, 1: leaf}, is_shared)
            if mean is not None:
                place = f"the compiled loss, to judge by the -100 in field {number} of the piece,"
                found[place] = mean._replace(is_inferred=True)
    return found


def find_wrong(pieces: Sequence[Means]) -> str | None:
    """Describe a mean by which the gradient depends on how the batch was cut, if there is one."""
    tables = [(size, dict(means)) for size, means in pieces]
    for place in tables[0][1] if tables else ():
        # One that runs several times in a piece may be a mean over one sample's things.
        if any(len(table.get(place, ())) != 1 for _, table in tables):
            continue
        found = [(size, table[place][0]) for size, table in tables]
        if all(mean.is_inferred and not mean.may_vary for _, mean in found):
            continue
        is_fixed = _are_equal([m.denominator for _, m in found]) and not found[0][1].is_over_labels
        if not is_fixed and not _are_equal([mean.denominator / size for size, mean in found]):
            examples = ", ".join(f"{m.denominator:g} for {size}" for size, m in found[:4])
            return (
                f"{place} divides by a number that is not in proportion to the samples ({examples})"
            )
        if len(found) == 1 and found[0][1].differs_by_row:
            return f"{place} is a mean over labels, of which the samples have unequal shares"
    return None


def explain(problem: str, consequence: str) -> str:
    return f"{problem}. `backward()` weights each piece by its samples, {consequence}. {ADVICE}"


def _are_equal(numbers: Sequence[float]) -> bool:
    return all(math.isclose(number, numbers[0], rel_tol=_TOLERANCE) for number in numbers)
