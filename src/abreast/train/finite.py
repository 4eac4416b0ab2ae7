"""Trace a gradient that is not finite to its rank and its samples."""

from __future__ import annotations

import cmath
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from abreast.comm.codec import is_plain
from abreast.comm.readback import Readback
from abreast.errors import name_ranks, warn
from abreast.nested import flatten
from abreast.scope import Loop
from abreast.torch_private import largest_of_each

_MOST_INDICES = 64

Finding = tuple[int, list[Any], list[Any]]
"""A parameter's number, this rank's indices, and those among them whose data is not finite."""
Search = Callable[[], Finding | None]


def search(
    parts: Sequence[Mapping[int, Tensor]],
    condensed: Sequence[Tensor] | None,
    loop: Loop | None,
    late: bool,
) -> Search | None:
    """Look at every element now. With `late`, do not wait for the outcome until it is asked for.

    `condensed` holds the same elements, but for zeros, and is quicker to go through.
    """
    if condensed is not None and not late and _has_finite_sum(condensed):
        return None
    gradients = [(n, g.values() if g.is_sparse else g) for part in parts for n, g in part.items()]
    if late:
        numbers = [number for number, gradient in gradients if gradient.numel()]
        largest = Readback(largest_of_each([g for _, g in gradients if g.numel()]))

        def outcome() -> Finding | None:
            values = largest.get()
            if cmath.isfinite(sum(values)):
                return None
            found = zip(numbers, values, strict=True)
            return next(((n, *_samples(loop)) for n, x in found if not cmath.isfinite(x)), None)

        return outcome
    if not _has_finite_sum([gradient for _, gradient in gradients]):
        for number, gradient in gradients:
            if not gradient.isfinite().all():
                return lambda: (number, *_samples(loop))
    return None


def _has_finite_sum(tensors: Sequence[Tensor]) -> bool:
    """A sum is the cheapest way to look at every element. It may overflow, so look again."""
    return cmath.isfinite(sum([tensor.sum().item() for tensor in tensors]))


def tell(found: Mapping[int, Finding], names: Mapping[int, str], moment: str) -> None:
    # BatchNorm and `concat` spread it to every rank, so prefer one whose data has it.
    origins = [rank for rank, (_, _, bad) in found.items() if bad] or list(found)
    number, indices, bad = found[origins[0]]
    message = (
        f"the gradient of {names[number]} is not finite (NaN or inf) at {moment}. "
        f"It came from {name_ranks(origins)}."
    )
    if indices:
        message += f" The samples of rank {origins[0]} were {_listing(indices)}."
    if bad:
        message += f" The data of {_listing(bad)} is not finite."
    warn(f"{message} This is said only once.")


def _samples(loop: Loop | None) -> tuple[list[Any], list[Any]]:
    indices, bad = [], []
    for piece in loop.pieces if loop else ():
        own = list(piece.indices or ())
        indices += own
        for leaf in flatten(piece.data)[0]:
            if isinstance(leaf, Tensor) and is_plain(leaf) and leaf.shape[:1] == (len(own),):
                is_finite = leaf.isfinite().reshape(len(own), -1).all(1).tolist() if own else []
                bad += [i for i, fine in zip(own, is_finite, strict=True) if not fine]
    return indices, [index for index in indices if index in bad]


def _listing(indices: list[Any]) -> str:
    more = f" and {len(indices) - _MOST_INDICES} more" if indices[_MOST_INDICES:] else ""
    return f"{indices[:_MOST_INDICES]}{more}"
