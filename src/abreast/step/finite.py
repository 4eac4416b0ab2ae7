"""Trace a gradient that is not finite to its rank and its samples."""

from __future__ import annotations

import cmath
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from abreast.comm.codec import is_finite, is_plain
from abreast.errors import name_ranks, warn
from abreast.nested import flatten
from abreast.pieces import Loop
from abreast.runtime.readback import Readback
from abreast.runtime.torch_private import largest_of_each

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
    if condensed is not None and not late and all(map(is_finite, condensed)):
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
            return next((finding(n, loop) for n, x in found if not cmath.isfinite(x)), None)

        return outcome
    culprit = next((number for number, gradient in gradients if not is_finite(gradient)), None)
    return None if culprit is None else partial(finding, culprit, loop)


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


def finding(number: int, loop: Loop | None) -> Finding:
    indices, bad = [], []
    for piece in loop.pieces if loop else ():
        own = list(piece.indices or ())
        indices += own
        for leaf in flatten(piece.data)[0]:
            if isinstance(leaf, Tensor) and is_plain(leaf) and leaf.shape[:1] == (len(own),):
                are_finite = leaf.isfinite().reshape(len(own), -1).all(1).tolist() if own else []
                bad += [i for i, fine in zip(own, are_finite, strict=True) if not fine]
    return number, indices, [index for index in indices if index in bad]


def _listing(indices: list[Any]) -> str:
    more = f" and {len(indices) - _MOST_INDICES} more" if indices[_MOST_INDICES:] else ""
    return f"{indices[:_MOST_INDICES]}{more}"
